//! What a leader and a worker say to each other.
//!
//! All that matters travels in one call, [`Order`], which a leader repeats for as long as it
//! leads. So there is one path for news, whether the leader is old or new, and nothing to lose.

use std::time::Duration;

use dunlin_gossip::{Call, Contact, NodeId};
use serde::{Deserialize, Serialize};

use crate::{
    JobId,
    task::{Attempt, Ending, Term, Ticket},
};

/// The encoded tasks to start follow as bulk. Sending it twice starts them once.
/// Answered with an encoded [`Roll`] as bulk, or with a later term that the worker has heard of.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub job: JobId,
    pub term: u64,
    pub leader: Contact,
    pub stop: Vec<Attempt>,
    /// What the last roll said had been heard.
    pub heard: Option<Heard>,
}

impl Order {
    pub fn term(&self) -> Term {
        Term { number: self.term, leader: self.leader.id }
    }
}

impl Call for Order {
    const METHOD: &'static str = "vertex.order";
    type Reply = Result<(), Refusal>;
}

#[derive(Serialize, Deserialize)]
pub enum Refusal {
    Superseded(Term),
    Failed(String),
}

/// How many endings of one stay of a job on a node. A restart begins another stay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heard {
    pub stay: u64,
    pub endings: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Roll {
    pub heard: Heard,
    pub endings: Vec<Ending>,
    pub has_more: bool,
    /// Each with how long it has had a slot.
    pub unended: Vec<(Ticket, Duration)>,
    pub load: Load,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Load {
    pub slots: usize,
    /// Vertices of all jobs that run or wait.
    pub demand: usize,
}

/// Tells a leader that a roll would have news.
#[derive(Serialize, Deserialize)]
pub struct Nudge(pub JobId, pub NodeId);

impl Call for Nudge {
    const METHOD: &'static str = "job.nudge";
    type Reply = ();
}

/// Has a worker stop a job's vertices and free their channels.
#[derive(Serialize, Deserialize)]
pub struct Dismiss(pub JobId, pub Term);

impl Call for Dismiss {
    const METHOD: &'static str = "vertex.dismiss";
    type Reply = ();
}
