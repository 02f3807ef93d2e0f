//! What a history holds beside the calls on files.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Content, Time};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Heading {
    /// The command line that repeats the run.
    pub command: String,
    pub nodes: usize,
    /// What the run could not do, and why.
    pub left_out: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub began: Time,
    pub ended: Time,
    /// The same for all faults of one shape, such as "kill one".
    pub kind: String,
    pub detail: String,
    /// The nodes that count as down meanwhile, for G5's limits.
    pub nodes: Vec<usize>,
    /// Whether it destroys what a node has stored.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub loses_data: bool,
    /// Whether it lasts while other faults come and go.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_background: bool,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}: {}", self.began, self.ended, self.detail)
    }
}

/// What a job's submitter was told, and what was found of the job afterwards.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub began: Time,
    pub ended: Time,
    pub id: String,
    pub was_accepted: bool,
    pub was_told_of_success: bool,
    /// If it was asked to be cancelled, whether the answer was that it had been.
    pub cancelled: Option<bool>,
    pub error: Option<String>,
    pub ending: Ending,
    /// How often each output has been written.
    pub writes: Vec<u64>,
    /// Its result and each written output, with their rows in order.
    pub answers: Vec<Content>,
    /// What a single process gives. Of a job that has many right answers, the first if it is one.
    pub expected: Option<Content>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Succeeded,
    Cancelled,
    Failed(String),
    /// The swarm has no record of it.
    #[default]
    Forgotten,
    /// It has no record, and faults have lasted for longer than one is kept.
    Expired,
    Never,
}

/// What was still amiss when the swarm had been left alone, without faults.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rest {
    /// Copies of deferred appends that have not joined their file.
    pub deferred: u64,
    /// Extents that no node has.
    pub lost: u64,
    /// Extents and catalogs that lack a copy or have a bad one, and live nodes that are suspected.
    pub unrepaired: u64,
    /// Copies of extents and of heads that no file needs, or that lie on the wrong node.
    pub garbage: u64,
    /// Channel files of jobs that have ended.
    pub channels: u64,
    pub detail: String,
}

impl Rest {
    /// A swarm that cannot even be looked at is not mended.
    pub(crate) fn unseen(error: anyhow::Error) -> Self {
        Self { unrepaired: 1, detail: format!("{error:#}"), ..Self::default() }
    }

    pub fn is_reached(&self) -> bool {
        Self { detail: self.detail.clone(), ..Self::default() } == *self
    }
}

/// A node's process at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauge {
    pub at: Time,
    pub node: usize,
    pub memory_bytes: u64,
    pub open_files: u64,
}
