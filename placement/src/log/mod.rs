//! The node log: a durable table of small records, many to one fsync.
//!
//! Register state, small extents and the node's own identity are appended to numbered segments.
//! An index maps each key to its newest record. The log is the truth: the index is checked
//! against a digest at every start, and rebuilt from the log unless it adds up.

mod format;
mod recovery;
mod writer;

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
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
    recovery::Checkpoint,
    writer::{Request, Writer},
};

const FOLDER: &str = "log";
const MAX_OPEN_SEGMENTS: usize = 32;

/// The first byte of every key.
#[derive(Debug, Clone, Copy)]
#[repr(u8)]
pub enum Space {
    Accepted = b'a',
    Extent = b'e',
    Node = b'n',
    Promised = b'p',
}

impl Space {
    fn key(self, name: &[u8]) -> Bytes {
        [&[self as u8], name].concat().into()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    key: Bytes,
    /// A few bytes that the index keeps too, so that scans need not read the log.
    note: Bytes,
    body: Bytes,
}

impl Record {
    pub fn new(space: Space, name: &[u8]) -> Self {
        Self { key: space.key(name), note: Bytes::new(), body: Bytes::new() }
    }

    pub fn note(self, note: Bytes) -> Self {
        Self { note, ..self }
    }

    pub fn body(self, body: Bytes) -> Self {
        Self { body, ..self }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub segment: u32,
    pub offset: u32,
}

/// What the index holds for a key.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Row {
    at: Position,
    length: u32,
    pub note: Bytes,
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
    open_segments: Mutex<BTreeMap<u32, Arc<dyn DiskFile>>>,
    bytes: AtomicU64,
    /// After a failed write the index may be wrong, and only a restart checks it.
    index_failed: AtomicBool,
}

impl Shared {
    async fn segment(&self, segment: u32) -> io::Result<Arc<dyn DiskFile>> {
        if let Some(file) = self.open_segments.lock().get(&segment) {
            return Ok(file.clone());
        }
        let file = self.disk.open(&segment_name(segment)).await?;
        let mut open = self.open_segments.lock();
        if open.len() >= MAX_OPEN_SEGMENTS {
            open.pop_first();
        }
        open.insert(segment, file.clone());
        Ok(file)
    }

    async fn with_index<T: Send + 'static>(
        &self,
        work: impl FnOnce(&dyn Index) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.index_failed.load(Ordering::Acquire) {
            return Err(io::Error::other("its index could not be written; restart the node"));
        }
        let index = self.index.clone();
        self.env.offload(move || work(&*index)).await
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
            open_segments: Mutex::default(),
            bytes: AtomicU64::new(0),
            index_failed: AtomicBool::new(false),
        });
        recovery::recover(&shared).await?;
        let writer =
            supervisor.keep("log", Writer(shared.clone())).await.map_err(io::Error::other)?;
        Ok(Self { shared, writer })
    }

    /// Returns once `record` is fsynced, and visible to reads. Reads see nothing that is not.
    pub async fn put(&self, record: Record) -> io::Result<()> {
        self.writer.ask(|done| Request::Put(record, done)).await?.map_err(io::Error::other)
    }

    pub async fn find(&self, space: Space, name: &[u8]) -> io::Result<Option<Row>> {
        Ok(self.find_all(vec![(space, Bytes::copy_from_slice(name))]).await?.pop().flatten())
    }

    pub async fn find_all(&self, names: Vec<(Space, Bytes)>) -> io::Result<Vec<Option<Row>>> {
        let find = |index: &dyn Index, (space, name): (Space, Bytes)| {
            Ok(index.get(&space.key(&name))?.map(|row| codec::decode(&row)).transpose()?)
        };
        self.shared
            .with_index(move |index| names.into_iter().map(|name| find(index, name)).collect())
            .await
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
        let rows = self.shared.with_index(move |index| index.scan(&keys, limit)).await?;
        rows.into_iter().map(|(key, row)| Ok((key.slice(1..), codec::decode(&row)?))).collect()
    }

    pub async fn body(&self, row: &Row) -> io::Result<Bytes> {
        let segment = self.shared.segment(row.at.segment).await?;
        let bytes = segment.read(row.at.offset.into(), row.length as usize).await?;
        let (record, _) = format::decode_record(&bytes).ok_or_else(|| recovery::damaged(row.at))?;
        Ok(record.body)
    }

    /// The decoded body of a record.
    pub async fn get<T: DeserializeOwned>(
        &self,
        space: Space,
        name: &[u8],
    ) -> io::Result<Option<T>> {
        match self.find(space, name).await? {
            Some(row) => Ok(Some(codec::decode(&self.body(&row).await?)?)),
            None => Ok(None),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.shared.bytes.load(Ordering::Relaxed)
    }
}
