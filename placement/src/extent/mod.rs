//! Extents: immutable runs of bytes that verify themselves, kept on three nodes.
//!
//! No record says where an extent is. Writers go down its arc's ranking until enough nodes have
//! it, so the next in rank stands in for one that is down, full or slow; readers walk the same order.

mod copies;
mod fetch;
pub(crate) mod format;
mod shelf;

use std::fmt;

use dunlin_gossip::Rpc;
use serde::{Deserialize, Serialize};

pub use self::{fetch::Source, shelf::Shelf};
use crate::{
    FilePath,
    ring::{ExtentArc, View},
};

pub const MAX_EXTENT_BYTES: u32 = 16 << 20;

/// Up to this size an extent goes into the node log, and travels with ordinary calls.
pub const SMALL_EXTENT_BYTES: usize = 64 << 10;

/// Random, and never used for other bytes. Its first 16 bits are its arc.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ExtentId(pub(crate) [u8; 16]);

impl ExtentId {
    fn arc(self) -> ExtentArc {
        ExtentArc(u16::from_be_bytes([self.0[0], self.0[1]]))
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
    pub write: u64,
}

/// Stores and reads extents on whichever nodes they belong to.
#[derive(Clone)]
pub struct Extents {
    rpc: Rpc,
    view: View,
}

impl Extents {
    pub fn new(rpc: Rpc, view: View) -> Self {
        Self { rpc, view }
    }
}
