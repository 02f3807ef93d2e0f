//! What Tab offers, and when Enter runs what has been typed.

use std::collections::BTreeSet;

use dunlin::{FileInfo, Files, Listed};
use futures::{StreamExt, TryStreamExt};
use rustyline::{
    Context, Result,
    completion::Completer,
    highlight::Highlighter,
    hint::Hinter,
    validate::{ValidationContext, ValidationResult, Validator},
};
use tokio::{runtime::Handle, task::block_in_place};

const MAX_PATHS: usize = 1000;
const MAX_NAMES: usize = 10_000;
const WORDS: &str = "SELECT DISTINCT FROM WHERE GROUP ORDER HAVING LIMIT JOIN UNION BETWEEN INTERVAL DECLARE EXTRACT \
    PROCESS REDUCE COMBINE PRESORT PRODUCE PROGRAM USING IMPORT PARAMS EXPORT OUTPUT PARTITION CREATE VIEW FUNCTION RETURNS \
    DATASET DATAFRAME MUTABLE PRIMARY INSERT UPSERT UPDATE DELETE VALUES BEGIN COMMIT ROLLBACK ALTER DROP SHOW TABLES \
    STREAM STREAMS QUERY QUERIES SOURCES TUMBLE SESSION PAUSE RESUME \
    DESCRIBE EXPLAIN ANALYZE LogExtractor CsvExtractor JsonExtractor ParquetExtractor ArrowExtractor SyslogExtractor \
    LogfmtExtractor RegexExtractor LineExtractor CsvOutputter JsonOutputter ParquetOutputter ArrowOutputter";

pub struct Helper {
    /// `None` if paths are those of the current folder.
    pub files: Option<Files>,
    /// The words of earlier scripts, and the columns of their answers.
    pub names: BTreeSet<String>,
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

impl Helper {
    pub fn learn(&mut self, script: &str, columns: Vec<String>) {
        let is_new = |word: &&str| {
            word.starts_with(char::is_alphabetic)
                && !WORDS.split(' ').any(|it| it.eq_ignore_ascii_case(word))
        };
        let words = script.split(|c| !is_in_word(c)).filter(is_new).map(String::from);
        let room = MAX_NAMES.saturating_sub(self.names.len());
        self.names
            .extend(words.chain(columns).filter(|it| !it.contains(char::is_control)).take(room));
    }

    /// The names in `folder`, those of folders with a slash.
    fn entries(&self, folder: &str) -> Vec<String> {
        let Some(files) = &self.files else {
            let entries = std::fs::read_dir(std::path::Path::new(".").join(folder))
                .into_iter()
                .flatten()
                .flatten();
            let name = |it: std::fs::DirEntry| {
                format!("{}{}", it.file_name().display(), if it.path().is_dir() { "/" } else { "" })
            };
            return entries.take(MAX_PATHS).map(name).collect();
        };
        let skipped = folder.trim_start_matches('/').len() + 1;
        let name = |listed| match listed {
            Listed::File(FileInfo { path, .. }) | Listed::Folder { path, .. } => {
                path.get(skipped..).unwrap_or_default().to_owned()
            }
            _ => String::new(),
        };
        let names = files.list(folder).take(MAX_PATHS).map_ok(name);
        block_in_place(|| Handle::current().block_on(names.try_collect())).unwrap_or_default()
    }
}

impl Completer for Helper {
    type Candidate = String;

    fn complete(&self, line: &str, position: usize, _: &Context) -> Result<(usize, Vec<String>)> {
        let typed = &line[..position];
        let open_quote = typed.char_indices().fold(None, |open, (at, c)| match open {
            None => matches!(c, '"' | '\'').then_some((at, c)),
            Some((_, quote)) => open.filter(|_| c != quote),
        });
        let (start, choices) = match open_quote {
            Some((quote, _)) => {
                let start = typed.rfind('/').unwrap_or(0).max(quote) + 1;
                (start, self.entries(&typed[quote + 1..start]))
            }
            None => (
                typed.trim_end_matches(is_in_word).len(),
                self.names.iter().cloned().chain(WORDS.split(' ').map(String::from)).collect(),
            ),
        };
        let begun = typed[start..].to_lowercase();
        Ok((
            start,
            choices
                .into_iter()
                .filter(|it| {
                    it.to_lowercase().starts_with(&begun) && !it.contains(char::is_control)
                })
                .collect(),
        ))
    }
}

impl Validator for Helper {
    fn validate(&self, context: &mut ValidationContext) -> Result<ValidationResult> {
        Ok(
            match super::is_farewell(context.input())
                || super::asks_for_help(context.input())
                || dunlin_query::is_complete(context.input())
            {
                true => ValidationResult::Valid(None),
                false => ValidationResult::Incomplete,
            },
        )
    }
}

impl Hinter for Helper {
    type Hint = String;
}

impl Highlighter for Helper {}

impl rustyline::Helper for Helper {}
