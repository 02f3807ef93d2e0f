//! Extractors: the bytes of a stored file as rows, read in parallel where its extents lie.

mod access_log;
pub mod bad_lines;
pub mod parquet;
pub mod scan;

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, StringBuilder},
    datatypes::{DataType, Field, Schema, SchemaRef},
};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    AccessLog,
    Line,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extractor {
    kind: Kind,
    skips_bad_lines: bool,
}

/// How a script says that a file is to be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    Text(Extractor),
    Parquet,
}

impl Reading {
    pub fn by_name(name: &str) -> Result<Self, String> {
        match name.to_ascii_lowercase().as_str() {
            "logextractor" => Ok(Self::Text(Extractor::LOG)),
            "lineextractor" => Ok(Self::Text(Extractor::LINE)),
            "parquetextractor" => Ok(Self::Parquet),
            _ => Err(format!(
                "there is no extractor `{name}`; there are LogExtractor, LineExtractor and ParquetExtractor"
            )),
        }
    }

    pub fn by_extension(path: &str) -> Option<Self> {
        match path.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
            "log" => Some(Self::Text(Extractor::LOG)),
            "parquet" => Some(Self::Parquet),
            _ => None,
        }
    }

    pub fn set(&mut self, option: &str, value: &str) -> Result<(), String> {
        match self {
            Self::Text(extractor) => extractor.set(option, value),
            Self::Parquet => {
                Err(format!("there is no option `{option}`; ParquetExtractor has none"))
            }
        }
    }
}

/// Builds the columns that a query asked for, a line at a time.
trait Columns: Send {
    /// Whether the line made a row. On an error it has made none.
    fn push(&mut self, line: &str) -> Result<bool, &'static str>;
    fn finish(&mut self) -> Vec<ArrayRef>;
}

impl Extractor {
    const LOG: Self = Self { kind: Kind::AccessLog, skips_bad_lines: true };
    const LINE: Self = Self { kind: Kind::Line, skips_bad_lines: false };

    fn set(&mut self, option: &str, value: &str) -> Result<(), String> {
        if !option.eq_ignore_ascii_case("on_error") {
            return Err(format!("there is no option `{option}`; there is on_error"));
        }
        self.skips_bad_lines = match value.to_ascii_lowercase().as_str() {
            "skip" => true,
            "fail" => false,
            _ => return Err(format!("on_error is 'skip' or 'fail', not '{value}'")),
        };
        Ok(())
    }

    pub fn schema(self) -> SchemaRef {
        Arc::new(match self.kind {
            Kind::AccessLog => access_log::schema(),
            Kind::Line => Schema::new(vec![Field::new("line", DataType::Utf8, false)]),
        })
    }

    /// `projection` holds positions in [`Extractor::schema`].
    fn columns(self, projection: &[usize]) -> Box<dyn Columns> {
        match self.kind {
            Kind::AccessLog => Box::new(access_log::LogColumns::new(projection)),
            Kind::Line => {
                Box::new(projection.iter().map(|_| StringBuilder::new()).collect::<Vec<_>>())
            }
        }
    }
}

impl Columns for Vec<StringBuilder> {
    fn push(&mut self, line: &str) -> Result<bool, &'static str> {
        self.iter_mut().for_each(|column| column.append_value(line));
        Ok(true)
    }

    fn finish(&mut self) -> Vec<ArrayRef> {
        self.iter_mut().map(|column| Arc::new(column.finish()) as ArrayRef).collect()
    }
}
