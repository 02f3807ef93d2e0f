//! Keeping the collector away from a long write, or from what a long job reads.
//!
//! Both wait a while before they say anything, since nothing is collected within `gc_after`.
//! Both are leases: one whose holder has died runs out.

use std::{collections::BTreeMap, time::Duration};

use dunlin_gossip::{Revision, codec};
use futures::TryStreamExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Attributes, Condition, Cut, Files, Intent, Listed, Snapshot, operation::Upkeep};
use crate::{FilePath, Result};

const PINS_FOLDER: &str = "/.dunlin/pins/";
const MAX_FIRST_WAIT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(1);

/// It is renewed until it is dropped.
#[must_use]
pub struct Lease {
    _renewing: AbortOnDropHandle<Option<()>>,
}

impl Files {
    fn lease<F: Future<Output = Result<()>> + Send>(
        &self,
        renew: impl Fn(Files) -> F + Send + 'static,
    ) -> Lease {
        let files = self.clone();
        let renewing = async move {
            let (began, mut wait) = (tokio::time::Instant::now(), Duration::ZERO);
            loop {
                // In short steps, since the settings may change.
                sleep(RETRY).await;
                let settings = files.view.ring().settings.clone();
                let first = (settings.collection_grace() / 5).min(MAX_FIRST_WAIT);
                if began.elapsed() >= first.max(wait) && renew(files.clone()).await.is_ok() {
                    wait = began.elapsed() + settings.lease() / 4;
                }
            }
        };
        Lease { _renewing: AbortOnDropHandle::new(self.rpc.env.spawn(renewing)) }
    }

    /// Keeps the extents that are stored for `intent` from being taken for garbage.
    pub fn hold_open(&self, path: &FilePath, intent: Intent) -> Lease {
        let path = path.clone();
        self.lease(move |files| {
            let (path, hold) =
                (path.clone(), Upkeep::Hold { write: intent.write, stamp: intent.seen });
            async move { files.keep_up(&path, hold).await }
        })
    }

    /// Keeps `snapshots` readable, whatever is done to their files.
    pub fn pin<'a>(&self, snapshots: impl IntoIterator<Item = &'a Snapshot>) -> Lease {
        let pinned: Vec<_> = snapshots.into_iter().map(|s| (s.path.clone(), s.revision)).collect();
        let (pinned, id) = (codec::encode(&pinned), self.rpc.env.random::<u64>());
        self.lease(move |files| {
            let pinned = pinned.clone();
            async move {
                let path = format!("{PINS_FOLDER}{id:016x}").parse()?;
                let ttl = Some(files.view.ring().settings.lease());
                let attributes = Attributes { ttl, ..Attributes::default() };
                let mut upload = files.upload(&path, Cut::Anywhere).creating(attributes);
                upload.write(&pinned).await?;
                files.put(&path, upload.finish().await?, Condition::Always).await.map(drop)
            }
        })
    }

    /// The oldest revision of each path that is pinned now.
    pub(crate) async fn pins(&self) -> Result<BTreeMap<FilePath, Revision>> {
        let (mut oldest, mut listing) = (BTreeMap::new(), self.list(PINS_FOLDER, true));
        while let Some(Listed::File(pin, _)) = listing.try_next().await? {
            let Some(pin) = self.snapshot(&pin).await? else { continue };
            let bytes = self.read(&pin, 0..u64::MAX).try_collect::<Vec<_>>().await?.concat();
            let pinned: Vec<(FilePath, Revision)> =
                codec::decode(&bytes).map_err(std::io::Error::from)?;
            for (path, revision) in pinned {
                oldest.entry(path).and_modify(|old| *old = revision.min(*old)).or_insert(revision);
            }
        }
        Ok(oldest)
    }
}
