use std::io;

use bytes::Bytes;
use dunlin_gossip::seam::{Index, IndexChange, KeyRange, MemoryIndex};
use parking_lot::Mutex;

use crate::dice::Dice;

/// An index that remembers its batches, so that a crash can lose some as sled may.
#[derive(Default)]
pub struct SimIndex {
    rows: MemoryIndex,
    batches: Mutex<Vec<Vec<IndexChange>>>,
}

impl SimIndex {
    /// What the next process finds. A kill loses the latest batches; a power cut may also lose
    /// any before them, or all.
    pub fn after_crash(&self, dice: &Dice, lost_power: bool) -> Self {
        let batches = self.batches.lock();
        let kept = batches.len().saturating_sub(dice.within(0..20));
        let loss = if lost_power { dice.pick(&[0.0, 0.05, 1.0]) } else { 0.0 };
        let survivor = Self::default();
        for batch in batches[..kept].iter().filter(|_| !dice.chance(loss)) {
            survivor.apply(batch.clone()).ok();
        }
        survivor
    }
}

impl Index for SimIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        self.rows.get(key)
    }

    fn may_hold(&self, key: &[u8]) -> bool {
        self.rows.may_hold(key)
    }

    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
        self.rows.scan(range, limit)
    }

    fn apply(&self, changes: Vec<IndexChange>) -> io::Result<()> {
        self.batches.lock().push(changes.clone());
        self.rows.apply(changes)
    }

    fn clear(&self) -> io::Result<()> {
        self.batches.lock().clear();
        self.rows.clear()
    }
}
