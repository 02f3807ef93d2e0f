//! What a swarm must look like once it has been left alone for long enough.

use std::time::Duration;

use dunlin_placement::Depth;

use super::Swarm;
use crate::{Guarantee, Violation};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOKS: usize = 100;
/// How many nodes keep a head.
const HOMES: usize = 5;

impl Swarm {
    /// Waits until the nodes that are up have full copies, equal catalogs and no garbage.
    pub async fn come_to_rest(&self) -> Result<(), Violation> {
        let mut unrest = Ok(());
        for _ in 0..LOOKS {
            self.wait(LOOK_EVERY).await;
            unrest = self
                .unrest()
                .await
                .unwrap_or_else(|error| Err(Violation::new(Guarantee::G5, format!("{error:#}"))));
            if unrest.is_ok() {
                break;
            }
        }
        unrest
    }

    async fn unrest(&self) -> anyhow::Result<Result<(), Violation>> {
        self.settle().await?;
        let (members, broken) =
            (self.members(), |guarantee, detail| Ok(Err(Violation::new(guarantee, detail))));
        let store = self.via(members[0]).store;
        let status = store.status().await?;
        let work = || status.nodes.iter().map(|node| node.work);
        let catalog = self.catalog(members[0]);
        let files = store.files().list("/", true);
        let files = futures::StreamExt::count(files).await;
        let heads: usize = members.iter().map(|node| self.heads(*node)).sum();
        let undelivered = work().map(|work| work.undelivered).max().unwrap_or(0) as usize;

        if work().any(|work| work.backlog.deferred > 0) {
            return broken(Guarantee::G6, "deferred appends still wait".into());
        } else if members.iter().any(|node| self.catalog(*node) != catalog) {
            return broken(Guarantee::G5, "the catalogs differ".into());
        } else if catalog.len() != files + undelivered {
            let paths: Vec<_> = catalog.iter().map(|(path, _)| path).collect();
            return broken(
                Guarantee::G7,
                format!("{files} files have {} entries in the catalog: {paths:?}", paths.len()),
            );
        } else if heads != catalog.len() * members.len().min(HOMES)
            && members.len() == status.nodes.len()
        {
            return broken(
                Guarantee::G7,
                format!("{files} files have {heads} copies of heads on {} nodes", members.len()),
            );
        }
        // The scrub must find rot by itself, so copies are verified only when all else is well.
        for depth in [Depth::Listed, Depth::Verified] {
            let (audit, held) = (
                store.audit(depth, None).await?,
                work().map(|w| w.extents + w.damaged).sum::<u64>(),
            );
            if audit.lost > 0 {
                return broken(Guarantee::G7, format!("live data is gone: {:?}", audit.problems));
            } else if !audit.problems.is_empty() {
                return broken(Guarantee::G5, format!("copies are missing: {:?}", audit.problems));
            } else if held != audit.copies || work().any(|work| work.backlog.misplaced > 0) {
                return broken(
                    Guarantee::G7,
                    format!(
                        "{held} copies are held, and {} needed: {:?}",
                        audit.copies,
                        work().collect::<Vec<_>>()
                    ),
                );
            }
        }
        Ok(Ok(()))
    }
}
