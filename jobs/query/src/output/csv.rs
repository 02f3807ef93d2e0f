//! Writing delimited text.

use std::{borrow::Cow, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StringArray},
    compute::cast,
    csv::WriterBuilder,
    datatypes::{DataType, FieldRef},
    error::ArrowError,
    json::writer::{EncoderOptions, make_encoder},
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

    pub(super) fn write(
        &self,
        batch: &RecordBatch,
        with_header: bool,
    ) -> Result<Vec<u8>, ArrowError> {
        let (mut bytes, fields) = (Vec::new(), batch.schema_ref().fields().iter());
        let columns = fields
            .zip(batch.columns())
            .map(|(field, column)| Ok((self.escaped(field.name()), self.flat(field, column)?)));
        let columns = columns.collect::<Result<Vec<_>, ArrowError>>()?;
        if !columns.is_empty() {
            let builder =
                WriterBuilder::new().with_delimiter(self.delimiter).with_null(self.null.clone());
            builder
                .with_header(with_header && self.has_header)
                .build(&mut bytes)
                .write(&RecordBatch::try_from_iter(columns)?)?;
        }
        Ok(bytes)
    }
}
