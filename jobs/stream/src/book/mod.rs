//! A book: a log of events and an ordered table of entries, which change together.
//!
//! It is a log-structured merge tree whose write-ahead log is a Dunlin file, and is also what its
//! readers follow. The file's label lists the **runs**, which hold the entries as of some offset. The
//! records after that are replayed into memory.
//!
//! One node owns a book. It takes it by appending a record, and appends each later one on condition of
//! the version that its last has left. After any error it drops the [`Book`], with all that it has not
//! committed, and so never has to ask what became of a write.

mod follow;
mod keys;
mod layers;
mod library;
mod record;
mod run;
mod shelf;
mod tiers;
mod upkeep;

use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use dunlin_gossip::codec;
use dunlin_placement::{
    Attributes, Condition, Error as Cause, FilePath, Files, Snapshot, Store, Version, Written,
};
use tokio::time::Instant;

pub use self::{
    follow::Follower,
    keys::{number_in, past, record_key, sortable, space},
    layers::Entry,
    library::Library,
    record::{Bookmark, Cursor, Event, Faults, Header, Marks, Position, Record, Standing, garbled},
    run::Cache,
    shelf::Shelf,
};
use self::{
    layers::Layers, library::Share, record::put_field, tiers::Job, upkeep::WORTH_A_RUN_BYTES,
};
use crate::{Result, bell, row};

const ARENA_BYTES: usize = 32 << 10;
const QUIET_AFTER: Duration = Duration::from_secs(20);
/// Whoever has more to write stops at about so many, and goes on in the next record.
pub const RECORD_BYTES: usize = 1 << 20;
const MAX_RECORD_BYTES: usize = 1 << 30;
pub const READ_BYTES: u64 = 1 << 20;

/// The file, which is made empty if it is absent.
pub async fn ensure(files: &Files, path: &FilePath) -> Result<Snapshot> {
    if let Some(file) = files.snapshot(path).await? {
        return Ok(file);
    }
    match files
        .put(path, files.payload(path, &[], Attributes::default()).await?, Condition::IfAbsent)
        .await
    {
        Ok(_) | Err(Cause::Exists) => Ok(files.snapshot(path).await?.ok_or(Cause::NotFound)?),
        Err(cause) => Err(cause.into()),
    }
}

/// Changes nothing but its version, on which its owner's next record is conditional.
pub async fn fence(files: &Files, file: &Snapshot) -> Result<Written, Cause> {
    let nothing = files.payload(&file.path, &[], Attributes::default()).await?;
    files.append_if(&file.path, nothing, Condition::IfGeneration(file.summary.generation)).await
}

pub struct Book {
    library: Library,
    pub path: FilePath,
    /// The version at which this owner took it.
    term: Version,
    pub version: Version,
    /// The offsets that the file has, and that of its last record.
    pub start: u64,
    pub end: u64,
    last_record: u64,
    /// With what has not been committed.
    layers: Layers,
    pub header: Header,
    pub committed: Header,
    /// Of the next record.
    events: Vec<u8>,
    entries: Vec<u8>,
    arena: BytesMut,
    flushed: u64,
    /// With the offset that it flushes to.
    flush: Option<(Job, u64)>,
    merges: Vec<Job>,
    runs_begun: u64,
    share: Option<Share>,
    written: Instant,
    swept: Instant,
}

impl Book {
    /// Takes it from whoever owns it.
    pub async fn open(library: &Library, path: FilePath) -> Result<Self> {
        let (files, mut tries) = (library.store.files(), 0);
        // It takes the book first and reads it then, or a busy owner would never let it.
        let (file, shelf, mut book) = loop {
            let file = ensure(files, &path).await?;
            let (header, shelf) =
                futures::try_join!(Header::last(files, Some(&file)), Shelf::of(files, &file))?;
            let mut book = Self::at(library, &file, header, shelf.flushed);
            match book.append(None).await {
                Ok(()) => break (file, shelf, book),
                Err(dunlin_query::Error::Swarm(Cause::WrongVersion { .. })) if tries < 3 => {
                    tries += 1;
                    fence(files, &file).await?;
                }
                Err(error) => return Err(error),
            }
        };
        (book.term, book.layers) =
            (book.version, shelf.load(files, &file, &library.cache, |_| true).await?);
        if !shelf.runs.is_empty() || file.summary.size > WORTH_A_RUN_BYTES {
            book.sweep();
        }
        Ok(book)
    }

