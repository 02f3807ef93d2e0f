//! Deleting the extents that no head needs (G7). Each node does so for its own copies.
//!
//! An extent goes only on evidence: a chosen head that does not use it, does not have its write
//! open, and whose fence is above its stamp, so that no slow writer can link it later. Time only
//! decides when to try. `gc_after` lets readers finish, and keeps the fence from failing writers
//! that are merely under way.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dunlin_gossip::{Revision, seam::KeyRange};
use futures::{StreamExt, stream};
use tokio::{sync::OnceCell, time::Instant};

use super::{Chore, Node, RETRY_AFTER, TURN_EVERY, write_in_batches};
use crate::{
    ExtentId, FilePath, Result,
    file::{
        head::{Sight, Synopsis},
        operation::Upkeep,
    },
};

const PATHS_AT_ONCE: usize = 16;
const PATHS_IN_A_BATCH: usize = 256;
/// Beyond this many, garbage waits until other garbage has gone.
const MAX_UNREFERENCED: usize = 1_000_000;
const MAX_PAUSE: Duration = Duration::from_secs(60);

pub struct Collect {
    /// The owners that a sweep has not reached.
    unswept: Option<KeyRange>,
    rested_since: Option<Instant>,
    /// The grace by which the agenda's times were set.
    grace: Duration,
}

impl Default for Collect {
    fn default() -> Self {
        Self { unswept: Some(KeyRange::default()), rested_since: None, grace: Duration::ZERO }
    }
}

/// The extents here that a chosen head has no use for, each with its stamp.
struct Look {
    sight: Sight,
    unused: Vec<(ExtentId, Revision)>,
}

impl Chore for Collect {
    const NAME: &'static str = "collect";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let (ring, agenda) = (node.files.view.ring(), &node.board.to_collect);
        let grace = ring.settings.collection_grace();
        if std::mem::replace(&mut self.grace, grace) > grace {
            agenda.sweep_after(Duration::ZERO);
        }
        // A hot file is always due, and need not be looked at more often than this.
        let pause = (grace / 10).min(MAX_PAUSE);
        if self.rested_since.is_some_and(|since| since.elapsed() < pause) {
            return Ok(());
        } else if self.unswept.is_none() && agenda.take_sweep() {
            self.unswept = Some(KeyRange::default());
            let stock = node.shelf.stock();
            node.board
                .unreferenced
                .lock()
                .retain(|id, _| stock.good.contains(id) || stock.damaged.contains(id));
        }
        let began = Instant::now();
        self.rested_since = None;
        while began.elapsed() < TURN_EVERY && self.rested_since.is_none() {
            let mut paths: BTreeSet<_> = agenda.take_due(PATHS_IN_A_BATCH).into_iter().collect();
            let is_last = paths.len() < PATHS_IN_A_BATCH;
            if let Some(unswept) = self.unswept.as_mut().filter(|_| paths.is_empty()) {
                match node.shelf.next_owners(unswept).await? {
                    Some(owners) => paths.extend(owners),
                    None => self.unswept = None,
                }
            }
            self.rested_since = (is_last && self.unswept.is_none()).then(Instant::now);
            node.board.pace.behind_users(collect(node, paths)).await;
        }
        Ok(())
    }
}

/// Notes which extents of `paths` are unreferenced. If it `may_fence`, it returns those that have
/// been so for long enough, with the fence raised above them.
async fn condemn_all(
    node: &Node,
    paths: BTreeSet<FilePath>,
    may_fence: bool,
) -> Vec<(FilePath, Vec<ExtentId>)> {
    let one = |path: FilePath| async move {
        let doomed = condemn(node, &path, may_fence).await;
        let doomed = doomed.inspect_err(|error| {
            node.retry::<Collect>(&node.board.to_collect, path.clone(), error)
        });
        doomed.ok().filter(|ids| !ids.is_empty()).map(|ids| (path, ids))
    };
    let doomed: Vec<_> =
        stream::iter(paths).map(one).buffer_unordered(PATHS_AT_ONCE).collect().await;
    doomed.into_iter().flatten().collect()
}

/// Brings the board's list of unreferenced extents up to date for `paths`.
pub async fn look_at(node: &Node, paths: BTreeSet<FilePath>) {
    condemn_all(node, paths, false).await;
}

