//! What one vertex reads of one file, and how that becomes rows of its table.

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions},
    compute::{CastOptions, cast, max, min},
    datatypes::{DataType, Field, Int64Type, SchemaRef},
};
use bytes::Bytes;
use datafusion::common::{ScalarValue, nested_struct::cast_column};
use dunlin_gossip::NodeId;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{
    FileName,
    arrow_ipc::Batches,
    findings::Zone,
    parquet::{Pace, RowGroups},
    text::{Decoded, Span, Text},
};
use crate::{
    Error, Table, cell::Spelling, error::excerpt, frame::Merged, host::Host, ipc, outside::Site,
};

/// Numbers the paths and globs that a script reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TableId(pub usize);

/// What all the vertices that read a table are told.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scan {
    pub table: TableId,
    /// As the script has it.
    pub name: String,
    /// The schema of the columns that are decoded. These are all, where a bad value would drop its
    /// line: which lines count must not depend on the query.
    pub decoded: Bytes,
    /// Of those, the ones that the query wants, and the ones whose bounds are to be noted.
    pub picks: Vec<usize>,
    pub zoned: Vec<usize>,
    /// Whether the query asks for every column there is, and would miss one that turns up late.
    pub wants_all: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Part {
    pub path: FileName,
    pub site: Site,
    /// For each decoded column.
    pub supplies: Vec<Supply>,
    pub stretch: Stretch,
}

/// Where one file's rows get a column of their table from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Supply {
    Own(Own),
    /// From the file's path, or NULL for a column that only other files have.
    Constant(Option<String>),
}

/// A column as its file knows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Own {
    pub name: String,
    pub position: usize,
    pub spelling: Spelling,
}

/// An [`Own`] as a decoder is given it, with the type that its table wants.
pub struct Wanted {
    pub field: Field,
    pub position: usize,
    pub spelling: Spelling,
}

/// Which part of a file is read, in the terms of its format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Stretch {
    Text(Text, Span),
    Parquet(RowGroups),
    Arrow(Batches),
    Merged(Merged),
    /// For [`crate::stream::Streams::read`].
    Stream(Bytes),
}

/// Work that is best done on one of some nodes.
#[derive(Clone)]
pub struct Portion<T> {
    pub holders: Vec<NodeId>,
    pub bytes: u64,
    pub work: T,
}

impl<T> Portion<T> {
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Portion<U> {
        Portion { holders: self.holders, bytes: self.bytes, work: change(self.work) }
    }
}

type BatchStream = BoxStream<'static, Result<RecordBatch, Error>>;

impl Scan {
    /// Of a table whose every part has all its columns, in their order.
    pub fn of_table(table: &Table, projection: &[usize]) -> Result<(Self, Vec<Supply>), Error> {
        let mut decoded = projection.to_vec();
        decoded.sort_unstable();
        decoded.dedup();
        let own = |&position: &usize| {
            let name = table.schema.field(position).name().clone();
            Supply::Own(Own { name, position, spelling: Default::default() })
        };
        let scan = Self {
            table: TableId::default(),
            name: table.name.clone(),
            decoded: ipc::encode_schema(&table.schema.project(&decoded)?)?,
            picks: projection
                .iter()
                .map(|column| decoded.partition_point(|it| it < column))
                .collect(),
            zoned: Vec::new(),
            wants_all: false,
        };
        Ok((scan, decoded.iter().map(own).collect()))
    }

    pub fn batches(
        self,
        parts: Vec<Part>,
        batch_rows: usize,
        host: Arc<Host>,
    ) -> Result<BatchStream, Error> {
        let (schema, picks) = (ipc::decode_schema(&self.decoded)?, self.picks.clone());
        let read = move |part: Part| self.read(part, schema.clone(), batch_rows, &host);
        let batches = stream::iter(parts).map(read).try_flatten();
        Ok(batches.map(move |batch| Ok(batch?.project(&picks)?)).boxed())
    }

