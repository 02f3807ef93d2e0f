//! How long writes waited after each fault.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    check::Limits,
    history::{Fault, History},
};

/// The longest that any one write waited, from when `fault` began. `None` if none was made.
pub fn after(fault: &Fault, history: &History) -> Option<Duration> {
    let writes = history.calls.iter().filter(|call| call.is_write());
    let meanwhile = writes.filter(|call| call.began <= fault.ended && fault.began <= call.ended);
    meanwhile.map(|call| call.began.max(fault.began).until(call.ended)).max()
}

pub fn is_within_limits(fault: &Fault, history: &History) -> bool {
    fault.nodes.len() <= Limits::tolerated(history.heading.nodes)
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

/// Those within G5's limits first.
pub fn by_kind(history: &History) -> Vec<Kind<'_>> {
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for fault in &history.faults {
        let stalls = kinds.entry((!is_within_limits(fault, history), &*fault.kind)).or_default();
        stalls.extend(after(fault, history));
        stalls.sort();
    }
    let kinds = kinds.into_iter().filter(|(_, stalls)| !stalls.is_empty());
    kinds
        .map(|((is_beyond, name), stalls)| Kind { name, is_within_limits: !is_beyond, stalls })
        .collect()
}
