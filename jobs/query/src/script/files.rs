//! Finding the stored files that a statement reads.

use std::{collections::BTreeMap, ops::ControlFlow};

use datafusion::sql::sqlparser::{
    ast::{
        Ident, ObjectName, ObjectNamePart, Query, Select, SelectFlavor, SelectItem, TableAlias,
        TableFactor, VisitorMut,
    },
    tokenizer::Location,
};
use dunlin_placement::FilePath;

use super::{Input, Mistake, using::Using};
use crate::extract::Reading;

/// A name as DataFusion files it.
pub fn normalized(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// Finds the quoted table names that are paths, and gives each a table of its own.
pub struct FileFinder {
    pub usings: BTreeMap<Location, Using>,
    /// The script's views so far, and then what each enclosing query defines with `WITH`.
    pub names_in_scope: Vec<Vec<String>>,
    pub inputs: Vec<Input>,
    /// Where each text in single quotes first stands, since such a name has no place of its own.
    pub strings: BTreeMap<String, Location>,
}

impl FileFinder {
    fn input(&mut self, name: &Ident) -> Result<Input, Mistake> {
        let as_string = self.strings.get(&name.value).filter(|_| name.span.start.line == 0);
        let at = as_string.copied().unwrap_or(name.span.start);
        let path: FilePath =
            name.value.parse().map_err(|error| Mistake(Some(at), format!("{error}")))?;
        let using = self.usings.remove(&at).map(Using::reading).transpose()?;
        let reading = using.or(Reading::by_extension(path.as_str()));
        Ok(Input { at, table: format!("input {}", self.inputs.len()), path, reading })
    }
}

impl VisitorMut for FileFinder {
    type Break = Mistake;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Mistake> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.names_in_scope.push(tables.map(|table| normalized(&table.alias.name)).collect());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Mistake> {
        self.names_in_scope.pop();
        ControlFlow::Continue(())
    }

    /// A bare `FROM` means every column, and DataFusion would take it for none.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Mistake> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection.push(SelectItem::Wildcard(Default::default()));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Mistake> {
        let TableFactor::Table { name: ObjectName(parts), alias, args: None, .. } = table else {
            return ControlFlow::Continue(());
        };
        let is_defined =
            |name: &str| self.names_in_scope.iter().flatten().any(|defined| defined == name);
        match parts.as_mut_slice() {
            [ObjectNamePart::Identifier(name)]
                if name.quote_style.is_some() && !is_defined(&name.value) =>
            {
                let input = match self.input(name) {
                    Ok(input) => input,
                    Err(mistake) => return ControlFlow::Break(mistake),
                };
                name.quote_style = Some('"');
                alias.get_or_insert_with(|| TableAlias {
                    explicit: true,
                    name: name.clone(),
                    columns: Vec::new(),
                    at: None,
                });
                name.value.clone_from(&input.table);
                self.inputs.push(input);
            }
            [ObjectNamePart::Identifier(name)] if is_defined(&normalized(name)) => {}
            parts => {
                let at =
                    parts.first().and_then(ObjectNamePart::as_ident).map(|name| name.span.start);
                let name = ObjectName(parts.to_vec());
                return ControlFlow::Break(Mistake(
                    at,
                    format!("there is no table `{name}`; a path goes in quotes"),
                ));
            }
        }
        ControlFlow::Continue(())
    }
}
