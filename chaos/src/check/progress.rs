//! G5: while few enough nodes are down, every call must get its answer.

use std::{collections::BTreeSet, time::Duration};

use super::{Guarantee, Violation};
use crate::history::{Answer, Call, History, Time};

/// Calls retry for longer than a fault lasts, so a swarm that only waits it out shows no error.
const MAX_SILENCE: Duration = Duration::from_secs(5);

/// A call that can do without a majority waits so long for one. If it falls back sooner, it was refused.
const FALLS_BACK_AFTER: Duration = Duration::from_millis(1800);

/// The spans, in order, in which G5 promises nothing.
pub struct Limits(Vec<(Time, Time)>);

impl Limits {
    /// How long the swarm may take to find its feet after it was pushed past its limits.
    pub const GRACE: Duration = Duration::from_secs(3);

    pub fn tolerated(nodes: usize) -> usize {
        (nodes.saturating_sub(1) / 2).min(2)
    }

    pub fn of(history: &History) -> Self {
        let mut edges: Vec<_> = history.faults.iter().flat_map(|f| [f.began, f.ended]).collect();
        edges.sort();
        let is_beyond = |span: &&[Time]| {
            let active = history.faults.iter().filter(|f| f.began <= span[0] && span[1] <= f.ended);
            let down: BTreeSet<_> = active.flat_map(|fault| &fault.nodes).collect();
            down.len() > Self::tolerated(history.heading.nodes)
        };
        Self(
            edges
                .windows(2)
                .filter(is_beyond)
                .map(|span| (span[0], span[1].plus(Self::GRACE)))
                .collect(),
        )
    }

    /// Whether the swarm was within its limits from `began` to `ended`.
    pub fn held(&self, began: Time, ended: Time) -> bool {
        let next = self.0.partition_point(|(_, until)| *until < began);
        self.0.get(next).is_none_or(|(from, _)| ended < *from)
    }
}

pub fn check(history: &History) -> Vec<Violation> {
    let limits = Limits::of(history);
    let violation = |flaw: String, what: String, began, ended| {
        let faults = history.faults.iter().filter(|f| f.began <= ended && began <= f.ended);
        Violation::new(Guarantee::G5, flaw).shown_by([what]).shown_by(faults)
    };
    let is_served = |call: &&Call| match call.answer {
        Answer::Stale(_) | Answer::Deferred { .. } => {
            call.began.until(call.ended) >= FALLS_BACK_AFTER
        }
        _ => call.error.is_none(),
    };
    let mut acknowledged: Vec<_> =
        history.calls.iter().filter(|call| call.is_acknowledged()).map(|call| call.ended).collect();
    acknowledged.sort();
    let judge = |call: &Call| {
        let (began, waited) = (call.began, call.began.plus(MAX_SILENCE));
        let next = acknowledged.get(acknowledged.partition_point(|time| *time < began));
        let is_silent = call.is_write()
            && !call.dawdled
            && waited < call.ended
            && next.is_none_or(|n| waited < *n);
        let flaw = if !is_served(&call) && limits.held(began, call.ended) {
            "a call failed while the swarm was within its limits".into()
        } else if is_silent && limits.held(began, waited) {
            format!("no write was acknowledged for {MAX_SILENCE:?}, within the swarm's limits")
        } else {
            return None;
        };
        Some(violation(flaw, call.to_string(), began, call.ended))
    };
    let failed_jobs = history.jobs.iter().filter(|job| limits.held(job.began, job.ended));
    let failed_jobs = failed_jobs.filter(|job| job.cancelled.is_none()).filter_map(|job| {
        let what =
            format!("{} to {}: job {} → {}", job.began, job.ended, job.id, job.error.as_ref()?);
        let flaw = "a job failed while the swarm was within its limits".into();
        Some(violation(flaw, what, job.began, job.ended))
    });
    let failed_banking =
        history.bank.iter().filter(|it| it.error.is_some() && limits.held(it.began, it.ended));
    let failed_banking = failed_banking.map(|it| {
        violation(
            "a transaction failed while the swarm was within its limits".into(),
            it.to_string(),
            it.began,
            it.ended,
        )
    });
    history.calls.iter().filter_map(judge).chain(failed_jobs).chain(failed_banking).collect()
}
