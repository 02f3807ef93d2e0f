//! What passes between a running fragment and the crew.

use std::{collections::BTreeMap, ops::AddAssign, sync::Arc, time::Duration};

use dunlin_gossip::{NodeId, seam::Timestamp};
use dunlin_query::{Table, stream::Priority};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::plan::FragmentId;

/// Without a steward, a fragment soon looks after itself.
pub const ADVICE_LASTS: Duration = Duration::from_secs(3);

/// Of each, the last decision can be seen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Topic {
    Priority,
    Filters,
    Join,
    Place,
    Shedding,
    Mending,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// In turns on a core.
    pub spent: Duration,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// Events of streams and queries: those that have come up, and those that it has taken in.
    pub offered: u64,
    pub done: u64,
}

/// The steward's. Each choice is with its reason.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    /// That of a query which reads it, if that is higher than its own.
    pub priority: Option<Priority>,
    /// The share to keep.
    pub shedding: Option<(f64, String)>,
    pub mending_share: f64,
    pub move_to: Option<(NodeId, String)>,
}

#[derive(Default)]
pub struct Liaison {
    pub table: Option<Arc<Table>>,
    pub fragment: FragmentId,
    /// When the oldest event was pushed that it has come by and not committed.
    pub behind_since: Option<Timestamp>,
    /// When that could have been read.
    pub waiting_since: Option<Instant>,
    /// That it has written, and that it has shed and not yet taken in.
    pub events: u64,
    pub shed: u64,
    /// The offsets that it has committed, in each book that it reads.
    pub read_to: Vec<u64>,
    /// Its own book is no longer needed before this offset.
    pub trim_to: u64,
    /// Whether it has got as far as its first record.
    pub is_working: bool,
    /// Since the last survey.
    pub usage: Usage,
    /// Since the last order.
    pub decisions: BTreeMap<Topic, String>,
    advice: Option<(Advice, Instant)>,
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.spent += other.spent;
        self.read_bytes += other.read_bytes;
        self.written_bytes += other.written_bytes;
        self.offered += other.offered;
        self.done += other.done;
    }
}

impl Liaison {
    pub fn waited(&self) -> Duration {
        self.waiting_since.map(|it| it.elapsed()).unwrap_or_default()
    }

    pub fn advice(&self) -> Option<&Advice> {
        self.advice.as_ref().filter(|(_, given)| given.elapsed() < ADVICE_LASTS).map(|it| &it.0)
    }

    pub fn advise(&mut self, advice: Advice) {
        if advice.priority != self.advice.as_ref().and_then(|(it, _)| it.priority) {
            let text = advice.priority.map_or("runs at its own priority again".into(), |it| {
                format!("runs at priority {}, since a query that reads it has that", it.0)
            });
            self.decide(Topic::Priority, text);
        }
        if let Some((_, reason)) = &advice.move_to
            && self.advice().is_none_or(|it| it.move_to != advice.move_to)
        {
            self.decide(Topic::Place, reason.clone());
        }
        self.advice = Some((advice, Instant::now()));
    }

    pub fn decide(&mut self, topic: Topic, text: String) {
        let query = self.table.as_ref().map(|it| it.name.as_str());
        tracing::info!(query, fragment = %self.fragment, "a fragment {text}");
        self.decisions.insert(topic, text);
    }
}
