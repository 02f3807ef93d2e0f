//! A Bloom filter of keys.

use serde::{Deserialize, Serialize};

/// With eight probes, about one absent key in a hundred gets through.
const BITS_PER_KEY: usize = 10;

#[derive(Default, Serialize, Deserialize)]
pub struct Filter(Vec<u8>);

/// The bytes and bits that stand for a key in a filter of that length.
fn probes(key: &blake3::Hash, filter_bytes: usize) -> impl Iterator<Item = (usize, u8)> {
    let words = key.as_bytes().as_chunks().0.iter().map(|word| u32::from_le_bytes(*word) as usize);
    words.map(move |word| (word / 8 % filter_bytes.max(1), 1 << (word % 8)))
}

impl Filter {
    pub fn for_keys(count: usize) -> Self {
        Self(vec![0; (count * BITS_PER_KEY).div_ceil(8).max(1)])
    }

    pub fn insert(&mut self, key: &blake3::Hash) {
        probes(key, self.0.len()).for_each(|(at, bit)| self.0[at] |= bit);
    }

    pub fn may_hold(&self, key: &blake3::Hash) -> bool {
        probes(key, self.0.len())
            .all(|(at, bit)| self.0.get(at).is_some_and(|byte| byte & bit != 0))
    }
}
