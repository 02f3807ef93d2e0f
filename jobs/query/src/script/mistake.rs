//! What is wrong with a script, and where.

use std::fmt;

use datafusion::error::DataFusionError;

use super::{Location, Text};
use crate::Error;

/// A mistake and its place, before the script's text is put beside it.
#[derive(Debug)]
pub struct Mistake(pub Option<Location>, pub String);

impl Mistake {
    pub fn new(at: Location, message: impl Into<String>) -> Self {
        Self(Some(at), message.into())
    }
}

/// Of a long line, so many characters before the caret.
const SHOWN_BEFORE: usize = 100;

/// A mistake in a script, shown with its line and a caret.
#[derive(Debug, Clone, thiserror::Error)]
pub struct ScriptError {
    message: String,
    /// Of a script that was imported.
    file: Option<String>,
    at: Location,
    line: String,
}

impl ScriptError {
    /// Without a location, it points past the end of the script.
    pub(crate) fn new(script: &Text, at: Option<Location>, message: impl Into<String>) -> Self {
        let lines = || script.text.trim_end().lines();
        let end = || {
            let (number, last) = lines().enumerate().last().unwrap_or_default();
            (Location::new(number as u64 + 1, last.chars().count() as u64 + 1), last)
        };
        let found = at.and_then(|at| Some((at, lines().nth((at.line as usize).checked_sub(1)?)?)));
        let (at, line) = found.unwrap_or_else(end);
        let hidden = (at.column as usize).saturating_sub(1 + SHOWN_BEFORE);
        let line = line.chars().skip(hidden).take(2 * SHOWN_BEFORE).collect();
        Self { message: message.into(), file: script.file.clone(), at, line }
    }

    /// Puts `error` at this place, unless it is the swarm's.
    pub(crate) fn with(&self, error: DataFusionError) -> Error {
        match error.into() {
            Error::Failed(message) => Self { message, ..self.clone() }.into(),
            other => other,
        }
    }
}

impl fmt::Display for ScriptError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { message, file, at, line: shown } = self;
        let before = (at.column.saturating_sub(1) as usize).min(SHOWN_BEFORE);
        // Tabs stay tabs, so that the caret lines up however wide they are shown.
        let indent: String =
            shown.chars().take(before).map(|c| if c == '\t' { c } else { ' ' }).collect();
        let gutter = " ".repeat(at.line.to_string().len());
        file.iter().try_for_each(|file| write!(f, "{file}, "))?;
        writeln!(f, "line {}, column {}: {message}", at.line, at.column)?;
        write!(f, "  {} | {shown}\n  {gutter} | {indent}^", at.line)
    }
}
