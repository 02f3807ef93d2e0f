//! Judging a history.

mod model;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use porcupine_rs::{Operation, check_operations};
use serde::Serialize;

use self::model::{FileModel, Step};
use crate::history::{Answer, Event, Request};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub enum Guarantee {
    /// An acknowledged write is fsynced on enough nodes.
    G1,
    /// Operations on one path are linearizable, listings included.
    G2,
    /// An append lands whole and once, and bytes never move.
    G3,
    /// A read returns the right bytes or an error.
    G4,
    /// Once the faults stop, every extent and head has its copies again.
    G5,
    /// A stale read is an earlier state of its file, and a deferred append joins it.
    G6,
    /// The space of what was deleted comes back, and nothing else is removed.
    G7,
    /// An accepted job ends with an answer that a single process could give, published whole and once.
    G8,
    /// Once the faults stop, the swarm works again.
    #[serde(rename = "progress")]
    Progress,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Violation {
    pub guarantee: Guarantee,
    pub detail: String,
}

impl Violation {
    pub(crate) fn new(guarantee: Guarantee, detail: impl Into<String>) -> Self {
        Self { guarantee, detail: detail.into() }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.guarantee, self.detail)
    }
}

impl std::error::Error for Violation {}

/// Checks that each path's history could be that of one file in one process.
pub fn check(events: &[Event]) -> Result<(), Violation> {
    let mut by_path = BTreeMap::<_, Vec<Event>>::new();
    events.iter().for_each(|event| by_path.entry(&event.path).or_default().push(event.clone()));
    let Some((path, events)) = by_path.into_iter().find(|(_, events)| !is_linearizable(events))
    else {
        return Ok(());
    };

    // If only the bytes are wrong, the order of operations is not to blame.
    let mut without_bytes = events.clone();
    for event in &mut without_bytes {
        if let Answer::Found { content, .. } = &mut event.answer {
            *content = None;
        }
    }
    let writes = || events.iter().filter(|event| event.request != Request::Look);
    let guarantee = if is_linearizable(&without_bytes) {
        Guarantee::G4
    } else if writes().all(|event| matches!(event.request, Request::Append(..))) {
        Guarantee::G3
    } else {
        Guarantee::G2
    };
    let lines = events.iter().map(|event| {
        format!(
            "\n  {:>5}..{:<5} {:?} → {:?}",
            event.began, event.ended, event.request, event.answer
        )
    });
    Err(Violation::new(
        guarantee,
        format!("no order explains {path}:{}", lines.collect::<String>()),
    ))
}

fn is_linearizable(events: &[Event]) -> bool {
    let end = events.iter().map(|event| event.ended).max().unwrap_or(0) + 1;
    // Without this, the search would try every order of the unanswered writes at every step.
    // A repeated seal or named append reports another write's version, so those prove nothing.
    let taken = events.iter().filter_map(|event| match (&event.request, event.answer) {
        (Request::Seal | Request::Append(_, Some(_)), _) => None,
        (_, Answer::Written { version, .. }) => Some(version),
        _ => None,
    });
    let taken = Arc::new(taken.collect::<BTreeSet<_>>());
    let operation = |call_time, return_time, op| Operation::<FileModel> {
        client_id: None,
        call_time,
        return_time,
        op,
        metadata: None,
    };
    let operations =
        events.iter().map(|Event { request, answer, began, ended, .. }| match answer {
            Answer::Unknown | Answer::LandedAt(_) => operation(
                *began,
                end + 2,
                Step::Unanswered(request.clone(), *answer, taken.clone()),
            ),
            _ => operation(*began, *ended, Step::Call(request.clone(), *answer)),
        });
    check_operations(&operations.chain([operation(end, end + 1, Step::End)]).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use dunlin_placement::{Condition, Generation, Version};

    use super::*;
    use crate::history::Content;

    /// Runs the checker on calls that were made one after another.
    fn verdict(calls: &[(Request, Answer)]) -> Option<Guarantee> {
        let event = |(number, (request, answer)): (usize, &(Request, Answer))| {
            let began = 2 * number as i64;
            Event {
                path: "/a".parse().unwrap(),
                request: request.clone(),
                answer: *answer,
                began,
                ended: began + 1,
            }
        };
        check(&calls.iter().enumerate().map(event).collect::<Vec<_>>())
            .err()
            .map(|violation| violation.guarantee)
    }

    fn append(bytes: &str, answer: Answer) -> (Request, Answer) {
        (Request::Append(Content::of(bytes.as_bytes()), None), answer)
    }

    fn written(version: u64, offset: u64) -> Answer {
        Answer::Written { generation: Generation(1), version: Version(version), offset, length: 1 }
    }

    fn read(version: u64, bytes: &str) -> (Request, Answer) {
        let (version, size, content) =
            (Version(version), bytes.len() as u64, Some(Content::of(bytes.as_bytes())));
        (
            Request::Look,
            Answer::Found { generation: Generation(1), version, size, sealed: false, content },
        )
    }

    #[test]
    fn an_unknown_append_may_land_late_or_never_but_not_twice() {
        let (known, unknown) = (append("a", written(1, 0)), append("b", Answer::Unknown));
        assert_eq!(verdict(&[known.clone(), unknown.clone(), read(1, "a")]), None);
        assert_eq!(verdict(&[known.clone(), unknown.clone(), read(1, "a"), read(2, "ab")]), None);
        assert_eq!(verdict(&[known, unknown, read(3, "abb")]), Some(Guarantee::G3));
    }

    #[test]
    fn two_winners_of_a_race_and_a_lost_put_are_rejected() {
        let put = (Request::Put(Content::of(b"a"), Condition::IfAbsent), written(1, 0));
        assert_eq!(verdict(&[put.clone(), put.clone()]), Some(Guarantee::G2));
        assert_eq!(verdict(&[put, (Request::Look, Answer::NotFound)]), Some(Guarantee::G2));
    }

    #[test]
    fn versions_may_leap_only_while_there_is_no_file() {
        assert_eq!(
            verdict(&[append("a", Answer::Unknown), read(7, "a"), append("b", written(8, 1))]),
            None
        );
        assert_eq!(
            verdict(&[append("a", written(7, 0)), append("b", written(9, 1))]),
            Some(Guarantee::G3)
        );
    }

    #[test]
    fn wrong_bytes_under_a_right_head_are_rejected() {
        let appends = [append("a", written(1, 0)), append("b", written(2, 1))];
        assert_eq!(verdict(&[&appends[..], &[read(2, "ab")]].concat()), None);
        assert_eq!(verdict(&[&appends[..], &[read(2, "ba")]].concat()), Some(Guarantee::G4));
    }
}
