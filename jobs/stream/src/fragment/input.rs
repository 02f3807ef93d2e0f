//! One book that a fragment reads, and the rule by which it waits for a source that is missing.

use std::{
    collections::VecDeque,
    task::{Context, Poll},
    time::Duration,
};

use dunlin_gossip::seam::Timestamp;
use dunlin_placement::Error as Cause;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    book::{Bookmark, Event, Follower, Position, Record, Standing},
};

struct Waiting {
    record: Record,
    came: Instant,
}

pub struct Input {
    pub bookmark: Bookmark,
    /// Where its book ended when the fragment began, and whether that had all of its own input.
    goal: u64,
    is_whole: bool,
    /// How long it holds back what a source has yet to answer, and how many bytes of that.
    patience: Duration,
    room: usize,
    waiting: VecDeque<Waiting>,
    /// Of the first record's events.
    taken_bytes: usize,
    waiting_bytes: usize,
    /// Where the last settled record that has come ends.
    settled: u64,
    records: mpsc::Receiver<Result<Vec<Record>>>,
    _reading: AbortOnDropHandle<()>,
}

impl Input {
    pub fn new(
        mut follower: Follower,
        bookmark: Bookmark,
        (goal, is_whole): (u64, bool),
        patience: Duration,
        room: usize,
    ) -> Self {
        let (sender, records) = mpsc::channel(1);
        // A task, so that calls are not left to time out while the fragment computes.
        let reading = tokio::spawn(async move {
            while let Ok(place) = sender.reserve().await {
                place.send(follower.next().await);
            }
        });
        let (waiting, _reading) = (VecDeque::new(), AbortOnDropHandle::new(reading));
        Self {
            bookmark,
            goal,
            is_whole,
            patience,
            room,
            waiting,
            taken_bytes: 0,
            waiting_bytes: 0,
            settled: 0,
            records,
            _reading,
        }
    }

    /// Ready if records have come.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Result<()>> {
        if self.waiting_bytes >= self.room {
            return Poll::Pending;
        }
        let records = std::task::ready!(self.records.poll_recv(context)).ok_or(Cause::NotFound)?;
        for record in records? {
            self.waiting_bytes += (record.end - record.offset) as usize;
            self.settled = if record.header.standing == Standing::Awaiting {
                self.settled
            } else {
                record.end
            };
            self.waiting.push_back(Waiting { record, came: Instant::now() });
        }
        Poll::Ready(Ok(()))
    }

    /// When its next record may be read.
    pub fn due(&self) -> Option<Instant> {
        let Waiting { record, came } = self.waiting.front()?;
        let is_held = record.end > self.settled
            && !self.bookmark.is_tentative
            && self.waiting_bytes < self.room;
        Some(if is_held { *came + self.patience } else { *came })
    }

    /// Hands `each` up to `most` events of the next record, and returns when that was pushed.
    pub fn take<T>(
        &mut self,
        most: usize,
        each: impl FnOnce(&bytes::Bytes, &[Event], Position) -> T,
    ) -> Option<(T, Timestamp)> {
        let (record, mut events) = (&self.waiting.front()?.record, Vec::new());
        let (mut rest, cursor) = (&record.events[self.taken_bytes..], &mut self.bookmark.cursor);
        // After a restart, the bookmark may be in the middle of it.
        let seen = if self.taken_bytes == 0 {
            cursor.position.0.saturating_sub(record.start().0)
        } else {
            0
        };
        events.extend(std::iter::from_fn(|| Event::take(&mut rest)).skip(seen as usize).take(most));
        (cursor.position.0, self.taken_bytes) =
            (cursor.position.0 + events.len() as u64, record.events.len() - rest.len());
        let taken = (each(&record.events, &events, self.bookmark.began), record.header.pushed);
        self.bookmark.is_tentative |=
            record.header.standing == Standing::Tentative || record.end > self.settled;
        if rest.is_empty() {
            self.bookmark.is_tentative &= record.header.standing != Standing::Settled;
            (self.bookmark.cursor, self.is_whole) = (record.after(), record.header.has_caught_up);
            (self.waiting_bytes, self.taken_bytes) =
                (self.waiting_bytes - (record.end - record.offset) as usize, 0);
            self.waiting.pop_front();
        }
        Some(taken)
    }

    pub fn oldest(&self) -> Option<Timestamp> {
        self.waiting.iter().map(|it| &it.record.header).find(|it| it.events > 0).map(|it| it.pushed)
    }

    pub fn is_at_its_goal(&self) -> bool {
        self.bookmark.cursor.offset >= self.goal
    }

    pub fn has_caught_up(&self) -> bool {
        self.is_at_its_goal() && self.is_whole
    }
}
