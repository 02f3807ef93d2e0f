//! Rows as a message: a whole Arrow IPC stream of one batch, compressed with LZ4.
//!
//! Each message stands alone, so those of any partitions and producers can be read in a row.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions},
    buffer::Buffer,
    datatypes::{DataType, Schema, SchemaRef},
    error::ArrowError,
    ipc::{
        CompressionType,
        reader::{StreamDecoder, StreamReader},
        writer::{IpcWriteOptions, StreamWriter},
    },
};
use bytes::Bytes;
use futures::{Stream, StreamExt};

use crate::Error;

/// Below this, setting a compressor up for each buffer costs more than sending the bytes.
const COMPRESS_FROM_ROWS: usize = 256;

pub fn encode(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let compression =
        (batch.num_rows() >= COMPRESS_FROM_ROWS).then_some(CompressionType::LZ4_FRAME);
    let options = IpcWriteOptions::default().try_with_compression(compression)?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), batch.schema_ref(), options)?;
    writer.write(&without_unused_buffers(batch)?)?;
    writer.into_inner()
}

pub fn decode(message: Bytes) -> Result<RecordBatch, ArrowError> {
    let batch = StreamDecoder::new().decode(&mut Buffer::from(message))?;
    batch.ok_or_else(|| ArrowError::IpcError("a message holds no rows".into()))
}

pub fn batches(
    messages: impl Stream<Item = Result<Bytes, dunlin_placement::Error>>,
) -> impl Stream<Item = Result<RecordBatch, Error>> {
    messages.map(|message| Ok(decode(message?)?))
}

/// A few rows of a view array would otherwise take all the buffers that they point into.
fn without_unused_buffers(batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
    let compact = |column: &ArrayRef| -> ArrayRef {
        match column.data_type() {
            DataType::Utf8View => Arc::new(column.as_string_view().gc()),
            DataType::BinaryView => Arc::new(column.as_binary_view().gc()),
            _ => column.clone(),
        }
    };
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(
        batch.schema(),
        batch.columns().iter().map(compact).collect(),
        &options,
    )
}

pub fn encode_schema(schema: &Schema) -> Result<Bytes, ArrowError> {
    Ok(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?.into())
}

pub fn decode_schema(bytes: &[u8]) -> Result<SchemaRef, ArrowError> {
    Ok(StreamReader::try_new(bytes, None)?.schema())
}
