//! Reading files a little at a time, outside any job.

use std::{ops::Range, sync::Arc};

use arrow::{array::RecordBatch, compute::concat_batches, datatypes::Schema};
use dunlin_dag::text::{Lines, Split};
use dunlin_placement::{Grant, Snapshot};
use futures::TryStreamExt;

use super::Inflow;
use crate::{
    Catalog, Error, Facilities, Table,
    extract::{
        Extractor, FRONT_BYTES, Footer, Pace, Part, Reader, RowGroups, Scan, Stretch, Supply,
        TableId,
        text::{Span, Text},
    },
    host::Host,
    ipc,
    options::Options,
    outside::Site,
    plan::here::batch_of,
    script::Location,
    source::{FileTable, Origin, Reading},
};

const BATCH_ROWS: usize = 8192;
const DAY_MILLIS: u64 = 24 * 3600 * 1000;

/// The lines of one generation of a growing file, as rows of a stream.
pub struct Tail {
    catalog: Arc<Catalog>,
    facilities: Arc<Facilities>,
    table: Arc<Table>,
    inflow: Inflow,
    /// How it is read, and its length and the day of its last write when that was settled.
    settled: Option<(Text, Vec<Supply>, u64, u64)>,
}

impl Inflow {
    fn extractor(&self) -> Extractor {
        let mut options = Options::stored(Location::empty(), &self.options);
        let extractor = match (&self.code, &self.extractor) {
            (Some(code), _) => Some(Extractor::of_code(code.clone(), &mut options)),
            (None, name) => name.as_ref().and_then(|it| Extractor::built_in(it, &mut options)),
        };
        let extractor = extractor.unwrap_or_default();
        // A line cannot be mended, and would hold up all after it.
        Extractor { skips_bad_lines: extractor.skips_bad_lines.or(Some(true)), ..extractor }
    }
}

impl Tail {
    pub fn new(
        catalog: Arc<Catalog>,
        facilities: Arc<Facilities>,
        table: Arc<Table>,
        inflow: Inflow,
    ) -> Self {
        Self { catalog, facilities, table, inflow, settled: None }
    }

    async fn settle(&mut self, file: &Snapshot) -> Result<(Text, Vec<Supply>), Error> {
        // A syslog line has no year, and gets it from the day on which its file was last written.
        let day = file.summary.modified.0 / DAY_MILLIS;
        if let Some((text, supplies, FRONT_BYTES.., settled_on)) = &self.settled
            && (*settled_on == day || !text.is_log())
        {
            return Ok((text.clone(), supplies.clone()));
        }
        let origin = Arc::new(Origin::new(&self.catalog, None, Grant::default()));
        let fields = self.table.schema.fields().iter();
        let reading = Reading {
            name: file.path.to_string(),
            partition_key: Vec::new(),
            extractor: self.inflow.extractor(),
            declared: fields.map(|it| (**it).clone().with_nullable(true)).collect(),
            is_open: false,
            dataframe: None,
        };
        let found = origin.find(file.path.as_str()).await?;
        let table = FileTable::new(TableId::default(), origin, reading, found).await?;
        let (text, supplies) = table.as_growing_text().await?;
        self.settled = Some((text.clone(), supplies.clone(), file.summary.size, day));
        Ok((text, supplies))
    }

    /// The rows of the whole lines in a range, where those end, and what was skipped.
    pub async fn rows(
        &mut self,
        file: &Snapshot,
        Range { start: from, end }: Range<u64>,
    ) -> Result<(Vec<RecordBatch>, u64, Vec<String>), Error> {
        let files = self.catalog.store.files().clone();
        let chunks: Vec<_> = files.read(file, from..end).try_collect().await?;
        let bytes = chunks.concat();
        if memchr::memchr2(b'\n', b'\r', &bytes).is_none() {
            return Ok((Vec::new(), from, Vec::new()));
        }
        let (text, supplies) = self.settle(file).await?;
        let mut lines = Lines::new(from..u64::MAX, false, text.framer());
        let mut last = from;
        lines.feed(&bytes, |offset, _| last = offset);
        // A line that is too long is reported before it ends, and its rest must not pass for another.
        let range = from..lines.begun_at().unwrap_or(last);
        if range.is_empty() {
            return Ok((Vec::new(), from, Vec::new()));
        }
        let pieces = file
            .pieces(range.clone(), &files)
            .map_ok(|(offset, piece)| piece.within(offset, &range));
        let split = Split {
            pieces: pieces.try_collect().await?,
            begins_mid_line: false,
            overrun: Vec::new(),
        };
        let span = Span { split, state: Default::default(), is_front: from == 0, is_last: false };
        let (path, stretch) = (file.path.as_str().into(), Stretch::Text(text, span));
        let all = Vec::from_iter(0..self.table.schema.fields().len());
        let host = Host::new(self.facilities.clone(), Reader::Client(files.into()));
        let fields = self.table.schema.fields().iter().map(|it| (**it).clone().with_nullable(true));
        let decoded = ipc::encode_schema(&Schema::new(Vec::from_iter(fields)))?;
        let scan = Scan { decoded, ..Scan::of_table(&self.table, &all)?.0 };
        let part = Part { path, site: Site::Table, supplies, stretch };
        let rows = scan.batches(vec![part], BATCH_ROWS, host.clone())?.try_collect().await?;
        let skipped = host.findings.lock().warnings();
        Ok((rows, range.end, skipped))
    }
}

/// Of an immutable dataframe, as it is stored. `None` past the last.
pub async fn row_group(
    catalog: &Catalog,
    table: &Table,
    number: usize,
) -> Result<Option<RecordBatch>, Error> {
    let files = catalog.store.files();
    let pieces: Vec<_> = table.file.pieces(0..u64::MAX, files).try_collect().await?;
    let (reader, footer) = (Reader::Client(files.clone().into()), Footer::within(pieces.clone()));
    if number >= footer.read(&reader).await?.metadata().num_row_groups() {
        return Ok(None);
    }
    let groups = RowGroups { footer, numbers: vec![number], pieces: pieces.into_iter().collect() };
    let all = (0..table.schema.fields().len()).collect();
    let batches = groups.batches(all, BATCH_ROWS, reader, Pace::Exact);
    let batches = batches.and_then(async |it| Ok(batch_of(it.arrays, it.rows)?));
    let batches: Vec<_> = batches.try_collect().await?;
    let schema = batches.first().map_or(table.schema.clone(), RecordBatch::schema);
    Ok(Some(concat_batches(&schema, &batches)?))
}
