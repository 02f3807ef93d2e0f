//! What can be told of a script without running it.

use std::sync::Arc;

use arrow::datatypes::{DataType, Schema, SchemaRef};
use dunlin_dag::threads;
use dunlin_placement::Store;

use super::{Request, compile::description, explain::Explanation};
use crate::{
    Error,
    bind::{self, Purpose, Unbound},
    script::Text,
    source::Origin,
};

pub struct Prepared {
    /// Of its last rowset. It has no columns if there is none, or if they depend on missing values.
    pub schema: SchemaRef,
    /// The types that `$1`, `$2`… are compared with, or else text.
    pub parameters: Vec<DataType>,
    pub has_outputs: bool,
}

/// The request need not give values to its variables.
pub async fn prepare(store: &Store, request: Request) -> Result<Prepared, Error> {
    let origin = Arc::new(Origin::new(store.clone(), None, request.grant.clone()));
    threads::run(async move {
        let text = Text::new(&request.text, None);
        let outline = text.outline().map_err(|mistake| text.blame(mistake))?;
        let lacks_values = request.params.is_empty() && outline.has_variables();
        let mut parameters = vec![DataType::Utf8; outline.placeholders];
        let (mut schema, mut has_outputs) = (Schema::empty().into(), false);
        match bind::bind(
            origin,
            request,
            if lacks_values { Unbound::Kept } else { Unbound::Refused },
        )
        .await
        {
            Ok(bound) => {
                for (known, parameter) in
                    (1..).map(|n| bound.types.get(&format!("${n}"))).zip(&mut parameters)
                {
                    known.inspect(|&known| parameter.clone_from(known));
                }
                has_outputs = bound.deliveries.iter().any(|it| !it.targets().is_empty());
                if let Some(last) = bound.deliveries.last() {
                    schema = match last.purpose {
                        Purpose::Rows(_) => last.rowset.schema.clone(),
                        Purpose::Explain { .. } => Explanation::schema().into(),
                        Purpose::Describe => description(&last.rowset)?.schema(),
                    };
                }
            }
            // Such as a path that is a parameter. If it is a mistake, running it will say so.
            Err(Error::Script(_) | Error::Failed(_)) if lacks_values => {}
            Err(error) => return Err(error),
        }
        Ok(Prepared { schema, parameters, has_outputs })
    })
    .await?
}
