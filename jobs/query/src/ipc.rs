//! Rows as a message: a whole Arrow IPC stream of one batch, as one LZ4 block after its length.
//!
//! Each message stands alone, so those of any partitions and producers can be read in a row.
//! Arrow's own compression sets up a frame for every buffer, which costs as much as compressing.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions},
    buffer::Buffer,
    datatypes::{DataType, Schema, SchemaRef},
    error::ArrowError,
    ipc::{
        reader::{StreamDecoder, StreamReader},
        writer::StreamWriter,
    },
};
use bytes::Bytes;
use futures::{Stream, StreamExt};

use crate::Error;

/// Room for a message's schema and headers, as a rule.
const FRAMING_BYTES: usize = 4 << 10;

pub fn encode(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let batch = without_unused_buffers(batch)?;
    let sizes = batch.columns().iter().map(|column| column.to_data().get_slice_memory_size());
    let room = Vec::with_capacity(FRAMING_BYTES + sizes.flatten().sum::<usize>());
    let mut writer = StreamWriter::try_new(room, batch.schema_ref())?;
    writer.write(&batch)?;
    Ok(lz4_flex::compress_prepend_size(&writer.into_inner()?))
}

pub fn decode(message: Bytes) -> Result<RecordBatch, ArrowError> {
    let stream = lz4_flex::decompress_size_prepended(&message)
        .map_err(|error| ArrowError::IpcError(error.to_string()))?;
    let batch = StreamDecoder::new().decode(&mut Buffer::from_vec(stream))?;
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
