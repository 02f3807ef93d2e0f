//! How the swarm is doing, and the call by which a peer first learns of it.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{
    Address, Call, CallError, Contact, Liveness, NodeId, Rpc, first_success, seam::KeyRange,
};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Backlog, Epoch, Error, Member, Result, Ring, Store,
    file::head::Synopsis,
    path::UNDELIVERED_FOLDER,
    ring::RegisterArc,
    upkeep::{Board, Node},
};

/// More than this many undelivered appends are not counted.
const MAX_UNDELIVERED: usize = 10_000;
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const SEED_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct Describe;

#[derive(Serialize, Deserialize)]
struct Description {
    ring: Arc<Ring>,
    /// The members that this node's SWIM does not take to be up.
    doubted: Vec<(NodeId, Liveness)>,
    id: NodeId,
    /// Tells this process from another that was started on a copy of its folder.
    process: u64,
    bytes: u64,
    work: Work,
    release: String,
}

/// What a node holds, and what it has still to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub extents: u64,
    pub damaged: u64,
    pub backlog: Backlog,
    /// Deferred appends whose file was gone or sealed, as far as it has heard.
    pub undelivered: u64,
}

impl Call for Describe {
    const METHOD: &'static str = "describe";
    type Reply = Description;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NodeState {
    Up,
    /// It answers some and not others, or has only just fallen silent.
    Suspect,
    Down,
    Joining,
    Leaving,
}

#[derive(Debug, Clone)]
pub struct NodeStatus {
    pub member: Member,
    pub state: NodeState,
    /// `None` if it did not answer.
    pub bytes: Option<u64>,
    pub release: Option<String>,
    pub work: Work,
}

#[derive(Debug, Clone)]
pub struct Status {
    pub epoch: Epoch,
    pub settled: bool,
    /// How many more nodes, whichever they are, may fail with every path still writable.
    /// `None` if some paths have lost their majority already.
    pub tolerates: Option<usize>,
    /// Whether that would still be so with any one zone down.
    pub tolerates_a_zone: bool,
    pub awaits_fsck: bool,
    pub nodes: Vec<NodeStatus>,
}

/// What one peer knows without asking any other.
#[derive(Debug, Clone)]
pub struct Outlook {
    pub ring: Arc<Ring>,
    /// Members that it does not take to be up.
    pub doubted: usize,
    /// Whether every path has a majority of its homes without those.
    pub is_available: bool,
    /// Of a node: what it stores, and has still to do.
    pub own: Option<(u64, Work)>,
}

pub(crate) fn serve(node: &Node) {
    node.files.rpc.router.on(node, async |node: Node, Describe| {
        let peers = &node.files.rpc.peers;
        let roster = peers.roster();
        let opinions = roster.iter().map(|other| (other.id, peers.liveness(other.id)));
        let doubted = opinions.filter(|(_, liveness)| *liveness != Liveness::Up).collect();
        let aside = node
            .catalog
            .scan(KeyRange::with_prefix(UNDELIVERED_FOLDER.as_bytes()), MAX_UNDELIVERED);
        let aside = aside.await.unwrap_or_default();
        let undelivered = aside
            .iter()
            .filter(|e| Synopsis::decode(&e.value).is_ok_and(|head| head.file.is_some()));
        let (bytes, backlog) = (node.shelf.bytes(), *node.board.backlog.lock());
        let stock = node.shelf.stock();
        let (extents, damaged) = (stock.good.len() as u64, stock.damaged.len() as u64);
        let work = Work { extents, damaged, backlog, undelivered: undelivered.count() as u64 };
        let process = node.board.process(&node.files.rpc.env);
        let (ring, release) = (node.files.view.ring(), env!("CARGO_PKG_VERSION").into());
        Description { ring, doubted, id: node.id, process, bytes, work, release }
    });
}

pub(crate) async fn answers(rpc: &Rpc, node: &Contact) -> bool {
    rpc.call(node, &Describe, STATUS_TIMEOUT).await.is_ok()
}

/// Fails if another process answers as this node, where the ring says that it is.
pub(crate) async fn refuse_twin(rpc: &Rpc, listed: &Contact, board: &Board) -> Result<()> {
    match rpc.call_address(&listed.address, &Describe, STATUS_TIMEOUT).await {
        Ok(other) if other.id == listed.id && other.process != board.process(&rpc.env) => {
            Err(Error::Failed(format!(
                "node {listed} is running, and this folder is a copy of its folder\n  \
             a copy must never be started: delete it, and join with an empty folder"
            )))
        }
        _ => Ok(()),
    }
}

/// Fails if a member is told to join through a node of another swarm.
pub(crate) async fn refuse_other_swarm(rpc: &Rpc, own: &Ring, seeds: &[Address]) -> Result<()> {
    let is_known = |seed: &Address| own.everyone().any(|member| member.contact.address == *seed);
    // With one of its own among them, the others are only out of date.
    if seeds.iter().any(is_known) {
        return Ok(());
    }
    let replies = seeds.iter().map(|seed| rpc.call_address(seed, &Describe, STATUS_TIMEOUT));
    let is_foreign = |reply: &Result<Description, _>| match reply {
        Ok(other) => other.ring.founder != own.founder,
        Err(error) => *error == CallError::WrongSecret,
    };
    match join_all(replies).await.iter().position(is_foreign) {
        Some(foreign) => Err(Error::Invalid(format!(
            "the folder belongs to another swarm than {}\n  \
             swarms cannot be merged: join with an empty folder, and copy the files over",
            seeds[foreign]
        ))),
        None => Ok(()),
    }
}

/// Fetches the ring from the first of `seeds` that answers, trying for `patience`.
pub(crate) async fn discover(
    rpc: &Rpc,
    seeds: &[Address],
    patience: Duration,
    timeout: Duration,
) -> Result<Arc<Ring>> {
    let began = Instant::now();
    let ask = |seed: Address| async move {
        rpc.call_address(&seed, &Describe, timeout).await.map_err(|error| (seed, error))
    };
    let mut attempt = 0;
    loop {
        let failures = match first_success(seeds.to_vec(), SEED_PATIENCE, ask).await {
            Ok(Description { ring, doubted, .. }) => {
                doubted.into_iter().for_each(|(node, _)| rpc.peers.missed(node, began));
                return Ok(ring);
            }
            Err(failures) => failures,
        };
        if let Some((seed, _)) = failures.iter().find(|(_, error)| *error == CallError::WrongSecret)
        {
            return Err(Error::WrongSecret(seed.clone()));
        }
        let causes: String =
            failures.iter().map(|(seed, error)| format!("\n  {seed}: {error}")).collect();
        let is_foreign = |(_, error): &(_, _)| matches!(error, CallError::WrongFormat(_));
        if !failures.is_empty() && failures.iter().all(is_foreign) {
            return Err(Error::Failed(format!("it runs another release{causes}")));
        } else if began.elapsed() >= patience {
            return Err(Error::Unavailable(format!("no node answers{causes}")));
        }
        rpc.env.back_off(attempt).await;
        attempt += 1;
    }
}

impl Store {
    pub fn is_available(&self) -> bool {
        !self.rpc.env.is_stopped()
            && self.ring().has_every_majority(|id| self.rpc.peers.liveness(id) == Liveness::Up)
    }

