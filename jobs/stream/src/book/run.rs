//! A run: a file of entries in order of key, which is written once.
//!
//! ```text
//! run     = section… contents
//! section = block… index
//! block   = entry…
//! index   = each block's first key and offset, and a Bloom filter of the section's keys
//! ```
//!
//! Only the contents, with a line for each section, stay in memory. The rest goes through a cache.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use datafusion::parquet::bloom_filter::Sbbf;
use dunlin_gossip::codec;
use dunlin_placement::{Condition, Cut, Error as Cause, FilePath, Files, Pin, Upload};
use dunlin_query::stream::{Pieces, Reader};
use futures::TryStreamExt;
use quick_cache::{Weighter, sync};
use serde::{Deserialize, Serialize};

use super::record::{garbled, put_field, take_field};
use crate::Result;

const BLOCK_BYTES: usize = 32 << 10;
const SECTION_BYTES: usize = 512 << 10;
const FALSE_POSITIVES: f64 = 0.005;
/// So that writing one takes little memory.
const EXTENT_BYTES: usize = 2 << 20;

/// What a book's label says of a run. Its pieces stay as they are, and outlast its removal by `gc_after`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    /// Random.
    pub id: u64,
    pub pin: Pin,
    pieces: Pieces,
    pub contents: Range<u64>,
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    sections: Vec<Section>,
    last_key: Bytes,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub first_key: Bytes,
    start: u64,
    index: Range<u64>,
}

struct Index {
    blocks: Vec<(Bytes, u64)>,
    filter: Sbbf,
}

/// With where each entry begins.
struct Block(Bytes, Vec<u32>);

#[derive(Clone)]
enum Cached {
    Index(Arc<Index>),
    Block(Arc<Block>),
}

#[derive(Clone)]
struct BySize;

impl Weighter<(u64, u64), (Cached, u64)> for BySize {
    fn weight(&self, _: &(u64, u64), (_, bytes): &(Cached, u64)) -> u64 {
        *bytes
    }
}

/// By a run's id and an offset in it.
pub struct Cache(sync::Cache<(u64, u64), (Cached, u64), BySize>);

impl Cache {
    pub fn new(bytes: usize) -> Arc<Self> {
        Arc::new(Self(sync::Cache::with_weighter(64, bytes as u64, BySize)))
    }
}

pub struct Run {
    pub listing: Listing,
    contents: Contents,
    reader: Reader,
    cache: Arc<Cache>,
}

/// Which of some stretches has `key`, or would have it.
fn owner<T>(stretches: &[T], first_key: impl Fn(&T) -> &[u8], key: &[u8]) -> usize {
    stretches.partition_point(|it| first_key(it) <= key).saturating_sub(1)
}

impl Block {
    fn new(bytes: Bytes) -> Self {
        let (mut rest, mut starts) = (&bytes[..], vec![0]);
        while take_field(&mut rest).and_then(|_| take_field(&mut rest)).is_some()
            && !rest.is_empty()
        {
            starts.push((bytes.len() - rest.len()) as u32);
        }
        // What was read may be part of something larger.
        Self(Bytes::copy_from_slice(&bytes), starts)
    }

    /// Its entries from `key` on.
    fn from(&self, key: &[u8]) -> &[u8] {
        let is_before = |start: &u32| take_field(&mut &self.0[*start as usize..]) < Some(key);
        self.1
            .get(self.1.partition_point(is_before))
            .map_or(&[], |start| &self.0[*start as usize..])
    }
}

impl Run {
    pub async fn open(listing: Listing, reader: Reader, cache: Arc<Cache>) -> Result<Arc<Self>> {
        let contents = reader.read_whole(listing.pieces.clone(), listing.contents.clone()).await?;
        Ok(Arc::new(Self { contents: codec::decode(&contents)?, listing, reader, cache }))
    }

    pub fn bytes(&self) -> u64 {
        self.listing.contents.end
    }

    pub fn sections(&self) -> &[Section] {
        &self.contents.sections
    }

    pub fn may_overlap(&self, from: &[u8], to: &[u8]) -> bool {
        from <= &self.contents.last_key[..]
            && self.sections().first().is_some_and(|it| &it.first_key[..] <= to)
    }

