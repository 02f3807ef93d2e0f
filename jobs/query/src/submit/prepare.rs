//! What can be told of a script without running it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use dunlin_dag::threads;

use super::{Request, compile::description, explain::Explanation};
use crate::{
    Error,
    bind::{Binder, Bound, Purpose, Scope, Unbound},
    catalog::Catalog,
    script::{Role, Text},
    source::Origin,
};

pub struct Prepared {
    /// Of its last rowset. It has no columns if there is none, or if they depend on missing values.
    pub schema: SchemaRef,
    /// The types that `$1`, `$2`… are compared with, or else text.
    pub parameters: Vec<DataType>,
    /// Whether it writes a file or changes a table.
    pub has_effects: bool,
}

/// The request need not give values to its variables. Nothing is changed.
pub async fn prepare(catalog: &Arc<Catalog>, request: Request) -> Result<Prepared, Error> {
    let origin = Arc::new(Origin::new(catalog, None, request.grant.clone()));
    threads::run(async move {
        let text = Text::new(&request.text, None);
        let outline = text.outline().map_err(|mistake| text.blame(mistake))?;
        let lacks_values = request.params.is_empty() && outline.has_variables();
        let roles: Vec<_> = outline.statements.iter().map(|it| Role::of(it)).collect();
        let defines = roles.iter().any(|it| matches!(it, Role::Definition | Role::Registration));
        let mut prepared = Prepared {
            schema: Schema::empty().into(),
            parameters: vec![DataType::Utf8; outline.placeholders],
            has_effects: roles.iter().any(|it| *it != Role::Other),
        };
        match bind(origin, request, if lacks_values { Unbound::Kept } else { Unbound::Refused })
            .await
        {
            Ok(bound) => {
                for (known, parameter) in
                    (1..).map(|n| bound.types.get(&format!("${n}"))).zip(&mut prepared.parameters)
                {
                    known.inspect(|&known| parameter.clone_from(known));
                }
                if let Some(last) = bound.deliveries.last() {
                    prepared.schema = match last.purpose {
                        Purpose::Explain { .. } => Explanation::schema().into(),
                        Purpose::Describe => description(&last.rowset)?.schema(),
                        _ => last.rowset.schema.clone(),
                    };
                }
            }
            // Such as a path that is a parameter, or a table that is yet to be made. If it is a
            // mistake, running it will say so.
            Err(Error::Script(_) | Error::Failed(_)) if lacks_values || defines => {}
            Err(error) => return Err(error),
        }
        Ok(prepared)
    })
    .await?
}

async fn bind(origin: Arc<Origin>, request: Request, unbound: Unbound) -> Result<Bound, Error> {
    let mut binder = Binder::new(origin);
    let (mut scope, statements) = Scope::open(&mut binder, request, unbound).await?;
    for tokens in statements {
        if matches!(Role::of(&tokens), Role::Change | Role::Output | Role::Other) {
            scope.bind(tokens).await?;
        }
    }
    scope.finish(true)
}
