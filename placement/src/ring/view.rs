//! The newest ring that this peer knows, and how news of one travels.

use std::{io, sync::Arc, time::Duration};

use dunlin_gossip::{ActorGone, Call, Contact, Rpc, codec};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, RwLockReadGuard, watch};

use super::{Epoch, Ring, contacts};
use crate::log::{Log, Record, Space};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const RING_RECORD: &[u8] = b"ring";

/// Answered with whether the receiver has now fsynced this epoch, or a later one.
#[derive(Serialize, Deserialize)]
pub struct Tell(pub Arc<Ring>);

impl Call for Tell {
    const METHOD: &'static str = "ring.tell";
    type Reply = bool;
}

#[derive(Serialize, Deserialize)]
struct NewsSince(Epoch);

impl Call for NewsSince {
    const METHOD: &'static str = "ring.news";
    type Reply = Option<Arc<Ring>>;
}

#[derive(Clone)]
pub struct View {
    rpc: Rpc,
    /// A client has none.
    log: Option<Log>,
    current: watch::Sender<Arc<Ring>>,
    /// Rounds hold this for reading, so none straddles a change of epoch.
    gate: Arc<RwLock<()>>,
}

impl View {
    pub async fn stored(log: &Log) -> io::Result<Option<Ring>> {
        // One that has rotted is as good as none: the swarm knows it.
        let Some((_, body)) = log.read(Space::Node, RING_RECORD).await.ok().flatten() else {
            return Ok(None);
        };
        Ok(Some(codec::decode(&body)?))
    }

    pub async fn new(rpc: Rpc, log: Option<Log>, ring: Arc<Ring>) -> io::Result<Self> {
        let view =
            Self { rpc, log, current: watch::Sender::new(ring.clone()), gate: Arc::default() };
        match &view.log {
            // Nothing is written then, so that a node with a full disk can start.
            Some(log) if Self::stored(log).await?.as_ref() == Some(&ring) => view.publish(ring),
            _ => view.install(ring).await?,
        }
        Ok(view)
    }

    pub fn serve(&self) {
        self.rpc.router.on(self, async |view: Self, Tell(ring)| view.adopt(ring).await.is_ok());
        self.rpc.router.on(self, async |view: Self, NewsSince(epoch)| view.newer_than(epoch));
    }

    pub fn ring(&self) -> Arc<Ring> {
        self.current.borrow().clone()
    }

    pub fn newer_than(&self, epoch: Epoch) -> Option<Arc<Ring>> {
        Some(self.ring()).filter(|ring| ring.epoch > epoch)
    }

    /// Returns when the epoch is past `epoch`, or else after `patience`.
    pub async fn await_newer(&self, epoch: Epoch, patience: Duration) {
        let mut rings = self.current.subscribe();
        tokio::time::timeout(patience, rings.wait_for(|ring| ring.epoch > epoch)).await.ok();
    }

    /// The ring, which stays the current one until the guard is dropped.
    pub async fn hold(&self) -> (RwLockReadGuard<'_, ()>, Arc<Ring>) {
        (self.gate.read().await, self.ring())
    }

    /// Moves on to `ring`, which must have been decided, unless a later one is known.
    pub async fn adopt(&self, ring: Arc<Ring>) -> io::Result<()> {
        if ring.founder != self.ring().founder {
            return Err(io::Error::other("the ring is another swarm's"));
        }
        if ring.epoch <= self.ring().epoch {
            return Ok(());
        }
        let view = self.clone();
        // A task, since a caller that stopped polling would keep the gate shut on every round.
        let adopting = self.rpc.env.spawn(async move {
            let _no_rounds = view.gate.write().await;
            if ring.epoch <= view.ring().epoch {
                return Ok(());
            }
            tracing::info!(epoch = %ring.epoch, members = ring.members.len(), "the ring changed");
            view.install(ring).await
        });
        adopting.await?.ok_or(ActorGone)?
    }

    /// Fsyncs the epoch before answering in it: a restart must not bring back an older one.
    async fn install(&self, ring: Arc<Ring>) -> io::Result<()> {
        if let Some(log) = &self.log {
            let admitted =
                |ring: &Ring| Some(ring.everyone().find(|m| self.rpc.is_me(m.id()))?.since);
            if admitted(&ring).is_some_and(|since| Some(since) != admitted(&self.ring())) {
                // What it accepted in an earlier stay may have been deleted and purged since (G7).
                log.remove_all(Space::Accepted).await?;
                log.remove_all(Space::Promised).await?;
            }
            log.put([Record::new(Space::Node, RING_RECORD).body(codec::encode(&ring))]).await?;
        }
        self.publish(ring);
        Ok(())
    }

    fn publish(&self, ring: Arc<Ring>) {
        let others = ring.everyone().filter(|member| !self.rpc.is_me(member.id()));
        self.rpc.peers.set_roster(contacts(others));
        self.current.send_replace(ring);
    }

    /// Writes the ring again, after its record has rotted.
    pub async fn store_again(&self) -> io::Result<()> {
        let _no_rounds = self.gate.write().await;
        self.install(self.ring()).await
    }

    /// Tells `nodes` of the current ring, and returns whether all have stored it.
    pub async fn tell(&self, nodes: &[Contact]) -> bool {
        let news = Tell(self.ring());
        let replies = join_all(nodes.iter().map(|node| self.rpc.call(node, &news, CALL_TIMEOUT)));
        replies.await.into_iter().all(|reply| reply == Ok(true))
    }

    /// Tells every node, and waits for those that seem alive.
    pub async fn tell_everyone(&self) {
        let mut nodes = self.rpc.peers.roster().to_vec();
        for doubted in nodes.extract_if(.., |node| self.rpc.peers.doubts(node.id)) {
            self.rpc.notify(doubted, Tell(self.ring()), CALL_TIMEOUT);
        }
        self.tell(&nodes).await;
    }

    /// Asks a random node whether the ring has moved on. It goes by address, since every member
    /// that an idle client knows may have been replaced.
    pub async fn ask_for_news(&self) {
        let roster = self.rpc.peers.roster();
        let live: Vec<_> =
            roster.iter().filter(|n| !self.rpc.peers.doubts(n.id)).cloned().collect();
        if let Some(node) = self.rpc.env.pick(&live).or_else(|| self.rpc.env.pick(&roster))
            && let Ok(Some(ring)) = self
                .rpc
                .call_address(&node.address, &NewsSince(self.ring().epoch), CALL_TIMEOUT)
                .await
        {
            self.adopt(ring).await.ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use dunlin_gossip::{Env, Router, Transport};

    use super::*;
    use crate::{Settings, ring::test_member};

    #[tokio::test(start_paused = true)]
    async fn a_caller_that_stops_polling_while_it_adopts_a_ring_holds_up_no_round() {
        let (env, secret) = (Env::system(), "the secret of the test swarm".parse().unwrap());
        let network = Arc::new(Transport::new(env.clone(), secret).unwrap());
        let ring = Ring::found(test_member(1, "a", 1), Settings::default());
        let next = Arc::new(Ring { epoch: ring.epoch.next(), ..ring.clone() });
        let rpc = Rpc::new(env.clone(), Router::new(env), network);
        let view = View::new(rpc, None, ring.into()).await.unwrap();

        let round = view.hold().await;
        let mut parked = Box::pin(view.adopt(next.clone()));
        assert!(futures::poll!(&mut parked).is_pending());
        drop(round);
        tokio::task::yield_now().await;
        let (_held, current) = tokio::time::timeout(CALL_TIMEOUT, view.hold()).await.unwrap();
        assert_eq!(current, next);
    }
}
