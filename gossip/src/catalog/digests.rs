//! Digests of key ranges, kept in memory so that comparing two catalogs reads neither.
//!
//! A span starts at each key whose hash says so, about one in 256. Nodes with the same keys
//! therefore cut the same spans without agreeing on anything, and a difference stays in its own.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::CatalogEntry;
use crate::{codec, seam::KeyRange};

/// The XOR of the hashes of a set of entries: adding one again takes it out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(u128);

impl Digest {
    fn of(entry: &CatalogEntry) -> Self {
        let mut hash = [0; 16];
        hash.copy_from_slice(&blake3::hash(&codec::encode(entry)).as_bytes()[..16]);
        Self(u128::from_le_bytes(hash))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub range: KeyRange,
    pub digest: Digest,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Digests {
    root: Digest,
    by_start: BTreeMap<Bytes, Digest>,
}

impl Default for Digests {
    fn default() -> Self {
        Self { root: Digest::default(), by_start: [(Bytes::new(), Digest::default())].into() }
    }
}

impl Digests {
    pub fn root(&self) -> Digest {
        self.root
    }

    pub fn toggle(&mut self, entry: &CatalogEntry) {
        let own = Digest::of(entry);
        self.root.0 ^= own.0;
        if let Some((_, digest)) = self.by_start.range_mut(..=entry.key.clone()).next_back() {
            digest.0 ^= own.0;
        }
    }

    /// The keys that a span starting at `key` would take over, if one is due to start there.
    pub fn due_split(&self, key: &Bytes) -> Option<KeyRange> {
        let due = blake3::hash(key).as_bytes()[0] == 0 && !self.by_start.contains_key(key);
        due.then(|| self.range_from(key))
    }

    /// Starts a span at `key`. `moved` are the entries, counted already, that now fall in it.
    pub fn split(&mut self, key: Bytes, moved: &[CatalogEntry]) {
        moved.iter().for_each(|entry| self.toggle(entry));
        // A copy, since the key may be a slice of a whole page of rows.
        self.by_start.insert(Bytes::copy_from_slice(&key), Digest::default());
        moved.iter().for_each(|entry| self.toggle(entry));
    }

    /// Ends the span that starts at `key`, if one does, since that key is gone.
    pub fn join(&mut self, key: &Bytes) {
        if let Some(ended) = (!key.is_empty()).then(|| self.by_start.remove(key)).flatten()
            && let Some((_, before)) = self.by_start.range_mut(..key.clone()).next_back()
        {
            before.0 ^= ended.0;
        }
    }

    pub fn spans(&self, from: &Bytes, limit: usize) -> Vec<Span> {
        let spans = self.by_start.range(from.clone()..).take(limit);
        spans
            .map(|(start, digest)| Span { range: self.range_from(start), digest: *digest })
            .collect()
    }

    /// Whether this node holds exactly the entries that `theirs` sums up.
    pub fn matches(&self, theirs: &Span) -> bool {
        self.by_start.get(&theirs.range.start) == Some(&theirs.digest)
            && self.range_from(&theirs.range.start) == theirs.range
    }

    fn range_from(&self, start: &Bytes) -> KeyRange {
        let next = self.by_start.range(KeyRange::successor(start)..).next();
        KeyRange { start: start.clone(), end: next.map(|(end, _)| end.clone()) }
    }
}
