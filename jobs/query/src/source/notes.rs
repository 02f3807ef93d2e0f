//! What queries have learned of a stored text file, for those that come after.
//!
//! Nothing is known of a file when it is written, since how to read it is up to each script. So the
//! first query that reads a stretch notes the range of its times and numbers, and later ones skip
//! the stretches that cannot match. The notes are a file of the system, and can be lost at no risk.
//! They stay true as their file grows, since a generation's bytes never change.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use arrow::datatypes::SchemaRef;
use datafusion::{
    common::{ScalarValue, Statistics, pruning::PrunableStatistics, stats::Precision},
    physical_expr::PhysicalExpr,
    physical_optimizer::pruning::PruningPredicateBuilder,
};
use dunlin_dag::text::MAX_LINE_BYTES;
use dunlin_gossip::codec;
use dunlin_placement::{Attributes, Condition, Cut, FilePath, Files};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::table::OPENED_AT_ONCE;
use crate::extract::{
    File, FileName, TableId,
    findings::Zone,
    text::{Grammar, State, Text},
};

const FOLDER: &str = "/.dunlin/notes/";
/// Part of every name. Raise it when their layout changes, or how any value is read.
const EDITION: u32 = 1;
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_ZONES: usize = 100_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Notes {
    /// At those offsets.
    pub states: BTreeMap<u64, State>,
    /// The bounds of each, by its start and end.
    zones: BTreeMap<(u64, u64), BTreeMap<String, (i64, i64)>>,
    /// The file's size when they were written, and from where on a zone's last line might go on.
    size: u64,
    open_from: u64,
    pub is_changed: bool,
}

/// One generation of one file, read in one way.
#[derive(Clone)]
pub struct Topic {
    path: FilePath,
    size: u64,
    open_from: u64,
}

impl Topic {
    /// `None` unless the file is stored, and read by an extractor that is built in.
    pub fn of(file: &File, text: &Text, columns: &impl Serialize) -> Option<Self> {
        let summary = &file.snapshot.as_ref().filter(|_| text.is_steady())?.summary;
        let name = blake3::hash(&codec::encode(&(
            EDITION,
            &file.path,
            summary.generation,
            summary.start,
            text,
            columns,
        )));
        let (framer, size) = (text.framer(), summary.size);
        let is_closed = framer.grammar == Grammar::Lines
            && file.pieces.last()?.piece.last_byte == framer.line_end;
        let open_from =
            if is_closed { u64::MAX } else { size.saturating_sub(MAX_LINE_BYTES as u64 + 1) };
        Some(Self { path: format!("{FOLDER}{name}").parse().ok()?, size, open_from })
    }

    pub async fn recall(&self, files: &Files) -> Notes {
        let read = async {
            let snapshot = files.impatient().snapshot(&self.path).await.ok()??;
            let chunks: Vec<_> = files.read(&snapshot, 0..u64::MAX).try_collect().await.ok()?;
            codec::decode::<Notes>(&chunks.concat()).ok()
        };
        let mut notes = read.await.unwrap_or_default();
        if notes.size != self.size {
            let closed = notes.open_from.min(self.open_from);
            notes.zones.retain(|(_, end), _| *end < closed);
        }
        Notes { size: self.size, open_from: self.open_from, is_changed: false, ..notes }
    }

    async fn keep(&self, notes: &Notes, files: &Files) -> dunlin_placement::Result<()> {
        let files = files.impatient();
        let mut upload = files
            .upload(&self.path, Cut::Anywhere)
            .creating(Attributes { ttl: Some(KEPT_FOR), ..Default::default() });
        upload.write(&codec::encode(notes)).await?;
        files.put(&self.path, upload.finish().await?, Condition::Always).await.map(drop)
    }
}

impl Notes {
    /// The ranges in which no line begins that passes `filter`, apart and in order.
    pub fn ruled_out(&self, filter: &Arc<dyn PhysicalExpr>, schema: &SchemaRef) -> Vec<Range<u64>> {
        let statistics = |bounds: &BTreeMap<String, (i64, i64)>| {
            let mut statistics = Statistics::new_unknown(schema);
            for (column, field) in statistics.column_statistics.iter_mut().zip(schema.fields()) {
                let exactly = |number| {
                    ScalarValue::from(number)
                        .cast_to(field.data_type())
                        .map_or(Precision::Absent, Precision::Exact)
                };
                if let Some(&(least, greatest)) = bounds.get(field.name()) {
                    (column.min_value, column.max_value) = (exactly(least), exactly(greatest));
                }
            }
            Arc::new(statistics)
        };
        let predicate =
            PruningPredicateBuilder::new().with_file_schema(schema.clone()).build(filter.clone());
        let zones =
            PrunableStatistics::new(self.zones.values().map(statistics).collect(), schema.clone());
        let may_match = predicate.and_then(|it| it.prune(&zones).ok()).unwrap_or_default();
        let mut ranges = Vec::<Range<u64>>::new();
        for (&(start, end), _) in
            self.zones.keys().zip(may_match).filter(|(_, may_match)| !may_match)
        {
            match ranges.last_mut().filter(|last| start <= last.end) {
                Some(last) => last.end = last.end.max(end),
                None => ranges.push(start..end),
            }
        }
        ranges
    }

    fn add(&mut self, Zone { range, bounds }: Zone) {
        if !bounds.is_empty() && self.zones.len() < MAX_ZONES {
            let known = self.zones.entry((range.start, range.end)).or_default();
            let before = known.len();
            known.extend(bounds);
            self.is_changed |= known.len() > before;
        }
    }
}

/// The notes of all the files that a script reads.
#[derive(Default)]
pub struct Notebook(Mutex<BTreeMap<(TableId, FileName), (Topic, Notes)>>);

impl Notebook {
    pub(super) fn open(&self, table: TableId, path: &FileName, topic: Topic, notes: Notes) {
        self.0.lock().entry((table, path.clone())).or_insert((topic, notes));
    }

    /// Stores what is new. If that fails, a later query learns it again.
    pub async fn close(&self, zones: Vec<(TableId, FileName, Zone)>, files: &Files) {
        let mut pages = std::mem::take(&mut *self.0.lock());
        for (table, path, zone) in zones {
            pages.entry((table, path)).and_modify(|(_, notes)| notes.add(zone));
        }
        let changed = pages.values().filter(|(_, notes)| notes.is_changed);
        let keeping: Vec<_> =
            changed.map(|(topic, notes)| topic.keep(notes, files).boxed()).collect();
        stream::iter(keeping).buffer_unordered(OPENED_AT_ONCE).count().await;
    }
}
