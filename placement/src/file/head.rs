//! The value of a file's register.

use std::{fmt, ops::Range, time::Duration};

use dunlin_gossip::{Revision, codec, seam::Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Fingerprint, Snapshot, label::Label, ledger::Ledger, manifest::Manifest, pages::Pages,
};
use crate::{
    Copies, Error, ExtentId, FilePath, Result,
    extent::WriteId,
    register::{Clocks, Reading, Value},
};

/// Counts the files that have had one path. Within a generation an offset always holds one byte.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Generation(pub u64);

/// Counts users' writes to a path, across generations, so that a condition is never met twice.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Version(pub u64);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// What listings show of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub generation: Generation,
    pub version: Version,
    /// The offset of its first byte. Trimming raises it.
    pub start: u64,
    /// The offset of its end.
    pub size: u64,
    pub sealed: bool,
    pub copies: Copies,
    pub modified: Timestamp,
    pub expires: Option<Timestamp>,
    pub fingerprint: Option<Fingerprint>,
}

/// What the catalog holds of a head: enough for listings, and to tell when it needs upkeep.
/// A head that could be purged has none.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Synopsis {
    pub file: Option<Summary>,
    /// Spares the holders of a small file from asking whether it still needs their extent.
    pub sole_extent: Option<ExtentId>,
    pub next_expiry: Option<Timestamp>,
    /// Writes since compaction last found nothing to do.
    pub loose_writes: u64,
    /// Random, since a value that lost its round has the same revision as the one that won.
    round: u32,
}

impl Synopsis {
    pub fn decode(summary: &[u8]) -> std::io::Result<Self> {
        Ok(if summary.is_empty() { Self::default() } else { codec::decode(summary)? })
    }
}

/// Stays at a few KiB however large or busy the file is. A removed file keeps its head, without a
/// `file`, as a tombstone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Head {
    pub revision: Revision,
    pub generation: Generation,
    pub version: Version,
    /// An extent that is stamped below it can no longer be linked, unless its write is open.
    pub fence: Revision,
    /// Writes that are still storing extents, and until when each is believed to be.
    pub(super) open: Vec<(WriteId, Timestamp)>,
    /// The receipts of recent operations, for their retries.
    pub(super) calls: Ledger,
    /// Appends that could be deferred. These outlive the file: a node that delivers one late
    /// must not bring back what was removed.
    pub(super) parcels: Ledger,
    /// Set by a round whose clocks disagreed.
    pub(super) check_dates_at: Option<Timestamp>,
    pub(super) file: Option<File>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct File {
    pub sealed: bool,
    pub modified: Timestamp,
    pub ttl: Option<Duration>,
    pub expires: Option<Timestamp>,
    pub copies: Copies,
    /// The offset at which the manifest begins.
    pub start: u64,
    pub manifest: Manifest,
    pub fingerprint: Option<Fingerprint>,
    pub label: Label,
    /// The version at which it got that label.
    pub labelled: Version,
    /// Nothing before this offset is worth merging.
    pub merged_to: u64,
    /// The last version at which nothing at all was.
    pub merged_at: Version,
    /// Appends by the id that their user chose. These end with the generation: who removes a file
    /// and loads it again wants the same ids to land again.
    pub names: Ledger,
}

impl File {
    pub fn size(&self) -> u64 {
        self.start + self.manifest.length()
    }
}

/// A chosen head, as a reader gets it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sight {
    /// Whatever lands after the read gets a higher revision than this has.
    pub head: Head,
    /// False for a path that was never written, or has been purged.
    pub is_stored: bool,
    pub clocks: Clocks,
}

impl Sight {
    pub fn of(Reading { value, ring, clocks }: &Reading) -> Result<Self> {
        let floor = ring.floor;
        let mut head = match value {
            Some(value) => Head::decode(&value.body)?,
            // A purged tombstone's versions are not used again, and its calls are not made again.
            None => Head {
                generation: floor.generation,
                version: floor.version,
                fence: floor.revision(),
                calls: Ledger::forgotten_through(floor.revision()),
                parcels: Ledger::forgotten_through(floor.revision()),
                ..Head::default()
            },
        };
        head.revision = head.revision.max(ring.epoch.first_revision());
        Ok(Self { head, is_stored: value.is_some(), clocks: *clocks })
    }
}

impl Head {
    pub fn decode(body: &[u8]) -> Result<Self> {
        codec::decode(body)
            .map_err(|error| Error::Damaged(format!("its head cannot be read: {error}")))
    }

    pub fn to_value(&self, round: u32) -> Value {
        let synopsis = Synopsis {
            file: self.summary(),
            sole_extent: self.file.as_ref().and_then(|file| file.manifest.sole_extent()),
            next_expiry: self.next_expiry(),
            loose_writes: self
                .file
                .as_ref()
                .map_or(0, |file| self.version.0.saturating_sub(file.merged_at.0)),
            round,
        };
        let is_spent = synopsis.file.is_none() && synopsis.next_expiry.is_none();
        let summary = if is_spent { Default::default() } else { codec::encode(&synopsis) };
        Value { revision: self.revision, summary, body: codec::encode(self) }
    }

    pub fn summary(&self) -> Option<Summary> {
        self.file.as_ref().map(|file| Summary {
            generation: self.generation,
            version: self.version,
            start: file.start,
            size: file.size(),
            sealed: file.sealed,
            copies: file.copies,
            modified: file.modified,
            expires: file.expires,
            fingerprint: file.fingerprint,
        })
    }

    pub fn into_snapshot(self, path: &FilePath) -> Option<Snapshot> {
        let (summary, revision) = (self.summary()?, self.revision);
        let File { manifest, label, labelled, .. } = self.file?;
        Some(Snapshot { path: path.clone(), summary, labelled, revision, manifest, label })
    }

    pub fn merged_to(&self) -> u64 {
        self.file.as_ref().map_or(0, |file| file.merged_to)
    }

    pub fn is_open(&self, write: WriteId) -> bool {
        self.open.iter().any(|(open, _)| *open == write)
    }

    fn ledgers(&self) -> impl Iterator<Item = &Ledger> {
        [&self.calls, &self.parcels].into_iter().chain(self.file.as_ref().map(|file| &file.names))
    }

    /// When something ends that holds on to space, or keeps a tombstone from being purged.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        let own = match &self.file {
            Some(file) => file.expires,
            None => self.parcels.last_recent_expiry(),
        };
        let leases = self.open.iter().map(|(_, until)| *until);
        let pages = self.ledgers().filter_map(Ledger::next_page_expiry);
        let next = pages.chain(leases).chain(own).min()?;
        Some(self.check_dates_at.map_or(next, |check| check.min(next)))
    }

    /// Every extent that it needs, with the bytes that each is needed for. Receipts and labels are for none.
    pub async fn uses(&self, pages: &Pages) -> Result<Vec<(ExtentId, Range<u64>)>> {
        let mut uses = match &self.file {
            Some(file) => file.manifest.uses(file.start, pages).await?,
            None => Vec::new(),
        };
        let label = self.file.as_ref().and_then(|file| file.label.page());
        uses.extend(self.ledgers().flat_map(Ledger::pages).chain(label).map(|page| (page, 0..0)));
        Ok(uses)
    }
}
