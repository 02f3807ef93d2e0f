//! G2, G3, G4 and half of G7: each path's calls could be those of one file in one process.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use porcupine_rs::{CheckResult, Operation, check_operations_timeout};

use super::{
    Guarantee, Violation,
    model::{FileModel, PathState, Step},
};
use crate::history::{Answer, Call, Fate, History, Request};

/// The search is exponential at worst. The workloads keep it to milliseconds.
const PATIENCE: Duration = Duration::from_secs(60);

/// A run that was cut short has not found out what became of its logs' appends. With more than
/// this many in doubt, a log is not judged.
const MAX_IN_DOUBT: usize = 8;

pub fn check(history: &History) -> impl Iterator<Item = Violation> {
    let is_whole = history.rest.is_some() && history.mishaps.is_empty();
    let in_doubt = |call: &&Call| call.is_open() && call.fate.is_none();
    let mut paths = by_path(&history.calls);
    paths.retain(|_, calls| is_whole || calls.iter().filter(in_doubt).count() <= MAX_IN_DOUBT);
    paths.into_iter().filter_map(|(path, calls)| {
        let whole = Excerpt { anchor: None, calls };
        match whole.verdict() {
            CheckResult::Ok => None,
            CheckResult::Illegal => Some(whole.shortened().violation(path)),
            CheckResult::Unknown => {
                let cause = format!("no order was found in {PATIENCE:?} that explains {path}");
                Some(Violation::new(Guarantee::G2, cause))
            }
        }
    })
}

/// A listing is a look at every path in its folder, those that it leaves out included.
fn by_path(calls: &[Call]) -> BTreeMap<&str, Vec<Call>> {
    let mut paths = BTreeMap::<&str, Vec<Call>>::new();
    for call in calls {
        match &call.answer {
            Answer::Listed(files) => {
                files.keys().for_each(|path| _ = paths.entry(path).or_default())
            }
            Answer::Refused | Answer::Garbled | Answer::Stale(_) => {}
            _ if call.fate == Some(Fate::Absent) => {}
            _ => paths.entry(&call.path).or_default().push(call.clone()),
        }
    }
    for listing in calls {
        let Answer::Listed(files) = &listing.answer else { continue };
        let inside = paths.range_mut(&*listing.path..);
        for (path, calls) in inside.take_while(|(path, _)| path.starts_with(&listing.path)) {
            let answer = files.get(*path).copied().map_or(Answer::NotFound, Answer::Found);
            calls.push(Call::new(listing.began, listing.ended, path, Request::List, answer));
        }
    }
    paths
}

/// Calls on one path: all of them, or those from some call on whose answer shows the file's state.
#[derive(Clone)]
struct Excerpt {
    anchor: Option<Call>,
    calls: Vec<Call>,
}

impl Excerpt {
    fn verdict(&self) -> CheckResult {
        // Without this, the search would try every order of the open writes at every step.
        // An append with an id may report another's version, so those prove nothing.
        let taken = self.calls.iter().filter_map(|call| match (&call.request, &call.answer) {
            (Request::Append(_, Some(_)), _) => None,
            (_, Answer::Written(receipt)) => Some(receipt.version),
            _ => None,
        });
        // Open writes return after the end, so the search may put them there: they never landed.
        let (taken, end) = (Arc::new(taken.collect::<BTreeSet<_>>()), i64::MAX - 2);
        let mut steps = vec![(end, end + 1, Step::End)];
        for call @ Call { began, ended, request, answer, .. } in &self.calls {
            let (began, ended, request) = (began.0 as i64, ended.0 as i64, request.clone());
            steps.push(match call.fate {
                Some(Fate::LandedAt(offset)) => {
                    (began, end + 2, Step::Open(request, Some(offset), taken.clone()))
                }
                _ if call.is_open() => (began, end + 2, Step::Open(request, None, taken.clone())),
                _ => (began, ended, Step::Call(request, answer.clone())),
            });
        }
        if let Some(Call { began, ended, request, answer, .. }) = &self.anchor
            && let Some(shown) = PathState::shown_by(request, answer)
        {
            steps.extend([
                (-2, -1, Step::Drift),
                (began.0 as i64, ended.0 as i64, Step::Anchor(shown)),
            ]);
        }
        let operation = |(call_time, return_time, op)| Operation::<FileModel> {
            client_id: None,
            call_time,
            return_time,
            op,
            metadata: None,
        };
        check_operations_timeout(&steps.into_iter().map(operation).collect::<Vec<_>>(), PATIENCE)
    }