    fn at(library: &Library, file: &Snapshot, header: Header, flushed: u64) -> Self {
        Self {
            library: library.clone(),
            path: file.path.clone(),
            term: Version::default(),
            version: file.summary.version,
            start: file.summary.start,
            end: file.summary.size,
            last_record: 0,
            layers: Layers::default(),
            committed: header.clone(),
            header,
            events: Vec::new(),
            entries: Vec::new(),
            arena: BytesMut::new(),
            flushed,
            flush: None,
            merges: Vec::new(),
            runs_begun: 0,
            share: None,
            written: Instant::now(),
            swept: Instant::now(),
        }
    }

    pub fn store(&self) -> &Store {
        &self.library.store
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        self.layers.get(key).await
    }

    /// See [`Layers::page`].
    pub async fn page(&self, from: &[u8], to: &[u8], most: usize) -> Result<Vec<Entry>> {
        self.layers.page(from, to, most).await
    }

    /// Like [`Book::page`], and of no more than a record's bytes. Also returns where the next page
    /// begins, unless this is the last.
    pub async fn leaf(
        &self,
        from: &[u8],
        to: &[u8],
        most: usize,
    ) -> Result<(Vec<Entry>, Option<Bytes>)> {
        let (mut walk, mut page, mut bytes) = (self.layers.walk(from, to, false), Vec::new(), 0);
        while let Some((key, value)) = walk.next().await? {
            if page.len() >= most || bytes >= RECORD_BYTES {
                return Ok((page, Some(Bytes::copy_from_slice(&key))));
            } else if !value.is_empty() {
                bytes += key.len() + value.len();
                page.push((key, value));
            }
        }
        Ok((page, None))
    }

    fn remember(&mut self, key: &[u8], value: &[&[u8]]) {
        let length = key.len() + value.iter().map(|it| it.len()).sum::<usize>();
        if self.arena.capacity() < length {
            self.arena = BytesMut::with_capacity(length.max(ARENA_BYTES));
        }
        [key].iter().chain(value).for_each(|it| self.arena.put_slice(it));
        let mut value = self.arena.split().freeze();
        self.layers.recent.insert(value.split_to(key.len()), value);
    }

    /// An empty `value` deletes the entry.
    pub fn put(&mut self, key: &[u8], value: &[u8]) {
        put_field(&mut self.entries, &[key]);
        put_field(&mut self.entries, &[value]);
        self.remember(key, &[value]);
    }

    pub fn delete(&mut self, key: &[u8]) {
        self.put(key, &[]);
    }

    /// An event for the next stage. Its id is `id`'s parts, and its rows are cells.
    pub fn pass_on(&mut self, id: &[&[u8]], old: Option<&[u8]>, new: Option<&[u8]>) {
        self.header.position.0 += 1;
        self.events.put_u8(Marks::NONE.0);
        self.events.put_u32_le(1 + id.iter().map(|it| it.len() as u32).sum::<u32>());
        self.events.put_u8(space::PASSING);
        id.iter().for_each(|it| self.events.put_slice(it));
        for cells in [old, new] {
            match cells {
                Some(cells) => {
                    put_field(&mut self.events, &[&row::front(self.header.position, 0), cells])
                }
                None => put_field(&mut self.events, &[]),
            }
        }
    }

