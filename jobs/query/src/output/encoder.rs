//! Rows as the bytes of a file, for outputs and for the terminal.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    datatypes::SchemaRef,
    ipc::writer::FileWriter,
    json::{self, writer::LineDelimited},
};
use datafusion::parquet::{
    arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties,
};

use super::{CsvStyle, Format};
use crate::{
    Error,
    cell::{Rows, Value},
    host::Host,
    user::{Argument, Routine, UserCode, on_row},
};

/// A row group is held in memory until it is full.
const ROW_GROUP_BYTES: usize = 16 << 20;

/// Takes batches, and gives back the bytes that are ready.
pub struct Encoder(Writer);

enum Writer {
    Delimited { style: CsvStyle, header: Vec<u8> },
    Json,
    Parquet(Box<ArrowWriter<Vec<u8>>>),
    Arrow(Box<FileWriter<Vec<u8>>>),
    Code(Routine),
}

/// A line for each row for which `routine` returns anything.
fn lines_of(routine: &Routine, batch: &RecordBatch) -> Result<Vec<u8>, Error> {
    let (mut text, names) =
        (String::new(), batch.schema_ref().fields().iter().map(|it| it.name().as_str()));
    for row in Rows::of(names, batch.columns(), batch.num_rows())? {
        match routine
            .call(vec![Argument::Value(Value::Row(row.clone()))], None)
            .map_err(|cause| on_row(cause, &row))?
        {
            Value::Null => {}
            Value::List(_) | Value::Row(_) => {
                return Err(on_row(routine.blame("it returns a table, and not text"), &row));
            }
            line => {
                let line = line.to_string();
                text.extend([line.strip_suffix('\n').unwrap_or(&line), "\n"]);
            }
        }
    }
    Ok(text.into())
}

impl Encoder {
    pub fn new(format: Format, schema: SchemaRef) -> Result<Self, Error> {
        Ok(Self(match format {
            Format::Csv(style) => Writer::Delimited { header: style.header(&schema), style },
            Format::Json => Writer::Json,
            Format::Parquet => {
                let properties = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_max_row_group_bytes(Some(ROW_GROUP_BYTES))
                    .build();
                let writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties));
                Writer::Parquet(writer?.into())
            }
            Format::Arrow => Writer::Arrow(FileWriter::try_new(Vec::new(), &schema)?.into()),
        }))
    }

    pub(super) fn of_code(code: &UserCode, host: &Arc<Host>) -> Result<Self, Error> {
        Routine::new(code, host).map(|routine| Self(Writer::Code(routine)))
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
            Writer::Delimited { style, header } => {
                Ok([std::mem::take(header), style.write(batch)?].concat())
            }
            Writer::Code(routine) => tokio::task::block_in_place(|| lines_of(routine, batch)),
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
            Writer::Json | Writer::Code(_) => Ok(Vec::new()),
            Writer::Parquet(writer) => Ok(writer.into_inner()?),
            Writer::Arrow(writer) => Ok(writer.into_inner()?),
        }
    }
}
