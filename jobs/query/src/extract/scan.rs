//! Reading one vertex's splits of one file, as batches.

use std::{collections::VecDeque, sync::Arc};

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    datatypes::SchemaRef,
};
use dunlin_dag::{
    Context,
    text::{Line, Split, SplitReader},
};
use dunlin_placement::FilePath;
use futures::{Stream, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    Columns, Extractor,
    bad_lines::{BadLine, Tally},
};
use crate::Error;

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// Numbers the files that a script reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct InputId(pub usize);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Scan {
    pub input: InputId,
    pub path: FilePath,
    pub extractor: Extractor,
    pub projection: Vec<usize>,
}

/// What a vertex's scans have to tell the submitter.
#[derive(Default)]
pub struct Findings {
    pub tallies: Vec<Tally>,
    pub fatal: Option<BadLine>,
}

impl Scan {
    pub fn batches(
        self,
        schema: SchemaRef,
        splits: Vec<Split>,
        context: Arc<Context>,
        findings: Arc<Mutex<Findings>>,
    ) -> impl Stream<Item = Result<RecordBatch, Error>> + Send {
        let rows = Rows {
            columns: self.extractor.columns(&self.projection),
            count: 0,
            bytes: 0,
            tally: Tally::default(),
            fatal: None,
            scan: self,
        };
        let reader =
            Reader { context, findings, schema, splits: splits.into(), current: None, rows };
        stream::try_unfold(reader, |mut reader| async {
            Ok(reader.next_batch().await?.map(|batch| (batch, reader)))
        })
    }
}

/// The rows of the next batch, and the count of the split that is being read.
struct Rows {
    scan: Scan,
    columns: Box<dyn Columns>,
    count: usize,
    bytes: usize,
    tally: Tally,
    fatal: Option<BadLine>,
}

impl Rows {
    fn take(&mut self, offset: u64, line: Line) {
        let (input, position) = (self.scan.input, self.tally.lines);
        self.tally.lines += 1;
        let text = String::from_utf8_lossy(line.unwrap_or_default());
        // Files that were appended to one another each bring their own byte order mark.
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        match line.map_or(Err("it is longer than 1 MiB"), |_| self.columns.push(text)) {
            Ok(made_a_row) => {
                self.count += usize::from(made_a_row);
                self.bytes += text.len();
            }
            Err(cause) => {
                let bad = || BadLine::new(input, offset, position, cause, text);
                match self.scan.extractor.skips_bad_lines {
                    true => self.tally.skip(bad),
                    false => _ = self.fatal.get_or_insert_with(bad),
                }
            }
        }
    }
}

struct Reader {
    context: Arc<Context>,
    findings: Arc<Mutex<Findings>>,
    schema: SchemaRef,
    splits: VecDeque<Split>,
    current: Option<SplitReader>,
    rows: Rows,
}

impl Reader {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>, Error> {
        while self.rows.count < BATCH_ROWS
            && self.rows.bytes < BATCH_BYTES
            && self.read_some().await?
        {
            if let Some(fatal) = self.rows.fatal.take() {
                let message = format!("{}, {}", self.rows.scan.path, fatal.describe(None));
                self.findings.lock().fatal = Some(fatal);
                return Err(Error::Failed(message));
            }
        }
        self.rows.bytes = 0;
        let options =
            RecordBatchOptions::new().with_row_count(Some(std::mem::take(&mut self.rows.count)));
        let batch = RecordBatch::try_new_with_options(
            self.schema.clone(),
            self.rows.columns.finish(),
            &options,
        )?;
        Ok((batch.num_rows() > 0 || self.current.is_some() || !self.splits.is_empty())
            .then_some(batch))
    }

    /// Takes one step through the splits, and returns whether there was one to take.
    async fn read_some(&mut self) -> Result<bool, Error> {
        let Some(open) = &mut self.current else {
            let Some(split) = self.splits.pop_front() else { return Ok(false) };
            let open = self.current.insert(SplitReader::new(&self.context, split));
            self.rows.tally = Tally::new(self.rows.scan.input, open.range().start);
            return Ok(true);
        };
        if !open.feed(|offset, line| self.rows.take(offset, line)).await? {
            self.rows.tally.covered.end = open.range().end;
            self.close_split();
        }
        Ok(true)
    }

    fn close_split(&mut self) {
        if self.current.take().is_some() {
            self.findings.lock().tallies.push(std::mem::take(&mut self.rows.tally));
        }
    }
}

/// A `LIMIT` drops the reader in mid-split. What it has skipped so far is still worth a warning.
impl Drop for Reader {
    fn drop(&mut self) {
        self.close_split();
    }
}
