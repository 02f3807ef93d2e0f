//! How the swarm is doing, and the call by which a peer first learns of it.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Address, Call, CallError, Liveness, NodeId, Rpc, first_success};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Epoch, Error, Member, Result, Ring, Store,
    extent::Shelf,
    ring::{RegisterArc, View},
};

const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
const SEED_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
struct Describe;

#[derive(Serialize, Deserialize)]
struct Description {
    ring: Arc<Ring>,
    /// The members that this node's SWIM does not take to be up.
    doubted: Vec<(NodeId, Liveness)>,
    bytes: u64,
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
}

#[derive(Debug, Clone)]
pub struct NodeStatus {
    pub member: Member,
    pub state: NodeState,
    /// `None` if it did not answer.
    pub bytes: Option<u64>,
}

#[derive(Debug, Clone)]
pub struct Status {
    pub epoch: Epoch,
    pub settled: bool,
    /// How many more nodes, whichever they are, may fail with every path still writable.
    /// `None` if some paths have lost their majority already.
    pub tolerates: Option<usize>,
    pub nodes: Vec<NodeStatus>,
}

pub(crate) fn serve(rpc: &Rpc, view: &View, shelf: Shelf) {
    let service = (rpc.clone(), view.clone(), shelf);
    rpc.router.on(&service, async |(rpc, view, shelf): (Rpc, View, Shelf), Describe| {
        let roster = rpc.peers.roster();
        let opinions = roster.iter().map(|node| (node.id, rpc.peers.liveness(node.id)));
        let doubted = opinions.filter(|(_, liveness)| *liveness != Liveness::Up).collect();
        Description { ring: view.ring(), doubted, bytes: shelf.bytes() }
    });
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
        } else if began.elapsed() >= patience {
            let causes: String =
                failures.iter().map(|(seed, error)| format!("\n  {seed}: {error}")).collect();
            return Err(Error::Unavailable(format!("no node answers{causes}")));
        }
        rpc.env.back_off(attempt).await;
        attempt += 1;
    }
}

impl Store {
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
        };
        let nodes: Vec<_> = ring.everyone().zip(&replies).map(node).collect();
        let answers = |id| nodes.iter().any(|node| node.member.id() == id && node.bytes.is_some());
        let tolerates =
            RegisterArc::all().map(|arc| ring.homes(arc).spare(answers)).min().flatten();
        Ok(Status { epoch: ring.epoch, settled: ring.next.is_none(), tolerates, nodes })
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
