//! What a client asks of a file, and what it is told.

use bytes::Bytes;
use dunlin_gossip::Revision;
use serde::{Deserialize, Serialize};

use super::{Generation, Version, ledger::ReceiptId, manifest::Manifest};
use crate::{Error, Result};

/// One call by one client. Every send of it carries the same `id` and `seen`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Operation {
    pub id: ReceiptId,
    /// A revision that was chosen before the first send. If the operation has landed at all, it
    /// did so after this, which bounds the search for its receipt.
    pub seen: Revision,
    pub change: Change,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Change {
    Put {
        payload: Payload,
        condition: Condition,
    },
    /// `name` is the hash of an id that the user chose, so that separate calls land once too.
    Append {
        payload: Payload,
        name: Option<ReceiptId>,
    },
    Seal,
    Remove,
}

impl Change {
    pub fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Put { payload, .. } | Self::Append { payload, .. } => Some(payload),
            Self::Seal | Self::Remove => None,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Always,
    IfAbsent,
    IfVersion(Version),
}

/// Bytes that are ready to join a file. An [`super::Upload`] makes one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Payload(pub(super) Content);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Content {
    /// Few enough to travel with the operation, and share an extent with others of its batch.
    Carried(Bytes),
    Stored {
        manifest: Manifest,
        copies: u8,
    },
}

impl Payload {
    pub(super) fn carried(&self) -> &[u8] {
        match &self.0 {
            Content::Carried(bytes) => bytes,
            Content::Stored { .. } => &[],
        }
    }
}

/// The receipt of a write that landed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    pub generation: Generation,
    pub version: Version,
    pub offset: u64,
    pub length: u64,
    /// The fewest copies of any of its extents; zero if it has no bytes.
    pub copies: u8,
}

/// What became of an operation. Refusals are kept too: otherwise a stalled first send could
/// take effect after its retry had been refused, and the client told so.
pub type Outcome = Result<Written, Refused>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refused {
    NotFound,
    Exists,
    WrongVersion {
        wanted: Version,
        found: Option<Version>,
    },
    Sealed,
    TooManyNames,
    /// Its receipt, if it had one, is gone. It is not applied now, and never will be.
    TooOld,
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::NotFound => Self::NotFound,
            Refused::Exists => Self::Exists,
            Refused::WrongVersion { wanted, found } => Self::WrongVersion { wanted, found },
            Refused::Sealed => Self::Sealed,
            Refused::TooManyNames => Self::TooManyIds(super::head::MAX_NAMES),
            Refused::TooOld => {
                Self::Unknown("the file no longer remembers writes from that long ago".into())
            }
        }
    }
}
