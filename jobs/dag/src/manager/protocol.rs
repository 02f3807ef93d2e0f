//! What submitters, onlookers and followers ask of a job's leader.

use std::time::Duration;

use bytes::Bytes;
use dunlin_gossip::{Call, Contact, NodeId, Rpc, codec, seam::Lane};
use dunlin_placement::{Error, Version};
use serde::{Deserialize, Serialize};

use crate::{JobId, Report, schedule::Results};

/// The longest that a leader holds a request.
pub const HOLD: Duration = Duration::from_millis(500);

/// Has a node lead a job in that term. An encoded `Submission` follows as bulk. Sending it twice
/// starts it once.
#[derive(Serialize, Deserialize)]
pub struct Submit(pub JobId, pub u64);

impl Call for Submit {
    const METHOD: &'static str = "job.submit";
    type Reply = Result<(), Error>;
}

/// Answered if the node leads the job.
#[derive(Serialize, Deserialize)]
pub struct Ping(pub JobId);

impl Call for Ping {
    const METHOD: &'static str = "job.ping";
    type Reply = Option<Lead>;
}

#[derive(Serialize, Deserialize)]
pub struct Lead {
    /// Of its journal, if there is one.
    pub version: Option<Version>,
    /// It sees no majority of the journal's homes, and is unlikely to reach the inputs.
    pub is_stranded: bool,
}

/// Answered with the jobs that the node leads.
#[derive(Serialize, Deserialize)]
pub struct Led;

impl Call for Led {
    const METHOD: &'static str = "job.led";
    type Reply = Vec<JobId>;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Inspect,
    /// Held for a while, or until then. It also says that the submitter still wants its results.
    Await(Milestone),
    /// The same as awaiting results, of which those on that node could not be read.
    Replace(NodeId),
    /// Held like awaiting the end.
    Cancel,
    /// The submitter has read so many bytes of results, and wants no more.
    Release(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Milestone {
    Accepted,
    Ended,
    Results,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Bulletin {
    pub report: Report,
    pub is_accepted: bool,
    /// As in [`Lead`].
    pub is_stranded: bool,
    /// An error once they can no longer be had.
    pub results: Option<Result<Results, Error>>,
}

/// Answered with an encoded [`Bulletin`] as bulk, or with nothing by a node that does not lead.
#[derive(Serialize, Deserialize)]
pub struct Ask(pub JobId, pub Request);

impl Call for Ask {
    const METHOD: &'static str = "job.ask";
    type Reply = ();

    fn lane(&self) -> Lane {
        match self.1 {
            Request::Inspect | Request::Release(_) => Lane::Direct,
            Request::Await(_) | Request::Replace(_) | Request::Cancel => Lane::Delegated,
        }
    }
}

impl Ask {
    pub async fn of(&self, leader: &Contact, rpc: &Rpc) -> Option<Bulletin> {
        let (_, bulletin) = rpc.transfer(leader, self, Bytes::new(), 6 * HOLD).await.ok()?;
        codec::decode(&bulletin).ok()
    }
}
