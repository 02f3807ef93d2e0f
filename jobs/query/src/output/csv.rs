//! Writing delimited text.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StringArray},
    compute::cast,
    datatypes::{DataType, FieldRef, Schema},
    error::ArrowError,
    json::writer::{EncoderOptions, make_encoder},
    util::display::{ArrayFormatter, FormatOptions},
};
use serde::{Deserialize, Serialize};

use crate::options::{Options, ascii};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CsvStyle {
    pub delimiter: u8,
    pub has_header: bool,
    pub null: String,
    /// Puts `'` before text that a spreadsheet would run.
    pub escapes_formulas: bool,
}

impl Default for CsvStyle {
    fn default() -> Self {
        Self { delimiter: b',', has_header: true, null: String::new(), escapes_formulas: false }
    }
}

fn as_json(field: &FieldRef, column: &ArrayRef) -> Result<StringArray, ArrowError> {
    let options = EncoderOptions::default().with_explicit_nulls(true);
    let mut encoder = make_encoder(field, column, &options)?;
    let text = |row| {
        let mut bytes = Vec::new();
        (!encoder.is_null(row)).then(|| encoder.encode(row, &mut bytes))?;
        String::from_utf8(bytes).ok()
    };
    Ok((0..column.len()).map(text).collect())
}

impl CsvStyle {
    pub(super) fn with(self, options: &mut Options) -> Self {
        Self {
            delimiter: options.take("delimiter", ascii).unwrap_or(self.delimiter),
            has_header: options.flag("header").unwrap_or(self.has_header),
            null: options.take("null", |text| Ok(text.into())).unwrap_or(self.null),
            escapes_formulas: options.flag("escape_formulas").unwrap_or(self.escapes_formulas),
        }
    }

    fn escaped<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let is_formula = || {
            text.starts_with(['\t', '\r'])
                || text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        };
        if self.escapes_formulas && is_formula() { format!("'{text}").into() } else { text.into() }
    }

    fn flat(&self, field: &FieldRef, column: &ArrayRef) -> Result<ArrayRef, ArrowError> {
        Ok(match column.data_type() {
            DataType::Dictionary(_, values) => self.flat(field, &cast(column, values)?)?,
            kind if kind.is_nested() => Arc::new(as_json(field, column)?),
            kind if kind.is_string() && self.escapes_formulas => {
                let texts = cast(column, &DataType::Utf8)?;
                Arc::new(
                    texts
                        .as_string::<i32>()
                        .iter()
                        .map(|it| it.map(|it| self.escaped(it)))
                        .collect::<StringArray>(),
                )
            }
            _ => column.clone(),
        })
    }

    /// Arrow's writer is not used, since it cannot quote a value that would be read as NULL.
    fn push_cell(&self, line: &mut Vec<u8>, text: &str, is_null: bool) {
        let is_special = |byte: u8| byte == self.delimiter || matches!(byte, b'"' | b'\n' | b'\r');
        let looks_null = text.is_empty() || text == self.null;
        if looks_null && !is_null || text.bytes().any(is_special) {
            line.push(b'"');
            line.extend_from_slice(text.replace('"', "\"\"").as_bytes());
            line.push(b'"');
        } else {
            line.extend_from_slice(text.as_bytes());
        }
        line.push(self.delimiter);
    }

    /// Empty if there is to be none.
    pub(super) fn header(&self, schema: &Schema) -> Vec<u8> {
        let mut line = Vec::new();
        if self.has_header && !schema.fields().is_empty() {
            for field in schema.fields() {
                self.push_cell(&mut line, &self.escaped(field.name()), false);
            }
            end_line(&mut line, 0);
        }
        line
    }

    pub(super) fn write(&self, batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
        let columns = batch.schema_ref().fields().iter().zip(batch.columns());
        let columns = columns.map(|(field, column)| self.flat(field, column));
        let columns = columns.collect::<Result<Vec<_>, _>>()?;
        let (options, mut cells) = (FormatOptions::new().with_null(&self.null), Vec::new());
        for column in &columns {
            cells.push((
                ArrayFormatter::try_new(column.as_ref(), &options)?,
                column.logical_nulls(),
            ));
        }
        let (mut bytes, mut text) = (Vec::new(), String::new());
        let rows = if cells.is_empty() { 0 } else { batch.num_rows() };
        for row in 0..rows {
            let start = bytes.len();
            for (formatter, nulls) in &cells {
                text.clear();
                formatter.value(row).write(&mut text)?;
                self.push_cell(&mut bytes, &text, nulls.as_ref().is_some_and(|it| it.is_null(row)));
            }
            end_line(&mut bytes, start);
        }
        Ok(bytes)
    }
}

/// In place of the last delimiter. A lone NULL gets quotes, since readers skip an empty line.
fn end_line(bytes: &mut Vec<u8>, start: usize) {
    bytes.pop();
    if bytes.len() == start {
        bytes.extend_from_slice(b"\"\"");
    }
    bytes.push(b'\n');
}
