//! The operations on files, as any peer calls them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_gossip::{Catalog, Revision, Rpc, Supervisor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Condition, Payload, Snapshot, Written,
    batcher::{self, ReadHead, Submit},
    head::Head,
    ledger::ReceiptId,
    listing,
    operation::{Change, Operation},
    pages::Pages,
};
use crate::{FilePath, Result, extent::Extents, register::Registers, ring::View};

/// How long a revision that was seen spares a writer from reading the head first.
const SEEN_FRESH_FOR: Duration = Duration::from_secs(2);
const MAX_SEEN_PATHS: usize = 4096;

/// The identity of one write. Sent any number of times, by anyone, it takes effect at most once.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Intent {
    id: ReceiptId,
    seen: Revision,
}

/// The swarm's files. Operations on one path are linearizable from any peer (G2).
#[derive(Clone)]
pub struct Files {
    pub(super) rpc: Rpc,
    pub(super) view: View,
    pub(super) registers: Registers,
    pub(super) extents: Extents,
    pub(super) pages: Pages,
    /// How long each step waits for enough nodes to answer.
    pub(super) timeout: Duration,
    seen: Arc<Mutex<BTreeMap<FilePath, (Revision, Instant)>>>,
}

impl Files {
    pub(crate) fn new(rpc: Rpc, view: View, registers: Registers, timeout: Duration) -> Self {
        let extents = Extents::new(rpc.clone(), view.clone());
        Self {
            rpc,
            view,
            registers,
            pages: Pages::new(extents.clone()),
            extents,
            timeout,
            seen: Arc::default(),
        }
    }

    /// Makes this node one that others can hand operations to.
    pub(crate) async fn serve(&self, catalog: &Catalog, supervisor: &Supervisor) -> Result<()> {
        listing::serve(self, catalog);
        batcher::start(self, catalog, supervisor).await
    }

    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// The file as it is now, or `None` if there is none.
    pub async fn snapshot(&self, path: &FilePath) -> Result<Option<Snapshot>> {
        let head = self.head(path).await?;
        Ok(head.summary().map(|summary| Snapshot { summary, manifest: head.into_manifest() }))
    }

    /// Fails as a put on `condition` would now, so that a long upload need not be made in vain.
    pub async fn check(&self, path: &FilePath, condition: Condition) -> Result<()> {
        Ok(self.head(path).await?.meets(condition)?)
    }

    /// Replaces or creates the file, in one step.
    pub async fn put(
        &self,
        path: &FilePath,
        payload: Payload,
        condition: Condition,
    ) -> Result<Written> {
        self.change(path, Change::Put { payload, condition }).await
    }

    /// Adds to the file, which is created if absent. Appends with one `id` land once.
    pub async fn append(
        &self,
        path: &FilePath,
        payload: Payload,
        id: Option<&str>,
    ) -> Result<Written> {
        self.change(path, Change::Append { payload, name: id.map(ReceiptId::of_name) }).await
    }

    pub async fn seal(&self, path: &FilePath) -> Result<Written> {
        self.change(path, Change::Seal).await
    }

    pub async fn remove(&self, path: &FilePath) -> Result<Written> {
        self.change(path, Change::Remove).await
    }

    /// Fixes the identity of a put that others may make, and repeat, on this peer's behalf.
    pub async fn intend(&self, path: &FilePath) -> Result<Intent> {
        Ok(self.new_intent(self.head(path).await?.revision))
    }

    pub async fn put_as(
        &self,
        intent: Intent,
        path: &FilePath,
        payload: Payload,
    ) -> Result<Written> {
        self.submit(intent, path, Change::Put { payload, condition: Condition::Always }).await
    }

    fn new_intent(&self, seen: Revision) -> Intent {
        Intent { id: ReceiptId(self.rpc.env.random()), seen }
    }

    async fn change(&self, path: &FilePath, change: Change) -> Result<Written> {
        let is_blind = matches!(
            change,
            Change::Append { .. } | Change::Put { condition: Condition::Always, .. }
        );
        let seen = match self.seen_lately(path).filter(|_| is_blind) {
            Some(seen) => seen,
            None => {
                // What a read can refuse is never sent, and so leaves no receipt and no tombstone.
                let head = self.head(path).await?;
                if !is_blind {
                    head.check(&change)?;
                }
                head.revision
            }
        };
        self.submit(self.new_intent(seen), path, change).await
    }

    async fn submit(
        &self,
        Intent { id, seen }: Intent,
        path: &FilePath,
        change: Change,
    ) -> Result<Written> {
        let operation = Operation { id, seen, change };
        let submit = |epoch| Submit { epoch, path: path.clone(), operation: operation.clone() };
        let (revision, outcome) = self.route(path.as_str(), submit).await?;
        self.saw(path, revision);
        Ok(outcome?)
    }

    async fn head(&self, path: &FilePath) -> Result<Head> {
        let head: Head =
            self.ask(path.as_str(), |epoch| ReadHead { epoch, path: path.clone() }).await?;
        self.saw(path, head.revision);
        Ok(head)
    }

    fn seen_lately(&self, path: &FilePath) -> Option<Revision> {
        let (revision, when) = *self.seen.lock().get(path)?;
        (when.elapsed() < SEEN_FRESH_FOR).then_some(revision)
    }

    fn saw(&self, path: &FilePath, revision: Revision) {
        let mut seen = self.seen.lock();
        if seen.len() >= MAX_SEEN_PATHS {
            seen.clear();
        }
        seen.insert(path.clone(), (revision, Instant::now()));
    }
}
