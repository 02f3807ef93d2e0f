//! Outputters: rows as the bytes of files.

mod csv;
mod encoder;
pub mod folders;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use dunlin_placement::Cut;
use serde::{Deserialize, Serialize};

pub use self::{csv::CsvStyle, encoder::Encoder};
use crate::{Error, host::Host, options::Options, user::UserCode};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Csv(CsvStyle),
    /// One object a line.
    Json,
    Parquet,
    Arrow,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outputter {
    Format(Format),
    Code(UserCode),
}

impl Format {
    pub(crate) const NAMES: [&str; 4] =
        ["CsvOutputter", "JsonOutputter", "ParquetOutputter", "ArrowOutputter"];

    /// By the extension of `path`. One that says nothing means CSV.
    pub(crate) fn of_path(path: &str) -> Result<Self, String> {
        match path
            .trim_end_matches('/')
            .rsplit_once('.')
            .map(|(_, extension)| extension.to_ascii_lowercase())
            .as_deref()
        {
            Some("tsv") => Ok(Self::Csv(CsvStyle { delimiter: b'\t', ..CsvStyle::default() })),
            Some("json" | "jsonl" | "ndjson") => Ok(Self::Json),
            Some("parquet") => Ok(Self::Parquet),
            Some("arrow" | "feather") => Ok(Self::Arrow),
            Some(
                packed @ ("gz" | "zst" | "zstd" | "bz2" | "xz" | "lz4" | "snappy" | "zip" | "7z"
                | "tgz"),
            ) => {
                Err(format!("outputs are compressed as they are stored, and cannot be `.{packed}`"))
            }
            Some(
                other @ ("avro" | "orc" | "xlsx" | "xls" | "ods" | "sqlite" | "duckdb" | "pdf"
                | "tar"),
            ) => Err(format!("outputs are CSV, JSON, Parquet or Arrow, and cannot be `.{other}`")),
            _ => Ok(Self::Csv(CsvStyle::default())),
        }
    }

    /// `None` if none of that name is built in. `self` is what the path suggests.
    pub(crate) fn named(self, name: &str, options: &mut Options) -> Option<Self> {
        let style = if let Self::Csv(style) = self { style } else { CsvStyle::default() };
        Some(match name.to_lowercase().as_str() {
            "csvoutputter" => Self::Csv(style.with(options)),
            "jsonoutputter" => Self::Json,
            "parquetoutputter" => Self::Parquet,
            "arrowoutputter" => Self::Arrow,
            _ => return None,
        })
    }
}

impl Outputter {
    pub fn cut(&self) -> Cut {
        match self {
            Self::Format(Format::Parquet | Format::Arrow) => Cut::Anywhere,
            _ => Cut::After(b'\n'),
        }
    }

    fn extension(&self) -> &'static str {
        match self {
            Self::Format(Format::Csv(CsvStyle { delimiter: b'\t', .. })) => "tsv",
            Self::Format(Format::Csv(_)) => "csv",
            Self::Format(Format::Json) => "json",
            Self::Format(Format::Parquet) => "parquet",
            Self::Format(Format::Arrow) => "arrow",
            Self::Code(_) => "txt",
        }
    }

    pub fn encoder(&self, schema: SchemaRef, host: &Arc<Host>) -> Result<Encoder, Error> {
        match self {
            Self::Format(format) => Encoder::new(format.clone(), schema),
            Self::Code(code) => Encoder::of_code(code, host),
        }
    }
}
