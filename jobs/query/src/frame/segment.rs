//! One Parquet file of a base: rows in order of key, in row groups so small that a lookup can
//! afford to read one. Its footer lists the first key of each, in hex.

use arrow::{
    array::{ArrayRef, RecordBatch},
    datatypes::FieldRef,
};
use datafusion::parquet::{
    arrow::ArrowWriter,
    basic::{Compression, Encoding, ZstdLevel},
    file::{
        metadata::KeyValue,
        properties::{EnabledStatistics, WriterProperties},
    },
    schema::types::ColumnPath,
};
use dunlin_placement::{Condition, Cut, Error as Cause, FilePath, Files, Pin};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{Key, Shape, conform};
use crate::{
    Error,
    extract::{Footer, Pace, Pieces, Reader, RowGroups, end_of},
};

const FIRST_KEYS: &str = "dunlin.first_keys";
const MAX_GROUP_ROWS: usize = 8192;
/// Of an extent's size.
const GROUPS_IN_AN_EXTENT: usize = 64;
/// In a row group so small, a larger one saves nothing.
const MAX_DICTIONARY_BYTES: usize = 4 << 10;
const MIN_GROUP_BYTES: usize = 1 << 10;

/// A file that is written once is never merged, so its pieces stay, and readers need not look at
/// its head. They may go on for `gc_after` when it has been removed, or for as long as it is pinned.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Segment {
    pub pin: Pin,
    pub pieces: Pieces,
    pub first_key: Key,
    pub rows: u64,
    /// How many columns the dataframe had when it was written.
    pub columns: usize,
}

/// Which of some stretches, given by their first keys, has `key` or would have it.
pub fn owner<T>(stretches: &[T], first_key: impl Fn(&T) -> &Key, key: &Key) -> usize {
    stretches.partition_point(|it| first_key(it) <= key).saturating_sub(1)
}

impl Segment {
    pub fn bytes(&self) -> u64 {
        self.pieces.last().map_or(0, end_of)
    }

    /// Of each row group.
    pub async fn first_keys(&self, reader: &Reader) -> Result<Vec<Key>, Error> {
        let footer = Footer::within(self.pieces.clone()).read(reader).await?;
        let keys = Footer::value(&footer, FIRST_KEYS).map(|text| text.split(' ').map(hex::decode));
        let keys = keys.and_then(|keys| keys.map(|key| key.ok().map(Key::from)).collect());
        Ok(keys.ok_or(Cause::Damaged(format!("{} does not list its keys", self.pin.path())))?)
    }

    /// A row group as it is stored, which may be of other types and lack the last columns.
    pub async fn stored_group(&self, number: usize, reader: &Reader) -> Result<RecordBatch, Error> {
        let groups = RowGroups {
            footer: Footer::within(self.pieces.clone()),
            numbers: vec![number],
            pieces: self.pieces.iter().copied().collect(),
        };
        let batches = groups.batches(
            (0..self.columns).collect(),
            MAX_GROUP_ROWS,
            reader.clone(),
            Pace::Exact,
        );
        let whole = Box::pin(batches).try_next().await?;
        let whole = whole
            .ok_or_else(|| Cause::Damaged(format!("{} has an empty row group", self.pin.path())))?;
        Ok(RecordBatch::try_from_iter(whole.arrays.into_iter().map(|it| ("", it)))?)
    }

    pub async fn group(
        &self,
        number: usize,
        shape: &Shape,
        reader: &Reader,
    ) -> Result<RecordBatch, Error> {
        shape.of_stored(&self.stored_group(number, reader).await?)
    }
}

impl Shape {
    pub(super) fn of_stored(&self, rows: &RecordBatch) -> Result<RecordBatch, Error> {
        let columns =
            self.widen(0..self.schema.fields().len(), rows.columns().to_vec(), rows.num_rows())?;
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }

    /// The `wanted` columns, of which a segment has `stored` the first, and lacks the others.
    pub(super) fn widen(
        &self,
        wanted: impl IntoIterator<Item = usize>,
        stored: Vec<ArrayRef>,
        rows: usize,
    ) -> Result<Vec<ArrayRef>, Error> {
        let mut stored = stored.into_iter();
        let column = |position| match stored.next() {
            Some(values) => conform(&values, self.schema.field(position)),
            None => self.default(position, rows),
        };
        wanted.into_iter().map(column).collect()
    }
}

