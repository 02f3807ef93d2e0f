//! Writing one part of an output. The parts are laid end to end when the job commits.

use std::{sync::Arc, time::Duration};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::parquet::{
    arrow::ArrowWriter,
    basic::Compression,
    file::{
        metadata::{
            ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter, RowGroupMetaData,
        },
        properties::{EnabledStatistics, WriterProperties},
    },
};
use dunlin_dag::{Context, Pick};
use dunlin_gossip::codec;
use dunlin_placement::{Cut, Payload, Upload};
use futures::{StreamExt, TryStreamExt};

use crate::{Error, Format, host::Host, ipc, output::Outputter};

const MAGIC_BYTES: usize = b"PAR1".len();
/// The footer's length, and the magic again.
const TAIL_BYTES: usize = 8;

pub async fn part(
    context: &Arc<Context>,
    schema: SchemaRef,
    outputter: Outputter,
    host: &Arc<Host>,
) -> Result<Payload, Error> {
    let mut upload = context.upload(outputter.cut())?;
    if outputter == Outputter::Format(Format::Parquet) {
        return row_groups(context, schema, upload).await;
    }
    let encoder = outputter.encoder(schema, host)?;
    let mut encoder = if context.number() == 0 { encoder } else { encoder.without_header() };
    let mut batches = ipc::batches(context.receive(0, Pick::All)).boxed();
    while let Some(batch) = batches.try_next().await? {
        context.count(batch.num_rows() as u64, Duration::ZERO);
        upload.write(&encoder.write(&batch)?).await?;
    }
    upload.write(&encoder.finish()?).await?;
    Ok(upload.finish().await?)
}

pub async fn messages(context: &Arc<Context>) -> Result<Payload, Error> {
    let (mut upload, mut messages) =
        (context.upload(Cut::Anywhere)?, context.receive(0, Pick::All));
    while let Some(message) = messages.try_next().await? {
        upload.write(&(message.len() as u32).to_le_bytes()).await?;
        upload.write(&message).await?;
    }
    Ok(upload.finish().await?)
}

/// Writes a Parquet file of its own, whose row groups each fit in an extent. It uploads those, and
/// sends on the footer, with the length of all before it.
async fn row_groups(
    context: &Arc<Context>,
    schema: SchemaRef,
    mut upload: Upload,
) -> Result<Payload, Error> {
    // Page indexes hold offsets, which would be wrong once the part has moved.
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_max_row_group_bytes(Some(upload.extent_bytes() / 2));
    let mut writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties.build()))?;
    let mut batches = ipc::batches(context.receive(0, Pick::All)).boxed();
    let (mut unwanted, mut has_ended) =
        (if context.number() == 0 { 0 } else { MAGIC_BYTES }, false);
    while !has_ended {
        match batches.try_next().await? {
            Some(batch) => writer
                .write(&batch)
                .map(|()| context.count(batch.num_rows() as u64, Duration::ZERO))?,
            None => writer.flush().map(|()| has_ended = true)?,
        }
        writer.sync().map_err(dunlin_placement::Error::from)?;
        let bytes = std::mem::take(writer.inner_mut()).split_off(std::mem::take(&mut unwanted));
        upload.keep_together(bytes.len()).await?;
        upload.write(&bytes).await?;
    }
    let length = (writer.bytes_written() - MAGIC_BYTES) as i64;
    context.send(0, &codec::encode(&(length, Bytes::from(writer.into_inner()?)))).await?;
    Ok(upload.finish().await?)
}

pub async fn footer(context: &Arc<Context>) -> Result<Payload, Error> {
    let (mut footers, mut file, mut groups, mut shift) =
        (context.receive(0, Pick::All), None, Vec::new(), 0);
    while let Some(message) = footers.try_next().await? {
        let (length, footer): (i64, Bytes) = codec::decode(&message)?;
        let part = ParquetMetaDataReader::decode_metadata(
            &footer[..footer.len().saturating_sub(TAIL_BYTES)],
        )?;
        for group in part.row_groups() {
            groups.push(moved(group.clone(), shift, groups.len())?);
        }
        (file, shift) = (Some(part.file_metadata().clone()), shift + length);
    }
    let file = file.ok_or_else(|| Error::Failed("a Parquet file has no parts".into()))?;
    let (mut bytes, mut upload) = (Vec::new(), context.upload(Cut::Anywhere)?);
    ParquetMetaDataWriter::new(&mut bytes, &ParquetMetaData::new(file, groups)).finish()?;
    upload.write(&bytes).await?;
    Ok(upload.finish().await?)
}

fn moved(
    mut group: RowGroupMetaData,
    shift: i64,
    ordinal: usize,
) -> Result<RowGroupMetaData, Error> {
    for column in group.columns_mut() {
        let dictionary = column.dictionary_page_offset().map(|offset| offset + shift);
        let builder =
            column.clone().into_builder().set_data_page_offset(column.data_page_offset() + shift);
        *column = builder.set_dictionary_page_offset(dictionary).build()?;
    }
    let start = group.file_offset().unwrap_or(MAGIC_BYTES as i64) + shift;
    Ok(group.into_builder().set_file_offset(start).set_ordinal(ordinal as i32).build()?)
}
