//! The catalog as tables that scripts can read.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, Int64Array, RecordBatch, StringArray},
    datatypes::{DataType, Field, Schema},
};
use dunlin_placement::Grant;

use super::{Catalog, Held, Kind, Table, triples};
use crate::{Error, cell::type_name};

/// Where drivers are told that tables lie. A name may be qualified so.
pub const CATALOG: &str = "dunlin";
pub const SCHEMA: &str = "public";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum View {
    Triples,
    Schemata,
    Tables,
    Columns,
    KeyColumns,
    /// How the streams or the continuous queries are doing.
    Running(Kind),
}

/// A column whose name ends in `position` holds numbers.
fn batch(names: &str, rows: Vec<Vec<String>>) -> Result<RecordBatch, Error> {
    let column = |(position, name): (usize, &str)| -> (Field, ArrayRef) {
        let texts = rows.iter().map(|row| row[position].as_str());
        match name.ends_with("position") {
            true => (
                Field::new(name, DataType::Int64, true),
                Arc::new(Int64Array::from_iter(texts.map(|it| it.parse().ok()))),
            ),
            false => (
                Field::new(name, DataType::Utf8, true),
                Arc::new(StringArray::from_iter_values(texts)),
            ),
        }
    };
    let (fields, columns): (Vec<_>, _) = names.split(' ').enumerate().map(column).unzip();
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}

impl View {
    pub const ALL: [(&str, Self); 7] = [
        ("catalog.streams", Self::Running(Kind::Stream)),
        ("catalog.queries", Self::Running(Kind::Query)),
        ("catalog.triples", Self::Triples),
        ("information_schema.schemata", Self::Schemata),
        ("information_schema.tables", Self::Tables),
        ("information_schema.columns", Self::Columns),
        ("information_schema.key_column_usage", Self::KeyColumns),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|(it, _)| it.eq_ignore_ascii_case(name)).map(|(_, view)| view)
    }

    fn columns(self) -> &'static str {
        match self {
            Self::Triples => "relation object1 object2",
            Self::Schemata => "catalog_name schema_name",
            Self::Tables => "table_catalog table_schema table_name table_type table_kind table_id",
            Self::Columns => {
                "table_catalog table_schema table_name column_name ordinal_position data_type is_nullable"
            }
            _ => "table_catalog table_schema table_name column_name ordinal_position",
        }
    }

    fn rows_of(self, table: &Table) -> Vec<Vec<String>> {
        let row = |own: &[&str]| {
            [CATALOG, SCHEMA, &table.name].iter().chain(own).map(|it| it.to_string()).collect()
        };
        let column = |(field, position): (&Arc<Field>, usize)| {
            let is_nullable = if field.is_nullable() { "YES" } else { "NO" };
            row(&[field.name(), &position.to_string(), &type_name(field.data_type()), is_nullable])
        };
        match self {
            Self::Columns => table.schema.fields().iter().zip(1..).map(column).collect(),
            Self::KeyColumns => {
                let key = table.primary_key().into_iter().zip(1..);
                key.map(|(name, position): (_, usize)| row(&[&name, &position.to_string()]))
                    .collect()
            }
            _ => vec![row(&["BASE TABLE", table.kind().name(), &table.id.to_string()])],
        }
    }

    pub async fn read(self, catalog: &Catalog, grant: &Grant) -> Result<Held, Error> {
        let rows = match self {
            Self::Running(kind) => {
                let mut tables = catalog.list(grant).await?;
                tables.retain(|it| it.kind() == kind);
                let rows = catalog.streams.report(catalog, kind, &tables).await?;
                return Ok(Held::of(rows));
            }
            Self::Triples => {
                triples::all(catalog, grant).await?.into_iter().map(Vec::from).collect()
            }
            Self::Schemata => vec![vec![CATALOG.into(), SCHEMA.into()]],
            _ => catalog.list(grant).await?.iter().flat_map(|table| self.rows_of(table)).collect(),
        };
        batch(self.columns(), rows).map(Held::of)
    }
}
