//! Looking after the heads that this node is a home to.
//!
//! A home compares what it has accepted with the catalog. If it is behind, it missed a round; if
//! it is ahead, a writer died before announcing. One more round mends either. It also ends what
//! has expired, and hands on files to be merged and tombstones to be purged.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{CatalogEntry, Revision, seam::KeyRange};
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Chore, Node, RETRY_AFTER, TURN_EVERY, merge, purge};
use crate::{
    FilePath, Result, Ring,
    file::{head::Synopsis, operation::Upkeep},
    log::{PAGE_ROWS, Space},
    rare,
    register::{Gist, Key},
    ring::{RegisterArc, contacts},
};

const ROUNDS_AT_ONCE: usize = 16;
/// How long an expiry is left to each home ahead of this one.
const HEAD_START: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Groom {
    /// The ring that the last sweep began in, and this node's rank among each arc's homes in it.
    swept_in: Option<(Arc<Ring>, Vec<Option<usize>>)>,
    /// What the sweep has not reached, last first. The catalog is `None`.
    unswept: Vec<(Option<Space>, KeyRange)>,
}

/// What this node has of one head.
struct Held {
    path: FilePath,
    /// With whether its value is whole.
    accepted: Option<(Gist, bool)>,
    announced: Option<CatalogEntry>,
}

impl Held {
    async fn all(node: &Node, paths: Vec<FilePath>) -> Result<Vec<Self>> {
        let names: Vec<_> = paths.iter().map(FilePath::name).collect();
        let gists = node.home.gists(&names).await?;
        let entries = node.catalog.get(names).await?.into_iter();
        let mut entries: BTreeMap<_, _> = entries.map(|entry| (entry.key.clone(), entry)).collect();
        let held = |(path, accepted): (FilePath, _)| Self {
            announced: entries.remove(&path.name()),
            path,
            accepted,
        };
        Ok(paths.into_iter().zip(gists).map(held).collect())
    }

    fn is_in_step(&self, ring: &Ring) -> bool {
        match (&self.accepted, &self.announced) {
            (Some((_, false)), _) => false,
            (Some((gist, _)), Some(entry)) => gist.is_of(entry),
            (Some((gist, _)), None) => gist.is_tombstone() && gist.revision < ring.floor.revision(),
            (None, entry) => entry.as_ref().is_none_or(CatalogEntry::is_tombstone),
        }
    }

    fn revisions(&self) -> [Option<Revision>; 2] {
        [
            self.accepted.as_ref().map(|(gist, _)| gist.revision),
            self.announced.as_ref().map(|entry| entry.revision),
        ]
    }
}

impl Chore for Groom {
    const NAME: &'static str = "groom";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let ring = node.files.view.ring();
        if ring.member(node.id).is_none() {
            return Ok(());
        }
        let ranks = self.follow(node, &ring).await?;
        let began = Instant::now();
        while began.elapsed() < TURN_EVERY && node.files.view.ring().epoch == ring.epoch {
            let mut paths = node.board.to_groom.take_due(4 * PAGE_ROWS);
            if paths.is_empty() && self.unswept.is_empty() {
                break;
            }
            paths.extend(self.sweep_a_page(node, &ring).await?);
            paths.sort();
            paths.dedup();
            let grooming = groom(node, &ring, &ranks, paths.clone());
            if let Err(error) = node.board.pace.behind_users(grooming).await {
                node.board.setbacks.note(Self::NAME, None, &error);
                paths.into_iter().for_each(|path| node.board.to_groom.note(path, RETRY_AFTER));
            }
        }
        Ok(())
    }
}

impl Groom {
    /// Begins a sweep if one is due, and returns this node's rank among the homes of each arc.
    async fn follow(&mut self, node: &Node, ring: &Arc<Ring>) -> Result<Vec<Option<usize>>> {
        let last = self.swept_in.as_ref().map(|(last, _)| last);
        let has_moved = last.is_none_or(|last| {
            (&last.members, &last.next, last.awaits_fsck)
                != (&ring.members, &ring.next, ring.awaits_fsck)
        });
        let has_risen = last.is_none_or(|last| last.floor != ring.floor);
        if has_risen && ring.floor != Default::default() {
            node.catalog.raise_floor(ring.floor.revision()).await?;
        }
        if has_moved || has_risen || (self.unswept.is_empty() && node.board.to_groom.take_sweep()) {
            let tables = [None, Some(Space::Promised), Some(Space::Accepted)];
            self.unswept = tables.map(|table| (table, KeyRange::default())).into();
            *node.board.wanted_floor.lock() = None;
            let rank = |arc| ring.homes(arc).nodes.iter().position(|home| home.id() == node.id);
            self.swept_in = Some((ring.clone(), RegisterArc::all().map(rank).collect()));
        }
        Ok(self.swept_in.as_ref().map(|(_, ranks)| ranks.clone()).unwrap_or_default())
    }

    async fn sweep_a_page(&mut self, node: &Node, ring: &Ring) -> Result<Vec<FilePath>> {
        let Some((table, rest)) = self.unswept.last_mut() else { return Ok(Vec::new()) };
        let names: Vec<Bytes> = match *table {
            Some(space) => node
                .log
                .scan(space, rest, PAGE_ROWS)
                .await?
                .into_iter()
                .map(|(name, _)| name)
                .collect(),
            None => node
                .catalog
                .scan(rest.clone(), PAGE_ROWS)
                .await?
                .into_iter()
                .map(|entry| entry.key)
                .collect(),
        };
        let mut paths = Vec::new();
        for name in &names {
            match FilePath::of_name(name) {
                Ok(path) if *table != Some(Space::Promised) => paths.push(path),
                // A promise, or the choice of a ring, is needed only until its epoch ends. A value
                // of any other kind may be a later release's, and stays.
                _ => {
                    let gist = node.home.gists(std::slice::from_ref(name)).await?.pop().flatten();
                    let ballot =
                        gist.filter(|_| Key::names_a_ring(name)).map(|(gist, _)| gist.ballot);
                    node.home.forget(ring.epoch, name.clone(), ballot).await?;
                }
            }
        }
        match names.get(PAGE_ROWS - 1) {
            Some(last) => rest.start = KeyRange::successor(last),
            None => drop(self.unswept.pop()),
        }
        Ok(paths)
    }
}

