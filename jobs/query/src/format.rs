//! Rows as the bytes of a file, for outputs and for the terminal.

use arrow::{
    array::RecordBatch,
    csv,
    datatypes::SchemaRef,
    ipc::writer::FileWriter,
    json::{self, writer::LineDelimited},
};
use datafusion::parquet::{
    arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties,
};
use dunlin_placement::Cut;
use serde::{Deserialize, Serialize};

use crate::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    /// With a header row.
    Csv,
    Tsv,
    /// One object a line.
    Json,
    Parquet,
    Arrow,
}

impl Format {
    /// By the extension of `path`. One that says nothing means CSV.
    pub(crate) fn of_output(path: &str) -> Result<Self, String> {
        match path.rsplit_once('.').map(|(_, extension)| extension.to_ascii_lowercase()).as_deref()
        {
            Some("tsv") => Ok(Self::Tsv),
            Some("json" | "jsonl" | "ndjson") => Ok(Self::Json),
            Some("parquet") => Ok(Self::Parquet),
            Some("arrow" | "feather") => Ok(Self::Arrow),
            Some(packed @ ("gz" | "zst")) => {
                Err(format!("outputs are compressed as they are stored, and cannot be `.{packed}`"))
            }
            _ => Ok(Self::Csv),
        }
    }

    pub(crate) fn cut(self) -> Cut {
        match self {
            Self::Csv | Self::Tsv | Self::Json => Cut::After(b'\n'),
            Self::Parquet | Self::Arrow => Cut::Anywhere,
        }
    }
}

/// Takes batches, and gives back the bytes that are ready.
pub struct Encoder(Writer);

enum Writer {
    Delimited { delimiter: u8, header: Vec<u8> },
    Json,
    Parquet(Box<ArrowWriter<Vec<u8>>>),
    Arrow(Box<FileWriter<Vec<u8>>>),
}

fn delimited(batch: &RecordBatch, delimiter: u8, with_header: bool) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    csv::WriterBuilder::new()
        .with_delimiter(delimiter)
        .with_header(with_header)
        .build(&mut bytes)
        .write(batch)?;
    Ok(bytes)
}

impl Encoder {
    pub fn new(format: Format, schema: SchemaRef) -> Result<Self, Error> {
        Ok(Self(match format {
            Format::Csv | Format::Tsv => {
                let delimiter = if format == Format::Tsv { b'\t' } else { b',' };
                Writer::Delimited {
                    delimiter,
                    header: delimited(&RecordBatch::new_empty(schema), delimiter, true)?,
                }
            }
            Format::Json => Writer::Json,
            Format::Parquet => {
                let properties =
                    WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                let writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties));
                Writer::Parquet(writer?.into())
            }
            Format::Arrow => Writer::Arrow(FileWriter::try_new(Vec::new(), &schema)?.into()),
        }))
    }

    /// For a part of a file other than its first.
    pub(crate) fn without_header(mut self) -> Self {
        if let Writer::Delimited { header, .. } = &mut self.0 {
            header.clear();
        }
        self
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>, Error> {
        match &mut self.0 {
            Writer::Delimited { delimiter, header } => {
                Ok([std::mem::take(header), delimited(batch, *delimiter, false)?].concat())
            }
            Writer::Json => {
                let mut writer = json::WriterBuilder::new()
                    .with_explicit_nulls(true)
                    .build::<_, LineDelimited>(Vec::new());
                writer.write(batch)?;
                Ok(writer.into_inner())
            }
            Writer::Parquet(writer) => {
                writer.write(batch)?;
                Ok(std::mem::take(writer.inner_mut()))
            }
            Writer::Arrow(writer) => {
                writer.write(batch)?;
                Ok(std::mem::take(writer.get_mut()))
            }
        }
    }

    pub fn finish(self) -> Result<Vec<u8>, Error> {
        match self.0 {
            Writer::Delimited { header, .. } => Ok(header),
            Writer::Json => Ok(Vec::new()),
            Writer::Parquet(writer) => Ok(writer.into_inner()?),
            Writer::Arrow(writer) => Ok(writer.into_inner()?),
        }
    }
}
