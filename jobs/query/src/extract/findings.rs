//! What a vertex has to tell the submitter: above all, which lines could not be read.
//!
//! A vertex sees part of a file, so it knows a line's offset and not its number. Each split
//! therefore reports how many lines it had, and the submitter adds them up.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    ops::Range,
};

use dunlin_placement::FilePath;
use serde::{Deserialize, Serialize};

use super::{FileName, TableId};

const SHOWN_LINES: usize = 3;
const SHOWN_WARNINGS: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    pub tallies: Vec<Tally>,
    pub zones: Vec<(TableId, FileName, Zone)>,
    /// The files that `PARTITION BY` has made, each with the number of its output.
    pub written: Vec<(usize, FilePath)>,
    remarks: BTreeSet<String>,
    pub fatal: Option<Fatal>,
}

/// The least and the greatest value of some columns, in the lines that begin in a range.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    pub range: Range<u64>,
    pub bounds: BTreeMap<String, (i64, i64)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BadLine {
    pub offset: u64,
    /// How many lines end in its split before it.
    pub position: u64,
    pub cause: String,
}

/// The line that ended a job.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fatal {
    pub path: FileName,
    pub line: BadLine,
    /// Where its split begins, and the byte that ends lines. `None` at the front of a file.
    pub after: Option<(u64, u8)>,
}

/// What one split has seen so far.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tally {
    pub table: TableId,
    pub path: FileName,
    pub is_front: bool,
    /// It stays empty unless the split was read to its end, which a `LIMIT` may prevent.
    pub covered: Range<u64>,
    pub lines: u64,
    pub skipped: u64,
    pub first_skipped: Vec<BadLine>,
}

impl BadLine {
    fn describe(&self, lines_before: Option<u64>) -> String {
        match lines_before {
            Some(before) => format!("line {}: {}", before + self.position + 1, self.cause),
            None => format!("the line at byte {}: {}", self.offset, self.cause),
        }
    }
}

impl Fatal {
    pub fn describe(&self, lines_before: Option<u64>) -> String {
        let line = self.line.describe(if self.after.is_some() { lines_before } else { Some(0) });
        format!(
            "{}, {line}\n  to leave such lines out, give the extractor (on_error = 'skip')",
            self.path
        )
    }
}

impl Tally {
    pub fn skip(&mut self, line: impl FnOnce() -> BadLine) {
        self.skipped += 1;
        if self.first_skipped.len() < SHOWN_LINES {
            self.first_skipped.push(line());
        }
    }
}

fn skipped_in(splits: &[Tally]) -> Option<String> {
    let skipped =
        Some(splits.iter().map(|split| split.skipped).sum::<u64>()).filter(|it| *it > 0)?;
    let (mut lines_before, mut reached, mut examples) = (Some(0), None, Vec::new());
    for split in splits {
        lines_before =
            lines_before.filter(|_| split.is_front || reached == Some(split.covered.start));
        let described = split.first_skipped.iter().map(|line| line.describe(lines_before));
        examples.extend(described.take(SHOWN_LINES - examples.len()));
        (lines_before, reached) =
            (lines_before.map(|it| it + split.lines), Some(split.covered.end));
    }
    let mut warning = format!(
        "skipped {skipped} line{} of {}",
        if skipped == 1 { "" } else { "s" },
        splits[0].path
    );
    examples.iter().for_each(|example| _ = write!(warning, "\n  {example}"));
    Some(warning)
}

impl Findings {
    /// The first few are kept.
    pub fn remark(&mut self, remark: String) {
        if self.remarks.len() < SHOWN_WARNINGS {
            self.remarks.insert(remark);
        }
    }

    pub fn add(&mut self, more: Self) {
        self.tallies.extend(more.tallies);
        self.zones.extend(more.zones);
        self.written.extend(more.written);
        more.remarks.into_iter().for_each(|remark| self.remark(remark));
    }

    pub fn warnings(&mut self) -> Vec<String> {
        let split = |it: &Tally| (it.path.clone(), it.table, it.covered.start);
        self.tallies.sort_by_key(|tally| (split(tally), Reverse(tally.covered.end)));
        // A rowset may be read once for each use.
        self.tallies.dedup_by_key(|tally| split(tally));
        let files = self.tallies.chunk_by(|a, b| (&a.path, a.table) == (&b.path, b.table));
        let mut skips: Vec<_> = files.filter_map(skipped_in).collect();
        skips.dedup();
        if let Some(more) = skips.len().checked_sub(SHOWN_WARNINGS).filter(|more| *more > 1) {
            skips.truncate(SHOWN_WARNINGS);
            skips.push(format!("skipped lines of {more} more files"));
        }
        self.remarks.iter().cloned().chain(skips).collect()
    }
}