    async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        Box::pin(self.reader.read_whole(self.listing.pieces.clone(), range)).await
    }

    async fn index(&self, section: &Section) -> Result<Arc<Index>> {
        let name = (self.listing.id, section.index.start);
        if let Some((Cached::Index(index), _)) = self.cache.0.get(&name) {
            return Ok(index);
        }
        let bytes = self.read(section.index.clone()).await?;
        let (blocks, filter): (_, Bytes) = codec::decode(&bytes)?;
        let index = Arc::new(Index { blocks, filter: Sbbf::new(&filter) });
        self.cache.0.insert(name, (Cached::Index(index.clone()), bytes.len() as u64));
        Ok(index)
    }

    /// The block that would have `key`, and the first key after it.
    async fn block<'a>(
        &self,
        section: &Section,
        index: &'a Index,
        key: &[u8],
    ) -> Result<(Arc<Block>, Option<&'a Bytes>)> {
        let number = owner(&index.blocks, |it| &it.0, key);
        let (start, next) =
            (index.blocks.get(number).ok_or_else(garbled)?.1, index.blocks.get(number + 1));
        let block = match self.cache.0.get(&(self.listing.id, start)) {
            Some((Cached::Block(block), _)) => block,
            _ => {
                let block = Arc::new(Block::new(
                    self.read(start..next.map_or(section.index.start, |it| it.1)).await?,
                ));
                let bytes = (block.0.len() + block.1.capacity() * size_of::<u32>()) as u64;
                self.cache
                    .0
                    .insert((self.listing.id, start), (Cached::Block(block.clone()), bytes));
                block
            }
        };
        Ok((block, next.map(|it| &it.0)))
    }

    /// An empty value says that the key was deleted.
    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        let section = &self.sections()[owner(self.sections(), |it| &it.first_key, key)];
        let index = self.index(section).await?;
        if !index.filter.check(key) {
            return Ok(None);
        }
        let (block, _) = self.block(section, &index, key).await?;
        let found =
            super::record::entries(block.from(key)).next().filter(|(found, _)| *found == key);
        Ok(found.map(|(_, value)| Bytes::copy_from_slice(value)))
    }

    /// Some entries from `key` on, and the key that the next begin with. `is_bulk` takes a whole
    /// section, past the cache.
    pub async fn entries(&self, key: &[u8], is_bulk: bool) -> Result<(Bytes, Option<Bytes>)> {
        let number = owner(self.sections(), |it| &it.first_key, key);
        let (section, next) =
            (&self.sections()[number], self.sections().get(number + 1).map(|it| &it.first_key));
        if is_bulk {
            let whole = self.read(section.start..section.index.start).await?;
            let before = super::record::entries(&whole).take_while(|(found, _)| *found < key);
            let skipped: usize =
                before.map(|(key, value)| key.len() + value.len() + 2 * size_of::<u32>()).sum();
            return Ok((whole.slice(skipped..), next.cloned()));
        }
        let index = self.index(section).await?;
        let (block, after) = self.block(section, &index, key).await?;
        Ok((block.0.slice_ref(block.from(key)), after.or(next).cloned()))
    }
}

/// Takes entries in order of key.
pub struct Writer {
    files: Files,
    path: FilePath,
    upload: Upload,
    contents: Contents,
    /// Of the open section: its offset, its entries, and its blocks' first keys and offsets.
    start: u64,
    entries: Vec<u8>,
    blocks: Vec<(Bytes, u64)>,
}

impl Writer {
    pub fn new(files: &Files, path: FilePath) -> Self {
        let upload = files.buffering(EXTENT_BYTES).upload(&path, Cut::Anywhere);
        let (contents, start, entries, blocks) = Default::default();
        Self { files: files.clone(), path, upload, contents, start, entries, blocks }
    }

    /// Returns whether it is time to [`Writer::end_section`].
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> bool {
        let offset = self.start + self.entries.len() as u64;
        if self.blocks.last().is_none_or(|(_, start)| offset - start >= BLOCK_BYTES as u64) {
            self.blocks.push((Bytes::copy_from_slice(key), offset));
        }
        put_field(&mut self.entries, &[key]);
        put_field(&mut self.entries, &[value]);
        self.entries.len() >= SECTION_BYTES
    }

    pub async fn end_section(&mut self) -> Result<()> {
        let keys: Vec<_> = super::record::entries(&self.entries).map(|(key, _)| key).collect();
        let (Some((first_key, _)), Some(last_key)) = (self.blocks.first(), keys.last()) else {
            return Ok(());
        };
        let (mut filter, mut bits) =
            (Sbbf::new_with_ndv_fpp(keys.len() as u64, FALSE_POSITIVES)?, Vec::new());
        keys.iter().for_each(|key| filter.insert(*key));
        filter.write_bitset(&mut bits)?;
        let (index, end) = (
            codec::encode(&(&self.blocks, Bytes::from(bits))),
            self.start + self.entries.len() as u64,
        );
        let section = Section {
            first_key: first_key.clone(),
            start: self.start,
            index: end..end + index.len() as u64,
        };
        (self.start, self.contents.last_key) =
            (section.index.end, Bytes::copy_from_slice(last_key));
        self.contents.sections.push(section);
        self.upload.write(&self.entries).await?;
        self.upload.write(&index).await?;
        self.entries.clear();
        self.blocks.clear();
        tokio::task::yield_now().await;
        Ok(())
    }

    /// `None` if it has no entries.
    pub async fn finish(mut self, id: u64, cache: Arc<Cache>) -> Result<Option<Arc<Run>>> {
        self.end_section().await?;
        let Self { files, path, mut upload, contents, start, .. } = self;
        if contents.sections.is_empty() {
            return Ok(None);
        }
        upload.write(&codec::encode(&contents)).await?;
        files.put(&path, upload.finish().await?, Condition::IfAbsent).await?;
        let file = files.snapshot(&path).await?.ok_or(Cause::NotFound)?;
        let pieces = file.pieces(0..u64::MAX, &files).try_collect().await?;
        let listing = Listing { id, pin: file.pin(), pieces, contents: start..file.summary.size };
        Ok(Some(Arc::new(Run { listing, contents, reader: Reader::Client(files.into()), cache })))
    }
}
