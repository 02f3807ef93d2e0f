//! How long writes waited after each fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    check::Limits,
    history::{Fault, History},
};

/// The longest that any one write waited, from when `fault` began. `None` if none was made.
pub fn after(fault: &Fault, history: &History) -> Option<Duration> {
    let writes = history.calls.iter().filter(|call| call.is_write() && !call.dawdled);
    let meanwhile = writes.filter(|call| call.began <= fault.ended && fault.began <= call.ended);
    meanwhile.map(|call| call.began.max(fault.began).until(call.ended)).max()
}

/// Together with what went on in the background.
pub fn is_within_limits(fault: &Fault, history: &History) -> bool {
    let is_behind = |other: &&Fault| {
        other.is_background && other.began <= fault.ended && fault.began <= other.ended
    };
    let faults = history.faults.iter().filter(is_behind).chain([fault]);
    let down: BTreeSet<_> = faults.flat_map(|fault| &fault.nodes).collect();
    down.len() <= Limits::tolerated(history.heading.nodes)
}

/// The faults of one kind.
pub struct Kind<'a> {
    pub name: &'a str,
    pub is_within_limits: bool,
    /// Shortest first.
    pub stalls: Vec<Duration>,
}

impl Kind<'_> {
    pub fn median_and_longest(&self) -> [String; 2] {
        [self.stalls.get(self.stalls.len() / 2), self.stalls.last()]
            .map(|stall| shown(stall.copied()))
    }
}

pub fn shown(stall: Option<Duration>) -> String {
    stall.map_or("-".into(), |stall| format!("{} ms", stall.as_millis()))
}

/// Those within G5's limits first. Faults in the background would only show the others' stalls.
pub fn by_kind(history: &History) -> Vec<Kind<'_>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for fault in history.faults.iter().filter(|fault| !fault.is_background) {
        let stalls = kinds.entry((!is_within_limits(fault, history), &*fault.kind)).or_default();
        stalls.extend(after(fault, history));
        stalls.sort();
    }
    let kinds = kinds.into_iter().filter(|(_, stalls)| !stalls.is_empty());
    kinds
        .map(|((is_beyond, name), stalls)| Kind { name, is_within_limits: !is_beyond, stalls })
        .collect()
}
