//! The newest rows, in sled. Whatever goes wrong with it, the answer is to start afresh.

use std::{
    fs, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    time::Duration,
};

use bytes::Bytes;

use crate::seam::{Index, IndexChange, KeyRange, MemoryIndex, disk::free_bytes};

const CACHE_BYTES: u64 = 16 << 20;
pub const SEGMENT_BYTES: usize = if cfg!(test) { 64 << 10 } else { 4 << 20 };
/// With less than this free, sled would soon fail again, and the rows are kept in memory.
const MIN_FREE_BYTES: u64 = 16 << 20;

pub enum Recent {
    Sled(sled::Db),
    Memory(MemoryIndex),
}

/// sled asserts things about its files that a garbled one makes false.
fn guarded<T>(work: impl FnOnce() -> sled::Result<T>) -> io::Result<T> {
    Ok(catch_unwind(AssertUnwindSafe(work)).map_err(|_| io::Error::other("sled panicked"))??)
}

impl Recent {
    pub fn open(folder: &Path) -> io::Result<Self> {
        let config = || sled::Config::new().path(folder).cache_capacity(CACHE_BYTES);
        let open = || guarded(|| config().segment_size(SEGMENT_BYTES).open().map(Self::Sled));
        // A database that this process has just dropped keeps its lock until its threads end.
        for _ in 0..100 {
            match open() {
                Err(error) if error.to_string().contains("acquire lock") => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                opened => return opened,
            }
        }
        open()
    }

    pub fn afresh(folder: &Path) -> Self {
        fs::remove_dir_all(folder).ok();
        let opened = fs::create_dir_all(folder).and_then(|()| match free_bytes(folder)? {
            ..MIN_FREE_BYTES => Err(io::ErrorKind::StorageFull.into()),
            _ => Self::open(folder),
        });
        opened.unwrap_or_else(|error| {
            tracing::warn!(%error, "the newest rows of an index are kept in memory");
            Self::Memory(MemoryIndex::default())
        })
    }

    pub fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match self {
            Self::Memory(rows) => rows.get(key),
            Self::Sled(rows) => Ok(guarded(|| rows.get(key))?.map(Bytes::from_owner)),
        }
    }

    pub fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
        let owned = |(key, value)| (Bytes::from_owner(key), Bytes::from_owner(value));
        match self {
            Self::Memory(rows) => rows.scan(range, limit),
            Self::Sled(rows) => guarded(|| {
                rows.range::<&[u8], _>(range.bounds())
                    .take(limit)
                    .map(|row| row.map(owned))
                    .collect()
            }),
        }
    }

    pub fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()> {
        let rows = match self {
            Self::Memory(rows) => return rows.apply(changes),
            Self::Sled(rows) => rows,
        };
        // One change is atomic by itself, and a batch takes a lock on the whole process.
        if let [(key, Some(value))] = &changes[..] {
            return guarded(|| rows.insert(key, &**value).map(drop));
        }
        let mut batch = sled::Batch::default();
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(&*key, &*value),
                None => batch.remove(&*key),
            }
        }
        guarded(|| rows.apply_batch(batch))
    }

    pub fn bytes_on_disk(&self) -> io::Result<u64> {
        match self {
            Self::Memory(_) => Ok(0),
            Self::Sled(rows) => guarded(|| rows.size_on_disk()),
        }
    }
}
