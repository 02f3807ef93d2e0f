//! Delimited text, as spreadsheets, databases and R save it.

mod cells;
mod header;

use arrow::datatypes::Field;
use serde::{Deserialize, Serialize};

use self::{
    cells::{Cell, Punctuation},
    header::Top,
};
use super::{Decoded, Decoder, Grammar, Sample, columns, guessed};
use crate::{
    Error,
    cell::{Columns, Guess, Spelling},
    extract::{Attribute, Wanted},
};

/// Each overrides a guess.
#[derive(Debug, Clone, Default, Serialize)]
pub struct CsvOptions {
    pub delimiter: Option<u8>,
    pub quote: Option<Option<u8>>,
    pub header: Option<bool>,
    /// Lines before the header.
    pub skip: Option<usize>,
    pub null: Option<String>,
    pub trim: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Dialect {
    punctuation: Punctuation,
    /// The offset from which records are rows.
    pub body: u64,
    width: usize,
    /// These come again where another export has been appended.
    header: Vec<String>,
    titles: Vec<String>,
    /// Unquoted, it is NULL in a column of text too.
    null: Option<String>,
    trims: bool,
}

pub fn is_table(sample: &Sample) -> bool {
    Top::of(sample, &CsvOptions::default(), &[], Spelling::default())
        .is_ok_and(|top| top.is_regular)
}

pub fn examine(
    sample: &mut Sample,
    options: &CsvOptions,
    declared: &[Field],
    given: Spelling,
) -> Result<(Dialect, Vec<Attribute>), Error> {
    let Top { dialect, names, warning, .. } = Top::of(sample, options, declared, given)?;
    let given = Spelling { doubts_points: dialect.punctuation.delimiter == b';', ..given };
    let mut guesses = vec![Guess::new(given); names.len()];
    for record in sample.records(dialect.grammar()).filter(|record| record.offset >= dialect.body) {
        if let Ok(Some(row)) = dialect.row(&record.text) {
            guesses
                .iter_mut()
                .enumerate()
                .for_each(|(position, guess)| guess.see(row.value(position).unwrap_or_default()));
        }
    }
    sample.warnings.extend(warning);
    let attributes = guessed(names.iter().map(String::as_str), &guesses, given);
    Ok((dialect, attributes))
}

struct Row<'a> {
    dialect: &'a Dialect,
    cells: Vec<Cell<'a>>,
}

impl Row<'_> {
    fn value(&self, position: usize) -> Option<&str> {
        let Cell { text, is_quoted } = self.cells.get(position)?;
        let text = if self.dialect.trims && !is_quoted { text.trim() } else { text };
        // A writer that quotes everything has no other way to say NULL.
        let says_text = || *is_quoted && self.cells.iter().any(|cell| !cell.is_quoted);
        let is_null = text.is_empty() && !says_text()
            || !is_quoted && self.dialect.null.as_deref() == Some(text);
        (!is_null).then_some(text)
    }
}

impl Punctuation {
    fn grammar(self) -> Grammar {
        self.quote
            .map_or(Grammar::Lines, |quote| Grammar::Quoted { delimiter: self.delimiter, quote })
    }
}

impl Dialect {
    pub fn grammar(&self) -> Grammar {
        self.punctuation.grammar()
    }

    /// `None` for a record that is no row: an empty one, a title or the header again.
    fn row<'a>(&'a self, record: &'a str) -> Result<Option<Row<'a>>, String> {
        if self.titles.iter().any(|title| title == record) {
            return Ok(None);
        }
        let cells = self.punctuation.split(record, self.width)?;
        // In a file of one column, only quotes tell a NULL from an empty line.
        let counts =
            |cell: &Cell| !cell.is_blank() || cell.is_quoted && (self.width, cells.len()) == (1, 1);
        let Some(last) = cells.iter().rposition(counts) else { return Ok(None) };
        let is_named = |cell: &Cell, name: &String| cell.text.trim().eq_ignore_ascii_case(name);
        if last >= self.width || cells.len() < self.width {
            let (found, model) =
                (cells.len(), if self.header.is_empty() { "first row" } else { "header" });
            return Err(format!(
                "it has {found} cell{}, and the {model} has {}",
                if found == 1 { "" } else { "s" },
                self.width
            ));
        } else if self.header.is_empty()
            || !cells[..self.width]
                .iter()
                .all(|cell| self.header.iter().any(|name| is_named(cell, name)))
        {
            return Ok(Some(Row { dialect: self, cells }));
        } else if cells.iter().zip(&self.header).all(|(cell, name)| is_named(cell, name)) {
            return Ok(None);
        }
        match self.header.iter().all(|name| cells.iter().any(|cell| is_named(cell, name))) {
            true => Err(
                "it is a second header, in another order; keep such exports in files of their own"
                    .into(),
            ),
            false => Ok(Some(Row { dialect: self, cells })),
        }
    }
}

pub struct CsvColumns {
    dialect: Dialect,
    positions: Vec<usize>,
    columns: Columns,
}

impl CsvColumns {
    pub fn new(dialect: &Dialect, wanted: &[Wanted]) -> Self {
        Self {
            dialect: dialect.clone(),
            positions: wanted.iter().map(|it| it.position).collect(),
            columns: columns(wanted),
        }
    }
}

impl Decoder for CsvColumns {
    fn push(&mut self, record: &str) -> Result<(), String> {
        let Some(row) = self.dialect.row(record)? else { return Ok(()) };
        self.columns.push(|number, column| column.push_option(row.value(self.positions[number])))
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        Ok(self.columns.finish()?.into())
    }
}
