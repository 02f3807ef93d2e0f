//! The rows that user code emits, on their way into a batch.

use arrow::{
    array::ArrayRef,
    datatypes::{Field, Fields},
    error::ArrowError,
};

use crate::{
    cell::{Columns, Spelling, Value},
    error::no_such,
};

pub struct Collector {
    names: Vec<String>,
    /// The input's columns, so that a row can be changed and emitted whole.
    spare: Vec<String>,
    pub columns: Columns,
    pub rows: usize,
    pub bytes: usize,
}

fn is_same(one: &str, other: &str) -> bool {
    one.len() == other.len() && one.to_lowercase() == other.to_lowercase()
}

impl Collector {
    pub fn new(fields: &Fields, spare: Vec<String>) -> Self {
        let columns =
            Columns::new(fields.iter().map(|field| (&**field as &Field, Spelling::default())));
        Self {
            names: fields.iter().map(|it| it.name().clone()).collect(),
            spare,
            columns,
            rows: 0,
            bytes: 0,
        }
    }

    /// Takes values by name, or in the order of the columns.
    pub fn push(&mut self, emitted: Value) -> Result<(), String> {
        let (names, bytes) = (&self.names, emitted.bytes());
        match &emitted {
            Value::Row(row) => {
                let known = || names.iter().chain(&self.spare);
                let is_known =
                    |key: &str| known().any(|it| it == key) || known().any(|it| is_same(it, key));
                if let Some((key, _)) = row.iter().find(|(key, _)| !is_known(key)) {
                    return Err(no_such("column", key, names));
                }
                let value = |name: &str| {
                    let is_own =
                        |key: &str| is_same(key, name) && !names.iter().any(|it| it == key);
                    let found = row
                        .iter()
                        .find(|(key, _)| *key == name)
                        .or_else(|| row.iter().find(|(key, _)| is_own(key)));
                    found.map_or(&Value::Null, |(_, value)| value)
                };
                self.columns.push(|position, column| column.push_value(value(&names[position])))?;
            }
            Value::List(list) if list.len() <= names.len() => {
                self.columns.push(|position, column| {
                    column.push_value(list.get(position).unwrap_or(&Value::Null))
                })?;
            }
            Value::List(list) => {
                return Err(format!(
                    "a row has {} values, for {} columns",
                    list.len(),
                    names.len()
                ));
            }
            _ => {
                return Err(format!(
                    "emit takes a table, as in emit({{{} = …}})",
                    names.first().map_or("", |it| it)
                ));
            }
        }
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + bytes);
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(Vec<ArrayRef>, usize), ArrowError> {
        (self.rows, self.bytes) = (0, 0);
        self.columns.finish()
    }
}
