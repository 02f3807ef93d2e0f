//! Receipts by id: how a head recognizes an operation that it has already seen (G3).
//!
//! The newest few are in the head. Older ones are in sorted *runs*, stored as pages and merged
//! like the levels of an LSM tree, so a file can be as hot as it likes without forgetting a
//! receipt that a retry still needs. A quiet file's receipts expire before they need a run.

use std::cmp::Reverse;

use dunlin_gossip::{Revision, seam::Timestamp};
use serde::{Deserialize, Serialize};

use super::{
    operation::Outcome,
    pages::{PageRef, Pages},
};
use crate::{ExtentId, Result, extent::Owner};

const MAX_RECENT: usize = 12;
/// Bounds the merge that one round may have to wait for.
const MAX_RUN_RECEIPTS: u32 = 32_768;
const MAX_RUNS: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReceiptId(pub [u8; 16]);

impl ReceiptId {
    pub fn of_name(name: &str) -> Self {
        let mut id = [0; 16];
        id.copy_from_slice(&blake3::hash(name.as_bytes()).as_bytes()[..16]);
        Self(id)
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    pub id: ReceiptId,
    /// Of a series of appends under one id, only the last has a receipt.
    pub sequence: u64,
    pub revision: Revision,
    pub expires: Timestamp,
    pub outcome: Outcome,
}

/// A page of receipts in order of id.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Run {
    page: PageRef,
    count: u32,
    newest: Revision,
    expires: Timestamp,
}

/// Everything in it is oldest first.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// No receipt of a later revision has been dropped.
    forgotten: Revision,
    runs: Vec<Run>,
    recent: Vec<Receipt>,
}

impl Ledger {
    pub fn forgotten_through(forgotten: Revision) -> Self {
        Self { forgotten, ..Self::default() }
    }

    pub fn record(&mut self, receipt: Receipt) {
        self.recent.retain(|older| older.id != receipt.id);
        self.recent.push(receipt);
    }

    pub fn pages(&self) -> impl Iterator<Item = ExtentId> {
        self.runs.iter().map(|run| run.page.extent)
    }

    /// When a page of it can be dropped.
    pub fn next_page_expiry(&self) -> Option<Timestamp> {
        self.runs.iter().map(|run| run.expires).min()
    }

    pub fn last_recent_expiry(&self) -> Option<Timestamp> {
        self.recent.iter().map(|receipt| receipt.expires).max()
    }

    pub fn drop_expired_recent(&mut self, now: Timestamp) {
        for expired in self.recent.extract_if(.., |receipt| receipt.expires < now) {
            self.forgotten = self.forgotten.max(expired.revision);
        }
    }

    /// Brings forward whatever would expire after `limit`.
    pub fn end_by(&mut self, limit: Timestamp) {
        let recent = self.recent.iter_mut().map(|receipt| &mut receipt.expires);
        for expires in self.runs.iter_mut().map(|run| &mut run.expires).chain(recent) {
            *expires = limit.min(*expires);
        }
    }

    pub fn count(&self) -> u32 {
        self.runs.iter().map(|run| run.count).sum::<u32>() + self.recent.len() as u32
    }

    pub fn has_forgotten_since(&self, revision: Revision) -> bool {
        self.forgotten > revision
    }

    /// The newest receipt for `id`. Runs with nothing newer than `after` are not even loaded.
    pub async fn find(
        &self,
        id: ReceiptId,
        after: Revision,
        pages: &Pages,
    ) -> Result<Option<Receipt>> {
        if let Some(receipt) = self.recent.iter().rfind(|receipt| receipt.id == id) {
            return Ok(Some(*receipt));
        }
        for run in self.runs.iter().rev().take_while(|run| run.newest > after) {
            let receipts = pages.load::<Vec<Receipt>>(run.page).await?;
            if let Ok(position) = receipts.binary_search_by_key(&id, |receipt| receipt.id) {
                return Ok(Some(receipts[position]));
            }
        }
        Ok(None)
    }

    /// Drops what expired before `now`, and moves the recent receipts to a run if they are too many.
    pub async fn shrink(&mut self, now: Timestamp, pages: &Pages, owner: &Owner) -> Result<()> {
        for expired in self.runs.extract_if(.., |run| run.expires < now) {
            self.forgotten = self.forgotten.max(expired.newest);
        }
        if self.recent.len() > MAX_RECENT {
            self.drop_expired_recent(now);
        }
        if self.recent.len() <= MAX_RECENT {
            return Ok(());
        }

        let mut receipts = std::mem::take(&mut self.recent);
        while let Some(older) = self.runs.pop_if(|run| {
            let count = receipts.len() as u32;
            run.count <= 2 * count && run.count + count <= MAX_RUN_RECEIPTS
        }) {
            // A run's date may have been brought forward since its page was written.
            let dated = |one: &Receipt| Receipt { expires: one.expires.min(older.expires), ..*one };
            receipts.extend(pages.load::<Vec<Receipt>>(older.page).await?.iter().map(dated));
        }
        receipts.sort_by_key(|receipt| (receipt.id, Reverse(receipt.revision)));
        receipts.dedup_by_key(|receipt| receipt.id);
        self.runs.push(Run {
            count: receipts.len() as u32,
            newest: receipts.iter().map(|receipt| receipt.revision).max().unwrap_or_default(),
            expires: receipts.iter().map(|receipt| receipt.expires).max().unwrap_or_default(),
            page: pages.store(owner, receipts).await?,
        });
        Ok(())
    }

    /// Drops the oldest runs early if there are too many. That is safe only for receipts that are
    /// looked up with [`Ledger::has_forgotten_since`] as well.
    pub fn forget_beyond_limit(&mut self) {
        for dropped in self.runs.drain(..self.runs.len().saturating_sub(MAX_RUNS)) {
            self.forgotten = self.forgotten.max(dropped.newest);
        }
    }
}
