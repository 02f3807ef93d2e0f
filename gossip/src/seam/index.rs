use std::{collections::BTreeMap, io, ops::Bound};

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

/// A key and its new value, which is never empty, or `None` to remove it.
pub type IndexChange = (Bytes, Option<Bytes>);

/// The keys from `start` up to, and not including, `end`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRange {
    pub start: Bytes,
    pub end: Option<Bytes>,
}

impl KeyRange {
    pub fn with_prefix(prefix: &[u8]) -> Self {
        let end = prefix.iter().rposition(|&byte| byte != u8::MAX).map(|last| {
            let mut end = prefix[..=last].to_vec();
            end[last] += 1;
            end.into()
        });
        Self { start: Bytes::copy_from_slice(prefix), end }
    }

    /// The smallest key that sorts after `key`.
    pub fn successor(key: &[u8]) -> Bytes {
        [key, &[0]].concat().into()
    }

    pub fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| *end <= self.start)
    }

    pub(crate) fn bounds(&self) -> (Bound<&[u8]>, Bound<&[u8]>) {
        // An inverted range would make an ordered map panic.
        let end = self.end.as_deref().map(|end| end.max(&self.start));
        (Bound::Included(&self.start), end.map_or(Bound::Unbounded, Bound::Excluded))
    }
}

/// An ordered table that can be rebuilt. After a crash it may hold anything that it once held,
/// so no acknowledgement may depend on it. Its methods block: call them through `Env::offload`.
pub trait Index: Send + Sync {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>>;
    /// False only if it has no such key. This one never blocks.
    fn may_hold(&self, _key: &[u8]) -> bool {
        true
    }
    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>>;
    /// Readers see all of `changes` or none.
    fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()>;
    /// Empties it, and makes it work again if it had failed.
    fn clear(&self) -> io::Result<()>;
    /// Keeps it quick, and gives back the space of rows that are gone. It may take long.
    fn tidy(&self, _is_quiet: bool) -> io::Result<()> {
        Ok(())
    }
}

/// Visits every row in order, holding a page of them at a time.
pub fn for_each_row(index: &dyn Index, mut visit: impl FnMut(&Bytes, &Bytes)) -> io::Result<()> {
    let mut rest = KeyRange::default();
    loop {
        let rows = index.scan(&rest, 1024)?;
        let Some((last, _)) = rows.last() else { return Ok(()) };
        rest.start = KeyRange::successor(last);
        rows.iter().for_each(|(key, value)| visit(key, value));
    }
}

/// The index of simulated nodes and of tests.
#[derive(Default)]
pub struct MemoryIndex(Mutex<BTreeMap<Bytes, Bytes>>);

impl Index for MemoryIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.0.lock().get(key).cloned())
    }

    fn may_hold(&self, key: &[u8]) -> bool {
        self.0.lock().contains_key(key)
    }

    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
        let table = self.0.lock();
        let rows = table.range::<[u8], _>(range.bounds()).take(limit);
        Ok(rows.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()> {
        let mut table = self.0.lock();
        for (key, value) in changes {
            match value {
                Some(value) => table.insert(key, value),
                None => table.remove(&key),
            };
        }
        Ok(())
    }

    fn clear(&self) -> io::Result<()> {
        self.0.lock().clear();
        Ok(())
    }
}
