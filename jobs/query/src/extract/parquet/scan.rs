//! Reading one vertex's row groups of one file.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use arrow::array::{RecordBatch, RecordBatchOptions};
use bytes::Bytes;
use datafusion::parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask, arrow_reader::ArrowReaderOptions,
        async_reader::AsyncFileReader,
    },
    errors::{ParquetError, Result},
    file::metadata::ParquetMetaData,
};
use dunlin_dag::Context;
use dunlin_placement::{FilePath, Piece};
use futures::{
    FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream,
};
use serde::{Deserialize, Serialize};

use super::Footer;
use crate::Error;

const READS_AT_ONCE: usize = 8;
/// Columns that lie closer than this are read together: a block is verified and inflated whole.
const READ_ACROSS_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scan {
    pub path: FilePath,
    pub footer: Footer,
    pub projection: Vec<usize>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RowGroups {
    pub numbers: Vec<usize>,
    /// Those that they lie in, by offset.
    pub pieces: BTreeMap<u64, Piece>,
}

impl Scan {
    pub fn batches(
        self,
        RowGroups { numbers, pieces }: RowGroups,
        batch_rows: usize,
        context: Arc<Context>,
    ) -> impl Stream<Item = Result<RecordBatch, Error>> + Send {
        let open = async move {
            let metadata = self.footer.read(context.files()).await?;
            let (schema, mut in_file_order) =
                (Arc::new(metadata.schema().project(&self.projection)?), self.projection.clone());
            in_file_order.sort_unstable();
            in_file_order.dedup();
            let mask =
                ProjectionMask::roots(metadata.parquet_schema(), in_file_order.iter().copied());
            let reader = Reader { context, pieces, metadata: metadata.metadata().clone() };
            let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(reader, metadata);
            let batches = builder
                .with_projection(mask)
                .with_row_groups(numbers)
                .with_batch_size(batch_rows)
                .build()?;
            Ok(batches.map(move |batch| {
                let batch = batch.map_err(|error| {
                    Error::Failed(format!("cannot read {}: {error}", self.path))
                })?;
                let column = |wanted| {
                    batch.column(in_file_order.partition_point(|read| read < wanted)).clone()
                };
                let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
                Ok(RecordBatch::try_new_with_options(
                    schema.clone(),
                    self.projection.iter().map(column).collect(),
                    &options,
                )?)
            }))
        };
        open.try_flatten_stream()
    }
}

struct Reader {
    context: Arc<Context>,
    pieces: BTreeMap<u64, Piece>,
    metadata: Arc<ParquetMetaData>,
}

impl Reader {
    fn read(&self, range: Range<u64>) -> BoxFuture<'static, Result<Bytes>> {
        let pieces =
            self.pieces.range(..range.end).map(|(offset, piece)| (*offset, *piece)).collect();
        let chunks = self.context.read_stored(pieces, range.clone()).try_collect::<Vec<_>>();
        let joined = chunks.map(move |chunks| {
            let mut chunks = chunks.map_err(|error| ParquetError::External(error.into()))?;
            let bytes = if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() };
            let is_whole = bytes.len() as u64 == range.end - range.start;
            is_whole
                .then_some(bytes)
                .ok_or_else(|| ParquetError::EOF("a column lies outside its row group".into()))
        });
        joined.boxed()
    }
}

impl AsyncFileReader for Reader {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.read(range)
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        let is_near =
            |a: &Range<u64>, b: &Range<u64>| (a.end..a.end + READ_ACROSS_BYTES).contains(&b.start);
        let read_run = |run: &[Range<u64>]| {
            let (start, run) = (run[0].start, run.to_vec());
            let within = move |range: Range<u64>| {
                (range.start - start) as usize..(range.end - start) as usize
            };
            let whole = self.read(start..run[run.len() - 1].end);
            whole
                .map_ok(move |bytes| {
                    run.into_iter().map(|range| bytes.slice(within(range))).collect::<Vec<_>>()
                })
                .boxed()
        };
        let reads: Vec<_> = ranges.chunk_by(is_near).map(read_run).collect();
        stream::iter(reads).buffered(READS_AT_ONCE).try_concat().boxed()
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        ready(Ok(self.metadata.clone())).boxed()
    }
}
