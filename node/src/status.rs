use dunlin_placement as placement;
use serde::Serialize;

/// How a swarm is doing. It serializes as `dunlin status --json` prints it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Every node is up, none is joining or leaving, and no extent is known to lack copies.
    pub healthy: bool,
    /// Every path has a majority of its home nodes.
    pub available: bool,
    /// How many more nodes, whichever they are, may fail with every path still writable.
    pub tolerates: usize,
    /// Whether any one whole zone may fail too.
    pub tolerates_zone: bool,
    /// Counts changes of membership and of settings, and rounds of purging tombstones.
    pub epoch: u64,
    /// No change of membership is under way.
    pub settled: bool,
    /// Extents that are known to lack copies, or to have a bad one.
    pub under_replicated: u64,
    /// Copies that are on their way to the nodes that they belong on.
    pub misplaced: u64,
    /// Copies of deferred appends that wait for a majority.
    pub deferred: u64,
    /// Deferred appends that could not join their file, and lie under `/.dunlin/undelivered/`.
    pub undelivered: u64,
    /// A forced removal may have lost heads, and nothing is collected until fsck has run.
    pub awaits_fsck: bool,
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
    /// How many extents it holds, or `None` if it did not answer.
    pub extents: Option<u64>,
    /// The most that it will store.
    pub capacity: u64,
    /// The release of Dunlin that it runs, or `None` if it did not answer.
    pub version: Option<String>,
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
    /// It is handing its data on, and will then be removed.
    Leaving,
}

impl Status {
    pub(crate) fn of(status: placement::Status) -> Self {
        let work = || status.nodes.iter().map(|node| node.work);
        let under_replicated =
            work().map(|work| work.backlog.under_replicated + work.damaged).sum();
        let misplaced = work().map(|work| work.backlog.misplaced).sum();
        let deferred = work().map(|work| work.backlog.deferred).sum();
        let undelivered = work().map(|work| work.undelivered).max().unwrap_or(0);
        let nodes: Vec<_> = status.nodes.into_iter().map(NodeStatus::of).collect();
        Self {
            healthy: status.settled
                && under_replicated == 0
                && nodes.iter().all(|node| node.state == NodeState::Up),
            available: status.tolerates.is_some(),
            tolerates: status.tolerates.unwrap_or(0),
            epoch: status.epoch.0,
            settled: status.settled,
            tolerates_zone: status.tolerates_a_zone,
            awaits_fsck: status.awaits_fsck,
            under_replicated,
            misplaced,
            deferred,
            undelivered,
            nodes,
        }
    }
}

impl NodeStatus {
    fn of(node: placement::NodeStatus) -> Self {
        let placement::NodeStatus { member, state, bytes, release, work } = node;
        Self {
            id: member.id().to_string(),
            addr: member.contact.address.to_string(),
            zone: member.zone,
            state: match state {
                placement::NodeState::Up => NodeState::Up,
                placement::NodeState::Suspect => NodeState::Suspect,
                placement::NodeState::Down => NodeState::Down,
                placement::NodeState::Joining => NodeState::Joining,
                placement::NodeState::Leaving => NodeState::Leaving,
            },
            bytes,
            extents: bytes.map(|_| work.extents),
            capacity: member.capacity_bytes,
            version: release,
        }
    }
}
