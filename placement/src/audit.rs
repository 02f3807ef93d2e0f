//! Checking that every file's extents are there, from the heads down.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use dunlin_gossip::NodeId;
use futures::{StreamExt, TryStreamExt, future::join_all, stream};

use crate::{
    Error, ExtentId, FilePath, Listed, Listing, Result, Store,
    extent::{Depth, Whereabouts},
    path::SYSTEM_FOLDER,
    ring::{contacts, is_well_spread},
    upkeep::Urge,
};

const FILES_IN_A_BATCH: usize = 512;
const HEADS_AT_ONCE: usize = 32;
const MAX_PROBLEMS: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    UnderReplicated,
    /// A copy is bad, and another is good.
    Corrupt,
    /// No node that answers has a good copy.
    Lost,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub path: FilePath,
    /// Empty if no bytes of the file are concerned, but only its receipts or its label.
    pub range: Range<u64>,
    pub fault: Fault,
}

#[derive(Debug, Clone, Default)]
pub struct Audit {
    pub files: u64,
    pub extents: u64,
    /// Good copies on the nodes that they belong on, or on others if those lack some.
    pub copies: u64,
    pub under_replicated: u64,
    pub corrupt: u64,
    pub lost: u64,
    /// The first 10,000, with neighbouring ranges joined.
    pub problems: Vec<Problem>,
}

impl Audit {
    fn note(&mut self, path: &FilePath, range: Range<u64>, fault: Fault) {
        let has_room = self.problems.len() < MAX_PROBLEMS;
        let same = self
            .problems
            .iter_mut()
            .rev()
            .take(4)
            .find(|last| (&last.path, last.fault) == (path, fault));
        match same.filter(|last| (last.range.start..=last.range.end).contains(&range.start)) {
            Some(last) => last.range.end = last.range.end.max(range.end),
            None if has_room => {
                self.problems.push(Problem { path: path.clone(), range, fault });
            }
            None => {}
        }
    }
}

/// One file's extents, or the bytes that an unreadable page of its manifest stands for.
type Uses = Result<Vec<(ExtentId, Range<u64>)>, Range<u64>>;

impl Store {
    /// Looks for every extent of every file, as if the node `without` were gone.
    pub async fn audit(&self, depth: Depth, without: Option<NodeId>) -> Result<Audit> {
        let (files, mut audit) = (self.files(), Audit::default());
        let listing = files.list("/", true).chain(files.list(SYSTEM_FOLDER, true));
        let mut batches = listing
            .try_filter_map(async |listed| Ok(path_of(listed)))
            .try_chunks(FILES_IN_A_BATCH)
            .boxed();
        while let Some(paths) = batches.try_next().await.map_err(|error| error.1)? {
            let (mut uses, mut found) = self.find(paths, depth).await?;
            // A file that was written meanwhile may have moved on from what seems lost.
            let seems_lost = |(_, uses): &mut (FilePath, Uses)| {
                !uses
                    .as_ref()
                    .is_ok_and(|uses| uses.iter().all(|(id, _)| !found[id].holders.is_empty()))
            };
            let again = uses.extract_if(.., seems_lost).map(|(path, _)| path).collect();
            let (more_uses, more_found) = self.find(again, depth).await?;
            found.extend(more_found);
            found
                .values_mut()
                .for_each(|found| found.holders.retain(|node| Some(*node) != without));
            for (path, uses) in uses.into_iter().chain(more_uses) {
                self.judge(&path, uses, &found, &mut audit);
            }
        }
        Ok(audit)
    }

    /// Adds the heads that a forced removal has lost, and so lets collection go on.
    pub async fn name_lost_heads(&self, audit: &mut Audit) -> Result<()> {
        if self.ring().awaits_fsck {
            let under = |prefix: &str| {
                self.files().listing(Listing { is_stale: true, ..Listing::new(prefix, true) })
            };
            let mut announced = under("/").chain(under(SYSTEM_FOLDER));
            while let Some(Listed::File(path, file)) = announced.try_next().await? {
                if !self.files().sight(&path).await?.is_stored {
                    audit.lost += 1;
                    audit.note(&path, file.start..file.size, Fault::Lost);
                }
            }
            self.end_wait_for_fsck().await?;
        }
        Ok(())
    }

    /// Has every node restore copies now, also those of nodes that have not been down for long.
    pub async fn urge_repair(&self) {
        let nodes = contacts(&self.ring().members);
        join_all(nodes.iter().map(|node| self.rpc.call(node, &Urge, Duration::from_secs(1)))).await;
    }

    async fn find(
        &self,
        paths: Vec<FilePath>,
        depth: Depth,
    ) -> Result<(Vec<(FilePath, Uses)>, BTreeMap<ExtentId, Whereabouts>)> {
        let files = self.files();
        let uses_of = |path: FilePath| async move {
            let head = files.sight(&path).await?.head;
            let whole = head.summary().map_or(0..0, |file| file.start..file.size);
            Ok::<_, Error>((path, head.uses(&files.pages).await.map_err(|_| whole)))
        };
        let uses: Vec<_> =
            stream::iter(paths).map(uses_of).buffered(HEADS_AT_ONCE).try_collect().await?;
        let ids: Vec<_> =
            uses.iter().flat_map(|(_, uses)| uses.iter().flatten().map(|(id, _)| *id)).collect();
        Ok((uses, files.extents.locate(ids, depth).await))
    }

    fn judge(
        &self,
        path: &FilePath,
        uses: Uses,
        found: &BTreeMap<ExtentId, Whereabouts>,
        audit: &mut Audit,
    ) {
        audit.files += u64::from(!path.is_system());
        let uses = uses.unwrap_or_else(|unknown| {
            audit.lost += 1;
            audit.note(path, unknown, Fault::Lost);
            Vec::new()
        });
        let (ring, mut counted) = (self.ring(), std::collections::BTreeSet::new());
        for (id, range) in uses {
            let Whereabouts { holders, damaged } = &found[&id];
            let members = holders.iter().filter_map(|node| ring.member(*node));
            let candidates = ring.members.iter().filter(|member| member.takes_extents());
            let once = u64::from(counted.insert(id));
            audit.extents += once;
            audit.copies += once * holders.len() as u64;
            let (count, fault) = if holders.is_empty() {
                (&mut audit.lost, Fault::Lost)
            } else if !damaged.is_empty() {
                (&mut audit.corrupt, Fault::Corrupt)
            } else if !is_well_spread(id.group().copies(), members, candidates) {
                (&mut audit.under_replicated, Fault::UnderReplicated)
            } else {
                continue;
            };
            *count += once;
            audit.note(path, range, fault);
        }
    }
}

fn path_of(listed: Listed) -> Option<FilePath> {
    match listed {
        Listed::File(path, _) => Some(path),
        Listed::Folder(_) => None,
    }
}
