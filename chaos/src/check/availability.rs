//! G6: what clients were told without a majority. They ask so only of files that just grow.

use std::collections::BTreeMap;

use super::{Guarantee, Violation};
use crate::history::{Answer, Call, Content, Fate, History, Request};

pub fn check(history: &History) -> Vec<Violation> {
    let may_be_lost = u8::from(history.faults.iter().any(|fault| fault.loses_data));
    let mut appends = BTreeMap::<&str, Appends>::new();
    for call in &history.calls {
        appends.entry(&call.path).or_default().note(call);
    }
    let judge = |call: &Call| {
        let flaw = match call.answer {
            Answer::Deferred { copies }
                if copies > may_be_lost && call.fate == Some(Fate::Absent) =>
            {
                "a deferred append never joined its file"
            }
            Answer::Stale(read) if appends[&*call.path].rule_out(read) => {
                "a stale read is no earlier state of its file"
            }
            _ => return None,
        };
        Some(Violation::new(Guarantee::G6, flaw).shown_by([call]))
    };
    history.calls.iter().filter_map(judge).collect()
}

#[derive(Default)]
struct Appends {
    by_offset: BTreeMap<u64, Content>,
    /// The file was never read to the end, so some append may lie anywhere.
    are_unsure: bool,
}

impl Appends {
    fn note(&mut self, call: &Call) {
        // Appends to such a file that share an id have the same bytes.
        let Request::Append(content, _) = call.request else { return };
        match (&call.answer, call.fate) {
            (_, Some(Fate::LandedAt(offset))) => _ = self.by_offset.insert(offset, content),
            (Answer::Written(receipt), _) => _ = self.by_offset.insert(receipt.offset, content),
            (_, None) if call.is_open() => self.are_unsure = true,
            _ => {}
        }
    }

    fn rule_out(&self, read: Content) -> bool {
        let front = self.by_offset.range(..read.length).map(|(_, content)| *content);
        !self.are_unsure && front.fold(Content::default(), Content::followed_by) != read
    }
}
