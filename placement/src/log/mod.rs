//! The node log: a durable table of small records, many to one fsync.
//!
//! Register state, small extents and the node's own identity are appended to numbered segments.
//! An index maps each key to its newest record. The log is the truth: the index is checked
//! against a digest at every start, and rebuilt from the log unless it adds up. Space comes back
//! by copying what is still wanted out of the oldest segment, and removing that.

mod cleaning;
mod format;
mod fresh;
mod recovery;
mod writer;

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use dunlin_gossip::{
    Env, Mailbox, Supervisor, codec,
    seam::{Disk, DiskFile, Index, KeyRange},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

#[cfg(test)]
pub(crate) use self::format::{decode_group, decode_record, encode_group};
use self::{
    fresh::Fresh,
    recovery::Checkpoint,
    writer::{Request, Task, Writer},
};

const FOLDER: &str = "log";
const MAX_OPEN_SEGMENTS: usize = 32;
const AGREEING_READS: usize = 3;
const MAX_READS: usize = 64;
pub const PAGE_ROWS: usize = 1024;

/// The first byte of every key.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Space {
    /// By a register's name. The note is a `Gist`, and the body is the value's.
    Accepted = b'a',
    /// By an extent's id. The note is a `Tag`, and the body is the extent unless that is a file.
    Extent = b'e',
    /// The node's identity, its ring, and the number of its oldest segment.
    Node = b'n',
    /// The extents again, by the path that owns them. The note is their write and their stamp.
    Owned = b'o',
    /// By a register's name. The note is a `Ballot`.
    Promised = b'p',
    /// Deferred appends. The note is the path, and the body is a `Stash` and then the bytes.
    Spool = b's',
}

impl Space {
    fn key(self, name: &[u8]) -> Bytes {
        [&[self as u8], name].concat().into()
    }

    /// The name in `key`, if it is of this space.
    pub fn name_in(self, key: &Bytes) -> Option<Bytes> {
        (key.first() == Some(&(self as u8))).then(|| key.slice(1..))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    key: Bytes,
    /// A few bytes that the index keeps too, so that scans need not read the log.
    /// A record without one removes its key.
    note: Option<Bytes>,
    body: Bytes,
}

impl Record {
    pub fn new(space: Space, name: &[u8]) -> Self {
        Self { key: space.key(name), note: Some(Bytes::new()), body: Bytes::new() }
    }

    pub fn removal(space: Space, name: &[u8]) -> Self {
        Self { note: None, ..Self::new(space, name) }
    }

    pub fn note(self, note: &impl Serialize) -> Self {
        Self { note: Some(codec::encode(note)), ..self }
    }

    pub fn body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub segment: u32,
    pub offset: u32,
}

/// What the index holds for a key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    at: Position,
    length: u32,
    /// False also if its body rotted, and only its note could be kept.
    pub has_body: bool,
    note: Bytes,
}

impl Row {
    pub fn note<T: DeserializeOwned>(&self) -> io::Result<T> {
        Ok(codec::decode(&self.note)?)
    }
}

fn segment_name(segment: u32) -> String {
    format!("{FOLDER}/{segment:010}")
}

/// What readers and the writer share. It outlives the writer actor.
struct Shared {
    env: Env,
    disk: Arc<dyn Disk>,
    index: Arc<dyn Index>,
    checkpoint: Mutex<Checkpoint>,
    fresh: Mutex<Fresh>,
    /// Held to change the index.
    indexing: tokio::sync::Mutex<()>,
    open_segments: Mutex<BTreeMap<u32, Arc<dyn DiskFile>>>,
    /// Every segment, and its size.
    sizes: Mutex<BTreeMap<u32, u32>>,
    /// After a failure the index may be wrong, and is not believed until it has been rebuilt.
    index_failed: AtomicBool,
}

impl Shared {
    async fn segment(&self, segment: u32) -> io::Result<Arc<dyn DiskFile>> {
        if let Some(file) = self.open_segments.lock().get(&segment) {
            return Ok(file.clone());
        }
        let file = self.disk.open(&segment_name(segment)).await?;
        let (sizes, mut open) = (self.sizes.lock(), self.open_segments.lock());
        if open.len() >= MAX_OPEN_SEGMENTS {
            open.pop_first();
        }
        // A handle on one that has just been removed would keep its space.
        if sizes.contains_key(&segment) {
            open.insert(segment, file.clone());
        }
        Ok(file)
    }

