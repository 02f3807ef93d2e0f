//! One Parquet file from many vertices. Each writes a file of its own, uploads its row groups and sends
//! on its footer, and a last vertex joins the footers.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::RecordBatch,
    compute::{concat_batches, partition},
    datatypes::SchemaRef,
    util::display::array_value_to_string,
};
use bytes::Bytes;
use datafusion::parquet::{
    arrow::ArrowWriter,
    basic::Compression,
    file::{
        metadata::{
            FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataReader, ParquetMetaDataWriter,
            RowGroupMetaData,
        },
        properties::{EnabledStatistics, WriterProperties},
    },
};
use dunlin_dag::{Context, Pick};
use dunlin_gossip::codec;
use dunlin_placement::{Affinity, Cut, Payload, Upload};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use crate::{Error, ipc, source::PARTITION_VALUES};

const MAGIC_BYTES: usize = b"PAR1".len();
/// The footer's length, and the magic again.
const TAIL_BYTES: usize = 8;
/// Each is a row group at least, and every reader reads the footer that lists those.
const MAX_PARTITIONS: usize = 10_000;

/// What the writer of a part sends to the vertex that writes the footer.
#[derive(Serialize, Deserialize)]
struct Ending {
    /// The bytes of its row groups.
    length: i64,
    footer: Bytes,
    partitions: usize,
    /// The partition key of each row group, as a message.
    values: Option<Bytes>,
}

struct Writer {
    parquet: ArrowWriter<Vec<u8>>,
    upload: Upload,
    /// Bytes to drop from the front, since only the file's first part begins with the magic.
    unwanted: usize,
    /// The key of the partition that is being written, and those of the row groups so far.
    key: Option<RecordBatch>,
    values: Vec<RecordBatch>,
    partitions: usize,
}

fn check_count(partitions: usize) -> Result<(), Error> {
    match partitions {
        ..=MAX_PARTITIONS => Ok(()),
        _ => Err(format!("a dataframe has at most {MAX_PARTITIONS} partitions: partition it by a coarser column, such as a day").into()),
    }
}

impl Writer {
    /// Its row groups each fit in an extent.
    async fn upload_groups(&mut self) -> Result<(), Error> {
        let groups = self.parquet.flushed_row_groups().len();
        self.key.iter().for_each(|key| self.values.resize(groups, key.clone()));
        self.parquet.sync().map_err(dunlin_placement::Error::from)?;
        let bytes =
            std::mem::take(self.parquet.inner_mut()).split_off(std::mem::take(&mut self.unwanted));
        self.upload.keep_together(bytes.len()).await?;
        Ok(self.upload.write(&bytes).await?)
    }

    /// `key` is one row.
    async fn turn_to(&mut self, key: RecordBatch) -> Result<(), Error> {
        if self.key.as_ref() != Some(&key) {
            self.parquet.flush()?;
            self.upload_groups().await?;
            let texts = key.columns().iter().map(|column| array_value_to_string(column, 0));
            let name = texts.collect::<Result<Vec<_>, _>>()?.join("/");
            self.upload.begin_group(Affinity::of(name.as_bytes())).await?;
            // A copy, which does not keep its batch alive.
            let own = ipc::decode(ipc::encode(&key)?.into())?;
            (self.key, self.partitions) = (Some(own), self.partitions + 1);
        }
        check_count(self.partitions)
    }
}

/// With `keys`, the input is sorted by those columns, and may have more than `schema`.
pub async fn part(
    context: &Arc<Context>,
    schema: SchemaRef,
    keys: &[usize],
) -> Result<Payload, Error> {
    let (upload, columns) =
        (context.upload(Cut::Anywhere)?, Vec::from_iter(0..schema.fields().len()));
    // Page indexes hold offsets, which would be wrong once the part has moved.
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true)
        .set_max_row_group_bytes(Some(upload.extent_bytes() / 2));
    let parquet = ArrowWriter::try_new(Vec::new(), schema, Some(properties.build()))?;
    let unwanted = if context.number() == 0 { 0 } else { MAGIC_BYTES };
    let mut writer =
        Writer { parquet, upload, unwanted, key: None, values: Vec::new(), partitions: 0 };
    let mut batches = ipc::batches(context.receive(0, Pick::All)).boxed();
    while let Some(batch) = batches.try_next().await? {
        context.count(batch.num_rows() as u64, Duration::ZERO);
        let (key, rows) = (batch.project(keys)?, batch.project(&columns)?);
        let runs = if keys.is_empty() {
            Vec::from([0..rows.num_rows(); 1])
        } else {
            partition(key.columns())?.ranges()
        };
        for run in runs {
            if !keys.is_empty() {
                writer.turn_to(key.slice(run.start, 1)).await?;
            }
            writer.parquet.write(&rows.slice(run.start, run.len()))?;
            writer.upload_groups().await?;
        }
    }
    writer.parquet.flush()?;
    writer.upload_groups().await?;
    let Writer { parquet, upload, values, partitions, .. } = writer;
    let length = (parquet.bytes_written() - MAGIC_BYTES) as i64;
    let ending = Ending {
        length,
        footer: parquet.into_inner()?.into(),
        partitions,
        values: joined(&values)?,
    };
    context.send(0, &codec::encode(&ending)).await?;
    Ok(upload.finish().await?)
}

fn joined(values: &[RecordBatch]) -> Result<Option<Bytes>, Error> {
    let Some(first) = values.first() else { return Ok(None) };
    Ok(Some(ipc::encode(&concat_batches(first.schema_ref(), values)?)?.into()))
}

pub async fn footer(context: &Arc<Context>) -> Result<Payload, Error> {
    let (mut endings, mut file, mut groups) = (context.receive(0, Pick::All), None, Vec::new());
    let (mut shift, mut all_partitions, mut all_values) = (0, 0, Vec::new());
    while let Some(message) = endings.try_next().await? {
        let Ending { length, footer, partitions, values } = codec::decode(&message)?;
        let part = ParquetMetaDataReader::decode_metadata(
            &footer[..footer.len().saturating_sub(TAIL_BYTES)],
        )?;
        for group in part.row_groups() {
            groups.push(moved(group.clone(), shift, groups.len())?);
        }
        (file, shift) = (Some(part.file_metadata().clone()), shift + length);
        all_values.extend(values.map(ipc::decode).transpose()?);
        all_partitions += partitions;
        check_count(all_partitions)?;
    }
    let file = file.ok_or_else(|| Error::Failed("a Parquet file has no parts".into()))?;
    let values =
        joined(&all_values)?.map(|it| KeyValue::new(PARTITION_VALUES.into(), hex::encode(it)));
    let file = FileMetaData::new(
        file.version(),
        groups.iter().map(RowGroupMetaData::num_rows).sum(),
        file.created_by().map(String::from),
        Some(file.key_value_metadata().into_iter().flatten().cloned().chain(values).collect()),
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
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
