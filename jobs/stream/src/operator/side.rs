//! One side of a join, and the two ways to search it. Its rows are always entries of the book. While
//! they are few they are in memory too, and a search is one lookup instead of a seek in every run.

use std::{collections::BTreeMap, ops::Bound};

use bytes::Bytes;
use bytesize::ByteSize;

use crate::{
    Result,
    book::{Book, Entry, RECORD_BYTES, past},
};

/// It is let go above the second, and taken again only below the first.
const HELD_BYTES: (u64, u64) = (256 << 10, 1 << 20);
/// What an entry takes in memory beside its bytes.
const ENTRY_BYTES: usize = 128;

fn belongs_in_memory(is_there: bool, bytes: u64) -> bool {
    bytes <= if is_there { HELD_BYTES.1 } else { HELD_BYTES.0 }
}

pub struct Side {
    /// The first byte of its keys.
    space: u8,
    pub bytes: u64,
    held: Option<BTreeMap<Bytes, Bytes>>,
}

impl Side {
    pub fn new(space: u8, bytes: u64) -> Self {
        Self { space, bytes, held: (bytes == 0).then(BTreeMap::new) }
    }

    /// Of an entry that it has, whose length stays.
    pub fn update(&mut self, book: &mut Book, key: &[u8], value: &[u8]) {
        book.put(key, value);
        if let Some(held) = &mut self.held {
            held.insert(Bytes::copy_from_slice(key), Bytes::copy_from_slice(value));
        }
    }

    pub fn insert(&mut self, book: &mut Book, key: &[u8], value: &[u8]) {
        self.bytes += (key.len() + value.len() + ENTRY_BYTES) as u64;
        self.update(book, key, value);
    }

    pub fn remove(&mut self, book: &mut Book, key: &[u8], value: &[u8]) {
        self.bytes = self.bytes.saturating_sub((key.len() + value.len() + ENTRY_BYTES) as u64);
        self.held.as_mut().map(|it| it.remove(key));
        book.delete(key);
    }

    /// See [`Book::leaf`].
    pub async fn leaf(
        &self,
        book: &Book,
        (from, to): (&[u8], &[u8]),
        most: usize,
    ) -> Result<(Vec<Entry>, Option<Bytes>)> {
        let Some(held) = &self.held else { return book.leaf(from, to, most).await };
        const { assert!(HELD_BYTES.1 <= RECORD_BYTES as u64) };
        let found = held.range::<[u8], _>((Bound::Included(from), Bound::Excluded(to.max(from))));
        let mut found = found.map(|(key, value)| (key.clone(), value.clone()));
        Ok((found.by_ref().take(most).collect(), found.next().map(|(key, _)| key)))
    }

    /// If it changes its way, it says why.
    pub async fn review(&mut self, book: &Book) -> Result<Option<String>> {
        let size = ByteSize(self.bytes);
        Ok(match (self.held.is_some(), belongs_in_memory(self.held.is_some(), self.bytes)) {
            (true, false) => {
                self.held = None;
                Some(format!("by its index, since it has grown to {size}"))
            }
            (false, true) => {
                let all = book.page(&[self.space], &past(&[self.space]), usize::MAX).await?;
                // Or each would keep the block that it was read in.
                let own = |it: &Bytes| Bytes::copy_from_slice(it);
                self.held = Some(all.iter().map(|(key, value)| (own(key), own(value))).collect());
                Some(format!("in memory, since it is only {size}"))
            }
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_side_whose_size_wavers_does_not_go_back_and_forth() {
        let ways = [900, 1100, 900, 1100, 200, 300].into_iter().scan(true, |is_there, kib: u64| {
            *is_there = belongs_in_memory(*is_there, kib << 10);
            Some(*is_there)
        });
        assert_eq!(Vec::from_iter(ways), [true, false, false, false, true, true]);
    }
}
