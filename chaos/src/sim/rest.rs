//! What a swarm must look like once it has been left alone for long enough.

use std::time::Duration;

use anyhow::Context;
use dunlin_placement::{Depth, NodeState};
use futures::StreamExt;

use super::Swarm;
use crate::{Violation, check::check_rest, history::Rest};

const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOKS: usize = 100;
/// Garbage goes in several steps of `gc_after` each. Beyond this, they may outlast the looks.
const MAX_GC_AFTER: Duration = Duration::from_secs(60);
/// How many nodes keep a head.
const HOMES: usize = 5;

impl Swarm {
    /// Waits until the nodes that are up have full copies, equal catalogs and no garbage.
    ///
    /// It gives up after 500 s. So garbage counts only if `gc_after` is a minute or less, and by
    /// default that is an hour.
    pub async fn come_to_rest(&self) -> Result<(), Violation> {
        check_rest(&self.rest().await).next().map_or(Ok(()), Err)
    }

    pub(crate) async fn rest(&self) -> Rest {
        let mut rest = Rest::default();
        for _ in 0..LOOKS {
            self.wait(LOOK_EVERY).await;
            rest = self.look().await.unwrap_or_else(Rest::unseen);
            if rest.is_reached() {
                break;
            }
        }
        rest
    }

    /// Stops at the first thing that is amiss, since the later ones cost more to find.
    async fn look(&self) -> anyhow::Result<Rest> {
        self.settle().await?;
        let (members, amiss) = (self.members(), |detail| Rest { detail, ..Rest::default() });
        let first = *members.first().context("no node is up")?;
        let (store, catalog) = (self.via(first).store, self.catalog(first));
        let minds_garbage = store.ring().settings.gc_after <= MAX_GC_AFTER;
        let status = store.status().await?;
        let work: Vec<_> = status.nodes.iter().map(|node| node.work).collect();

        let deferred = work.iter().map(|work| work.backlog.deferred).sum();
        let unlike = members.iter().filter(|node| self.catalog(**node) != catalog).count() as u64;
        if deferred + unlike > 0 {
            let detail = format!("{unlike} catalogs differ from the first: {work:?}");
            return Ok(Rest { deferred, unrepaired: unlike, ..amiss(detail) });
        }
        let doubted = Vec::from_iter(
            status
                .nodes
                .iter()
                .filter(|node| node.state == NodeState::Suspect && node.bytes.is_some()),
        );
        if !doubted.is_empty() {
            return Ok(Rest {
                unrepaired: doubted.len() as u64,
                ..amiss(format!("still suspected: {doubted:?}"))
            });
        }
        let undelivered = work.iter().map(|work| work.undelivered).max().unwrap_or(0) as usize;
        let files = store.files().list("/", true).count().await + undelivered;
        let heads: usize = members.iter().map(|node| self.heads(*node)).sum();
        let are_all_up = members.len() == status.nodes.len();
        let surplus = heads.abs_diff(files * members.len().min(HOMES)) * usize::from(are_all_up);
        let garbage = (catalog.len().abs_diff(files) + surplus) as u64;
        if minds_garbage && garbage > 0 {
            let paths: Vec<_> = catalog.iter().map(|(path, _)| path).collect();
            let detail = format!("{files} files have {heads} heads, and the catalog has {paths:?}");
            return Ok(Rest { garbage, ..amiss(detail) });
        }
        // The scrub must find rot by itself, so copies are verified only when all else is well.
        for depth in [Depth::Listed, Depth::Verified] {
            let audit = store.audit(depth, None).await?;
            let held: u64 = work.iter().map(|work| work.extents + work.damaged).sum();
            let misplaced: u64 = work.iter().map(|work| work.backlog.misplaced).sum();
            let garbage = held.abs_diff(audit.copies) + misplaced;
            if !audit.problems.is_empty() {
                let unrepaired = audit.under_replicated + audit.corrupt;
                return Ok(Rest {
                    lost: audit.lost,
                    unrepaired,
                    ..amiss(format!("{:?}", audit.problems))
                });
            } else if minds_garbage && garbage > 0 {
                let detail =
                    format!("{held} copies are held, and {} needed: {work:?}", audit.copies);
                return Ok(Rest { garbage, ..amiss(detail) });
            }
        }
        let names = members.iter().flat_map(|node| self.file_names(*node));
        let channels = names.filter(|name| name.starts_with("channels")).count() as u64;
        Ok(Rest { channels, ..Rest::default() })
    }
}