    fn read(
        &self,
        part: Part,
        schema: SchemaRef,
        batch_rows: usize,
        host: &Arc<Host>,
    ) -> Result<BatchStream, Error> {
        let Part { path, site, supplies, stretch } = part;
        let wanted = |(supply, field): (&Supply, &Arc<Field>)| match supply {
            Supply::Own(Own { name, position, spelling }) => {
                let field = Field::new(name, field.data_type().clone(), true);
                Some(Wanted { field, position: *position, spelling: *spelling })
            }
            Supply::Constant(_) => None,
        };
        let wanted: Vec<_> = supplies.iter().zip(schema.fields()).filter_map(wanted).collect();
        let (positions, reader) =
            (wanted.iter().map(|it| it.position).collect(), host.reader(&path, &site));
        let subject = format!("cannot read {path}");
        let about = move |error: Error| error.about(&subject);
        let (decoded, range) = match stretch {
            Stretch::Text(text, span) => {
                let range = (!span.is_front || !span.is_last).then(|| span.split.range());
                (text.batches(self, &path, reader, span, &wanted, host)?, range)
            }
            Stretch::Parquet(groups) => (
                groups
                    .batches(positions, batch_rows, reader, Pace::Exact)
                    .map_err(about.clone())
                    .boxed(),
                None,
            ),
            Stretch::Merged(merged) => {
                (merged.batches(positions, batch_rows, reader).map_err(about.clone()).boxed(), None)
            }
            Stretch::Stream(portion) => {
                let streams = host
                    .facilities
                    .streams
                    .ok_or_else(|| "this node reads no streams".to_owned())?;
                let rows = streams.read(portion, positions, reader).map_err(about.clone());
                (rows.map_ok(|it| (it.columns().to_vec(), it.num_rows()).into()).boxed(), None)
            }
            Stretch::Arrow(batches) => {
                (batches.batches(positions, reader).map_err(about.clone()).boxed(), None)
            }
        };
        let batches =
            decoded.map(move |it| conform(it?, &supplies, &schema).map_err(&about)).boxed();
        Ok(match range.filter(|_| !self.zoned.is_empty()) {
            Some(range) => self.noting_bounds(batches, path, range, host.clone()),
            None => batches,
        })
    }

    /// A zone is noted only once all its rows have been seen.
    fn noting_bounds(
        &self,
        batches: BatchStream,
        path: FileName,
        range: Range<u64>,
        host: Arc<Host>,
    ) -> BatchStream {
        let (table, zoned) = (self.table, self.zoned.clone());
        let start = (batches, Zone { range, bounds: Default::default() }, zoned, path, host);
        let noting = stream::try_unfold(
            start,
            move |(mut batches, mut zone, zoned, path, host)| async move {
                let Some(batch) = batches.try_next().await? else {
                    host.findings.lock().zones.push((table, path, zone));
                    return Ok(None);
                };
                for &column in &zoned {
                    let numbers = cast(batch.column(column), &DataType::Int64)?;
                    let numbers = numbers.as_primitive::<Int64Type>();
                    if let Some(bounds) = min(numbers).zip(max(numbers)) {
                        let all = zone
                            .bounds
                            .entry(batch.schema_ref().field(column).name().clone())
                            .or_insert(bounds);
                        *all = (all.0.min(bounds.0), all.1.max(bounds.1));
                    }
                }
                Ok(Some((batch, (batches, zone, zoned, path, host))))
            },
        );
        noting.boxed()
    }
}

fn conform(
    decoded: Decoded,
    supplies: &[Supply],
    schema: &SchemaRef,
) -> Result<RecordBatch, Error> {
    let (mut own, strictly) =
        (decoded.arrays.into_iter(), CastOptions { safe: false, ..Default::default() });
    let column = |(supply, field): (&Supply, &Arc<Field>)| -> Result<ArrayRef, Error> {
        let array = match supply {
            Supply::Own(_) => {
                own.next().ok_or_else(|| Error::Failed("a column is missing".into()))?
            }
            Supply::Constant(None) => arrow::array::new_null_array(field.data_type(), decoded.rows),
            Supply::Constant(Some(text)) => {
                ScalarValue::try_from_string(text.clone(), field.data_type())?
                    .to_array_of_size(decoded.rows)?
            }
        };
        if array.data_type() == field.data_type() {
            return Ok(array);
        }
        let misfit =
            |error| Error::from(error).about(format_args!("in column `{}`", excerpt(field.name())));
        let column = cast_column(&array, field.data_type(), &strictly).map_err(misfit)?;
        let may_round = array.data_type().is_integer() && field.data_type().is_floating();
        if may_round && *cast(&column, array.data_type())? != *array {
            let name = excerpt(field.name());
            return Err(format!("`{name}` has a whole number that a double would round: EXTRACT can name another type").into());
        }
        Ok(column)
    };
    let columns = supplies.iter().zip(schema.fields()).map(column).collect::<Result<_, _>>()?;
    let options = RecordBatchOptions::new().with_row_count(Some(decoded.rows));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?)
}