async fn collect(node: &Node, paths: BTreeSet<FilePath>) {
    // Listed once, after the last fence: whoever pins later reads a head without these extents.
    let pins = OnceCell::<BTreeMap<FilePath, Revision>>::new();
    for (path, ids) in condemn_all(node, paths, true).await {
        let deleting = async {
            let pinned = pins.get_or_try_init(|| node.files.pins()).await?.get(&path).copied();
            let is_free = |id: &ExtentId| {
                let noted = node.board.unreferenced.lock().get(id).copied();
                let fenced_at = noted.and_then(|(_, fenced_at)| fenced_at);
                fenced_at.is_some_and(|fenced_at| pinned.is_none_or(|pinned| pinned >= fenced_at))
            };
            let (free, held): (Vec<_>, Vec<_>) = ids.into_iter().partition(is_free);
            let discard = |id| async move {
                node.shelf
                    .discard(id)
                    .await
                    .map(|()| _ = node.board.unreferenced.lock().remove(&id))
            };
            write_in_batches(free.into_iter().map(discard)).await?;
            Result::<_>::Ok(held.is_empty())
        };
        let outcome = deleting.await;
        match outcome {
            Ok(true) => {}
            Ok(false) => node.board.to_collect.note(path, RETRY_AFTER),
            Err(error) => node.retry::<Collect>(&node.board.to_collect, path, &error),
        }
    }
}

async fn condemn(node: &Node, path: &FilePath, may_fence: bool) -> Result<Vec<ExtentId>> {
    let Some(Look { sight, unused }) = look(node, path).await? else { return Ok(Vec::new()) };
    let (ring, now) = (node.files.view.ring(), Instant::now());
    let grace = ring.settings.collection_grace();
    let above =
        |extents: &[(ExtentId, Revision)]| extents.iter().map(|(_, stamp)| stamp.next()).max();

    // Writers that begin from now on must get stamps above the fence that is to come.
    if let Some(revision) = above(&unused).filter(|above| *above > sight.head.revision) {
        node.files.keep_up(path, Upkeep::Tidy { revision, fence: Revision::default() }).await?;
    }
    let mut ripe = Vec::new();
    for (id, stamp) in unused {
        let mut unreferenced = node.board.unreferenced.lock();
        let age = match unreferenced.len() < MAX_UNREFERENCED || unreferenced.contains_key(&id) {
            true => now.duration_since(unreferenced.entry(id).or_insert((now, None)).0),
            false => Duration::ZERO,
        };
        node.board.to_collect.note(path.clone(), grace.saturating_sub(age).max(TURN_EVERY));
        ripe.extend((age >= grace).then_some((id, stamp)));
    }
    let Some(fence) = above(&ripe).filter(|_| may_fence && !ring.awaits_fsck) else {
        return Ok(Vec::new());
    };

    // A head that was never stored is no evidence: a value that was never chosen could yet be.
    if sight.is_stored && sight.head.fence >= fence {
        return Ok(ripe.into_iter().map(|(id, _)| id).collect());
    }
    node.files.keep_up(path, Upkeep::Tidy { revision: fence, fence }).await?;
    let Some(Look { sight, unused }) = look(node, path).await? else { return Ok(Vec::new()) };
    let ripe: BTreeSet<_> = ripe.into_iter().collect();
    let is_fenced =
        |extent: &(ExtentId, Revision)| ripe.contains(extent) && extent.1 < sight.head.fence;
    Ok(unused.into_iter().filter(is_fenced).map(|(id, _)| id).collect())
}

/// `None` if the catalog shows that there is nothing to collect. An unreadable page is an error.
async fn look(node: &Node, path: &FilePath) -> Result<Option<Look>> {
    let owned = node.shelf.owned_by(path).await?;
    let is_sole = match owned[..] {
        [] => return Ok(None),
        [(id, ..)] => {
            let entry = node.catalog.get(vec![path.name()]).await?.pop();
            Synopsis::decode(&entry.map(|entry| entry.value).unwrap_or_default())?.sole_extent
                == Some(id)
        }
        _ => false,
    };
    if is_sole {
        node.board.unreferenced.lock().remove(&owned[0].0);
        return Ok(None);
    }
    let sight = node.files.sight(path).await?;
    let used: BTreeSet<_> =
        sight.head.uses(&node.files.pages).await?.into_iter().map(|(id, _)| id).collect();
    let (mut unreferenced, mut unused) = (node.board.unreferenced.lock(), Vec::new());
    for (id, write, stamp) in owned {
        if used.contains(&id) || sight.head.is_open(write) {
            unreferenced.remove(&id);
            continue;
        }
        unused.push((id, stamp));
        // G7: no later head can use it, so only a pin of an earlier one may need it.
        if sight.is_stored
            && stamp < sight.head.fence
            && let Some((_, fenced_at)) = unreferenced.get_mut(&id)
        {
            *fenced_at = fenced_at.or(Some(sight.head.revision));
        }
    }
    Ok(Some(Look { sight, unused }))
}
