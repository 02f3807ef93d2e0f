//! One attempt at one vertex: what a worker is given, and what it hands back.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId, codec};
use dunlin_placement::{FilePath, Intent};
use serde::{Deserialize, Serialize};

use crate::{Cost, Failure, Product, graph::VertexId};

/// Counts a job's leaders. Two that have not yet met in the journal differ by their node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term {
    pub number: u64,
    pub leader: NodeId,
}

/// Unique within a job, even across its leaders.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt(pub u64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest([u8; 16]);

impl Digest {
    pub fn of(value: &impl Serialize) -> Self {
        let mut digest = [0; 16];
        digest.copy_from_slice(&blake3::hash(&codec::encode(value)).as_bytes()[..16]);
        Self(digest)
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Ticket {
    pub vertex: VertexId,
    pub attempt: Attempt,
    /// Of all that its stage reads. Attempts with different bases belong to different answers.
    pub basis: Digest,
    /// How often the vertex has been started, this time included.
    pub tries: u32,
}

/// Part of the channels of one attempt. It is never empty.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub producer: usize,
    pub node: Contact,
    pub attempt: Attempt,
    pub partitions: Range<usize>,
    pub bytes: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub ticket: Ticket,
    pub program: String,
    pub code: Bytes,
    pub argument: Bytes,
    /// By the stage's inputs, each in producer order.
    pub inputs: Vec<Vec<Source>>,
    pub output: Option<(FilePath, Intent)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Completion {
    pub ticket: Ticket,
    pub node: Contact,
    /// Of its channels.
    pub digest: Digest,
    /// The bytes of each of those.
    pub sizes: Vec<u64>,
    pub product: Product,
    pub cost: Cost,
    pub elapsed: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ending {
    Done(Box<Completion>),
    Undone(Ticket, Setback),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Setback {
    Failed(Failure),
    /// A channel on that node could not be read.
    InputLost(NodeId, String),
    Stopped,
    /// The node lacks its stage's program, which another may have.
    Unfit(String),
}
