//! One book that a fragment reads, and the rule by which it waits for a source that is missing.

use std::{
    collections::VecDeque,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::seam::Timestamp;
use dunlin_placement::Error as Cause;
use tokio::{sync::mpsc, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Result,
    book::{Bookmark, Event, Follower, Record, Standing},
};

struct Waiting {
    record: Record,
    came: Instant,
}

/// Some events of one record.
pub struct Slice {
    pub events: Bytes,
    pub count: usize,
    /// Of the record.
    pub offset: u64,
    pub pushed: Timestamp,
}

/// With [`Follower::was_level`].
type Arrival = (Vec<Record>, Option<Instant>);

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
    records: mpsc::Receiver<Result<Arrival>>,
    /// One moment by this node's clock and by the writer's, so that ages do not rest on their agreeing.
    moment: Option<(Instant, Timestamp)>,
    /// Until then it has held records back, which is no lateness.
    held_until: Option<Instant>,
    pub read_bytes: u64,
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
                place.send(follower.next().await.map(|it| (it, follower.was_level())));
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
            moment: None,
            held_until: None,
            read_bytes: 0,
            _reading,
        }
    }

    /// Ready if records have come.
    pub fn poll(&mut self, context: &mut Context) -> Poll<Result<()>> {
        if self.waiting_bytes >= self.room {
            return Poll::Pending;
        }
        let records = std::task::ready!(self.records.poll_recv(context)).ok_or(Cause::NotFound)?;
        let ((records, was_level), now) = (records?, Instant::now());
        self.note_holding();
        if let Some(last) = records.last().filter(|_| was_level.is_some() || self.moment.is_none())
        {
            self.moment = Some((was_level.unwrap_or(now), last.header.time));
        }
        for record in records {
            self.read_bytes += record.end - record.offset;
            self.waiting_bytes += (record.end - record.offset) as usize;
            self.settled = if record.header.standing == Standing::Awaiting {
                self.settled
            } else {
                record.end
            };
            self.waiting.push_back(Waiting { record, came: now });
        }
        Poll::Ready(Ok(()))
    }

    /// Until when its next record is held back, if it is.
    fn hold(&self) -> Option<Instant> {
        let Waiting { record, came } = self.waiting.front()?;
        let is_held = record.end > self.settled
            && !self.bookmark.is_tentative
            && self.waiting_bytes < self.room;
        is_held.then(|| *came + self.patience)
    }

    fn note_holding(&mut self) {
        self.held_until = self.hold().map(|it| it.min(Instant::now())).or(self.held_until);
    }

    /// When its next record may be read.
    pub fn due(&self) -> Option<Instant> {
        self.hold().or(self.waiting.front().map(|it| it.came))
    }

    /// Since when its next record has waited for the fragment, read or unread.
    pub fn waiting_since(&self) -> Option<Instant> {
        let (Waiting { record, came }, (here, there)) = (self.waiting.front()?, self.moment?);
        let written = (here + there.until(record.header.time))
            .checked_sub(record.header.time.until(there))
            .map_or(*came, |it| it.min(*came));
        self.hold().or(self.held_until).max(Some(written))
    }

    /// Up to `most` events of the next record.
    pub fn take(&mut self, most: usize) -> Option<Slice> {
        self.note_holding();
        let record = &self.waiting.front()?.record;
        let (mut rest, cursor) = (&record.events[self.taken_bytes..], &mut self.bookmark.cursor);
        if self.taken_bytes == 0 {
            // After a restart, the bookmark may be in the middle of it.
            (record.start().0..cursor.position.0).for_each(|_| _ = Event::take(&mut rest));
        }
        let start = record.events.len() - rest.len();
        let count = std::iter::from_fn(|| Event::take(&mut rest)).take(most).count();
        (cursor.position.0, self.taken_bytes) =
            (cursor.position.0 + count as u64, record.events.len() - rest.len());
        let events = record.events.slice(start..self.taken_bytes);
        let taken = Slice { events, count, offset: record.offset, pushed: record.header.pushed };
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
