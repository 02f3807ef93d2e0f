//! Rows as books hold them.
//!
//! ```text
//! row = the position of the event that wrote it:u64be, layout:u8, cells
//! ```
//!
//! Cells are those of mutable dataframes. The layout counts the schemas that its table has had. A row
//! that has only been written again has the top bit of that position set, and ends with its first one.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayData, ArrayRef, RecordBatch, make_array, new_null_array},
    compute::{CastOptions, cast_with_options, interleave},
    datatypes::{DataType, Field, Schema, SchemaRef},
};
use bytes::Bytes;
use datafusion::common::float_semantics::normalize_floats;
use dunlin_query::stream::{Definition, batch_of, cells, decode_schema, storable};
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    book::{Position, garbled},
};

const FRONT_BYTES: usize = 9;
const RESTATED: u64 = 1 << 63;
pub const MAX_ROW_BYTES: usize = 1 << 20;

pub fn front(born: Position, layout: u8) -> [u8; FRONT_BYTES] {
    let mut front = [layout; FRONT_BYTES];
    front[..8].copy_from_slice(&born.0.to_be_bytes());
    front
}

/// The same row, as the event at `position` writes it again.
pub fn restated(row: &[u8], position: Position) -> Vec<u8> {
    let (cells, layout) = content(row);
    [&front(Position(position.0 | RESTATED), layout), cells, &pushed_at(row).0.to_be_bytes()]
        .concat()
}

fn first_word(row: &[u8]) -> u64 {
    row.first_chunk().map_or(0, |it| u64::from_be_bytes(*it))
}

pub fn born(row: &[u8]) -> Position {
    Position(first_word(row) & !RESTATED)
}

/// Where it was first written.
pub fn pushed_at(row: &[u8]) -> Position {
    let first = row.last_chunk().filter(|_| first_word(row) & RESTATED != 0);
    first.map_or(born(row), |it| Position(u64::from_be_bytes(*it)))
}

/// Its cells and their layout.
pub fn content(row: &[u8]) -> (&[u8], u8) {
    let end = row.len() - if first_word(row) & RESTATED == 0 { 0 } else { size_of::<u64>() };
    (row.get(FRONT_BYTES..end).unwrap_or_default(), row.get(FRONT_BYTES - 1).copied().unwrap_or(0))
}

/// The type of the cells that hold values of `data_type`. Between stages that may be an interval.
pub fn cell_type(data_type: &DataType) -> Result<DataType> {
    let stored =
        if data_type.is_primitive() { Some(data_type.clone()) } else { storable(data_type) };
    Ok(stored.ok_or_else(|| format!("a value of type {data_type} cannot be kept"))?)
}

pub fn converted(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    Ok(match to {
        _ if values.data_type() == to => values.clone(),
        DataType::Null => new_null_array(to, values.len()),
        _ => cast_with_options(values, to, &CastOptions { safe: false, ..Default::default() })?,
    })
}

/// Some columns, ready to be written by row.
pub struct Columns(pub Vec<ArrayData>);

impl Columns {
    pub fn of<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> Result<Self> {
        let stored = |it: &ArrayRef| Ok(converted(it, &cell_type(it.data_type())?)?.to_data());
        Ok(Self(columns.into_iter().map(stored).collect::<Result<_>>()?))
    }

    /// In these, 0 and −0 are one value, as in DataFusion's keys.
    pub fn of_keys(columns: &[ArrayRef]) -> Result<Self> {
        Self::of(&Vec::from_iter(columns.iter().map(normalize_floats)))
    }

    pub fn write(&self, row: usize, to: &mut Vec<u8>) {
        self.0.iter().for_each(|column| cells::write(column, row, to));
    }

    pub fn cells(&self, row: usize) -> Bytes {
        let mut cells = Vec::new();
        self.write(row, &mut cells);
        cells.into()
    }

    pub fn has_null(&self, row: usize) -> bool {
        self.0.iter().any(|it| it.is_null(row))
    }
}

/// The columns of `rows`, which are cells. A row from before a column was added has its default.
pub fn decode<'a>(
    types: &[DataType],
    defaults: &[Bytes],
    rows: impl Iterator<Item = &'a [u8]>,
) -> Result<Vec<ArrayRef>> {
    let readers = types.iter().map(|it| Ok(cells::Reader::new(&cell_type(it)?)));
    let mut readers = readers.collect::<Result<Vec<_>>>()?;
    for mut rest in rows {
        for (column, reader) in readers.iter_mut().enumerate() {
            let taken = match defaults.get(column).filter(|_| rest.is_empty()) {
                Some(default) => reader.take(&mut &default[..]),
                None => reader.take(&mut rest),
            };
            taken.ok_or_else(garbled)?;
        }
    }
    readers
        .into_iter()
        .zip(types)
        .map(|(it, to)| converted(&make_array(it.finish()?), to))
        .collect()
}

