use dunlin_placement as placement;
use serde::Serialize;

/// How a swarm is doing. It serializes as `dunlin status --json` prints it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Every node is up, and no change of membership is under way.
    pub healthy: bool,
    /// Every path has a majority of its home nodes.
    pub available: bool,
    /// How many more nodes, whichever they are, may fail with every path still writable.
    pub tolerates: usize,
    /// Counts changes of membership and of settings.
    pub epoch: u64,
    /// No change of membership is under way.
    pub settled: bool,
    /// In the order in which they joined.
    pub nodes: Vec<NodeStatus>,
}

/// One node of a [`Status`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its identity, which lives in its folder.
    pub id: String,
    /// Its `HOST:PORT`.
    pub addr: String,
    /// The nodes of one zone may fail together.
    pub zone: String,
    /// Whether it answers, and whether it is a full member.
    pub state: NodeState,
    /// What it stores, or `None` if it did not answer.
    pub bytes: Option<u64>,
    /// The most that it will store.
    pub capacity: u64,
}

/// See [`NodeStatus::state`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NodeState {
    /// It answers everyone.
    Up,
    /// It answers some nodes and not others, or has only just fallen silent.
    Suspect,
    /// It does not answer.
    Down,
    /// It is being handed its share of the heads.
    Joining,
}

impl Status {
    pub(crate) fn of(status: placement::Status) -> Self {
        let nodes: Vec<_> = status.nodes.into_iter().map(NodeStatus::of).collect();
        Self {
            healthy: status.settled && nodes.iter().all(|node| node.state == NodeState::Up),
            available: status.tolerates.is_some(),
            tolerates: status.tolerates.unwrap_or(0),
            epoch: status.epoch.0,
            settled: status.settled,
            nodes,
        }
    }
}

impl NodeStatus {
    fn of(placement::NodeStatus { member, state, bytes }: placement::NodeStatus) -> Self {
        Self {
            id: member.id().to_string(),
            addr: member.contact.address.to_string(),
            zone: member.zone,
            state: match state {
                placement::NodeState::Up => NodeState::Up,
                placement::NodeState::Suspect => NodeState::Suspect,
                placement::NodeState::Down => NodeState::Down,
                placement::NodeState::Joining => NodeState::Joining,
            },
            bytes,
            capacity: member.capacity_bytes,
        }
    }
}