    pub async fn outlook(&self) -> Outlook {
        let own = async { self.rpc.call(&self.contact()?, &Describe, STATUS_TIMEOUT).await.ok() };
        let (own, ring) = (own.await.map(|own| (own.bytes, own.work)), self.ring());
        let is_doubted = |member: &&Member| self.rpc.peers.liveness(member.id()) != Liveness::Up;
        let doubted = ring.members.iter().filter(is_doubted).count();
        Outlook { ring, doubted, is_available: self.is_available(), own }
    }

    /// Asks every node. It needs no majority, since it is wanted most when there is none.
    pub async fn status(&self) -> Result<Status> {
        let (ring, replies) = self.describe_everyone().await?;
        let descriptions = || replies.iter().flatten();
        if descriptions().next().is_none() {
            return Err(Error::Unavailable("no node answers".into()));
        }
        let state = |member: &Member, reply: &Result<Description, CallError>| {
            let doubts = || {
                descriptions().flat_map(|other| &other.doubted).filter(|(id, _)| *id == member.id())
            };
            match reply {
                Ok(_) if ring.member(member.id()).is_none() => NodeState::Joining,
                Ok(_) if !member.takes_extents() => NodeState::Leaving,
                Ok(_) if doubts().next().is_none() => NodeState::Up,
                Err(error) if !error.may_have_run() => NodeState::Down,
                Err(_) if doubts().any(|(_, liveness)| *liveness == Liveness::Down) => {
                    NodeState::Down
                }
                Ok(_) | Err(_) => NodeState::Suspect,
            }
        };
        let node = |(member, reply): (&Member, &Result<Description, CallError>)| NodeStatus {
            member: member.clone(),
            state: state(member, reply),
            bytes: reply.as_ref().ok().map(|description| description.bytes),
            release: reply.as_ref().ok().map(|description| description.release.clone()),
            work: reply.as_ref().map(|description| description.work).unwrap_or_default(),
        };
        let nodes: Vec<_> = ring.everyone().zip(&replies).map(node).collect();
        let answers = |id| nodes.iter().any(|node| node.member.id() == id && node.bytes.is_some());
        let for_heads =
            RegisterArc::all().map(|arc| ring.homes(arc).spare(answers)).min().flatten();
        let fewest_copies = nodes.iter().filter_map(|node| node.work.backlog.fewest_copies).min();
        let for_extents =
            fewest_copies.map_or(usize::MAX, |copies| usize::from(copies.saturating_sub(1)));
        let outlives = |lost: &Member| {
            ring.has_every_majority(|id| {
                answers(id) && ring.everyone().any(|m| m.id() == id && m.zone != lost.zone)
            })
        };
        let mut zones: Vec<_> = ring.members.iter().collect();
        zones.sort_by_key(|member| &member.zone);
        zones.dedup_by_key(|member| &member.zone);
        Ok(Status {
            epoch: ring.epoch,
            settled: ring.is_settled(),
            tolerates: for_heads.map(|spare| spare.min(for_extents)),
            tolerates_a_zone: fewest_copies.is_none() && zones.into_iter().all(outlives),
            awaits_fsck: ring.awaits_fsck,
            nodes,
        })
    }

    async fn describe_everyone(&self) -> Result<(Arc<Ring>, Vec<Result<Description, CallError>>)> {
        let mut rounds_left = 3;
        loop {
            let ring = self.ring();
            let calls = ring
                .everyone()
                .map(|member| self.rpc.call(&member.contact, &Describe, STATUS_TIMEOUT));
            let replies = join_all(calls.collect::<Vec<_>>()).await;
            let newest = replies
                .iter()
                .flatten()
                .map(|reply| reply.ring.clone())
                .max_by_key(|ring| ring.epoch);
            rounds_left -= 1;
            match newest.filter(|newest| newest.epoch > ring.epoch && rounds_left > 0) {
                Some(newer) => self.view.adopt(newer).await?,
                None => return Ok((ring, replies)),
            }
        }
    }
}
