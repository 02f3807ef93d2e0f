//! The real index. Whatever goes wrong with sled, the answer is to start afresh.

use std::{
    fs, io,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use bytes::Bytes;
use parking_lot::RwLock;

use super::{Index, IndexChange, KeyRange, MemoryIndex, disk::free_bytes};

const CACHE_BYTES: u64 = 16 << 20;
const SEGMENT_BYTES: usize = 64 << 10;
/// With less than this free, sled would soon fail again, and the rows are kept in memory.
const MIN_FREE_BYTES: u64 = 16 << 20;
/// sled reuses its file, and seldom shortens it. Copying the rows does, but makes readers wait.
const MAX_COPIED_ROWS: usize = 20_000;
const TIDY_FROM_BYTES: u64 = 512 << 10;

enum Rows {
    Sled(sled::Db),
    Memory(MemoryIndex),
}

/// One table, in a folder of its own.
pub struct SledIndex {
    folder: PathBuf,
    rows: RwLock<Rows>,
    changes_since_tidy: AtomicU64,
}

/// sled asserts things about its files that a garbled one makes false.
fn guarded<T>(work: impl FnOnce() -> sled::Result<T>) -> io::Result<T> {
    Ok(catch_unwind(AssertUnwindSafe(work)).map_err(|_| io::Error::other("sled panicked"))??)
}

fn open(folder: &Path) -> io::Result<Rows> {
    let config = || sled::Config::new().path(folder).cache_capacity(CACHE_BYTES);
    let open = || guarded(|| config().segment_size(SEGMENT_BYTES).open().map(Rows::Sled));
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

fn afresh(folder: &Path) -> Rows {
    fs::remove_dir_all(folder).ok();
    let opened = fs::create_dir_all(folder).and_then(|()| match free_bytes(folder)? {
        ..MIN_FREE_BYTES => Err(io::ErrorKind::StorageFull.into()),
        _ => open(folder),
    });
    opened.unwrap_or_else(|error| {
        tracing::warn!(%error, "the index is kept in memory until the node restarts");
        Rows::Memory(MemoryIndex::default())
    })
}

impl SledIndex {
    /// The caller must hold the node's folder exclusively.
    pub fn open(folder: PathBuf) -> Self {
        let rows = open(&folder).unwrap_or_else(|error| {
            tracing::warn!(%error, "the index cannot be read, and will be rebuilt");
            afresh(&folder)
        });
        Self { folder, rows: RwLock::new(rows), changes_since_tidy: AtomicU64::new(1) }
    }

    fn replace(&self, rows: &mut Rows) {
        // The old database must be closed before its folder is removed.
        *rows = Rows::Memory(MemoryIndex::default());
        *rows = afresh(&self.folder);
    }
}

impl Rows {
    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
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

    fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()> {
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
}

impl Index for SledIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        match &*self.rows.read() {
            Rows::Memory(rows) => rows.get(key),
            Rows::Sled(rows) => Ok(guarded(|| rows.get(key))?.map(Bytes::from_owner)),
        }
    }

    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
        self.rows.read().scan(range, limit)
    }

    fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()> {
        self.changes_since_tidy.fetch_add(changes.len() as u64, Ordering::Relaxed);
        self.rows.read().apply(changes)
    }

    fn clear(&self) -> io::Result<()> {
        self.replace(&mut self.rows.write());
        Ok(())
    }

    fn tidy(&self) -> io::Result<()> {
        if self.changes_since_tidy.swap(0, Ordering::Relaxed) == 0 {
            return Ok(());
        }
        let size = match &*self.rows.read() {
            Rows::Sled(rows) => guarded(|| rows.size_on_disk())?,
            Rows::Memory(_) => 0,
        };
        let worth_copying = |rows: &Rows| {
            let all = rows.scan(&KeyRange::default(), MAX_COPIED_ROWS)?;
            let bytes: usize = all.iter().map(|(key, value)| key.len() + value.len()).sum();
            let is_wasteful = size > TIDY_FROM_BYTES + 12 * bytes as u64;
            io::Result::Ok((all.len() < MAX_COPIED_ROWS && is_wasteful).then_some(all))
        };
        if size > TIDY_FROM_BYTES && worth_copying(&self.rows.read())?.is_some() {
            let mut rows = self.rows.write();
            let Some(all) = worth_copying(&rows)? else { return Ok(()) };
            let changes: Vec<_> = all.into_iter().map(|(key, value)| (key, Some(value))).collect();
            self.replace(&mut rows);
            if rows.apply(changes.clone()).is_err() {
                *rows = Rows::Memory(MemoryIndex::default());
                rows.apply(changes)?;
            }
        }
        Ok(())
    }
}
