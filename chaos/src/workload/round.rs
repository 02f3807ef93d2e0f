//! A few hundred calls on the files of one folder. A long run is many rounds, which keeps each
//! path's history short enough to search, and the swarm's data level.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use dunlin::Consistency;

use super::{FOLDER, Workload, caller::Errand};
use crate::{
    dice::Dice,
    history::{Condition, Content, Request},
};

/// Enough of a payload to find it by, on a disk or in a log.
pub const TAG_BYTES: usize = 16;
/// The checker tries every order of these, so after that many the contended paths are new ones.
const UNKNOWNS_PER_PATH: usize = 3;
const IDS: usize = 12;

/// Calls go to the round's log, which only grows; to one of two paths that all contend for; or to
/// a path of their own.
#[derive(Clone, Copy)]
pub enum Move {
    AppendToLog,
    AppendOrDefer,
    ReadLog,
    ReadLogOrStale,
    Append,
    Put,
    Remove,
    Seal,
    Read,
    PutOwn,
    PutOwnSlowly,
    RemoveAny,
    List,
}

pub const WITHOUT_A_MAJORITY: &[(Move, usize)] =
    &[(Move::AppendOrDefer, 3), (Move::ReadLogOrStale, 1)];

impl Workload {
    pub(super) fn moves(self) -> &'static [(Move, usize)] {
        use Move::*;
        match self {
            Self::Register => &[(Put, 45), (Remove, 12), (Read, 43)],
            Self::Append => &[
                (AppendToLog, 50),
                (AppendOrDefer, 12),
                (ReadLog, 8),
                (ReadLogOrStale, 5),
                (Append, 15),
                (Read, 10),
            ],
            Self::List => &[(PutOwn, 25), (Put, 20), (RemoveAny, 20), (List, 35)],
            Self::Jobs | Self::Bank | Self::Streams | Self::Mixed => &[
                (AppendToLog, 26),
                (AppendOrDefer, 6),
                (ReadLog, 3),
                (ReadLogOrStale, 2),
                (Append, 8),
                (Put, 18),
                (Remove, 5),
                (Seal, 2),
                (Read, 14),
                (PutOwn, 7),
                (PutOwnSlowly, 1),
                (RemoveAny, 3),
                (List, 5),
            ],
        }
    }
}

/// An append to the log that was given no offset.
pub struct OpenAppend {
    /// Its place in the history.
    pub call: usize,
    pub tag: Vec<u8>,
    pub has_id: bool,
}

#[derive(Default)]
pub struct Round {
    pub folder: String,
    pub calls: Cell<usize>,
    /// Those that a write was sent to, until the round has been cleared away.
    pub paths: RefCell<BTreeSet<String>>,
    pub open: RefCell<Vec<OpenAppend>>,
    /// Writes to other paths than the log whose outcome is unknown.
    pub unknowns: Cell<usize>,
    pub last_version: Cell<u64>,
}

fn payload(dice: &Dice) -> Vec<u8> {
    dice.bytes(match dice.within(0..40) {
        0 => dice.within(60_000..140_000),
        1..4 => dice.within(2_000..10_000),
        _ => dice.within(TAG_BYTES..200),
    })
}

impl Round {
    pub fn new(number: usize) -> Self {
        Self { folder: format!("{FOLDER}{number}/"), ..Self::default() }
    }

    pub fn log(&self) -> String {
        format!("{}log", self.folder)
    }

    /// A slow writer dawdles for up to `longest_delay`.
    pub fn next_errand(
        &self,
        moves: &[(Move, usize)],
        longest_delay: Duration,
        dice: &Dice,
    ) -> Errand {
        let (folder, number) = (&self.folder, self.calls.replace(self.calls.get() + 1));
        let (name, turn) = (dice.pick(&["a", "b/c"]), self.unknowns.get() / UNKNOWNS_PER_PATH);
        let (contended, own) = (format!("{folder}{name}{turn}"), format!("{folder}own/{number}"));
        let id = dice.chance(0.2).then(|| format!("id{}", dice.within(0..IDS)));
        let append = |path, id, bytes: Vec<u8>| {
            let request = Request::Append(Content::of(&bytes), id);
            Errand { bytes, ..Errand::new(path, request) }
        };
        let put = |path, condition, bytes: Vec<u8>| {
            let request = Request::Put(Content::of(&bytes), condition);
            Errand { bytes, ..Errand::new(path, request) }
        };
        let read = |path| Errand {
            range_ends: [dice.seed(), dice.seed()],
            ..Errand::new(path, Request::Read)
        };
        let available = |errand| Errand { consistency: Consistency::Available, ..errand };
        match dice.weighted(moves) {
            Move::AppendToLog => {
                // One id is one append, sent again.
                let same = id.as_ref().map(|id| Dice::of(0, &format!("{folder}{id}")));
                append(self.log(), id, payload(same.as_ref().unwrap_or(dice)))
            }
            Move::AppendOrDefer => available(append(self.log(), None, payload(dice))),
            Move::ReadLog => read(self.log()),
            Move::ReadLogOrStale => available(read(self.log())),
            Move::Append => append(contended, id, payload(dice)),
            Move::Put => {
                let seen = Condition::IfVersion(self.last_version.get());
                put(
                    contended,
                    dice.pick(&[Condition::Always, Condition::IfAbsent, seen]),
                    payload(dice),
                )
            }
            Move::Remove => Errand::new(contended, Request::Remove),
            Move::Seal => Errand::new(contended, Request::Seal),
            Move::Read => read(contended),
            Move::PutOwn => put(own, Condition::Always, payload(dice)),
            Move::PutOwnSlowly => Errand {
                delay: longest_delay.mul_f64(dice.within(0..100) as f64 / 100.0),
                ..put(own, Condition::Always, dice.bytes(220_000))
            },
            Move::RemoveAny => {
                let mut paths = Vec::from_iter(self.paths.borrow().iter().cloned());
                paths.retain(|path| *path != self.log());
                Errand::new(dice.shuffled(paths).pop().unwrap_or(contended), Request::Remove)
            }
            Move::List => Errand::new(folder.clone(), Request::List),
        }
    }
}
