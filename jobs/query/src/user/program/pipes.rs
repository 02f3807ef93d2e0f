//! Rows as a program reads and writes them: JSON lines, or an Arrow stream.

use std::collections::BTreeMap;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch, make_array},
    buffer::Buffer,
    compute::{CastOptions, cast_with_options},
    datatypes::{DataType, FieldRef, Float32Type, Float64Type, SchemaRef},
    ipc::{reader::StreamDecoder, writer::StreamWriter},
};
use dunlin_dag::text::{Line, Lines};

use crate::{
    Encoder, Error, Format,
    cell::{Spelling, type_name},
    error::{excerpt, no_such, position_of},
    extract::{
        Wanted,
        text::{Decoder, Framer, Grammar, JsonRows, NewKeys},
    },
};

/// A program that writes row by row would otherwise make a batch of each.
const BATCH_BYTES: usize = 256 << 10;
const MAX_ARROW_BATCH_BYTES: usize = 1 << 30;

pub enum RowWriter {
    Json(Encoder),
    Arrow(Box<StreamWriter<Vec<u8>>>),
}

/// Arrow would write binary as hex and those floats as null, and they would come back changed.
fn is_beyond_json(values: &ArrayRef) -> bool {
    match values.data_type() {
        DataType::Float32 => {
            values.as_primitive::<Float32Type>().iter().flatten().any(|it| !it.is_finite())
        }
        DataType::Float64 => {
            values.as_primitive::<Float64Type>().iter().flatten().any(|it| !it.is_finite())
        }
        other if other.is_binary() => values.null_count() < values.len(),
        _ => values
            .to_data()
            .child_data()
            .iter()
            .any(|child| is_beyond_json(&make_array(child.clone()))),
    }
}

impl RowWriter {
    pub fn new(speaks_arrow: bool, schema: SchemaRef) -> Result<Self, Error> {
        Ok(match speaks_arrow {
            true => Self::Arrow(StreamWriter::try_new(Vec::new(), &schema)?.into()),
            false => Self::Json(Encoder::new(Format::Json, schema)?),
        })
    }

    /// `None` ends the rows.
    pub fn write(&mut self, batch: Option<&RecordBatch>) -> Result<Vec<u8>, Error> {
        match self {
            Self::Json(encoder) => batch.map_or(Ok(Vec::new()), |batch| {
                let mut columns = batch.schema_ref().fields().iter().zip(batch.columns());
                match columns.find(|(_, column)| is_beyond_json(column)) {
                    None => encoder.write(batch),
                    Some((field, _)) => Err(Error::Failed(format!(
                        "`{}` has binary, NaN or an infinity, which JSON cannot carry: give the program (format = 'arrow')",
                        field.name()
                    ))),
                }
            }),
            Self::Arrow(writer) => {
                match batch {
                    Some(batch) => writer.write(batch)?,
                    None => writer.finish()?,
                }
                Ok(std::mem::take(writer.get_mut()))
            }
        }
    }
}

enum Parser {
    Json(Lines<Framer>, JsonRows),
    Arrow(StreamDecoder),
}

pub struct RowReader {
    parser: Parser,
    schema: SchemaRef,
    /// Since the last batch.
    bytes: usize,
    /// By column, once there have been rows.
    has_values: BTreeMap<String, bool>,
}

impl RowReader {
    pub fn new(speaks_arrow: bool, schema: SchemaRef) -> Self {
        let wanted = |field: &FieldRef| Wanted {
            field: (**field).clone(),
            position: 0,
            spelling: Spelling::default(),
        };
        let parser = match speaks_arrow {
            true => Parser::Arrow(StreamDecoder::new()),
            false => Parser::Json(
                Lines::new(0..u64::MAX, false, Framer::new(Grammar::Lines, b'\n')),
                JsonRows::new(
                    &schema.fields().iter().map(wanted).collect::<Vec<_>>(),
                    NewKeys::Ignore,
                    false,
                ),
            ),
        };
        Self { parser, schema, bytes: 0, has_values: BTreeMap::new() }
    }

    /// The columns that were NULL in every row, as a misspelled key leaves them.
    pub fn unfilled(&self) -> impl Iterator<Item = &String> {
        self.has_values.iter().filter(|(_, has_values)| !**has_values).map(|(name, _)| name)
    }

    /// No bytes mean that the program has ended.
    pub fn read(&mut self, bytes: Vec<u8>) -> Result<Vec<RecordBatch>, Error> {
        let (has_ended, mut batches) = (bytes.is_empty(), Vec::new());
        self.bytes += bytes.len();
        match &mut self.parser {
            Parser::Json(lines, rows) => {
                let mut pushed = Ok(());
                let each = |_, line: Line| {
                    let push = |()| match std::str::from_utf8(
                        line.ok_or("a line is longer than 1 MiB")?,
                    ) {
                        Ok(line) if line.trim().is_empty() => Ok(()),
                        Ok(line) => {
                            rows.push(line).map_err(|cause| format!("{cause}: {}", excerpt(line)))
                        }
                        Err(_) => Err("a line is not UTF-8".to_owned()),
                    };
                    pushed = pushed.clone().and_then(push);
                };
                if has_ended {
                    lines.finish(each)
                } else {
                    lines.feed(&bytes, each)
                }
                pushed?;
                if has_ended || self.bytes >= BATCH_BYTES {
                    let decoded = rows.finish()?;
                    decoded.refused.into_iter().try_for_each(|(_, cause)| Err(cause))?;
                    batches.push(RecordBatch::try_new(self.schema.clone(), decoded.arrays)?);
                }
            }
            Parser::Arrow(_) if self.bytes > MAX_ARROW_BATCH_BYTES => {
                return Err(Error::Failed("a batch is larger than 1 GiB".into()));
            }
            Parser::Arrow(decoder) if has_ended => decoder.finish()?,
            Parser::Arrow(decoder) => {
                let mut rest = Buffer::from_vec(bytes);
                while let Some(batch) = decoder.decode(&mut rest)? {
                    batches.push(conform(&batch, &self.schema)?);
                }
            }
        }
        for batch in &batches {
            self.bytes = 0;
            for (field, column) in
                self.schema.fields().iter().zip(batch.columns()).filter(|(_, it)| !it.is_empty())
            {
                *self.has_values.entry(field.name().clone()).or_default() |=
                    column.null_count() < column.len();
            }
        }
        Ok(batches)
    }
}

fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, Error> {
    let names = || batch.schema_ref().fields().iter().map(|it| it.name().as_str());
    let column = |field: &FieldRef| {
        let position = position_of(field.name(), names())
            .ok_or_else(|| no_such("column", field.name(), names()))?;
        let (column, wanted) = (batch.column(position), field.data_type());
        if column.data_type().is_floating() && wanted.is_integer() {
            return Err(format!(
                "`{}` has fractions, and PRODUCE names a whole number",
                field.name()
            )
            .into());
        } else if column.data_type().is_numeric()
            && (wanted.is_temporal() || *wanted == DataType::Boolean)
        {
            return Err(format!(
                "`{}` is a number, and PRODUCE names a {}",
                field.name(),
                type_name(wanted)
            )
            .into());
        }
        Ok(cast_with_options(column, wanted, &CastOptions { safe: false, ..Default::default() })?)
    };
    Ok(RecordBatch::try_new(
        schema.clone(),
        schema.fields().iter().map(column).collect::<Result<_, Error>>()?,
    )?)
}
