//! Getting an extent onto enough nodes (G1).

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId, Rpc};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{
    Affinity, Copies, ExtentId, Extents, Owner, SMALL_EXTENT_BYTES, format, patience, service::Keep,
};
use crate::{Error, Member, Result, ring::is_well_spread};

/// How long a copy that is not strictly needed is awaited from nodes that seem to be down.
const GRACE_WHEN_DOUBTED: Duration = Duration::from_millis(30);

type Sending = FuturesUnordered<BoxFuture<'static, (NodeId, Result<(), String>)>>;

impl Extents {
    /// Stores `data` under a new id, trying until `deadline`. Returns the id and its copies.
    pub async fn store(
        &self,
        owner: Owner,
        data: Bytes,
        copies: Copies,
        affinity: Option<Affinity>,
        deadline: Instant,
    ) -> Result<(ExtentId, u8)> {
        let id = ExtentId::new(self.rpc.env.random(), copies, affinity);
        self.place(id, owner, data, false, deadline).await
    }

    /// Stores part of a head, in one pass. A node that is full takes it too, or else nothing
    /// could be removed from a full swarm.
    pub async fn store_page(&self, owner: Owner, data: Bytes) -> Result<ExtentId> {
        let id = ExtentId::new(self.rpc.env.random(), Copies::default(), None);
        Ok(self.place(id, owner, data, true, Instant::now()).await?.0)
    }

    async fn place(
        &self,
        id: ExtentId,
        owner: Owner,
        data: Bytes,
        is_page: bool,
        deadline: Instant,
    ) -> Result<(ExtentId, u8)> {
        let (env, copies) = (&self.rpc.env, id.group().copies());
        let stored = match data.len() {
            ..=SMALL_EXTENT_BYTES => format::encode(id, owner, &data),
            _ => env.offload(move || format::encode(id, owner, &data)).await,
        };
        let mut holders: Vec<NodeId> = Vec::new();
        for attempt in 0.. {
            let ring = self.view.ring();
            let mut ranking = ring.holders(id.group().arc());
            ranking.retain(|node| node.takes_extents());
            let mut placing = Placing {
                rpc: &self.rpc,
                room_to_lag: &self.room_to_lag,
                keep: Keep { id, stored_bytes: stored.len(), is_page },
                copies,
                stored: stored.clone(),
                holders: ranking.iter().copied().filter(|n| holders.contains(&n.id())).collect(),
                ranking,
            };
            let missing = placing.go_down_the_ranking().await;
            holders = placing.holders.iter().map(|node| node.id()).collect();
            let (stored, needed) = (holders.len(), copies.fewest(placing.ranking.len()).max(1));
            if stored >= needed {
                break;
            } else if Instant::now() >= deadline {
                let headline = format!(
                    "only {stored} of the {needed} copies that a write needs could be stored"
                );
                return Err(Error::too_few(headline, &missing));
            }
            futures::join!(env.back_off(attempt), self.view.ask_for_news());
        }
        Ok((id, holders.len() as u8))
    }
}

struct Placing<'a> {
    rpc: &'a Rpc,
    room_to_lag: &'a Arc<Semaphore>,
    keep: Keep,
    copies: Copies,
    stored: Bytes,
    ranking: Vec<&'a Member>,
    holders: Vec<&'a Member>,
}

impl<'a> Placing<'a> {
    /// Sends copies until they are well spread or no node is left. Returns those that failed.
    async fn go_down_the_ranking(&mut self) -> Vec<(Contact, String)> {
        let doubts = |node: &Member| self.rpc.peers.doubts(node.id());
        let mut untried: Vec<_> =
            self.ranking.iter().copied().filter(|n| !self.holders.contains(n)).collect();
        untried.sort_by_cached_key(|node| doubts(node));
        // Nodes that are still counted on. A slow one drops out of here, and may yet succeed.
        let mut expected: Vec<&Member> = Vec::new();
        let (mut sending, mut unended) = (Sending::new(), Vec::<&Member>::new());
        let mut missing = Vec::new();
        let began = Instant::now();

        while !is_well_spread(
            self.copies,
            self.holders.iter().copied(),
            self.ranking.iter().copied(),
        ) {
            while let Some(next) = self.next_to_try(&untried, &expected) {
                let node = untried.remove(next);
                expected.push(node);
                unended.push(node);
                sending.push(self.send_to(node).boxed());
            }
            let may_settle = self.holders.len() >= self.copies.fewest(self.ranking.len())
                && expected.iter().all(|node| doubts(node));
            let wait = if may_settle { GRACE_WHEN_DOUBTED } else { patience(self.stored.len()) };
            match timeout(wait, sending.next()).await {
                Ok(Some((id, outcome))) => {
                    expected.retain(|node| node.id() != id);
                    for node in unended.extract_if(.., |node| node.id() == id) {
                        match &outcome {
                            Ok(()) => self.holders.push(node),
                            Err(cause) => missing.push((node.contact.clone(), cause.clone())),
                        }
                    }
                }
                Err(_) if !may_settle => {
                    expected.drain(..).for_each(|slow| self.rpc.peers.missed(slow.id(), began));
                }
                Ok(None) | Err(_) => break,
            }
        }
        if !unended.is_empty() {
            self.leave_behind(sending, &unended).await;
        }
        missing
    }

    /// Lets slow copies go on while there is room for their bytes. Repair makes up for the others.
    async fn leave_behind(&mut self, mut sending: Sending, unended: &[&'a Member]) {
        let room = self.room_to_lag.clone().try_acquire_many_owned(self.stored.len() as u32);
        if let Ok(room) = room {
            self.rpc.env.spawn(sending.count().map(|_| drop(room)));
        } else if let Some(me) = unended.iter().find(|node| self.rpc.is_me(node.id())) {
            // Giving up on this node's own copy would free nothing: its handler runs to its end.
            while let Some((id, outcome)) = sending.next().await {
                if id == me.id() {
                    return self.holders.extend(outcome.ok().map(|()| *me));
                }
            }
        }
    }

    /// The position in `untried` of the next node to send to, if the copies in hand and in flight
    /// are not enough. The last copy goes to a second zone if the others share one.
    fn next_to_try(&self, untried: &[&Member], expected: &[&Member]) -> Option<usize> {
        let counted: Vec<&Member> = self.holders.iter().chain(expected).copied().collect();
        if untried.is_empty()
            || is_well_spread(self.copies, counted.iter().copied(), self.ranking.iter().copied())
        {
            return None;
        }
        let adds_a_zone = |node: &&Member| counted.iter().all(|other| other.zone != node.zone);
        let in_one_zone = counted.iter().all(|node| node.zone == counted[0].zone);
        let elsewhere = untried.iter().position(adds_a_zone).filter(|_| in_one_zone);
        if counted.len() >= self.copies.count() {
            return elsewhere;
        }
        let is_last = counted.len() + 1 == self.copies.count();
        Some(
            elsewhere
                .filter(|next| is_last && !self.rpc.peers.doubts(untried[*next].id()))
                .unwrap_or(0),
        )
    }

    fn send_to(&self, node: &Member) -> impl Future<Output = (NodeId, Result<(), String>)> + use<> {
        let (rpc, node, stored) = (self.rpc.clone(), node.contact.clone(), self.stored.clone());
        let keep = self.keep;
        async move {
            let reply = rpc.transfer(&node, &keep, stored, 20 * patience(keep.stored_bytes)).await;
            let reply = reply.map_err(|error| error.to_string());
            (node.id, reply.and_then(|(kept, _)| kept.map_err(|error| error.to_string())))
        }
    }
}