async fn groom(
    node: &Node,
    ring: &Arc<Ring>,
    ranks: &[Option<usize>],
    paths: Vec<FilePath>,
) -> Result<()> {
    let (mut out_of_step, mut expired, mut tombstones, mut moved) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for held in Held::all(node, paths).await? {
        let rank = ranks[usize::from(RegisterArc::of(&held.path.name()).0)];
        match (rank, &held.accepted) {
            (None, Some((gist, _))) if ring.next.is_none() => {
                moved.push((held.path.name(), gist.ballot))
            }
            (None, _) => {}
            _ if !held.is_in_step(ring) => out_of_step.push(held),
            (_, Some((gist, _))) if gist.is_tombstone() => tombstones.push(held.path),
            (Some(rank), Some((gist, _))) => {
                let synopsis = Synopsis::decode(&gist.summary)?;
                if synopsis.loose_writes >= merge::FROM_WRITES {
                    offer_to_merge(node, ring, held.path.clone());
                }
                let due = synopsis.next_expiry.map(|time| time.plus(HEAD_START * rank as u32));
                match due.map(|due| node.files.rpc.env.now().until(due)) {
                    Some(Duration::ZERO) => expired.push(held.path),
                    Some(wait) => node.board.to_groom.note(held.path, wait),
                    None => {}
                }
            }
            (_, None) => {}
        }
    }
    // Its new homes have it, or the change would not have settled.
    purge::forget(node, ring, moved).await?;
    purge::purge(node, ring, tombstones).await?;
    for_each(node, expired, |path| expire(node, path)).await;
    if !out_of_step.is_empty() {
        for_each(node, still_out_of_step(node, ring, out_of_step).await?, |path| {
            bring_in_step(node, path)
        })
        .await;
    }
    Ok(())
}

async fn for_each<F: Future<Output = Result<()>>>(
    node: &Node,
    paths: Vec<FilePath>,
    work: impl Fn(FilePath) -> F,
) {
    let one = |path: FilePath| {
        let working = work(path.clone());
        async move {
            working
                .await
                .unwrap_or_else(|error| node.retry::<Groom>(&node.board.to_groom, path, &error))
        }
    };
    stream::iter(paths).for_each_concurrent(ROUNDS_AT_ONCE, one).await;
}

/// Only the first home that answers merges, since the others would do the same work in vain.
fn offer_to_merge(node: &Node, ring: &Ring, path: FilePath) {
    let homes = contacts(&ring.homes(RegisterArc::of(&path.name())).nodes);
    match node.files.rpc.peers.live_first(homes).first() {
        Some(first) if first.id == node.id => node.board.to_merge.note(path, Duration::ZERO),
        _ => node.board.to_groom.note(path, RETRY_AFTER),
    }
}

/// A head that is being written is out of step for a moment at a time, and is looked at again anyway.
async fn still_out_of_step(node: &Node, ring: &Ring, before: Vec<Held>) -> Result<Vec<FilePath>> {
    sleep(TURN_EVERY.mul_f32(0.3 + node.files.rpc.env.random::<f32>())).await;
    let now = Held::all(node, before.iter().map(|held| held.path.clone()).collect()).await?;
    let is_stuck = |(before, now): &(Held, Held)| {
        before.revisions() == now.revisions() && !now.is_in_step(ring)
    };
    Ok(before.into_iter().zip(now).filter(is_stuck).map(|(held, _)| held.path).collect())
}

async fn bring_in_step(node: &Node, path: FilePath) -> Result<()> {
    let key = Key::Head(path.clone());
    let announced = node.catalog.get(vec![path.name()]).await?.pop().map(|entry| entry.revision);
    let reading = node.files.registers.spread(&key).await?;
    // This node may have missed that round too.
    node.board.to_groom.note(path.clone(), RETRY_AFTER);
    match reading.value {
        Some(value) if Some(value.revision) >= announced => {
            node.catalog.announce(value.catalog_entry(&key)).await
        }
        // The catalog is all that is left of a lost head, until fsck has named it.
        _ if reading.ring.awaits_fsck || announced.is_none() => {}
        // A node that slept through its tombstone has spread an old entry. Bury it again.
        _ => {
            rare::ENTRY_BURIED_AGAIN.note();
            tidy(node, &path).await?
        }
    }
    Ok(())
}

async fn tidy(node: &Node, path: &FilePath) -> Result<()> {
    let nothing = Revision::default();
    node.files.keep_up(path, Upkeep::Tidy { revision: nothing, fence: nothing }).await
}

/// The homes' clocks decide, and not this node's alone.
async fn expire(node: &Node, path: FilePath) -> Result<()> {
    let sight = node.files.sight(&path).await?;
    match sight.head.next_expiry() {
        Some(time) if time < sight.clocks.earliest => tidy(node, &path).await?,
        Some(time) => node
            .board
            .to_groom
            .note(path, sight.clocks.earliest.until(time).clamp(TURN_EVERY, RETRY_AFTER)),
        None => {}
    }
    Ok(())
}
