//! The log since the horizon, as a keeper has it in memory, and the rule that makes transactions
//! serializable: one commits only if all that it has read is still so.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{
    Change, Key, Position,
    log::{Commit, CommitId},
};

/// What a transaction has read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Reads {
    /// Whether or not they had rows.
    Keys(BTreeSet<Key>),
    Everything,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Proposal {
    /// Where it has read. If it has landed, that was after this.
    pub basis: Position,
    pub reads: Reads,
    pub commit: Commit,
}

impl Proposal {
    /// About what it takes in memory.
    pub fn bytes(&self) -> usize {
        let read = match &self.reads {
            Reads::Keys(keys) => keys.iter().map(|key| size_of::<Key>() + key.len()).sum::<usize>(),
            Reads::Everything => 0,
        };
        let changed =
            self.commit.changes.iter().map(|(key, row)| {
                size_of::<Change>() + key.len() + row.as_ref().map_or(0, Bytes::len)
            });
        read + changed.sum::<usize>()
    }
}

/// Each holds for good: a send that is still on its way elsewhere cannot land after a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    /// It has not landed.
    Conflict,
    /// Its basis is behind the horizon, or its dataframe is gone, so an earlier send may have landed.
    OutOfSight,
    /// It has not landed, and the dataframe has other columns than it knows.
    Altered,
}

#[derive(Debug, Default)]
pub struct Recent {
    horizon: Position,
    pub end: Position,
    rows: BTreeMap<(Key, Position), Option<Bytes>>,
    commits: BTreeMap<CommitId, Position>,
}

/// The commits of one append, while they are chosen.
#[derive(Default)]
pub struct Batch<'a> {
    written: BTreeSet<&'a Key>,
    ids: BTreeSet<CommitId>,
    pub commits: Vec<&'a Commit>,
}

impl Recent {
    /// Forgets what lies before `horizon`. Its end moves there too, if it was further back.
    pub fn advance(&mut self, horizon: Position) {
        if horizon > self.horizon {
            self.rows.retain(|(_, position), _| *position > horizon);
            self.commits.retain(|_, position| *position > horizon);
            (self.horizon, self.end) = (horizon, self.end.max(horizon));
        }
    }

    pub fn push(&mut self, position: Position, commit: Commit) {
        self.rows.extend(commit.changes.into_iter().map(|(key, row)| ((key, position), row)));
        self.commits.insert(commit.id, position);
        self.end = position;
    }

    pub fn changes(&self) -> usize {
        self.rows.len()
    }

    /// The last change of `key` up to `at`, if there is one.
    pub fn get(&self, key: &Key, at: Position) -> Option<(Position, &Option<Bytes>)> {
        let ((found, position), row) = self.rows.range(..=(key.clone(), at)).next_back()?;
        (found == key).then_some((*position, row))
    }

    /// Adds the proposal to `batch` unless it is refused, has landed already or changes nothing.
    /// The verdict counts once the batch has been appended at [`Recent::end`].
    pub fn admit<'a>(
        &self,
        Proposal { basis, reads, commit }: &'a Proposal,
        has_the_columns: bool,
        batch: &mut Batch<'a>,
    ) -> Result<(), Refusal> {
        let has_changed = |key: &Key| {
            batch.written.contains(key)
                || self.get(key, self.end).is_some_and(|(at, _)| at > *basis)
        };
        match reads {
            _ if self.commits.contains_key(&commit.id) || batch.ids.contains(&commit.id) => Ok(()),
            _ if *basis < self.horizon => Err(Refusal::OutOfSight),
            _ if !has_the_columns => Err(Refusal::Altered),
            Reads::Keys(keys) if keys.iter().any(has_changed) => Err(Refusal::Conflict),
            Reads::Everything if self.end > *basis || !batch.commits.is_empty() => {
                Err(Refusal::Conflict)
            }
            _ if commit.changes.is_empty() => Ok(()),
            _ => {
                batch.written.extend(commit.changes.iter().map(|(key, _)| key));
                batch.ids.insert(commit.id);
                batch.commits.push(commit);
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Refusal::*, *};

    /// Keys are single letters, and `*` reads them all.
    fn proposal(id: u8, basis: u64, reads: &str, writes: &str) -> Proposal {
        let keys = |text: &str| Vec::from_iter(text.bytes().map(|it| Key::from(vec![it])));
        let changes = keys(writes).into_iter().map(|key| (key, Some(vec![id].into()))).collect();
        let reads = match reads {
            "*" => Reads::Everything,
            reads => Reads::Keys(keys(reads).into_iter().collect()),
        };
        let commit = Commit { id: CommitId([id; 16]), changes, goes_on: false };
        Proposal { basis: Position(basis), reads, commit }
    }

    /// `a` was written at 10 and 30, and `b` at 20.
    fn recent() -> Recent {
        let mut recent = Recent::default();
        for (id, key) in [(1, "a"), (2, "b"), (3, "a")] {
            recent.push(Position(10 * u64::from(id)), proposal(id, 0, "", key).commit);
        }
        recent
    }

    fn verdicts(recent: &Recent, proposals: &[Proposal]) -> (Vec<Option<Refusal>>, usize) {
        let mut batch = Batch::default();
        let verdicts = proposals.iter().map(|it| recent.admit(it, true, &mut batch).err());
        (verdicts.collect(), batch.commits.len())
    }

    #[test]
    fn a_reader_sees_the_commits_up_to_its_position() {
        let (recent, key) = (recent(), Key::from("a"));
        let seen = [9, 10, 29, 30].map(|at| recent.get(&key, Position(at)).map(|(at, _)| at.0));
        assert_eq!(seen, [None, Some(10), Some(10), Some(30)]);
    }

    #[test]
    fn only_a_change_to_what_it_has_read_refuses_a_transaction() {
        let proposals = [
            proposal(4, 20, "a", "c"),
            proposal(5, 20, "*", "c"),
            proposal(6, 20, "bc", "ad"),
            proposal(7, 30, "d", "e"),
            proposal(8, 30, "*", "e"),
            proposal(9, 0, "", "d"),
        ];
        let refused = Some(Conflict);
        assert_eq!(
            verdicts(&recent(), &proposals),
            (vec![refused, refused, None, refused, refused, None], 2)
        );
    }

    #[test]
    fn a_second_send_is_recognized_or_told_that_nobody_knows() {
        let (mut recent, new) = (recent(), proposal(4, 30, "c", "c"));
        let sends = [proposal(1, 0, "a", "a"), proposal(3, 10, "a", "a"), new.clone(), new];
        assert_eq!(verdicts(&recent, &sends), (vec![None; 4], 1));
        recent.advance(Position(10));
        assert_eq!(verdicts(&recent, &sends[..2]), (vec![Some(OutOfSight), None], 0));
    }
}
