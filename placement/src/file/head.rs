//! The value of a file's register, and the rules for changing it.

use std::{fmt, time::Duration};

use dunlin_gossip::{Revision, codec, seam::Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    Condition, Written,
    ledger::{Ledger, Receipt},
    manifest::Manifest,
    operation::{Change, Operation, Outcome, Refused},
    pages::Pages,
};
use crate::{
    Error, Result,
    extent::Owner,
    register::{Clocks, Value},
};

/// How long a receipt waits for retries of its call. A later retry is told "unknown".
const RETRY_WINDOW: Duration = Duration::from_secs(10 * 60);
/// The most append ids that one file remembers.
pub const MAX_NAMES: u32 = 250_000;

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
    pub size: u64,
    pub sealed: bool,
    pub modified: Timestamp,
}

/// Stays under 4 KiB however large or busy the file is. A path that was never written has the
/// default head; a removed one keeps its head, without a `file`, as a tombstone.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Head {
    pub revision: Revision,
    generation: Generation,
    version: Version,
    calls: Ledger,
    file: Option<File>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
struct File {
    sealed: bool,
    modified: Timestamp,
    manifest: Manifest,
    /// Appends by the id that their user chose. These end with the generation: who removes a file
    /// and loads it again wants the same ids to land again.
    names: Ledger,
}

/// What one round of changes to a head happens in.
pub struct Setting<'a> {
    pub pages: &'a Pages,
    pub owner: &'a Owner,
    pub now: Timestamp,
    pub clocks: Clocks,
    pub id_retention: Duration,
}

impl Head {
    pub fn from_value(value: Option<&Value>) -> Result<Self> {
        let head = value.map(|value| codec::decode(&value.body)).transpose();
        Ok(head
            .map_err(|error| Error::Damaged(format!("its head cannot be read: {error}")))?
            .unwrap_or_default())
    }

    pub fn to_value(&self) -> Value {
        Value {
            revision: self.revision,
            summary: codec::encode(&self.summary()),
            body: codec::encode(self),
        }
    }

    pub fn summary(&self) -> Option<Summary> {
        self.file.as_ref().map(|file| Summary {
            generation: self.generation,
            version: self.version,
            size: file.manifest.length(),
            sealed: file.sealed,
            modified: file.modified,
        })
    }

    pub fn into_manifest(self) -> Manifest {
        self.file.unwrap_or_default().manifest
    }

    /// Why `change` cannot be made to this head, if it cannot.
    pub fn check(&self, change: &Change) -> Result<(), Refused> {
        match (change, &self.file) {
            (Change::Put { condition, .. }, _) => self.meets(*condition),
            (Change::Append { .. }, Some(file)) if file.sealed => Err(Refused::Sealed),
            (Change::Append { name: Some(_), .. }, Some(file))
                if file.names.count() >= MAX_NAMES =>
            {
                Err(Refused::TooManyNames)
            }
            (Change::Seal | Change::Remove, None) => Err(Refused::NotFound),
            _ => Ok(()),
        }
    }

    pub fn meets(&self, condition: Condition) -> Result<(), Refused> {
        match (condition, self.file.as_ref().map(|_| self.version)) {
            (Condition::IfAbsent, Some(_)) => Err(Refused::Exists),
            (Condition::IfVersion(wanted), found) if found != Some(wanted) => {
                Err(Refused::WrongVersion { wanted, found })
            }
            _ => Ok(()),
        }
    }

    /// Applies `operation` unless it has been applied already. `content` is its payload, stored,
    /// and that payload's copies. The revision must have been raised for this round.
    pub async fn apply(
        &mut self,
        operation: &Operation,
        content: (Manifest, u8),
        setting: &Setting<'_>,
    ) -> Result<Outcome> {
        let Setting { pages, clocks, .. } = setting;
        if let Some(receipt) = self.calls.find(operation.id, operation.seen, pages).await? {
            return Ok(receipt.outcome);
        } else if self.calls.has_forgotten_since(operation.seen) {
            return Ok(Err(Refused::TooOld));
        }

        let name = match operation.change {
            Change::Append { name, .. } => name,
            _ => None,
        };
        let earlier = match (name, &self.file) {
            (Some(name), Some(file)) => file.names.find(name, Revision::default(), pages).await?,
            _ => None,
        };
        let revision = self.revision;
        let receipt = |id, kept, outcome| Receipt {
            id,
            revision,
            expires: clocks.latest.plus(kept),
            outcome,
        };
        let outcome =
            if let Some(earlier) = earlier.filter(|earlier| earlier.expires >= clocks.earliest) {
                earlier.outcome
            } else {
                let outcome = self
                    .check(&operation.change)
                    .map(|()| self.make(&operation.change, content, setting.now));
                if let (Some(name), Some(file), Ok(_)) = (name, &mut self.file, outcome) {
                    file.names.record(receipt(name, setting.id_retention, outcome));
                }
                outcome
            };
        self.calls.record(receipt(operation.id, RETRY_WINDOW, outcome));
        Ok(outcome)
    }

    fn make(
        &mut self,
        change: &Change,
        (content, copies): (Manifest, u8),
        now: Timestamp,
    ) -> Written {
        let was_sealed = self.file.as_ref().is_some_and(|file| file.sealed);
        if matches!(change, Change::Put { .. }) || self.file.is_none() {
            self.generation.0 += 1;
            self.file = None;
        }
        let file = self.file.get_or_insert_default();
        let (offset, length) = (file.manifest.length(), content.length());
        if !(was_sealed && matches!(change, Change::Seal)) {
            self.version.0 += 1;
            file.modified = now;
        }
        match change {
            Change::Put { .. } | Change::Append { .. } => file.manifest.extend(content),
            Change::Seal => file.sealed = true,
            Change::Remove => self.file = None,
        }
        Written { generation: self.generation, version: self.version, offset, length, copies }
    }

    /// Moves whatever has outgrown the head into pages.
    pub async fn shrink(&mut self, setting: &Setting<'_>) -> Result<()> {
        let Setting { pages, owner, clocks, .. } = setting;
        let calls = async {
            self.calls.shrink(clocks.earliest, pages, owner).await?;
            self.calls.forget_beyond_limit();
            Ok(())
        };
        let file = async {
            let Some(File { manifest, names, .. }) = &mut self.file else { return Ok(()) };
            futures::try_join!(
                manifest.shrink(pages, owner),
                names.shrink(clocks.earliest, pages, owner)
            )
            .map(drop)
        };
        futures::try_join!(calls, file).map(drop)
    }
}

#[cfg(test)]
#[path = "head_tests.rs"]
mod tests;
