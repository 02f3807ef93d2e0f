//! Sessions: it gives each row the number of its session, for the next stage to group by.
//!
//! A session keeps its number as it grows, so a new row revises no other. Only when a row joins two
//! sessions, or leaves a gap in one, do the rows of the shorter get another number.

use std::collections::VecDeque;

use arrow::{array::AsArray, datatypes::Int64Type};
use async_trait::async_trait;
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::stream::cells;
use serde::{Deserialize, Serialize};

use super::{Deltas, Operator, PAGE, Share, revisions};
use crate::{
    Result,
    book::{Book, number_in, past, sortable},
    row::Columns,
};

/// Each is followed by a key and a time. Rows also have their ids, and are there in both orders,
/// since a book is walked forwards only. Sessions are latest first, so one that grows keeps its entry.
const BY_START: u8 = b's';
const FORWARDS: u8 = b'e';
const BACKWARDS: u8 = b'b';

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Session {
    number: i64,
    first: i64,
    last: i64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Row {
    key: Bytes,
    time: i64,
    id: Bytes,
    cells: Bytes,
}

#[derive(Serialize, Deserialize)]
enum Task {
    Add(Row),
    Remove(Row),
    /// With its new cells. Nothing else about it has changed.
    Swap(Row, Bytes),
    /// The rows whose entries lie in a range go from one number to another.
    Renumber {
        from: Bytes,
        to: Bytes,
        numbers: [i64; 2],
    },
}

struct Agenda {
    tasks: VecDeque<Task>,
    numbers_used: i64,
}

pub struct Sessions {
    keys: usize,
    gap: i64,
    share: Share,
    agenda: Agenda,
}

fn place(space: u8, key: &[u8], time: i64) -> Vec<u8> {
    [&[space], key, &sortable(if space == FORWARDS { time } else { !time })].concat()
}

/// A row's entry has one more byte, since it may have no cells.
fn with_number(value: &[u8], number: i64) -> Vec<u8> {
    [&value[1..], &[cells::PRESENT], &sortable(number)].concat()
}

impl Row {
    fn entry(&self, space: u8) -> (Vec<u8>, Vec<u8>) {
        let cells = if space == FORWARDS { &self.cells[..] } else { &[] };
        ([&place(space, &self.key, self.time)[..], &self.id].concat(), [&[1], cells].concat())
    }

    /// The last session that begins at or before `time`.
    async fn session(&self, book: &Book, time: i64) -> Result<Option<Session>> {
        let (from, to) =
            (place(BY_START, &self.key, time), past(&place(BY_START, &self.key, i64::MIN)));
        Ok(book
            .page(&from, &to, 1)
            .await?
            .first()
            .map(|(_, value)| codec::decode(value))
            .transpose()?)
    }

    /// The nearest time of a row, from its own as far as `limit`.
    async fn neighbour(&self, book: &Book, space: u8, limit: i64) -> Result<Option<i64>> {
        let found = book
            .page(&place(space, &self.key, self.time), &past(&place(space, &self.key, limit)), 1)
            .await?;
        let time =
            found.first().map(|(key, _)| number_in(&key[1 + self.key.len()..])).transpose()?;
        Ok(time.map(|it| if space == BACKWARDS { !it } else { it }))
    }
}

impl Session {
    fn length(&self) -> u64 {
        self.last.abs_diff(self.first)
    }

    fn store(&self, book: &mut Book, key: &[u8]) {
        book.put(&place(BY_START, key, self.first), &codec::encode(self));
    }

    fn renumbering(&self, key: &[u8], old: i64, new: i64) -> Task {
        let (from, to) =
            (place(FORWARDS, key, self.first).into(), past(&place(FORWARDS, key, self.last)));
        Task::Renumber { from, to, numbers: [old, new] }
    }
}

impl Sessions {
    pub fn resume(keys: usize, gap: i64, share: Share, book: &Book) -> Result<Self> {
        let (numbers_used, tasks) = book.header.agenda::<i64, Task>()?;
        Ok(Self { keys, gap, share, agenda: Agenda { tasks, numbers_used } })
    }

    fn new_number(&mut self) -> i64 {
        self.agenda.numbers_used += 1;
        self.agenda.numbers_used
    }

    async fn add(&mut self, book: &mut Book, row: &Row) -> Result<()> {
        let mut near = Vec::from_iter(row.session(book, row.time.saturating_add(self.gap)).await?);
        if near.iter().any(|it| it.first > row.time) {
            near.extend(row.session(book, row.time).await?);
        }
        near.retain(|it| it.last >= row.time.saturating_sub(self.gap));
        near.sort_by_key(Session::length);
        let number = near.last().map_or_else(|| self.new_number(), |it| it.number);
        let mut session = Session { number, first: row.time, last: row.time };
        for old in near {
            (session.first, session.last) =
                (session.first.min(old.first), session.last.max(old.last));
            book.delete(&place(BY_START, &row.key, old.first));
            if old.number != number {
                self.agenda.tasks.push_front(old.renumbering(&row.key, old.number, number));
            }
        }
        session.store(book, &row.key);
        let ((key, value), (backwards, mark)) = (row.entry(FORWARDS), row.entry(BACKWARDS));
        book.put(&key, &value);
        book.put(&backwards, &mark);
        book.pass_on(&[&key], None, Some(&with_number(&value, number)));
        Ok(())
    }

    async fn remove(&mut self, book: &mut Book, row: &Row, session: Session) -> Result<()> {
        let (key, value) = row.entry(FORWARDS);
        book.delete(&key);
        book.delete(&row.entry(BACKWARDS).0);
        book.delete(&place(BY_START, &row.key, session.first));
        book.pass_on(&[&key], Some(&with_number(&value, session.number)), None);
        let before = row
            .neighbour(book, BACKWARDS, session.first)
            .await?
            .map(|last| Session { last, ..session });
        let after = row
            .neighbour(book, FORWARDS, session.last)
            .await?
            .map(|first| Session { first, ..session });
        match (before, after) {
            (Some(before), Some(after)) if after.first.abs_diff(before.last) > self.gap as u64 => {
                let (shorter, longer) = if before.length() < after.length() {
                    (before, after)
                } else {
                    (after, before)
                };
                let number = self.new_number();
                self.agenda.tasks.push_front(shorter.renumbering(&row.key, session.number, number));
                [Session { number, ..shorter }, longer]
                    .iter()
                    .for_each(|it| it.store(book, &row.key));
            }
            (Some(_), Some(_)) => session.store(book, &row.key),
            (one, other) => one.or(other).iter().for_each(|it| it.store(book, &row.key)),
        }
        Ok(())
    }
}

#[async_trait]
impl Operator for Sessions {
    async fn take(&mut self, _: &mut Book, Deltas { rows, tags }: Deltas, _: bool) -> Result<()> {
        let (keys, rest) = rows.columns().split_at(self.keys);
        let (keys, columns) = (Columns::of_keys(keys)?, Columns::of(&rest[1..])?);
        let times: Vec<_> = rest[0].as_primitive::<Int64Type>().iter().collect();
        let row = |row: usize| {
            let key = Some(keys.cells(row)).filter(|it| self.share.has(it))?;
            // Rows with no time are one session, before all others.
            Some(Row {
                key,
                time: times[row].unwrap_or(i64::MIN),
                id: tags[row].id.clone(),
                cells: columns.cells(row),
            })
        };
        for (old, new) in revisions(&tags) {
            match (old.and_then(row), new.and_then(row)) {
                (Some(old), Some(new)) if (&old.key, old.time) == (&new.key, new.time) => {
                    self.agenda.tasks.push_back(Task::Swap(old, new.cells))
                }
                // The new row first, since it may close the gap that the old one leaves.
                (old, new) => self
                    .agenda
                    .tasks
                    .extend(new.map(Task::Add).into_iter().chain(old.map(Task::Remove))),
            }
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        !self.agenda.tasks.is_empty()
    }

    async fn work(&mut self, book: &mut Book) -> Result<()> {
        match self.agenda.tasks.pop_front() {
            None => {}
            Some(Task::Add(row)) => self.add(book, &row).await?,
            Some(Task::Remove(row)) => {
                if let Some(session) = row.session(book, row.time).await? {
                    self.remove(book, &row, session).await?;
                }
            }
            Some(Task::Swap(old, cells)) => {
                let number = old.session(book, old.time).await?.map_or(0, |it| it.number);
                let ((key, before), (_, after)) =
                    (old.entry(FORWARDS), Row { cells, ..old }.entry(FORWARDS));
                book.put(&key, &after);
                book.pass_on(
                    &[&key],
                    Some(&with_number(&before, number)),
                    Some(&with_number(&after, number)),
                );
            }
            Some(Task::Renumber { from, to, numbers }) => {
                let (page, next) = book.leaf(&from, &to, PAGE).await?;
                for (key, value) in &page {
                    let [old, new] = numbers.map(|it| with_number(value, it));
                    book.pass_on(&[key], Some(&old), Some(&new));
                }
                if let Some(from) = next {
                    self.agenda.tasks.push_front(Task::Renumber { from, to, numbers });
                }
            }
        }
        Ok(())
    }

    async fn close(&mut self, book: &mut Book) -> Result<()> {
        book.header.set_agenda(&self.agenda.numbers_used, &self.agenda.tasks)
    }
}