/// Takes rows in order of key.
pub struct Writer {
    shape: Shape,
    parquet: ArrowWriter<Vec<u8>>,
    first_keys: Vec<Key>,
    group_bytes: usize,
    /// What the open row group would take in memory.
    open_bytes: usize,
    rows: u64,
}

impl Writer {
    pub fn new(shape: &Shape, extent_bytes: usize) -> Result<Self, Error> {
        // What is well compressed already is stored as it is, so a reader inflates only its own columns.
        let mut properties = WriterProperties::builder()
            .set_compression(Compression::ZSTD(ZstdLevel::default()))
            .set_dictionary_page_size_limit(MAX_DICTIONARY_BYTES)
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_offset_index_disabled(true);
        let is_whole = |it: &&FieldRef| it.data_type().is_integer() || it.data_type().is_temporal();
        for field in shape.schema.fields().iter().filter(is_whole) {
            let column = ColumnPath::new(vec![field.name().clone()]);
            properties = properties
                .set_column_dictionary_enabled(column.clone(), false)
                .set_column_encoding(column.clone(), Encoding::DELTA_BINARY_PACKED)
                .set_column_compression(column, Compression::UNCOMPRESSED);
        }
        Ok(Self {
            parquet: ArrowWriter::try_new(
                Vec::new(),
                shape.schema.clone(),
                Some(properties.build()),
            )?,
            shape: shape.clone(),
            first_keys: Vec::new(),
            group_bytes: (extent_bytes / GROUPS_IN_AN_EXTENT).max(MIN_GROUP_BYTES),
            open_bytes: 0,
            rows: 0,
        })
    }

    /// Of its finished row groups.
    pub fn bytes(&self) -> usize {
        self.parquet.bytes_written()
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    /// Takes the first of `rows`, up to the end of a row group, and returns the others.
    pub fn write(&mut self, rows: &RecordBatch) -> Result<RecordBatch, Error> {
        let sizes = rows.columns().iter().map(|it| it.to_data().get_slice_memory_size());
        let row_bytes = sizes.sum::<Result<usize, _>>()?.div_ceil(rows.num_rows()).max(1);
        let room = (self.group_bytes - self.open_bytes).div_ceil(row_bytes);
        let room = room.min(MAX_GROUP_ROWS - self.parquet.in_progress_rows());
        let taken = room.min(rows.num_rows());
        if self.parquet.in_progress_rows() == 0 {
            self.first_keys
                .push(self.shape.key_cells(rows).row(0, &mut Vec::new()).to_vec().into());
        }
        self.parquet.write(&rows.slice(0, taken))?;
        (self.rows, self.open_bytes) =
            (self.rows + taken as u64, self.open_bytes + taken * row_bytes);
        if taken == room {
            self.open_bytes = 0;
            self.parquet.flush()?;
        }
        Ok(rows.slice(taken, rows.num_rows() - taken))
    }

    pub async fn store(mut self, files: &Files, path: &FilePath) -> Result<Segment, Error> {
        let keys: Vec<_> = self.first_keys.iter().map(hex::encode).collect();
        self.parquet.append_key_value_metadata(KeyValue::new(FIRST_KEYS.into(), keys.join(" ")));
        let mut upload = files.upload(path, Cut::Anywhere);
        upload.write(&self.parquet.into_inner()?).await?;
        // Its name is random, so a put whose outcome is unknown has changed nothing that counts.
        let put = files.put(path, upload.finish().await?, Condition::Always).await;
        put.map_err(|error| {
            if let Cause::Unknown(cause) = error { Cause::Unavailable(cause) } else { error }
        })?;
        let overtaken = || Error::Conflict("another writer came first".into());
        let file = files.snapshot(path).await?.ok_or_else(overtaken)?;
        Ok(Segment {
            pin: file.pin(),
            pieces: file.pieces(0..u64::MAX, files).try_collect().await?,
            first_key: self.first_keys.swap_remove(0),
            rows: self.rows,
            columns: self.shape.schema.fields().len(),
        })
    }
}
