use std::{collections::BTreeMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{Contact, NodeId};

/// How long a missed call counts against a node that has not answered since.
const DOUBT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Liveness {
    Up,
    Suspect,
    Down,
}

/// Who belongs to the swarm, and who seems alive.
///
/// It has two sources: SWIM, and this peer's own calls. The second notices a death at once,
/// and is all that a client has.
#[derive(Default)]
pub struct Peers(Mutex<State>);

#[derive(Default)]
struct State {
    roster: Arc<[Contact]>,
    swim: BTreeMap<NodeId, Liveness>,
    down_since: BTreeMap<NodeId, Instant>,
    answered: BTreeMap<NodeId, Instant>,
    missed: BTreeMap<NodeId, Instant>,
}

impl Peers {
    /// Every other member. The layer above decides who they are.
    pub fn roster(&self) -> Arc<[Contact]> {
        self.0.lock().roster.clone()
    }

    pub fn set_roster(&self, roster: Vec<Contact>) {
        self.0.lock().roster = roster.into();
    }

    /// SWIM's opinion. A peer that does not run SWIM takes everyone to be up.
    pub fn liveness(&self, node: NodeId) -> Liveness {
        self.0.lock().swim.get(&node).copied().unwrap_or(Liveness::Up)
    }

    pub(crate) fn set_liveness(&self, swim: BTreeMap<NodeId, Liveness>) {
        let mut state = self.0.lock();
        state.down_since.retain(|node, _| swim.get(node).is_some_and(|now| *now != Liveness::Up));
        for (node, _) in swim.iter().filter(|(_, now)| **now != Liveness::Up) {
            state.down_since.entry(*node).or_insert_with(Instant::now);
        }
        state.swim = swim;
    }

    /// Whether SWIM has missed the node for `span` without a break, and it answers no calls.
    pub fn has_been_down_for(&self, node: NodeId, span: Duration) -> bool {
        let since = self.0.lock().down_since.get(&node).copied();
        since.is_some_and(|since| since.elapsed() >= span) && self.doubts(node)
    }

    /// Whether a request had better go to another node first.
    pub fn doubts(&self, node: NodeId) -> bool {
        let state = self.0.lock();
        let lately = |times: &BTreeMap<NodeId, Instant>| {
            times.get(&node).is_some_and(|time| time.elapsed() < DOUBT)
        };
        let swim_doubts = state.swim.get(&node).is_some_and(|swim| *swim != Liveness::Up);
        lately(&state.missed) || (swim_doubts && !lately(&state.answered))
    }

    /// Moves the doubted nodes to the back, and otherwise keeps the order.
    pub fn live_first(&self, mut nodes: Vec<Contact>) -> Vec<Contact> {
        nodes.sort_by_cached_key(|node| self.doubts(node.id));
        nodes
    }

    /// Waits for a `call` to `node`. If it outlasts `patience`, the next will go elsewhere first.
    pub async fn doubting_after<T>(
        &self,
        patience: Duration,
        node: NodeId,
        call: impl Future<Output = T>,
    ) -> T {
        let (sent, mut call) = (Instant::now(), std::pin::pin!(call));
        match tokio::time::timeout(patience, &mut call).await {
            Ok(reply) => reply,
            Err(_) => {
                self.missed(node, sent);
                call.await
            }
        }
    }

    pub(crate) fn answered(&self, node: NodeId) {
        let mut state = self.0.lock();
        state.missed.remove(&node);
        state.answered.insert(node, Instant::now());
    }

    /// Notes that a call `sent` at that time got no answer, unless a later one did.
    pub fn missed(&self, node: NodeId, sent: Instant) {
        let mut state = self.0.lock();
        if state.answered.get(&node).is_none_or(|answered| *answered <= sent) {
            state.missed.insert(node, Instant::now());
        }
    }
}
