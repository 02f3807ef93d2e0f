//! Registers: small values that a majority of their homes agree on, by CASPaxos.
//!
//! To change one, a proposer has a majority *promise* to ignore lower ballots, takes the value
//! that was accepted under the highest ballot among them, changes it, and has a majority *accept*
//! the result. There is no leader to lose. A read that finds a majority on one ballot takes one
//! round trip and writes nothing. A proposer that goes on at once needs no new promise.
//!
//! Every message names a ring epoch, and is answered only in that epoch.

mod acceptor;
mod canvass;
mod home;
#[cfg(test)]
mod model_tests;
mod proposer;
mod purge;
mod survey;

use bytes::Bytes;
use dunlin_gossip::{CatalogEntry, Revision};
use serde::{Deserialize, Serialize};

#[cfg(test)]
pub(crate) use self::home::{Round, Verdict};
pub use self::{
    home::{Gist, Home},
    proposer::{Clocks, Reading, Registers, Sequel},
    purge::Laggard,
};
use crate::{
    FilePath, Ring,
    ring::{Epoch, Quorum, RegisterArc},
};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Key {
    Head(FilePath),
    /// The ring that follows an epoch. It is decided once, by that epoch's members.
    RingAfter(Epoch),
}

impl Key {
    /// Its name in the log. A path starts with `/`, and is its own name in the catalog too.
    pub fn name(&self) -> Bytes {
        match self {
            Self::Head(path) => path.name(),
            Self::RingAfter(epoch) => [&b"#"[..], &epoch.0.to_be_bytes()].concat().into(),
        }
    }

    /// Whether `name` is that of a [`Key::RingAfter`].
    pub fn names_a_ring(name: &[u8]) -> bool {
        name.starts_with(b"#") && name.len() == Self::RingAfter(Epoch(0)).name().len()
    }

    fn quorum(&self, ring: &Ring) -> Quorum {
        match self {
            Self::Head(_) => ring.homes(RegisterArc::of(&self.name())),
            Self::RingAfter(_) => ring.electors(),
        }
    }
}

/// Orders attempts to change a register.
///
/// The epoch comes first because promises do not move with their keys: a new home knows nothing
/// of old ballots, and must still end up above them all.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Ballot {
    pub epoch: Epoch,
    round: u64,
    /// Random for each attempt, so that no two share a ballot and none has to remember its last.
    nonce: u64,
    /// Counts the values that have followed one another on a single promise.
    step: u32,
}

impl Ballot {
    /// No ballot lies between the two. So a home that has accepted this one has as good as promised
    /// that one, and reported this one's value.
    fn sequel(self) -> Option<Self> {
        Some(Self { step: self.step.checked_add(1)?, ..self })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Value {
    /// Higher in every value that is derived from this one.
    pub revision: Revision,
    /// What the catalog shows of it. It is empty for a tombstone that has nothing left to expire.
    pub summary: Bytes,
    pub body: Bytes,
}

impl Value {
    pub fn catalog_entry(&self, key: &Key) -> CatalogEntry {
        CatalogEntry { key: key.name(), revision: self.revision, value: self.summary.clone() }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    pub ballot: Ballot,
    pub value: Value,
}
