//! Column names in any letter case.
//!
//! DataFusion matches names exactly. So within one statement each name is given one spelling, that
//! of the first table that has it, and the statement and its other tables are brought in line. Where
//! one table has a name in two spellings, they must be written as they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
};

use arrow::datatypes::{DataType, Fields};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, Expr, Ident, ObjectName, ObjectNamePart, TableFactor, Value, VisitorMut,
};

use crate::script::Mistake;

struct Spellings {
    first: String,
    all: BTreeSet<String>,
    /// Those that are no field of a struct, and so can stand alone.
    outer: BTreeSet<String>,
    must_be_exact: bool,
}

/// By the name in lower case.
#[derive(Default)]
pub struct Folding(BTreeMap<String, Spellings>);

impl Folding {
    /// If `is_fixed`, it cannot take another's spelling.
    pub fn add(&mut self, name: &str, is_fixed: bool) {
        self.note(name, is_fixed).outer.insert(name.into());
    }

    fn note(&mut self, name: &str, is_fixed: bool) -> &mut Spellings {
        let new = || Spellings {
            first: name.into(),
            all: BTreeSet::new(),
            outer: BTreeSet::new(),
            must_be_exact: false,
        };
        let known = self.0.entry(name.to_lowercase()).or_insert_with(new);
        known.all.insert(name.into());
        known.must_be_exact |= is_fixed && known.all.len() > 1;
        known
    }

    pub fn add_table(&mut self, fields: &Fields) {
        let mut seen = BTreeSet::new();
        fields.iter().for_each(|it| self.add(it.name(), !seen.insert(it.name().to_lowercase())));
    }

    /// The fields of structs, once all the tables have been added.
    pub fn add_nested(&mut self, data_type: &DataType) {
        match data_type {
            DataType::List(item) | DataType::LargeList(item) => self.add_nested(item.data_type()),
            DataType::Struct(fields) => fields.iter().for_each(|field| {
                self.note(field.name(), true);
                self.add_nested(field.data_type());
            }),
            DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => {
                self.add_nested(pair[1].data_type())
            }
            _ => {}
        }
    }

    /// What a column of that name is called in the statement.
    pub fn spelling<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.get(&name.to_lowercase()).filter(|it| !it.must_be_exact).map_or(name, |it| &it.first)
    }

    pub fn fold(&self, name: &mut Ident) -> Result<(), Mistake> {
        let Some(known) = self.0.get(&name.value.to_lowercase()) else { return Ok(()) };
        if known.must_be_exact && !known.all.contains(&name.value) {
            let choices: Vec<_> = known.all.iter().map(|it| format!("`{it}`")).collect();
            return Err(Mistake::new(
                name.span.start,
                format!("`{}` is ambiguous: write {}", name.value, choices.join(" or ")),
            ));
        }
        (name.value, name.quote_style) = (self.spelling(&name.value).into(), Some('"'));
        Ok(())
    }
}

/// A function may have the name of a column.
fn unfold(ObjectName(parts): &mut ObjectName) {
    for part in parts {
        if let ObjectNamePart::Identifier(name) = part {
            (name.value, name.quote_style) = (name.value.to_lowercase(), None);
        }
    }
}

impl VisitorMut for Folding {
    type Break = Mistake;

    fn pre_visit_ident(&mut self, name: &mut Ident) -> ControlFlow<Mistake> {
        self.fold(name).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Mistake> {
        let first = match expr {
            Expr::Identifier(name) => Some(name),
            Expr::CompoundIdentifier(parts) => parts.first_mut(),
            _ => None,
        };
        if let Some(name) = first
            && let Some(known) = self.0.get(&name.value.to_lowercase())
            && let (Some(only), 1) = (known.outer.first(), known.outer.len())
        {
            name.value.clone_from(only);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Mistake> {
        if let Expr::Function(function) = expr {
            unfold(&mut function.name);
        } else if let Expr::CompoundFieldAccess { access_chain, .. } = expr {
            // After a subscript, as in `list[1].name`, DataFusion takes a field's name only as a string.
            for step in access_chain.iter_mut().skip_while(|it| matches!(it, AccessExpr::Dot(_))) {
                if let AccessExpr::Dot(Expr::Identifier(name)) = step {
                    *step =
                        AccessExpr::Dot(Expr::value(Value::SingleQuotedString(name.value.clone())));
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Mistake> {
        if let TableFactor::Table { name, args: Some(_), .. } | TableFactor::Function { name, .. } =
            table
        {
            unfold(name);
        }
        ControlFlow::Continue(())
    }
}