    async fn with_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Index) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        self.check_index()?;
        let outcome = self.with_raw_index(work).await;
        self.check_index().and(outcome)
    }

    fn check_index(&self) -> io::Result<()> {
        match self.index_failed.load(Ordering::Acquire) {
            true => Err(io::Error::other("its index has failed, and is being rebuilt")),
            false => Ok(()),
        }
    }

    async fn with_raw_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Index) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let index = self.index.clone();
        let outcome = self.env.offload(move || work(&*index)).await;
        outcome.inspect_err(|_| self.index_failed.store(true, Ordering::Release))
    }

    async fn rows(&self, keys: Vec<Bytes>) -> io::Result<Vec<Option<Row>>> {
        self.check_index()?;
        let (known, asked_at): (Vec<_>, _) = {
            let fresh = self.fresh.lock();
            (keys.iter().map(|key| fresh.find(key)).collect(), fresh.end)
        };
        let is_absent = |key| (!self.index.may_hold(key)).then_some(None);
        let known: Vec<_> =
            known.into_iter().zip(&keys).map(|(row, key)| row.or_else(|| is_absent(key))).collect();
        if known.iter().all(Option::is_some) {
            return self.check_index().map(|()| known.into_iter().flatten().collect());
        }
        let find = |index: &dyn Index, (key, known): (Bytes, _)| match known {
            Some(row) => Ok(row),
            None => Ok(index.get(&key)?.map(|row| codec::decode(&row)).transpose()?),
        };
        let asked = keys.clone().into_iter().zip(known);
        let rows: Vec<Option<Row>> =
            self.with_index(move |index| asked.map(|it| find(index, it)).collect()).await?;
        let found = keys.into_iter().zip(&rows).filter_map(|(key, row)| Some((key, row.clone()?)));
        self.fresh.lock().recall(found, asked_at);
        Ok(rows)
    }

    async fn record(&self, row: &Row) -> io::Result<Record> {
        let segment = self.segment(row.at.segment).await?;
        let bytes = segment.read(row.at.offset.into(), row.length as usize).await?;
        Ok(format::decode_record(&bytes).ok_or_else(|| recovery::damaged(row.at))?.0)
    }

    /// Reads until several reads agree. Nothing is given up for rotten that a disk has merely
    /// misread, since it may be the last copy (G7).
    async fn read_for_sure(&self, at: Position, length: usize) -> io::Result<Bytes> {
        let (file, mut last, mut agreeing) = (self.segment(at.segment).await?, Bytes::new(), 0);
        for _ in 0..MAX_READS {
            let bytes = file.read(at.offset.into(), length).await?;
            (agreeing, last) = (if bytes == last { agreeing + 1 } else { 1 }, bytes);
            if agreeing == AGREEING_READS {
                return Ok(last);
            }
        }
        Err(io::Error::new(io::ErrorKind::Interrupted, "the disk reads something else each time"))
    }

    /// `None` if the record is surely gone.
    async fn salvage(&self, row: &Row) -> io::Result<Option<Record>> {
        for _ in 0..AGREEING_READS {
            match self.read_for_sure(row.at, row.length as usize).await {
                Ok(bytes) => return Ok(format::decode_record(&bytes).map(|(record, _)| record)),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => return Err(error),
                Err(_) => {}
            }
        }
        Ok(None)
    }
}

#[derive(Clone)]
pub struct Log {
    shared: Arc<Shared>,
    writer: Mailbox<Request>,
}

