//! The catalog's rows, `key → (revision, value)`, and the digests that sum them up.

use std::{io, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{CatalogEntry, Revision, digests::Digests};
use crate::{
    codec,
    seam::{Index, KeyRange, for_each_row},
};

pub struct Table {
    index: Arc<dyn Index>,
    pub digests: Mutex<Digests>,
    /// Tombstones below it are not kept.
    pub floor: Mutex<Revision>,
}

fn entry(key: Bytes, row: &[u8]) -> io::Result<CatalogEntry> {
    let (revision, value) = codec::decode(row)?;
    Ok(CatalogEntry { key, revision, value })
}

impl Table {
    pub fn new(index: Arc<dyn Index>) -> Self {
        Self { index, digests: Mutex::default(), floor: Mutex::default() }
    }

    /// Counts the digests afresh. Rows that cannot be read are dropped: peers have them.
    pub fn load(&self) -> io::Result<()> {
        let mut digests = Digests::default();
        let mut unreadable = Vec::new();
        let scanned = for_each_row(&*self.index, |key, row| match entry(key.clone(), row) {
            Ok(entry) => {
                if digests.due_split(key).is_some() {
                    digests.split(key.clone(), &[]);
                }
                digests.toggle(&entry);
            }
            Err(_) => unreadable.push((key.clone(), None)),
        });
        if let Err(error) = scanned.and_then(|()| self.index.apply(unreadable)) {
            tracing::warn!(%error, "the catalog cannot be read, and will be fetched from peers");
            self.index.clear()?;
            digests = Digests::default();
        }
        *self.digests.lock() = digests;
        Ok(())
    }

    pub fn get(&self, key: &Bytes) -> io::Result<Option<CatalogEntry>> {
        self.index.get(key)?.map(|row| entry(key.clone(), &row)).transpose()
    }

    pub fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<CatalogEntry>> {
        self.index.scan(range, limit)?.into_iter().map(|(key, row)| entry(key, &row)).collect()
    }

    /// Keeps the greater entry for each key, and returns those that were news.
    /// Only one thread may merge at a time.
    pub fn merge(&self, entries: Vec<CatalogEntry>) -> io::Result<Vec<CatalogEntry>> {
        let mut news = Vec::new();
        for new in entries {
            match (self.get(&new.key)?, self.has_expired(&new)) {
                (Some(old), true) if old <= new => self.remove(&old)?,
                (old, false) if old.as_ref().is_none_or(|old| *old < new) => {
                    self.replace(old, &new)?;
                }
                _ => continue,
            }
            news.push(new);
        }
        Ok(news)
    }

    pub fn has_expired(&self, entry: &CatalogEntry) -> bool {
        entry.is_tombstone() && entry.revision < *self.floor.lock()
    }

    fn replace(&self, old: Option<CatalogEntry>, new: &CatalogEntry) -> io::Result<()> {
        let due_split = self.digests.lock().due_split(&new.key);
        if let Some(range) = due_split {
            let moved = self.scan(&range, usize::MAX)?;
            self.digests.lock().split(new.key.clone(), &moved);
        }
        let row = codec::encode(&(new.revision, &new.value));
        self.index.apply(vec![(new.key.clone(), Some(row))])?;
        let mut digests = self.digests.lock();
        old.iter().chain([new]).for_each(|entry| digests.toggle(entry));
        Ok(())
    }

    fn remove(&self, old: &CatalogEntry) -> io::Result<()> {
        self.index.apply(vec![(old.key.clone(), None)])?;
        let mut digests = self.digests.lock();
        digests.toggle(old);
        digests.join(&old.key);
        Ok(())
    }

    pub fn tidy(&self, is_quiet: bool) -> io::Result<()> {
        self.index.tidy(is_quiet)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::seam::MemoryIndex;

    fn entries() -> impl Strategy<Value = Vec<CatalogEntry>> {
        let entry =
            (0..2000_u16, 0..4_u64, 0..3_u8).prop_map(|(key, revision, value)| CatalogEntry {
                key: format!("/{key}").into(),
                revision: Revision(revision),
                value: vec![value].into(),
            });
        vec(entry, 0..900)
    }

    fn table(batches: &[&[CatalogEntry]]) -> Table {
        let table = Table::new(Arc::new(MemoryIndex::default()));
        batches.iter().for_each(|batch| drop(table.merge(batch.to_vec()).unwrap()));
        table
    }

    fn rows(table: &Table) -> Vec<CatalogEntry> {
        table.scan(&KeyRange::default(), usize::MAX).unwrap()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(24))]

        #[test]
        fn merging_keeps_the_highest_revision_in_any_order_and_any_number_of_times(
            a in entries(),
            b in entries(),
        ) {
            let mut sorted = [a.clone(), b.clone()].concat();
            sorted.sort();
            let highest: BTreeMap<_, _> = sorted.into_iter().map(|e| (e.key.clone(), e)).collect();
            let (one, other) = (table(&[&a, &b]), table(&[&b, &a, &b]));
            prop_assert_eq!(rows(&one), highest.into_values().collect::<Vec<_>>());
            prop_assert_eq!(rows(&one), rows(&other));
            prop_assert_eq!(&*one.digests.lock(), &*other.digests.lock());
        }

        #[test]
        fn digests_kept_up_to_date_equal_digests_counted_afresh(a in entries()) {
            let table = table(&[&a]);
            let kept = std::mem::take(&mut *table.digests.lock());
            table.load().unwrap();
            prop_assert_eq!(&kept, &*table.digests.lock());
        }

        #[test]
        fn tombstones_below_the_floor_leave_no_trace(a in entries(), doomed in entries()) {
            let purged = table(&[&a, &doomed]);
            *purged.floor.lock() = Revision(10);
            let bury = |e: &CatalogEntry| CatalogEntry { key: e.key.clone(), revision: Revision(9), value: Bytes::new() };
            purged.merge(doomed.iter().map(bury).collect()).unwrap();
            let kept: Vec<_> = a.into_iter().filter(|e| doomed.iter().all(|d| d.key != e.key)).collect();
            let fresh = table(&[&kept]);
            prop_assert_eq!(rows(&purged), rows(&fresh));
            prop_assert_eq!(&*purged.digests.lock(), &*fresh.digests.lock());
        }

        #[test]
        fn fetching_the_spans_that_differ_brings_everything(
            shared in entries(),
            mut extra in entries(),
            kept in 0..4_usize,
        ) {
            extra.truncate(kept);
            let (behind, ahead) = (table(&[&shared]), table(&[&shared, &extra]));
            let mut spans = ahead.digests.lock().spans(&Bytes::new(), usize::MAX);
            spans.retain(|span| !behind.digests.lock().matches(span));
            prop_assert!(spans.len() <= 2 * extra.len());
            for span in spans {
                behind.merge(ahead.scan(&span.range, usize::MAX).unwrap()).unwrap();
            }
            prop_assert_eq!(rows(&behind), rows(&ahead));
        }
    }
}
