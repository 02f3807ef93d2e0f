//! What a pusher asks of a keeper.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Call, seam::Lane};
use dunlin_placement::{Epoch, Routed};
use dunlin_query::stream::ObjectId;
use serde::{Deserialize, Serialize};

use super::sieve::{Sieve, SieveId};
use crate::book::Position;

/// Names a pusher, whose pushes cover one span after another.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct PusherId(pub [u8; 16]);

#[derive(Clone, Serialize, Deserialize)]
pub struct Push {
    pub name: String,
    pub stream: ObjectId,
    pub pusher: PusherId,
    /// Of the pusher's events, or of the bytes that it makes them of.
    pub span: Range<u64>,
    pub remembered_for: Duration,
    pub source: Option<String>,
    /// Whether the source has more events waiting.
    pub has_more: bool,
    /// See [`super::Events`].
    pub events: Bytes,
    /// Of a proxy, with the share that it has sent of what has passed.
    pub sieve: Option<(SieveId, f64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// Its id has another row.
    Taken,
    Unknown,
    Expired,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Receipt {
    pub stored: u64,
    /// Inserts of the very rows that their ids have.
    pub repeats: u64,
    pub refused: u64,
    /// Each with its number in the push.
    pub first_refused: Vec<(usize, Refusal)>,
    pub position: Position,
    /// Its last events, which were too much for one record and are to be sent again.
    pub left: usize,
    /// That a proxy has left out, and the share that it is to send from now on.
    pub filtered: u64,
    pub sampled: u64,
    pub sampling: Option<f64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Verdict {
    Landed(Receipt),
    /// Other pushes have covered the pusher's spans up to there, and this one has changed nothing.
    Covered(u64),
    /// Nothing has changed, and the proxy is to use this.
    SiftAgain(Sieve),
    Dropped,
}

#[derive(Serialize, Deserialize)]
pub struct Submit(pub Epoch, pub Push);

impl Call for Submit {
    const METHOD: &'static str = "stream.push";
    type Reply = Routed<Verdict>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}
