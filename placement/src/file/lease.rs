//! Keeping the collector away from a long write, or from what a long job reads.
//!
//! Both are leases, so one whose holder has died runs out. Neither is needed at once, since
//! nothing is collected within `gc_after`.

use std::{collections::BTreeMap, time::Duration};

use dunlin_gossip::{Revision, codec};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Attributes, Condition, Files, Intent, Listed, Payload, Snapshot, Written, operation::Upkeep,
    rules::MAX_OPEN_WRITES,
};
use crate::{Error, FilePath, Result, path::PINS_FOLDER};

const MAX_FIRST_WAIT: Duration = Duration::from_secs(30);
/// The other open writes of a path are left for those that end by themselves.
const MAX_BEGUN: usize = MAX_OPEN_WRITES * 2 / 3;
const RETRY: Duration = Duration::from_secs(1);

/// It is renewed until it is dropped.
pub(super) type Lease = AbortOnDropHandle<Option<()>>;

/// Names a snapshot that is to stay readable.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pin(FilePath, Revision);

impl Pin {
    pub fn path(&self) -> &FilePath {
        &self.0
    }
}

impl Snapshot {
    pub fn pin(&self) -> Pin {
        Pin(self.path.clone(), self.revision)
    }
}

fn pins_of(holder: &str) -> Result<FilePath> {
    format!("{PINS_FOLDER}{holder}").parse()
}

impl Files {
    pub(super) fn keep_holding(&self, path: &FilePath, intent: Intent) -> Lease {
        let (files, path) = (self.clone(), path.clone());
        AbortOnDropHandle::new(self.rpc.env.spawn(async move {
            let (began, mut wait) = (Instant::now(), Duration::ZERO);
            loop {
                // In short steps, since the settings may change.
                sleep(RETRY).await;
                let settings = files.view.ring().settings.clone();
                let first = (settings.collection_grace() / 5).min(MAX_FIRST_WAIT);
                if began.elapsed() >= first.max(wait)
                    && files.hold(&path, intent, settings.lease()).await.is_ok()
                {
                    wait = began.elapsed() + settings.lease() / 4;
                }
            }
        }))
    }

    /// Keeps the extents that are stored for `intent` from being taken for garbage, for `span`.
    pub async fn hold(&self, path: &FilePath, intent: Intent, span: Duration) -> Result<()> {
        self.keep_up(path, Upkeep::Hold { write: intent.write, stamp: intent.seen, span }).await
    }

    /// Opens a write that any peer may store extents for, until it is concluded or given up or
    /// `span` has passed.
    pub async fn begin(&self, path: &FilePath, span: Duration) -> Result<Intent> {
        let head = self.sight(path).await?.head;
        if head.open.len() >= MAX_BEGUN {
            return Err(Error::Invalid(format!(
                "it has {MAX_BEGUN} unfinished uploads, which is the limit"
            )));
        }
        let intent = self.new_intent(head.revision);
        self.hold(path, intent, span).await.map(|()| intent)
    }

    /// Puts the file and closes the write, in one step. So of any number of calls, and of a race
    /// with [`Files::give_up`], at most one has its way, and the others get [`Error::Closed`].
    pub async fn conclude(
        &self,
        path: &FilePath,
        begun: Intent,
        payload: Payload,
        condition: Condition,
    ) -> Result<Written> {
        self.put(path, Payload { concludes: Some(begun.write), ..payload }, condition).await
    }

    pub async fn give_up(&self, path: &FilePath, begun: Intent) -> Result<()> {
        self.hold(path, begun, Duration::ZERO).await
    }

    /// Keeps snapshots readable for `span`, whatever is done to their files. It replaces what
    /// `holder` has pinned before.
    pub async fn pin(&self, holder: &str, pins: &[Pin], span: Duration) -> Result<()> {
        let (path, attributes) =
            (pins_of(holder)?, Attributes { ttl: Some(span), ..Attributes::default() });
        let payload = self.payload(&path, &codec::encode(pins), attributes).await?;
        self.put(&path, payload, Condition::Always).await.map(drop)
    }

    pub async fn unpin(&self, holder: &str) -> Result<()> {
        match self.remove(&pins_of(holder)?).await {
            Ok(_) | Err(Error::NotFound) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// The oldest revision of each path that is pinned now.
    pub(crate) async fn pins(&self) -> Result<BTreeMap<FilePath, Revision>> {
        let (mut oldest, mut listing) = (BTreeMap::new(), self.list(PINS_FOLDER, true));
        while let Some(Listed::File(pin, _)) = listing.try_next().await? {
            let Some(pin) = self.snapshot(&pin).await? else { continue };
            let bytes = self.read(&pin, 0..u64::MAX).try_collect::<Vec<_>>().await?.concat();
            for Pin(path, revision) in
                codec::decode::<Vec<_>>(&bytes).map_err(std::io::Error::from)?
            {
                oldest.entry(path).and_modify(|old| *old = revision.min(*old)).or_insert(revision);
            }
        }
        Ok(oldest)
    }
}
