//! A node's memory for its books.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use dunlin_placement::Store;

use super::run::Cache;

/// What the books of one node share.
#[derive(Clone)]
pub struct Library {
    pub store: Store,
    pub(super) cache: Arc<Cache>,
    /// For the entries that are in no run yet.
    recent_bytes: usize,
    /// The books that have entries in memory.
    writing: Arc<AtomicUsize>,
}

impl Library {
    pub fn new(store: Store, memory_bytes: usize) -> Self {
        // A book that is being flushed has its entries twice.
        Self {
            store,
            cache: Cache::new(memory_bytes / 3),
            recent_bytes: memory_bytes / 4,
            writing: Arc::default(),
        }
    }

    pub(super) fn share(&self) -> Share {
        self.writing.fetch_add(1, Relaxed);
        Share(self.writing.clone())
    }

    /// What each book that has a [`Share`] may keep in memory.
    pub(super) fn bytes_per_share(&self) -> usize {
        self.recent_bytes / self.writing.load(Relaxed).max(1)
    }
}

/// Counts a book among those that share the memory for entries.
pub(super) struct Share(Arc<AtomicUsize>);

impl Drop for Share {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
