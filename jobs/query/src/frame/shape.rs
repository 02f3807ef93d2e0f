//! A dataframe's rows, between Arrow's batches and the log's bytes.

use arrow::{
    array::{Array, ArrayData, ArrayRef, RecordBatch, make_array},
    datatypes::{DataType, Field, SchemaRef},
    util::display::array_value_to_string,
};
use bytes::Bytes;

use super::{Key, Mutable, cells, conform};
use crate::{Error, error::excerpt};

const MAX_KEY_BYTES: usize = 1 << 10;
const MAX_ROW_BYTES: usize = 1 << 20;

#[derive(Debug, Clone)]
pub struct Shape {
    pub schema: SchemaRef,
    pub key: Vec<usize>,
    defaults: Vec<Bytes>,
}

/// Some columns, ready to be read by row.
pub struct Cells(Vec<ArrayData>);

impl Cells {
    pub fn of<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>) -> Self {
        Self(columns.into_iter().map(Array::to_data).collect())
    }

    /// In `buffer`, which it clears first.
    pub fn row<'a>(&self, row: usize, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        buffer.clear();
        self.0.iter().for_each(|column| cells::write(column, row, buffer));
        buffer
    }

    fn all(&self) -> impl Iterator<Item = Bytes> {
        let (rows, mut buffer) = (self.0.first().map_or(0, ArrayData::len), Vec::new());
        (0..rows).map(move |row| Bytes::copy_from_slice(self.row(row, &mut buffer)))
    }

    /// Where `key` is or would be among sorted keys, from `first` on. It gallops, since the keys
    /// that are looked for one after the other lie close together.
    pub fn find(&self, key: &[u8], first: usize, buffer: &mut Vec<u8>) -> Result<usize, usize> {
        // The usual key is compared as a number, which takes a tenth of the time.
        if let ([column], Some(number)) = (&self.0[..], cells::as_long(key))
            && *column.data_type() == DataType::Int64
        {
            let found = column.buffer::<i64>(0)[first..column.len()].binary_search(&number);
            return found.map(|row| first + row).map_err(|row| first + row);
        }
        let (mut low, mut high, mut stride) = (first, self.0[0].len(), 32);
        while low < high {
            let probe = (low + stride).min(low + (high - low) / 2);
            match self.row(probe, buffer).cmp(key) {
                std::cmp::Ordering::Less => (low, stride) = (probe + 1, stride * 2),
                std::cmp::Ordering::Equal => return Ok(probe),
                std::cmp::Ordering::Greater => high = probe,
            }
        }
        Err(low)
    }
}

fn garbled() -> Error {
    dunlin_placement::Error::Damaged("a row does not have its dataframe's types".into()).into()
}

impl Shape {
    pub fn new(schema: SchemaRef, mutable: &Mutable) -> Self {
        Self { schema, key: mutable.key.clone(), defaults: mutable.defaults.clone() }
    }

    /// For [`Mutable::defaults`]. `value` is an array of one.
    pub fn default_of(column: &Field, value: Option<&ArrayRef>) -> Result<Bytes, Error> {
        let Some(value) = value else { return Ok(Bytes::from_static(&[cells::NULL])) };
        Ok(Cells::of([&conform(value, column)?]).all().next().unwrap_or_default())
    }

    pub fn default(&self, column: usize, rows: usize) -> Result<ArrayRef, Error> {
        let mut reader = cells::Reader::new(self.schema.field(column).data_type());
        (0..rows)
            .try_for_each(|_| reader.take(&mut &self.defaults[column][..]))
            .ok_or_else(garbled)?;
        Ok(make_array(reader.finish()?))
    }

    pub fn key_fields(&self) -> impl Iterator<Item = &Field> {
        self.key.iter().map(|column| self.schema.field(*column))
    }

    /// Rows with the `given` values, by their columns' positions, and defaults elsewhere.
    pub fn complete(&self, given: &[(usize, ArrayRef)], rows: usize) -> Result<RecordBatch, Error> {
        let column = |(position, field): (usize, &arrow::datatypes::FieldRef)| {
            let values = given.iter().find(|(it, _)| *it == position).map(|(_, it)| it.clone());
            let values = values.map_or_else(|| self.default(position, rows), Ok)?;
            if self.key.contains(&position) && values.logical_null_count() > 0 {
                return Err(format!("the key `{}` cannot be NULL", field.name()).into());
            }
            conform(&values, field)
        };
        let columns = self.schema.fields().iter().enumerate().map(column);
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_, _>>()?)?)
    }

    pub fn key_cells(&self, rows: &RecordBatch) -> Cells {
        Cells::of(self.key.iter().map(|column| rows.column(*column)))
    }

    /// `columns` are the key's alone, in its order and of its types. One that is too long for any row is cut short.
    pub fn keys_of(&self, columns: &[ArrayRef]) -> Vec<Key> {
        Cells::of(columns).all().map(|key| key.slice(..key.len().min(MAX_KEY_BYTES + 1))).collect()
    }

    /// Each row's key and bytes.
    pub fn encode(&self, rows: &RecordBatch) -> Result<Vec<(Key, Bytes)>, Error> {
        let check = |(key, row): (Key, Bytes)| match (key.len(), row.len()) {
            (..=MAX_KEY_BYTES, ..=MAX_ROW_BYTES) => Ok((key, row)),
            (..=MAX_KEY_BYTES, _) => {
                Err(format!("the row of {} is over 1 MiB", self.describe(&key)))
            }
            _ => Err(format!("the key {} is over 1 KiB", self.describe(&key))),
        };
        let (keys, rows) = (self.key_cells(rows), Cells::of(rows.columns()));
        Ok(keys.all().zip(rows.all()).map(check).collect::<Result<_, _>>()?)
    }

    /// A row from before a column was added ends early, and a newer one has cells to spare.
    pub fn decode<'a>(
        &self,
        rows: impl IntoIterator<Item = &'a Bytes>,
    ) -> Result<RecordBatch, Error> {
        let fields = self.schema.fields().iter();
        let mut readers: Vec<_> = fields.map(|it| cells::Reader::new(it.data_type())).collect();
        for row in rows {
            let mut rest = &row[..];
            for (reader, default) in readers.iter_mut().zip(&self.defaults) {
                let taken = if rest.is_empty() {
                    reader.take(&mut &default[..])
                } else {
                    reader.take(&mut rest)
                };
                taken.ok_or_else(garbled)?;
            }
        }
        let columns = readers.into_iter().map(|reader| reader.finish().map(make_array));
        Ok(RecordBatch::try_new(self.schema.clone(), columns.collect::<Result<_, _>>()?)?)
    }

    /// As in `id = 7`.
    pub fn describe(&self, mut key: &[u8]) -> String {
        let pair = |field: &Field| {
            let mut reader = cells::Reader::new(field.data_type());
            reader.take(&mut key)?;
            let value = array_value_to_string(&make_array(reader.finish().ok()?), 0).ok()?;
            Some(format!("{} = {}", field.name(), excerpt(&value)))
        };
        self.key_fields().map_while(pair).collect::<Vec<_>>().join(", ")
    }
}
