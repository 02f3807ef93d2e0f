//! What managers ask of workers, and of each other.

use std::{collections::BTreeMap, time::Duration};

use dunlin_gossip::{
    Call, Contact, NodeId,
    seam::{Lane, Timestamp},
};
use dunlin_placement::{Generation, Version};
use dunlin_query::stream::ObjectId;
use serde::{Deserialize, Serialize};

use crate::{fragment::Topic, plan::FragmentId};

/// The generation of the charter that its leader has written.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Term(pub Generation);

/// All that a node is to run of one table.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub name: String,
    pub table: ObjectId,
    pub term: Term,
    /// When it changes, so has the query's definition.
    pub defined: Version,
    /// Each with the offset before which its book is no longer read.
    pub fragments: Vec<(FragmentId, u64)>,
}

#[derive(Serialize, Deserialize)]
pub struct Account {
    pub fragment: FragmentId,
    pub read_to: Vec<u64>,
    pub is_working: bool,
    /// Why it has not worked, and for how long.
    pub failure: Option<(String, Duration)>,
    pub move_to: Option<NodeId>,
    /// The last of each topic. Every account repeats them, since one may be lost.
    pub decisions: BTreeMap<Topic, (Timestamp, String)>,
}

impl Call for Order {
    const METHOD: &'static str = "stream.order";
    /// `None` if the node has had an order of a later term.
    type Reply = Option<Vec<Account>>;

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}

/// Whether the node leads that table.
#[derive(Serialize, Deserialize)]
pub struct Leads(pub ObjectId);

impl Call for Leads {
    const METHOD: &'static str = "stream.leads";
    type Reply = bool;

    fn lane(&self) -> Lane {
        Lane::Probe
    }
}

/// The same of another node, which the caller cannot reach.
#[derive(Serialize, Deserialize)]
pub struct Vouch(pub Contact, pub ObjectId);

impl Vouch {
    pub const TIMEOUT: Duration = Duration::from_millis(250);
}

impl Call for Vouch {
    const METHOD: &'static str = "stream.vouch";
    type Reply = bool;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}
