//! Judging a history. Each checker is a function of that alone.

mod availability;
mod bank;
mod jobs;
mod model;
mod order;
mod progress;
mod replica;
mod streams;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::Serialize;

pub(crate) use self::progress::Limits;
pub use self::replica::Replica;
use crate::history::{Answer, Call, Disks, History, Request, Rest};

/// One broken guarantee tends to break many calls. The first few say what there is to say.
const SHOWN_PER_GUARANTEE: usize = 3;

/// A promise that can be broken. The numbered ones are those of Dunlin's `docs/architecture.md`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum Guarantee {
    G1,
    G2,
    G3,
    G4,
    G5,
    G6,
    G7,
    G8,
    #[serde(rename = "transactions")]
    Transactions,
    #[serde(rename = "streams")]
    Streams,
    #[serde(rename = "progress")]
    Progress,
}

impl Guarantee {
    #[doc(hidden)]
    pub const ALL: [Self; 11] = {
        use Guarantee::*;
        [G1, G2, G3, G4, G5, G6, G7, G8, Transactions, Streams, Progress]
    };

    pub(crate) fn promise(self) -> &'static str {
        match self {
            Self::G1 => "An acknowledged write is on enough disks",
            Self::G2 => "Operations on a path are linearizable, listings too",
            Self::G3 => "An append lands whole and once, and bytes never move",
            Self::G4 => "A read returns the right bytes or an error",
            Self::G5 => "The swarm works with a few nodes down, and mends itself",
            Self::G6 => "A stale read is an earlier state, and a deferred append lands",
            Self::G7 => "What is deleted stays deleted and is freed, and nothing else",
            Self::G8 => "An accepted job ends rightly, and publishes once",
            Self::Transactions => "A transaction is seen whole or not at all, and lands once",
            Self::Streams => "An event lands once, and a query's events add up to its right rows",
            Self::Progress => "No node crashes, and all work again when the faults end",
        }
    }

    /// How much of `history` bears on it, and of what. With none, it has not been tested.
    #[doc(hidden)]
    pub fn evidence(self, history: &History) -> (usize, &'static str) {
        let count =
            |is_it: &dyn Fn(&Call) -> bool| history.calls.iter().filter(|c| is_it(c)).count();
        let limits = Limits::of(history);
        match self {
            Self::G1 => (count(&|call| call.disks.is_some()), "writes looked for on the disks"),
            Self::G2 => (count(&|call| call.answer != Answer::Refused), "calls"),
            Self::G3 => (count(&|call| matches!(call.request, Request::Append(..))), "appends"),
            Self::G4 => (count(&|call| matches!(call.answer, Answer::Found(_))), "reads"),
            Self::G5 => {
                let jobs = history.jobs.iter().filter(|job| limits.held(job.began, job.ended));
                let bank = history.bank.iter().filter(|it| limits.held(it.began, it.ended));
                let calls = count(&|call| limits.held(call.began, call.ended));
                (calls + jobs.count() + bank.count(), "operations within its limits")
            }
            Self::G6 => (
                count(&|call| matches!(call.answer, Answer::Stale(_) | Answer::Deferred { .. })),
                "stale reads and deferred appends",
            ),
            Self::G7 => (
                count(&|call| call.request == Request::Remove && call.is_acknowledged()),
                "removals",
            ),
            Self::G8 => (history.jobs.len(), "jobs"),
            Self::Transactions => (history.bank.len(), "transfers and audits"),
            Self::Streams => (history.streams.len(), "pushes and events shown"),
            Self::Progress if history.rest.is_none() => (0, "faults that were seen to their end"),
            Self::Progress => (history.faults.len(), "faults"),
        }
    }
}

impl fmt::Display for Guarantee {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Progress => f.pad("progress"),
            Self::Transactions => f.pad("transactions"),
            Self::Streams => f.pad("streams"),
            numbered => f.pad(&format!("{numbered:?}")),
        }
    }
}

/// A guarantee that was broken, and how.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Violation {
    pub guarantee: Guarantee,
    /// What is wrong, and then a line for each operation that shows it.
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(guarantee: Guarantee, detail: impl Into<String>) -> Self {
        Self { guarantee, detail: detail.into() }
    }

    fn shown_by(mut self, lines: impl IntoIterator<Item = impl fmt::Display>) -> Self {
        self.detail.extend(lines.into_iter().map(|line| format!("\n  {line}")));
        self
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.guarantee, self.detail)
    }
}

impl std::error::Error for Violation {}

/// The first few violations of each guarantee, gravest first.
pub fn check(history: &History) -> Vec<Violation> {
    let mishaps = history.mishaps.iter().map(|mishap| Violation::new(Guarantee::Progress, mishap));
    let mut found: Vec<_> = (history.calls.iter().filter_map(check_call))
        .chain(order::check(history).take(SHOWN_PER_GUARANTEE))
        .chain(progress::check(history))
        .chain(availability::check(history))
        .chain(history.jobs.iter().filter_map(jobs::check))
        .chain(bank::check(history).take(SHOWN_PER_GUARANTEE))
        .chain(streams::check(history))
        .chain(history.rest.iter().flat_map(check_rest))
        .chain(mishaps)
        .collect();
    found.sort_by_key(|violation| violation.guarantee);
    let kinds = found.chunk_by(|a, b| a.guarantee == b.guarantee);
    kinds.flat_map(|kind| kind.iter().take(SHOWN_PER_GUARANTEE)).cloned().collect()
}

/// What one call shows by itself.
pub(crate) fn check_call(call: &Call) -> Option<Violation> {
    let violation = match (&call.disks, &call.answer, &call.request) {
        (Some(Disks { holders, promised }), ..) if holders.len() < *promised => {
            let held = format!("a write is on {} of {promised} disks", holders.len());
            Violation::new(Guarantee::G1, held)
        }
        (_, Answer::Garbled, Request::List) => Violation::new(Guarantee::G2, "a listing is wrong"),
        (_, Answer::Garbled, _) => Violation::new(Guarantee::G4, "a read gave wrong bytes"),
        _ => return None,
    };
    Some(violation.shown_by([call]))
}

pub(crate) fn check_rest(rest: &Rest) -> impl Iterator<Item = Violation> {
    let amiss = [
        (Guarantee::G5, rest.unrepaired, "things are still not mended"),
        (Guarantee::G6, rest.deferred, "deferred appends still wait"),
        (Guarantee::G7, rest.lost, "extents of live files are gone"),
        (Guarantee::G7, rest.garbage, "copies are kept that nothing needs"),
        (Guarantee::G8, rest.channels, "channel files are left"),
    ];
    amiss.into_iter().filter(|(_, count, _)| *count > 0).map(|(guarantee, count, what)| {
        Violation::new(guarantee, format!("long after the faults, {count} {what}"))
            .shown_by([&rest.detail])
    })
}
