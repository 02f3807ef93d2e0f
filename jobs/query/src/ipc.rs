//! Rows in a channel: one Arrow IPC stream, compressed with LZ4.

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
use dunlin_dag::Context;
use futures::{Stream, StreamExt, TryStreamExt, stream};

use crate::Error;

const FLUSH_BYTES: usize = 512 << 10;

pub struct ChannelWriter {
    partition: usize,
    writer: StreamWriter<Vec<u8>>,
}

impl ChannelWriter {
    pub fn new(partition: usize, schema: &Schema) -> Result<Self, ArrowError> {
        let options =
            IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME))?;
        Ok(Self {
            partition,
            writer: StreamWriter::try_new_with_options(Vec::new(), schema, options)?,
        })
    }

    pub async fn write(&mut self, batch: &RecordBatch, context: &Context) -> Result<(), Error> {
        self.writer.write(&without_unused_buffers(batch)?)?;
        if self.writer.get_ref().len() >= FLUSH_BYTES {
            context.send(self.partition, std::mem::take(self.writer.get_mut()).into()).await?;
        }
        Ok(())
    }

    pub async fn finish(self, context: &Context) -> Result<(), Error> {
        Ok(context.send(self.partition, self.writer.into_inner()?.into()).await?)
    }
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

/// Decodes one channel, wherever its chunks were cut.
pub fn batches(
    chunks: impl Stream<Item = Result<Bytes, dunlin_placement::Error>>,
) -> impl Stream<Item = Result<RecordBatch, Error>> {
    let mut decoder = StreamDecoder::new();
    let decode = move |chunk: Result<Bytes, _>| {
        let (mut buffer, mut batches) = (Buffer::from(chunk?), Vec::new());
        while !buffer.is_empty() {
            batches.extend(decoder.decode(&mut buffer)?);
        }
        Ok::<_, Error>(stream::iter(batches).map(Ok))
    };
    chunks.map(decode).try_flatten()
}
