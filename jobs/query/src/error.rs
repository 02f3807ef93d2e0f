use std::fmt;

use datafusion::{
    error::DataFusionError, parquet::errors::ParquetError, sql::sqlparser::tokenizer::Location,
};
use dunlin_gossip::codec::DecodeError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Script(#[from] ScriptError),
    #[error(transparent)]
    Swarm(#[from] dunlin_placement::Error),
    #[error("{0}")]
    Failed(String),
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        Self::Failed(cause(&error))
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Failed(format!("part of the job cannot be read: {error}"))
    }
}

/// What went wrong, without the layers that DataFusion passed it through.
pub(crate) fn cause(error: &DataFusionError) -> String {
    error.find_root().message().trim().to_owned()
}

/// A mistake in a script, shown with its line and a caret.
#[derive(Debug, Clone, thiserror::Error)]
pub struct ScriptError {
    message: String,
    at: Location,
    line: String,
}

impl ScriptError {
    /// Without a location, it points past the end of the script.
    pub(crate) fn new(script: &str, at: Option<Location>, message: impl Into<String>) -> Self {
        let lines: Vec<_> = script.trim_end().lines().collect();
        let end = || {
            Location::new(
                lines.len().max(1) as u64,
                lines.last().map_or(0, |last| last.chars().count()) as u64 + 1,
            )
        };
        let at = at.filter(|at| (1..=lines.len() as u64).contains(&at.line)).unwrap_or_else(end);
        let line = lines.get(at.line as usize - 1).copied().unwrap_or_default().to_owned();
        Self { message: message.into(), at, line }
    }
}

impl fmt::Display for ScriptError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BEFORE: usize = 100;
        let Self { message, at, line } = self;
        let before = at.column.saturating_sub(1) as usize;
        let hidden = before.saturating_sub(SHOWN_BEFORE);
        let shown: String = line.chars().skip(hidden).take(2 * SHOWN_BEFORE).collect();
        // Tabs stay tabs, so that the caret lines up however wide they are shown.
        let indent: String =
            shown.chars().take(before - hidden).map(|c| if c == '\t' { c } else { ' ' }).collect();
        let gutter = " ".repeat(at.line.to_string().len());
        writeln!(f, "line {}, column {}: {message}", at.line, at.column)?;
        write!(f, "  {} | {shown}\n  {gutter} | {indent}^", at.line)
    }
}