impl Log {
    pub async fn open(
        env: Env,
        supervisor: &Supervisor,
        disk: Arc<dyn Disk>,
        index: Arc<dyn Index>,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            env,
            disk,
            index,
            checkpoint: Mutex::default(),
            fresh: Mutex::default(),
            indexing: Default::default(),
            open_segments: Mutex::default(),
            sizes: Mutex::default(),
            index_failed: AtomicBool::new(false),
        });
        recovery::recover(&shared).await?;
        let writer =
            supervisor.keep("log", Writer(shared.clone())).await.map_err(io::Error::other)?;
        Ok(Self { shared, writer })
    }

    async fn ask_writer(&self, task: Task) -> io::Result<()> {
        self.writer.ask(|done| Request::Do(task, done)).await?.map_err(io::Error::other)
    }

    /// Returns once `records` are fsynced, all or none. Reads see nothing that is not.
    pub async fn put(&self, records: impl Into<Vec<Record>>) -> io::Result<()> {
        self.ask_writer(Task::Put(records.into())).await
    }

    pub async fn find(&self, space: Space, name: &[u8]) -> io::Result<Option<Row>> {
        Ok(self.shared.rows(vec![space.key(name)]).await?.pop().flatten())
    }

    pub async fn find_all(&self, names: &[(Space, Bytes)]) -> io::Result<Vec<Option<Row>>> {
        self.shared.rows(names.iter().map(|(space, name)| space.key(name)).collect()).await
    }

    /// The first `limit` names of `space` in `names`, in order.
    pub async fn scan(
        &self,
        space: Space,
        names: &KeyRange,
        limit: usize,
    ) -> io::Result<Vec<(Bytes, Row)>> {
        let whole = KeyRange::with_prefix(&space.key(&[]));
        let end = names.end.as_ref().map(|end| space.key(end)).or(whole.end);
        let keys = KeyRange { start: space.key(&names.start), end };
        if self.shared.fresh.lock().has_any_in(&keys) {
            self.shared.index_the_fresh().await?;
        }
        let decode = |(key, row): (Bytes, Bytes)| Ok((key.slice(1..), codec::decode(&row)?));
        let scan =
            move |index: &dyn Index| index.scan(&keys, limit)?.into_iter().map(decode).collect();
        self.shared.with_index(scan).await
    }

    /// Takes the next page off the front of `rest`, until there is none.
    pub async fn next_page(
        &self,
        space: Space,
        rest: &mut KeyRange,
    ) -> io::Result<Option<Vec<(Bytes, Row)>>> {
        let rows = self.scan(space, rest, PAGE_ROWS).await?;
        let Some((last, _)) = rows.last() else { return Ok(None) };
        rest.start = KeyRange::successor(last);
        Ok(Some(rows))
    }

    /// The body of `row`. It fails if the record has been superseded or moved, and its space reused.
    pub async fn body(&self, row: &Row) -> io::Result<Bytes> {
        match row.has_body {
            true => Ok(self.shared.record(row).await?.body),
            false => Err(recovery::damaged(row.at)),
        }
    }

    /// The newest row of a key, with its body.
    pub async fn read(&self, space: Space, name: &[u8]) -> io::Result<Option<(Row, Bytes)>> {
        let mut failed: Option<(Position, io::Error)> = None;
        loop {
            let Some(row) = self.find(space, name).await? else { return Ok(None) };
            if let Some((_, error)) = failed.take_if(|(at, _)| *at == row.at) {
                return Err(error);
            }
            match self.body(&row).await {
                Ok(body) => return Ok(Some((row, body))),
                Err(error) => failed = Some((row.at, error)),
            }
        }
    }

    pub async fn remove_all(&self, space: Space) -> io::Result<()> {
        let mut rest = KeyRange::default();
        while let Some(rows) = self.next_page(space, &mut rest).await? {
            let removals = rows.iter().map(|(name, _)| Record::removal(space, name));
            self.put(removals.collect::<Vec<_>>()).await?;
        }
        Ok(())
    }

    pub fn bytes(&self) -> u64 {
        self.shared.sizes.lock().values().map(|size| u64::from(*size)).sum()
    }

    pub fn end(&self) -> Position {
        self.shared.fresh.lock().end
    }

    /// The last place at which records were lost whose keys are not known.
    pub fn last_loss(&self) -> Option<Position> {
        self.shared.checkpoint.lock().last_loss
    }

    /// Rebuilds the index if it has failed. Returns false if records turned out to be lost since
    /// `whole_from`. The log then answers nothing more: it would deny promises that it has made.
    pub async fn mend_index(&self, whole_from: Position) -> io::Result<bool> {
        if self.shared.index_failed.load(Ordering::Acquire) {
            self.ask_writer(Task::RebuildIndex).await?;
            if self.last_loss() >= Some(whole_from) {
                return Ok(false);
            }
            self.shared.index_failed.store(false, Ordering::Release);
        }
        Ok(true)
    }
}
