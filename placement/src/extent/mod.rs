//! Extents: immutable runs of bytes that verify themselves, kept on several nodes.
//!
//! No record says where an extent is. Writers go down its arc's ranking until enough nodes have
//! it, so the next in rank stands in for one that is down, full or slow; readers walk the same order.

mod copies;
mod fetch;
pub(crate) mod format;
mod service;
mod shelf;
mod stock;

use std::{fmt, sync::Arc, time::Duration};

use dunlin_gossip::{Revision, Rpc};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

pub use self::{
    fetch::{Depth, Source, Whereabouts},
    service::{Compare, Holding, Holds, Pull, serve},
    shelf::{Shelf, ShelfError},
    stock::Group,
};
use crate::{Error, FilePath, ring::View};

pub const MAX_EXTENT_BYTES: u32 = 16 << 20;

/// Up to this size an extent goes into the node log, and travels with ordinary calls.
pub const SMALL_EXTENT_BYTES: usize = 64 << 10;

/// Of a peer's copies that are still on their way when their writes have gone on without them.
const MAX_LAGGING_BYTES: usize = 48 << 20;

/// How long a node may take to store or to send `bytes`, before the next in rank is asked too.
fn patience(bytes: usize) -> Duration {
    Duration::from_millis(250 + 250 * (bytes >> 20) as u64)
}

/// On how many nodes something is kept, where there are that many.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Copies(u8);

impl Default for Copies {
    fn default() -> Self {
        Self(3)
    }
}

impl Copies {
    const MAX: u8 = 9;

    pub fn new(count: u8) -> Result<Self, Error> {
        let invalid =
            || Error::Invalid(format!("a file has 1 to {} copies, not {count}", Self::MAX));
        (1..=Self::MAX).contains(&count).then_some(Self(count)).ok_or_else(invalid)
    }

    pub fn count(self) -> usize {
        self.0.clamp(1, Self::MAX).into()
    }

    /// The fewest that a write may be acknowledged with. It allows for two nodes being down, but
    /// not by going below two copies (G1).
    fn fewest(self, nodes: usize) -> usize {
        self.count().min(nodes.saturating_sub(2).max(nodes.min(2)))
    }
}

/// Its arc in 16 bits, its [`Copies`] in 8, and random bits. It is never used for other bytes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExtentId(pub(crate) [u8; 16]);

/// Extents that are stored with the same one belong on the same nodes, whichever files own them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Affinity([u8; 2]);

impl Affinity {
    pub fn of(name: &[u8]) -> Self {
        let [first, second, ..] = *blake3::hash(name).as_bytes();
        Self([first, second])
    }
}

impl ExtentId {
    fn new(mut random: [u8; 16], copies: Copies, affinity: Option<Affinity>) -> Self {
        affinity.inspect(|Affinity(arc)| random[..2].copy_from_slice(arc));
        random[2] = copies.0;
        Self(random)
    }

    pub(crate) fn group(self) -> Group {
        Group([self.0[0], self.0[1], self.0[2]])
    }
}

impl fmt::Display for ExtentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for ExtentId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The one file whose head may point to an extent, and the write that stored it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub path: FilePath,
    pub write: WriteId,
    /// A revision of that head. Once the head's fence is above it, the extent cannot be linked.
    pub stamp: Revision,
}

/// Names one upload, so that its extents are spared while it is open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteId(pub u64);

/// Stores and reads extents on whichever nodes they belong to.
#[derive(Clone)]
pub struct Extents {
    pub(crate) rpc: Rpc,
    view: View,
    room_to_lag: Arc<Semaphore>,
}

impl Extents {
    pub fn new(rpc: Rpc, view: View) -> Self {
        Self { rpc, view, room_to_lag: Semaphore::new(MAX_LAGGING_BYTES).into() }
    }
}
