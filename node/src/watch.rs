//! Following a stream's events.

use std::{collections::VecDeque, str::FromStr};

use dunlin_query::Reach;
use dunlin_stream::{self as stream, Corrections, Position, Watcher};
use serde::de::DeserializeOwned;

use crate::{Error, ErrorKind, Result, Stream};

/// Where a [`Watch`] begins. As text it is `start`, `now` or a position.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Since {
    /// With the oldest event that is kept. The events from there on add up to all the rows.
    #[default]
    Start,
    /// With the next event.
    Now,
    /// With the event after this position, which an earlier watch has reached.
    Position(u64),
}

/// How to watch.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct WatchOptions {
    since: Since,
    corrections: Corrections,
}

/// What an [`Event`] does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// Its id had no row.
    Insert,
    /// Its row takes the place of the one that its id had.
    Replace,
    /// Its id has no row any more.
    Delete,
    /// It takes back every event after that position. See [`WatchOptions::undo`].
    Undo(u64),
}

/// One change of a stream's rows.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it does.
    pub kind: EventKind,
    /// It rises from event to event, and is the same for every watcher.
    pub position: u64,
    /// Whether a source was missing. A later event says how the row has turned out.
    pub is_tentative: bool,
    /// One object: the row's columns, with `_kind`, `_id`, `_tentative` and `_position`.
    pub json: String,
}

/// The events of a stream, each once and in order, whichever nodes die. From [`Stream::watch`].
pub struct Watch {
    watcher: Watcher,
    stream: Stream,
    unread: VecDeque<stream::Event>,
}

impl FromStr for Since {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = |_| Error::new(ErrorKind::Invalid, "expected start, now or a position");
        match text.trim().to_lowercase().as_str() {
            "start" => Ok(Self::Start),
            "now" => Ok(Self::Now),
            number => number.parse().map(Self::Position).map_err(wrong),
        }
    }
}

impl WatchOptions {
    /// By default it begins at the start.
    pub fn since(self, since: Since) -> Self {
        Self { since, ..self }
    }

    /// Tentative events are then taken back by one [`EventKind::Undo`], and the right ones follow. By
    /// default each row that they have touched is replaced by its stable self.
    pub fn undo(self) -> Self {
        Self { corrections: Corrections::Undo, ..self }
    }
}

impl Stream {
    /// The first watch of a mutable dataframe has the swarm begin to record its changes, with its
    /// rows as they are then for inserts.
    pub async fn watch(&self, WatchOptions { since, corrections }: WatchOptions) -> Result<Watch> {
        self.peer.check_running()?;
        let start = match since {
            Since::Start => stream::Start::Beginning,
            Since::Now => stream::Start::Now,
            Since::Position(position) => stream::Start::After(Position(position)),
        };
        let opening = async {
            Watcher::open(&self.peer.tables, self.table(Reach::Read).await?, start, corrections)
                .await
        };
        Ok(Watch {
            watcher: self.about("watch", Box::pin(opening).await)?,
            stream: self.clone(),
            unread: VecDeque::new(),
        })
    }
}

impl Event {
    fn of(stream::Event { kind, position, is_tentative, back_to, json }: stream::Event) -> Self {
        let kind = match (back_to, kind) {
            (Some(to), _) => EventKind::Undo(to.0),
            (_, "insert") => EventKind::Insert,
            (_, "replace") => EventKind::Replace,
            _ => EventKind::Delete,
        };
        Self { kind, position: position.0, is_tentative, json }
    }

    /// Its row, as any type whose fields have the names of columns, or are `_id`.
    pub fn row<T: DeserializeOwned>(&self) -> Result<T> {
        let misfit = |error| {
            Error::new(
                ErrorKind::Invalid,
                format!("the event at position {} does not fit: {error}", self.position),
            )
        };
        serde_json::from_str(&self.json).map_err(misfit)
    }
}

impl Watch {
    /// Waits for the next event. It outwaits a swarm that does not answer for up to a minute, and loses
    /// nothing if it is cancelled or fails.
    pub async fn next(&mut self) -> Result<Event> {
        loop {
            match self.unread.pop_front() {
                Some(event) => return Ok(Event::of(event)),
                None => {
                    let events = self.stream.peer.while_running(self.watcher.next()).await?;
                    self.unread = self.stream.about("watch", events)?.into();
                }
            }
        }
    }

    /// Like [`Watch::next`], with all that have come.
    pub async fn next_batch(&mut self) -> Result<Vec<Event>> {
        let first = self.next().await?;
        Ok([first].into_iter().chain(self.unread.drain(..).map(Event::of)).collect())
    }

    /// For [`Since::Position`]: it has returned all that lies up to here.
    pub fn position(&self) -> u64 {
        self.unread.front().map_or(self.watcher.position().0, |next| next.position.0 - 1)
    }
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Watch").field("stream", &self.stream.name).finish_non_exhaustive()
    }
}
