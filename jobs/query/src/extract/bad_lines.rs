//! Telling the user about lines that could not be read, by their numbers.
//!
//! A vertex sees part of a file, so it knows a line's offset and not its number. Each split
//! therefore reports how many lines it had, and the submitter adds them up.

use std::{cmp::Reverse, collections::BTreeMap, fmt::Write, ops::Range};

use dunlin_placement::FilePath;
use serde::{Deserialize, Serialize};

use super::scan::InputId;

const SHOWN: usize = 3;
const EXCERPT_CHARS: usize = 100;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BadLine {
    pub input: InputId,
    pub offset: u64,
    /// How many lines of its split come before it.
    pub position: u64,
    cause: String,
    excerpt: String,
}

impl BadLine {
    pub fn new(input: InputId, offset: u64, position: u64, cause: &str, text: &str) -> Self {
        // The text goes to a terminal, which must not take any of it as a command.
        let shown = |c: char| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c };
        let excerpt = text.chars().take(EXCERPT_CHARS).map(shown).collect();
        Self { input, offset, position, cause: cause.into(), excerpt }
    }

    pub fn describe(&self, number: Option<u64>) -> String {
        let place = number
            .map_or(format!("the line at byte {}", self.offset), |number| format!("line {number}"));
        let separator = if self.excerpt.is_empty() { "" } else { ": " };
        format!("{place}: {}{separator}{}", self.cause, self.excerpt)
    }
}

/// What one split has seen so far.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Tally {
    pub input: InputId,
    /// It stays empty unless the split was read to its end, which a `LIMIT` may prevent.
    pub covered: Range<u64>,
    pub lines: u64,
    skipped: u64,
    first_skipped: Vec<BadLine>,
}

impl Tally {
    pub fn new(input: InputId, start: u64) -> Self {
        Self { input, covered: start..start, ..Self::default() }
    }

    pub fn skip(&mut self, line: impl FnOnce() -> BadLine) {
        self.skipped += 1;
        if self.first_skipped.len() < SHOWN {
            self.first_skipped.push(line());
        }
    }
}

/// One warning for each input that had lines skipped.
pub fn warnings(mut tallies: Vec<Tally>, paths: &[FilePath]) -> Vec<String> {
    tallies.sort_by_key(|tally| (tally.input, tally.covered.start, Reverse(tally.lines)));
    // A view is read once for each use.
    tallies.dedup_by_key(|tally| (tally.input, tally.covered.start));
    let mut by_path = BTreeMap::new();
    for splits in tallies.chunk_by(|a, b| a.input == b.input) {
        let skipped: u64 = splits.iter().map(|split| split.skipped).sum();
        let Some(path) = paths.get(splits[0].input.0).filter(|_| skipped > 0) else { continue };
        let (mut lines_before, mut reached, mut examples) = (Some(0), 0, Vec::new());
        for split in splits {
            lines_before = lines_before.filter(|_| split.covered.start == reached);
            let describe = |line: &BadLine| {
                line.describe(lines_before.map(|before| before + line.position + 1))
            };
            examples.extend(split.first_skipped.iter().map(describe).take(SHOWN - examples.len()));
            (lines_before, reached) =
                (lines_before.map(|before| before + split.lines), split.covered.end);
        }
        let mut warning =
            format!("skipped {skipped} {} of {path}", if skipped == 1 { "line" } else { "lines" });
        examples.iter().for_each(|example| _ = write!(warning, "\n  {example}"));
        by_path.insert(path, warning);
    }
    by_path.into_values().collect()
}