    /// Changes a table's row. `old` is what `key` has, and `new` are cells and their layout.
    pub fn revise(
        &mut self,
        marks: Marks,
        key: &[u8],
        old: Option<&[u8]>,
        new: Option<(&[u8], u8)>,
    ) {
        self.header.position.0 += 1;
        self.header.rows =
            (self.header.rows + u64::from(new.is_some())).saturating_sub(old.is_some().into());
        let front = row::front(self.header.position, new.map_or(0, |(_, layout)| layout));
        let new = new.map_or([&[][..]; 2], |(cells, _)| [&front, cells]);
        self.events.put_u8(marks.0);
        [&[key][..], &[old.unwrap_or_default()], &new]
            .iter()
            .for_each(|it| put_field(&mut self.events, it));
        self.remember(key, &new);
    }

    /// Replaces a table's row by itself, so that the record which has written it can go.
    pub fn restate(&mut self, key: &[u8], old: &[u8]) {
        let new = row::restated(old, Position(self.header.position.0 + 1));
        self.announce(Event { marks: Marks::NONE, id: key, old, new: &new });
        self.remember(key, &[&new]);
    }

    /// An event, and no more.
    pub fn announce(&mut self, event: Event) {
        self.header.position.0 += 1;
        event.write(&mut self.events);
    }

    /// Of the next record.
    pub fn pending_bytes(&self) -> usize {
        self.events.len() + self.entries.len()
    }

    async fn append(&mut self, label: Option<Bytes>) -> Result<()> {
        let (files, now) = (self.library.store.files(), self.library.store.rpc().env.now());
        self.header.events = (self.header.position.0 - self.committed.position.0) as u32;
        (self.header.time, self.header.records) = (now, self.header.records + 1);
        if self.pending_bytes() + self.header.own.len() > MAX_RECORD_BYTES {
            return Err("its rows are too large: a few of them take over 1 GiB".to_owned().into());
        }
        let (events, entries) =
            (std::mem::take(&mut self.events), std::mem::take(&mut self.entries));
        let bytes = Record::encode(&events, &entries, &self.header);
        drop((events, entries));
        let mut payload = files.payload(&self.path, &bytes, Attributes::default()).await?;
        if let Some(label) = label {
            payload = payload.labelled(label, None)?;
        }
        self.version = files.append_after(&self.path, payload, self.version).await?.version;
        (self.last_record, self.end) = (self.end, self.end + bytes.len() as u64);
        self.committed = self.header.clone();
        bell::ring(&self.library.store, &self.path, self.version);
        Ok(())
    }

    /// Writes a record, if there is anything to say.
    pub async fn commit(&mut self) -> Result<()> {
        if self.events.get(1 + size_of::<u32>()).is_some_and(|space| *space != space::PASSING) {
            self.put(&record_key(self.header.position), &self.end.to_be_bytes());
        }
        let has_news = self.pending_bytes() > 0 || self.header != self.committed;
        let replaced = self.shelve().await?;
        if has_news || replaced.is_some() {
            let runs = self.layers.runs.iter().map(|it| it.listing.clone());
            let label = replaced
                .is_some()
                .then(|| codec::encode(&Shelf { flushed: self.flushed, runs: runs.collect() }));
            self.append(label).await?;
        }
        if has_news {
            self.written = Instant::now();
        }
        for path in replaced.into_iter().flatten() {
            let files = self.library.store.files().clone();
            self.library.store.rpc().env.spawn(async move { files.remove(&path).await.ok() });
        }
        self.begin_jobs()
    }

    pub fn is_quiet(&self) -> bool {
        self.written.elapsed() > QUIET_AFTER
    }

    /// How much of the log could go, once no reader needs what lies before `offset`.
    pub fn spare(&self, offset: u64) -> u64 {
        offset.min(self.flushed).min(self.last_record).saturating_sub(self.start)
    }

    pub async fn trim(&mut self, offset: u64) -> Result<()> {
        let (before, unchanged) =
            (self.start + self.spare(offset), Condition::IfVersion(self.version));
        if before > self.start {
            self.version =
                self.store().files().trim_if(&self.path, before, unchanged).await?.version;
            self.start = before;
        }
        Ok(())
    }
}
