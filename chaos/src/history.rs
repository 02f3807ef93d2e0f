//! What clients asked, what they were told, and in which order.

use std::cell::{Cell, RefCell};

use dunlin_placement::{Condition, FilePath, Generation, Summary, Version};

/// A hash of bytes that can be extended without them, so a model file needs no contents.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Content {
    pub length: u64,
    hash: u64,
}

impl Content {
    const BASE: u64 = 0x9e37_79b9_7f4a_7c15;

    pub fn of(bytes: &[u8]) -> Self {
        let mut hash = 0_u64;
        for byte in bytes {
            hash = hash.wrapping_mul(Self::BASE).wrapping_add(*byte as u64 + 1);
        }
        Self { length: bytes.len() as u64, hash }
    }

    pub fn followed_by(self, more: Self) -> Self {
        let shifted = self.hash.wrapping_mul(Self::BASE.wrapping_pow(more.length as u32));
        Self { length: self.length + more.length, hash: shifted.wrapping_add(more.hash) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Put(Content, Condition),
    Append(Content, Option<String>),
    Seal,
    Remove,
    /// A read, a stat, or one path's part in a listing.
    Look,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Answer {
    Written {
        generation: Generation,
        version: Version,
        offset: u64,
        length: u64,
    },
    Found {
        generation: Generation,
        version: Version,
        size: u64,
        sealed: bool,
        content: Option<Content>,
    },
    NotFound,
    Exists,
    WrongVersion(Option<Version>),
    Sealed,
    /// The write may take effect at any later time, or never.
    Unknown,
    /// Its caller was told "unknown", and its bytes were later found at this offset.
    LandedAt(u64),
}

impl Answer {
    pub fn found(summary: &Summary, content: Option<Content>) -> Self {
        let Summary { generation, version, size, sealed, .. } = *summary;
        Self::Found { generation, version, size, sealed, content }
    }
}

#[derive(Debug, Clone)]
pub struct Event {
    pub path: FilePath,
    pub request: Request,
    pub answer: Answer,
    pub began: i64,
    pub ended: i64,
}

/// Calls that are known to have changed nothing and seen nothing are left out.
#[derive(Default)]
pub struct History {
    pub events: RefCell<Vec<Event>>,
    ticks: Cell<i64>,
}

impl History {
    /// Later than every tick before it. Simulated time would not do: much happens in one instant.
    pub fn tick(&self) -> i64 {
        self.ticks.replace(self.ticks.get() + 1)
    }

    pub fn record(&self, path: &FilePath, began: i64, request: Request, answer: Answer) {
        self.events.borrow_mut().push(Event {
            path: path.clone(),
            request,
            answer,
            began,
            ended: self.tick(),
        });
    }
}
