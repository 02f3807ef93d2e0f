//! How a job is doing, or how it ended. The last report replaces the job's journal.

use std::{ops::AddAssign, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{NodeId, seam::Timestamp};
use serde::{Deserialize, Serialize};

use crate::{Failure, JobId, StageId};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub id: JobId,
    pub title: String,
    pub owner: Option<String>,
    pub state: State,
    pub leader: NodeId,
    /// The leader, and those that would take over.
    pub managers: Vec<NodeId>,
    pub submitted: Timestamp,
    pub ended: Option<Timestamp>,
    /// Of results, as their reader has counted them.
    pub bytes_returned: u64,
    pub stages: Vec<StageReport>,
    pub memo: Bytes,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum State {
    Queued,
    Running,
    Succeeded,
    Failed(Failure),
    Cancelled,
}

impl State {
    pub fn has_ended(&self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StageReport {
    pub name: String,
    pub inputs: Vec<StageId>,
    pub done: usize,
    /// Until its input is complete, the most that it may have.
    pub width: usize,
    /// Of the attempts that count.
    pub cost: Cost,
    /// Left out of reports that are sent again and again.
    pub vertices: Vec<VertexReport>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct VertexReport {
    pub state: VertexState,
    pub node: Option<NodeId>,
    pub attempts: u32,
    pub note: Bytes,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum VertexState {
    Waiting,
    Running,
    Done,
    Failed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Stored input, read on the vertex's own node.
    pub bytes_local: u64,
    /// Stored input, read from another node.
    pub bytes_remote: u64,
    /// Channel bytes that it read over the network.
    pub bytes_shuffled: u64,
    pub bytes_written: u64,
    /// These two are as the program tells them.
    pub rows: u64,
    pub cpu: Duration,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, more: Self) {
        self.bytes_local += more.bytes_local;
        self.bytes_remote += more.bytes_remote;
        self.bytes_shuffled += more.bytes_shuffled;
        self.bytes_written += more.bytes_written;
        self.rows += more.rows;
        self.cpu += more.cpu;
    }
}

impl Report {
    pub fn cost(&self) -> Cost {
        let mut sum = Cost::default();
        self.stages.iter().for_each(|stage| sum += stage.cost);
        sum
    }
}