pub fn types_of(schema: &Schema) -> Vec<DataType> {
    schema.fields().iter().map(|it| it.data_type().clone()).collect()
}

pub fn schema_of(types: impl IntoIterator<Item = DataType>) -> Schema {
    Schema::new(Vec::from_iter(types.into_iter().map(|it| Field::new("", it, true))))
}

/// What it takes to read the rows of one table.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layouts {
    /// The last is the current one.
    schemas: Vec<Bytes>,
    defaults: Vec<Bytes>,
}

/// Reads some columns of a book's rows.
pub struct Decoder {
    wanted: SchemaRef,
    /// For each layout, its types as far as any is wanted, and where it has each wanted column.
    layouts: Vec<(Vec<DataType>, Vec<Option<usize>>)>,
    defaults: Vec<Bytes>,
}

impl Layouts {
    pub fn of(table: &Definition) -> Self {
        let former = table.query().into_iter().flat_map(|it| &it.former_schemas);
        let defaults = table.mutable().map(|it| it.defaults.clone()).unwrap_or_default();
        Self { schemas: former.chain([&table.schema]).cloned().collect(), defaults }
    }

    pub fn current(&self) -> u8 {
        (self.schemas.len() - 1) as u8
    }

    pub fn schema(&self) -> Result<SchemaRef> {
        Ok(decode_schema(self.schemas.last().ok_or_else(garbled)?)?)
    }

    /// A column is NULL in rows whose layout has none of its name and type.
    pub fn decoder(&self, wanted: SchemaRef) -> Result<Decoder> {
        let layout = |schema: &Bytes| {
            let schema = decode_schema(schema)?;
            let place = |wanted: &Arc<Field>| {
                let (place, field) = schema.column_with_name(wanted.name())?;
                (field.data_type() == wanted.data_type()).then_some(place)
            };
            let (places, mut types) =
                (Vec::from_iter(wanted.fields().iter().map(place)), types_of(&schema));
            types.truncate(places.iter().flatten().max().map_or(0, |last| last + 1));
            Ok((types, places))
        };
        let layouts = self.schemas.iter().map(layout).collect::<Result<_>>()?;
        Ok(Decoder { wanted, layouts, defaults: self.defaults.clone() })
    }
}

impl Decoder {
    /// For the rows of a stage, which have just these columns.
    pub fn exactly(wanted: SchemaRef) -> Self {
        let layouts = vec![(types_of(&wanted), (0..wanted.fields().len()).map(Some).collect())];
        Self { wanted, layouts, defaults: Vec::new() }
    }

    pub fn knows(&self, row: &[u8]) -> bool {
        usize::from(content(row).1) < self.layouts.len()
    }

    fn decode_alike(&self, rows: &[&[u8]]) -> Result<Vec<ArrayRef>> {
        let layout = self.layouts.get(rows.first().map_or(0, |it| content(it).1.into()));
        let (types, places) =
            layout.ok_or_else(|| "its columns have just been changed".to_owned())?;
        let stored = decode(types, &self.defaults, rows.iter().map(|it| content(it).0))?;
        let column = |(place, field): (&Option<usize>, &Arc<Field>)| {
            place.map_or_else(
                || new_null_array(field.data_type(), rows.len()),
                |it| stored[it].clone(),
            )
        };
        Ok(places.iter().zip(self.wanted.fields()).map(column).collect())
    }

    pub fn decode(&self, rows: &[&[u8]]) -> Result<RecordBatch> {
        if rows.iter().all(|it| content(it).1 == content(rows[0]).1) {
            return Ok(batch_of(self.decode_alike(rows)?, rows.len())?);
        }
        let (mut alike, mut picks) = (vec![Vec::new(); 256], Vec::new());
        for row in rows {
            let layout = usize::from(content(row).1);
            picks.push((layout, alike[layout].len()));
            alike[layout].push(*row);
        }
        alike.truncate(picks.iter().map(|(layout, _)| layout + 1).max().unwrap_or(0));
        let decoded = alike.iter().map(|it| self.decode_alike(it)).collect::<Result<Vec<_>>>()?;
        let column = |column: usize| {
            interleave(&Vec::from_iter(decoded.iter().map(|it| &*it[column])), &picks)
        };
        Ok(batch_of(
            (0..self.wanted.fields().len()).map(column).collect::<Result<_, _>>()?,
            rows.len(),
        )?)
    }
}
