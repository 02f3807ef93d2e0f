//! Settling how one file is to be read, from its name and its front.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Schema};

use super::{
    Extractor, File,
    arrow_ipc::{self, ArrowFile},
    extractor::Kind,
    parquet::ParquetFile,
    text::{Sample, Text},
};
use crate::{
    Error,
    cell::{Doubt, Spelling},
};

/// Enough to tell a file's format, and as a rule its header.
pub const FRONT_BYTES: u64 = 32 << 10;

/// How files begin that no extractor reads. Skipping all their lines would pass for an answer.
const FOREIGN: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "a ZIP archive or an Excel workbook: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook: save it as CSV"),
    (b"BZh91AY", "compressed with bzip2, and only gzip and zstd are read"),
    (b"\xfd7zXZ", "compressed with xz, and only gzip and zstd are read"),
    (b"\x04\x22\x4d\x18", "compressed with LZ4, and only gzip and zstd are read"),
    (b"FEA1", "Feather of version 1, and only version 2 is read"),
    (b"SQLite format", "an SQLite database"),
    (b"Obj\x01", "an Avro file"),
];

/// A column of one file.
#[derive(Debug, Clone)]
pub struct Attribute {
    /// Of [`DataType::Null`] if the sample has no value for it.
    pub field: Field,
    pub spelling: Spelling,
    pub doubt: Option<Doubt>,
}

impl Attribute {
    pub fn new(name: &str, data_type: DataType, spelling: Spelling, doubt: Option<Doubt>) -> Self {
        Self { field: Field::new(name, data_type, true), spelling, doubt }
    }

    pub fn all_of(schema: &Schema) -> Vec<Self> {
        let attribute = |field: &FieldRef| {
            let field = Field::new(field.name(), field.data_type().clone(), field.is_nullable());
            Self { field, spelling: Spelling::default(), doubt: None }
        };
        schema.fields().iter().map(attribute).collect()
    }
}

pub enum Content {
    Text(Text),
    Parquet(ParquetFile),
    Arrow(ArrowFile),
}

pub struct Examined {
    pub file: Arc<File>,
    pub content: Content,
    pub attributes: Vec<Attribute>,
    /// Guesses that the user should know of.
    pub warnings: Vec<String>,
}

impl Examined {
    /// About what it takes to read, in bytes of plain text.
    pub fn weight(&self) -> u64 {
        match &self.content {
            Content::Text(text) => text.weight(self.file.bytes()),
            _ => self.file.bytes(),
        }
    }

    /// Types are guessed from up to `sample_bytes`. `declared` are the columns that the script names.
    pub async fn of(
        file: Arc<File>,
        extractor: &Extractor,
        declared: &[Field],
        sample_bytes: u64,
    ) -> Result<Self, Error> {
        let named = extractor.kind.or(Kind::of_path(file.path.as_str()));
        // A Parquet file's footer tells all, so its front is not read.
        let front = file.front(if named == Some(Kind::Parquet) { 0 } else { FRONT_BYTES }).await?;
        let by_magic = if front.starts_with(b"PAR1") {
            Some(Kind::Parquet)
        } else {
            arrow_ipc::is_arrow(&front).then_some(Kind::Arrow)
        };
        if let Some((_, what)) = FOREIGN.iter().find(|(magic, _)| front.starts_with(magic)) {
            return Err(Error::Failed(format!("it is {what}")));
        } else if let Some(found) =
            by_magic.filter(|it| extractor.kind.is_some_and(|kind| kind != *it))
        {
            return Err(Error::Failed(format!("it is for {found:?}Extractor")));
        }
        let (content, attributes, warnings) = match by_magic.or(named) {
            Some(Kind::Parquet | Kind::Arrow) if file.range().start > 0 => {
                return Err(Error::Failed("it has been trimmed, which only text survives".into()));
            }
            Some(Kind::Parquet) => {
                let parquet = ParquetFile::open(file.clone()).await?;
                let attributes = Attribute::all_of(&parquet.schema());
                (Content::Parquet(parquet), attributes, Vec::new())
            }
            Some(Kind::Arrow) => {
                let (arrow, schema) = ArrowFile::open(file.clone(), &front).await?;
                (Content::Arrow(arrow), Attribute::all_of(&schema), Vec::new())
            }
            named => {
                let mut sample = Sample::of(&file, front, extractor).await?;
                let kind = named.unwrap_or_else(|| sample.kind(file.path.as_str()));
                let has_guesses =
                    matches!(kind, Kind::Csv | Kind::Json | Kind::Logfmt | Kind::Regex);
                if has_guesses && !sample.is_whole && sample_bytes > FRONT_BYTES {
                    sample = Sample::of(&file, file.front(sample_bytes).await?, extractor).await?;
                }
                let (text, attributes) =
                    Text::examine(kind, extractor, declared, &file, &mut sample)?;
                (Content::Text(text), attributes, sample.warnings)
            }
        };
        Ok(Self { file, content, attributes, warnings })
    }
}
