//! Reading a file's footer, once for each process.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use arrow::datatypes::TimeUnit;
use datafusion::{
    datasource::physical_plan::parquet::{Int96Coercer, transform_schema_to_view},
    parquet::{
        arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions},
        file::metadata::{FooterTail, ParquetMetaDataReader},
    },
};
use dunlin_placement::{Piece, Placed};
use quick_cache::{Weighter, sync::Cache};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    extract::{Reader, reader::end_of},
};

const CACHE_BYTES: u64 = 32 << 20;
const MAX_FOOTER_BYTES: u64 = 64 << 20;
/// Most footers come with the first read.
const FIRST_READ_BYTES: u64 = 64 << 10;

/// A file's last piece and its offset. An extent never changes, and belongs to one file.
type Key = (u64, Piece);

#[derive(Clone)]
struct BySize;

impl Weighter<Key, ArrowReaderMetadata> for BySize {
    fn weight(&self, _: &Key, footer: &ArrowReaderMetadata) -> u64 {
        footer.metadata().memory_size() as u64
    }
}

static CACHE: LazyLock<Cache<Key, ArrowReaderMetadata, BySize>> =
    LazyLock::new(|| Cache::with_weighter(256, CACHE_BYTES, BySize));

/// The pieces in which a file's footer may lie.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Footer(Vec<(u64, Piece)>);

impl Footer {
    /// For a footer that is known to begin at `offset` or later.
    pub fn after(file: &[Placed], offset: u64) -> Self {
        let pieces = file.iter().map(|placed| (placed.offset, placed.piece));
        Self(pieces.filter(|piece| end_of(piece) > offset).collect())
    }

    pub fn within(file: Vec<(u64, Piece)>) -> Self {
        Self(file)
    }

    /// What the file's writer has noted under `key`.
    pub fn value<'a>(footer: &'a ArrowReaderMetadata, key: &str) -> Option<&'a str> {
        let mut pairs = footer.metadata().file_metadata().key_value_metadata()?.iter();
        pairs.find(|it| it.key == key)?.value.as_deref()
    }

    pub async fn read(&self, reader: &Reader) -> Result<ArrowReaderMetadata, Error> {
        let last = self.0.last().ok_or_else(|| Error::Failed("it is empty".into()))?;
        CACHE.get_or_insert_async(last, self.fetch(reader, end_of(last))).await
    }

    async fn fetch(&self, reader: &Reader, size: u64) -> Result<ArrowReaderMetadata, Error> {
        let read = |range| reader.read_whole(self.0.clone(), range);
        let no_footer =
            || Error::Failed("it does not end in a Parquet footer: is it cut short?".into());
        let mut tail = read(size.saturating_sub(FIRST_READ_BYTES)..size).await?;
        let end = tail
            .last_chunk()
            .and_then(|end| FooterTail::try_new(end).ok())
            .ok_or_else(no_footer)?;
        let length = end.metadata_length() + 8;
        if end.is_encrypted_footer() || length as u64 > MAX_FOOTER_BYTES {
            return Err(Error::Failed("its footer is encrypted, or larger than 64 MiB".into()));
        } else if length > tail.len() {
            tail = read(size.saturating_sub(length as u64)..size).await?;
        }
        let start = tail.len().checked_sub(length).ok_or_else(no_footer)?;
        let metadata =
            Arc::new(ParquetMetaDataReader::decode_metadata(&tail[start..tail.len() - 8])?);
        let plain = ArrowReaderMetadata::try_new(metadata.clone(), ArrowReaderOptions::new())?;
        // As nanoseconds, Spark's times after 2262 would wrap around.
        let in_micros =
            Int96Coercer::new(plain.parquet_schema(), plain.schema(), &TimeUnit::Microsecond);
        // Strings as views, as DataFusion itself reads them.
        let schema =
            transform_schema_to_view(in_micros.coerce().as_ref().unwrap_or(plain.schema()))
                .with_metadata(HashMap::new());
        Ok(ArrowReaderMetadata::try_new(
            metadata,
            ArrowReaderOptions::new().with_schema(schema.into()),
        )?)
    }
}
