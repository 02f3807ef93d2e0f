use bytes::Bytes;
use dunlin_gossip::NodeId;
use serde::{Deserialize, Serialize};

use crate::channel::Producer;

/// How a job that succeeded ran.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub manager: NodeId,
    pub traffic: Traffic,
    pub stages: Vec<StageReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StageReport {
    pub name: String,
    pub vertices: Vec<VertexReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VertexReport {
    pub(crate) producer: Producer,
    pub attempts: u32,
    pub note: Bytes,
}

impl VertexReport {
    pub fn node(&self) -> NodeId {
        self.producer.node.id
    }
}

/// Bytes read by the attempts that counted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    /// Stored input, read on the vertex's own node.
    pub local: u64,
    /// Stored input, read from another node.
    pub remote: u64,
    /// Channel bytes that crossed the network.
    pub shuffled: u64,
}

impl std::iter::Sum for Traffic {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            local: sum.local + part.local,
            remote: sum.remote + part.remote,
            shuffled: sum.shuffled + part.shuffled,
        })
    }
}