    fn is_wrong(&self) -> bool {
        self.verdict() == CheckResult::Illegal
    }

    /// A few calls that no order explains either. Each step only forgets things, so what is left
    /// still proves the violation.
    fn shortened(mut self) -> Self {
        self.calls.sort_by_key(|call| call.ended);
        let counts: Vec<_> = (1..self.calls.len()).collect();
        let front = self.front(1 + counts.partition_point(|count| !self.front(*count).is_wrong()));
        let anchored = (0..front.calls.len()).rev().filter_map(|anchor| front.anchored_at(anchor));
        let mut short = anchored.into_iter().find(Self::is_wrong).unwrap_or_else(|| front.clone());

        let ends = short.anchor.iter().chain(&short.calls).filter_map(|call| match call.answer {
            Answer::Written(receipt) => Some(receipt.offset),
            Answer::Found(found) => Some(found.size),
            _ => None,
        });
        let (first, last) = (short.anchor.as_ref().and(ends.clone().min()), ends.max());
        let is_outside = |offset| Some(offset) < first || Some(offset) > last;
        short.calls.retain(|call| !matches!(call.fate, Some(Fate::LandedAt(at)) if is_outside(at)));
        for position in (0..short.calls.len()).rev() {
            let mut shorter = short.clone();
            let dropped = shorter.calls.remove(position);
            if !dropped.is_acknowledged() && !dropped.is_open() && shorter.is_wrong() {
                short = shorter;
            }
        }
        short
    }

    /// As it stood when the first `count` calls had ended.
    fn front(&self, count: usize) -> Self {
        let (ended, rest) = self.calls.split_at(count);
        let now = ended.last().map(|call| call.ended);
        let under_way = rest.iter().filter(|call| call.is_write() && Some(call.began) < now);
        let under_way = under_way.filter(|call| call.is_acknowledged() || call.is_open());
        let unanswered = |call: &Call| Call { answer: Answer::Unknown, ..call.clone() };
        Self {
            anchor: None,
            calls: ended.iter().cloned().chain(under_way.map(unanswered)).collect(),
        }
    }

    /// Without what was over before that call began.
    fn anchored_at(&self, anchor: usize) -> Option<Self> {
        let mut calls = self.calls.clone();
        let anchor = calls.remove(anchor);
        calls.retain(|call| call.is_open() || anchor.began < call.ended);
        PathState::shown_by(&anchor.request, &anchor.answer)
            .map(|_| Self { anchor: Some(anchor), calls })
    }

    fn violation(self, path: &str) -> Violation {
        let mut without_bytes = self.clone();
        for call in &mut without_bytes.calls {
            if let Answer::Found(found) = &mut call.answer {
                found.content = None;
            }
        }
        let mut calls: Vec<_> = self.anchor.iter().chain(&self.calls).collect();
        calls.sort_by_key(|call| call.began);
        let answered: Vec<_> = calls.iter().filter(|call| !call.is_open()).collect();
        let is_append = |call: &&&Call| matches!(call.request, Request::Append(..));
        let (guarantee, flaw) = match answered[..] {
            _ if !without_bytes.is_wrong() => (Guarantee::G4, "a read gave wrong bytes of"),
            [Call { request: Request::Remove, .. }, Call { answer: Answer::Found(_), .. }] => {
                (Guarantee::G7, "nothing but its return from the dead explains")
            }
            _ if answered.iter().all(is_append) => {
                (Guarantee::G3, "no order explains the appends to")
            }
            _ => (Guarantee::G2, "no order explains"),
        };
        Violation::new(guarantee, format!("{flaw} {path}")).shown_by(calls)
    }
}
