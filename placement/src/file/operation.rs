//! What a client asks of a file, and what it is told.

use std::time::Duration;

use bytes::Bytes;
use dunlin_gossip::{Revision, seam::Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Fingerprint, Generation, Version, label::Label, ledger::ReceiptId, manifest::Manifest,
};
use crate::{Copies, Error, Result, extent::WriteId};

/// One call by one client. Every send of it carries the same `id` and `seen`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Operation {
    pub id: ReceiptId,
    /// A revision that was seen before the first send. If the operation has landed at all, it
    /// did so after this, which bounds the search for its receipt.
    pub seen: Revision,
    pub change: Change,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Change {
    Put { payload: Payload, condition: Condition },
    Append { payload: Payload, condition: Condition, name: Option<Name>, parcel: Option<Parcel> },
    Seal,
    Remove(Condition),
    Relabel(Label, Condition, Touch),
    Trim { before: u64, condition: Condition },
    Upkeep(Upkeep),
}

/// Whether a new label counts as a modification. It raises the version either way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Touch {
    KeepTime,
    SetTime,
}

/// An id that the user chose, so that separate calls land once too.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Name {
    pub(super) id: ReceiptId,
    /// It lands unless one of this number or a higher has, under the same id.
    pub(super) sequence: u64,
}

impl Name {
    pub fn new(id: &str, sequence: u64) -> Self {
        Self { id: ReceiptId::of_name(id), sequence }
    }
}

/// Identifies an append that may be deferred, and is then delivered by each node that holds it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Parcel {
    pub id: ReceiptId,
    pub deferral: Option<Deferral>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Deferral {
    pub time: Timestamp,
    /// The newest revision that its sender could learn of.
    pub seen: Revision,
    /// `None` if its sender knew of no such file.
    pub meant_for: Option<Generation>,
}

/// Changes that users do not see, but for an expiry. They may be repeated, and need no receipt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Upkeep {
    /// Ends whatever has expired, and raises the revision and the fence to at least these.
    Tidy {
        revision: Revision,
        fence: Revision,
    },
    /// Opens a write for `span`, or renews its lease. A span of zero closes it. A write that
    /// has lately landed or been closed stays closed.
    Hold {
        write: WriteId,
        stamp: Revision,
        span: Duration,
    },
    Merge(Merge),
}

/// One step of compaction. Bytes never move, so it is right whatever has happened to the file
/// since they were read, within their generation.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Merge {
    pub generation: Generation,
    /// The file's own bytes from that offset, stored anew in one piece.
    pub merged: Option<(u64, Payload)>,
    /// Nothing before this offset is worth merging.
    pub done_to: u64,
    /// Nothing at all was worth merging at this version, if this step is the last.
    pub done_at: Option<Version>,
}

impl Change {
    pub fn payload(&self) -> Option<&Payload> {
        match self {
            Self::Put { payload, .. } | Self::Append { payload, .. } => Some(payload),
            Self::Upkeep(Upkeep::Merge(merge)) => merge.merged.as_ref().map(|(_, payload)| payload),
            _ => None,
        }
    }
}

/// What a write says of the file, if it creates one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub copies: Copies,
    pub ttl: Option<Duration>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Condition {
    #[default]
    Always,
    IfAbsent,
    IfVersion(Version),
    IfGeneration(Generation),
    /// Its label is still the one that it got at that version, whatever has been appended since.
    IfLabelled(Version),
}

/// Bytes that are ready to join a file. An [`super::Upload`] makes one.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Payload {
    pub(super) content: Content,
    pub(super) attributes: Attributes,
    /// If an append has one, it replaces the file's in the same step.
    pub(super) label: Option<Label>,
    /// Like the attributes, it counts only if it creates a file.
    pub(super) fingerprint: Option<Fingerprint>,
    /// A write that must be open for it to land, and that only its landing closes.
    pub(super) concludes: Option<WriteId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) enum Content {
    /// Few enough to travel with the operation, and share an extent with others of its batch.
    Carried(Bytes, Copies),
    Stored(Stored),
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stored {
    pub manifest: Manifest,
    pub write: WriteId,
    pub stamp: Revision,
    /// How many copies its extents are to have.
    pub kept_at: Copies,
    /// The fewest that any has now.
    pub copies: u8,
}

impl Payload {
    pub(super) fn new(content: Content, attributes: Attributes) -> Self {
        Self { content, attributes, label: None, fingerprint: None, concludes: None }
    }

    pub fn labelled(self, label: Bytes, fingerprint: Option<Fingerprint>) -> Result<Self> {
        Ok(Self { label: Some(Label::new(label)?), fingerprint, ..self })
    }

    pub(super) fn carried(&self) -> &[u8] {
        match &self.content {
            Content::Carried(bytes, _) => bytes,
            Content::Stored(_) => &[],
        }
    }
}

/// The receipt of a write that landed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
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

/// Receipts store it by its variant's number, so a new variant goes last.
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
    /// Its extents are stamped below the fence, and may have been deleted.
    Fenced,
    /// Its extents are kept at fewer copies than the file's.
    FewerCopies,
    TooManyOpen,
    /// The write that it would conclude is not open.
    Closed,
    /// A deferred append has waited for longer than its receipt would have been kept.
    Overdue,
    PastTheEnd {
        size: u64,
    },
}

impl From<Refused> for Error {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::NotFound => Self::NotFound,
            Refused::Exists => Self::Exists,
            Refused::WrongVersion { wanted, found } => Self::WrongVersion { wanted, found },
            Refused::Sealed => Self::Sealed,
            Refused::Closed => Self::Closed,
            Refused::TooManyNames => Self::TooManyIds(super::rules::MAX_NAMES),
            Refused::Fenced => Self::Unavailable(
                "the write was silent for longer than `gc_after`, and its bytes were collected"
                    .into(),
            ),
            Refused::FewerCopies => {
                Self::Unavailable("the file was replaced during the write".into())
            }
            Refused::TooManyOpen => Self::Unavailable("too many writes to it are open".into()),
            Refused::PastTheEnd { size } => {
                Self::Invalid(format!("the file ends at offset {size}"))
            }
            Refused::TooOld | Refused::Overdue => {
                Self::Unknown("the file no longer remembers writes from that long ago".into())
            }
        }
    }
}
