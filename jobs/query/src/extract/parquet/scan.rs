//! Reading one vertex's row groups of one file.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use bytes::Bytes;
use datafusion::parquet::{
    arrow::{
        ParquetRecordBatchStreamBuilder, ProjectionMask, arrow_reader::ArrowReaderOptions,
        async_reader::AsyncFileReader,
    },
    errors::{ParquetError, Result},
    file::metadata::ParquetMetaData,
};
use dunlin_placement::Piece;
use futures::{
    FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    future::{BoxFuture, ready},
    stream,
};
use serde::{Deserialize, Serialize};

use super::{Footer, shares::stored_range};
use crate::{
    Error,
    extract::{Reader, text::Decoded},
};

const READS_AT_ONCE: usize = 8;
const READ_AHEAD_BYTES: u64 = 1 << 20;
/// Columns that lie closer than this are read together: a block is verified and inflated whole.
const READ_ACROSS_BYTES: u64 = 64 << 10;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RowGroups {
    pub footer: Footer,
    pub numbers: Vec<usize>,
    /// Those that they lie in, by offset.
    pub pieces: BTreeMap<u64, Piece>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// Only the columns that are wanted.
    Exact,
    /// For row groups that are smaller than a block, which would otherwise be read for each of them.
    Ahead,
}

impl RowGroups {
    /// `projection` holds positions among the file's columns.
    pub fn batches(
        self,
        projection: Vec<usize>,
        batch_rows: usize,
        file: Reader,
        pace: Pace,
    ) -> impl Stream<Item = Result<Decoded, Error>> + Send {
        let open = async move {
            let metadata = self.footer.read(&file).await?;
            let mut in_file_order = projection.clone();
            in_file_order.sort_unstable();
            in_file_order.dedup();
            let mask =
                ProjectionMask::roots(metadata.parquet_schema(), in_file_order.iter().copied());
            let (groups, mut runs) = (metadata.metadata().row_groups(), Vec::new());
            for run in self.numbers.chunk_by(|a, b| a + 1 == *b).filter(|_| pace == Pace::Ahead) {
                let ends =
                    [run[0], run[run.len() - 1]].map(|it| groups.get(it).and_then(stored_range));
                runs.extend(
                    ends[0]
                        .as_ref()
                        .zip(ends[1].as_ref())
                        .map(|(first, last)| first.start..last.end),
                );
            }
            let (pieces, ahead) = (self.pieces, (0, Bytes::new()));
            let reader =
                Ranges { file, pieces, metadata: metadata.metadata().clone(), runs, ahead };
            let builder = ParquetRecordBatchStreamBuilder::new_with_metadata(reader, metadata);
            let batches = builder
                .with_projection(mask)
                .with_row_groups(self.numbers)
                .with_batch_size(batch_rows)
                .build()?;
            Ok(batches.err_into().map_ok(move |batch| {
                let column = |wanted| {
                    batch.column(in_file_order.partition_point(|read| read < wanted)).clone()
                };
                (projection.iter().map(column).collect(), batch.num_rows()).into()
            }))
        };
        open.try_flatten_stream()
    }
}

struct Ranges {
    file: Reader,
    pieces: BTreeMap<u64, Piece>,
    metadata: Arc<ParquetMetaData>,
    /// The stretches in which it may read ahead, and what it has so read last, with its offset.
    runs: Vec<Range<u64>>,
    ahead: (u64, Bytes),
}

impl Ranges {
    fn read(&self, range: Range<u64>) -> BoxFuture<'static, Result<Bytes>> {
        let pieces =
            self.pieces.range(..range.end).map(|(offset, piece)| (*offset, *piece)).collect();
        let bytes = self.file.read_whole(pieces, range.clone()).map(move |bytes| {
            let bytes = bytes.map_err(|error| ParquetError::External(error.into()))?;
            let is_whole = bytes.len() as u64 == range.end - range.start;
            is_whole
                .then_some(bytes)
                .ok_or_else(|| ParquetError::EOF("a column lies outside its row group".into()))
        });
        bytes.boxed()
    }

    /// `ranges` lie in a run that ends at `run_end`.
    async fn read_ahead(&mut self, ranges: Vec<Range<u64>>, run_end: u64) -> Result<Vec<Bytes>> {
        let mut all = Vec::new();
        for Range { start, end } in ranges {
            if start < self.ahead.0 || end > self.ahead.0 + self.ahead.1.len() as u64 {
                self.ahead = (
                    start,
                    self.read(start..end.max(run_end.min(start + READ_AHEAD_BYTES))).await?,
                );
            }
            all.push(
                self.ahead.1.slice((start - self.ahead.0) as usize..(end - self.ahead.0) as usize),
            );
        }
        Ok(all)
    }
}

impl AsyncFileReader for Ranges {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        self.read(range)
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        let is_here = |run: &&Range<u64>| ranges.first().is_some_and(|it| run.contains(&it.start));
        if let Some(run_end) = self.runs.iter().find(is_here).map(|run| run.end) {
            return self.read_ahead(ranges, run_end).boxed();
        }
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
