use serde::{Deserialize, Serialize};

/// A hash of bytes that can be extended without them, so a model file needs no contents.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub length: u64,
    hash: u64,
}

impl Content {
    const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

    pub fn of(bytes: &[u8]) -> Self {
        let step =
            |hash: u64, byte: &u8| hash.wrapping_mul(Self::BASE).wrapping_add(*byte as u64 + 1);
        Self { length: bytes.len() as u64, hash: bytes.iter().fold(0, step) }
    }

    #[must_use]
    pub fn followed_by(self, more: Self) -> Self {
        let shifted = self.hash.wrapping_mul(Self::BASE.wrapping_pow(more.length as u32));
        Self {
            length: self.length.wrapping_add(more.length),
            hash: shifted.wrapping_add(more.hash),
        }
    }
}

impl std::fmt::Display for Content {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes #{:06x}", self.length, self.hash >> 40)
    }
}
