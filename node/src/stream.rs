//! Pushing events into a stream.

use std::sync::Arc;

use dunlin_placement::Error as Cause;
use dunlin_query::{self as query, Reach, stream::EventKind};
use serde::Serialize;

use crate::{Error, ErrorKind, Peer, Result};

/// A stream, a continuous query or a mutable dataframe, as a series of events. From [`Peer::stream`].
///
/// An event is any type whose fields have the columns' names. Times and decimals may be strings.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let peer = dunlin::Peer::builder().dir(folder.path()).init().start().await?;
/// use serde_json::{Value, json};
///
/// peer.run("CREATE STREAM sales (n BIGINT, amount BIGINT) TIME n KEY n;
///           CREATE QUERY sums AS SELECT n % 2 AS odd, SUM(amount) AS total FROM sales GROUP BY 1").await?;
/// let mut sums = peer.stream("sums").watch(Default::default()).await?;
///
/// peer.stream("sales").push([json!({ "n": 1, "amount": 900 })]).await?;
/// assert_eq!(sums.next().await?.row::<Value>()?["total"], 900);
/// peer.stream("sales").replace([json!({ "n": 1, "amount": 9 })]).await?;
/// let correction = sums.next().await?;
/// assert_eq!(correction.kind, dunlin::EventKind::Replace);
/// assert_eq!(correction.row::<Value>()?["total"], 9);
/// # peer.stop().await;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Stream {
    pub(crate) peer: Peer,
    pub(crate) name: String,
}

/// Who a [`Pusher`] is.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct PushOptions {
    source: Option<String>,
    id: Option<String>,
    is_edge: bool,
}

/// What has become of some events.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Pushed {
    /// They are fsynced on three nodes.
    pub stored: u64,
    /// They had been stored before.
    pub repeats: u64,
    /// Revisions of ids that the stream does not have, events that have expired, and inserts under an
    /// id that has another row.
    pub refused: u64,
    /// The first of those, each with its line and its cause.
    pub warnings: Vec<String>,
    /// That an [edge proxy](PushOptions::edge) has left out, since no query needs them.
    pub filtered: u64,
    /// That it has left out though a query would have used them.
    pub sampled: u64,
    /// The stream's position after them.
    pub position: u64,
}

/// Events that have been read and checked. From [`Pusher::parse`].
pub struct Batch {
    events: dunlin_stream::Events,
    stream: query::stream::ObjectId,
    has_more: bool,
}

/// Sends batches one after another. Tasks that push at once each need their own.
pub struct Pusher {
    inner: dunlin_stream::Pusher,
    parser: Parser,
}

/// Makes batches for a stream on any thread. From [`Pusher::parser`].
#[derive(Clone)]
pub struct Parser {
    table: Arc<query::Table>,
    stream: Stream,
}

impl Peer {
    /// The stream of that name. Whether there is one shows when it is used.
    pub fn stream(&self, name: impl Into<String>) -> Stream {
        Stream { peer: self.clone(), name: name.into() }
    }
}

impl PushOptions {
    /// The events count towards the progress of this source.
    pub fn source(self, source: impl Into<String>) -> Self {
        Self { source: Some(source.into()), ..self }
    }

    /// Pushers with the same id and source are taken to send the same events, in the same order, and
    /// each lands once. So it names a series of events, such as one file's, and not a program: a new
    /// pusher must begin with the series' first event. The stream remembers an id for `id_retention`.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Makes the pusher a proxy, which sends only the events and columns that the stream's queries
    /// need. The rest is never stored, so the stream must have been made `WITH (edge = true)`.
    pub fn edge(self) -> Self {
        Self { is_edge: true, ..self }
    }
}

impl Pushed {
    fn of(pushed: &dunlin_stream::Pushed, noun: &str) -> Self {
        let &dunlin_stream::Pushed {
            stored, repeats, refused, filtered, sampled, position, ..
        } = pushed;
        Self {
            stored,
            repeats,
            refused,
            filtered,
            sampled,
            warnings: pushed.warnings(noun),
            position: position.0,
        }
    }
}

impl Batch {
    /// Says that its source has more events waiting, so that results stay tentative until those have come.
    #[must_use]
    pub fn with_more_to_come(self, has_more: bool) -> Self {
        Self { has_more, ..self }
    }
}

impl Stream {
    pub(crate) fn about<T>(&self, verb: &str, outcome: Result<T, query::Error>) -> Result<T> {
        let name = &self.name;
        outcome.map_err(|error| match error {
            query::Error::Swarm(Cause::NotFound) => {
                Error::new(ErrorKind::NotFound, format!("cannot {verb} `{name}`: there is no such stream, or it has been dropped"))
            }
            query::Error::Swarm(cause @ Cause::Unknown(_)) => Error::new(
                ErrorKind::Unknown,
                format!("cannot {verb} `{name}`: {cause}\n  it may have taken effect, or may yet; a push with an id is safe to retry"),
            ),
            query::Error::Swarm(cause) => Error::of(cause, format_args!("{verb} `{name}`")),
            other => Error::new(ErrorKind::Invalid, format!("cannot {verb} `{name}`: {other}")),
        })
    }

    pub(crate) async fn table(&self, reach: Reach) -> Result<Arc<query::Table>, query::Error> {
        self.peer.tables.table(&self.name, &self.peer.grant, reach).await
    }

    /// For many pushes, or for any with a source or an id.
    pub async fn pusher(&self, PushOptions { source, id, is_edge }: PushOptions) -> Result<Pusher> {
        self.peer.check_running()?;
        let table = self.table(Reach::Write).await;
        let inner = table.and_then(|it| {
            dunlin_stream::Pusher::new(self.peer.store.clone(), it, source, id.as_deref())
        });
        let inner = match inner {
            Ok(pusher) if is_edge => pusher.at_the_edge().await,
            other => other,
        };
        let inner = self.about("push to", inner)?;
        Ok(Pusher { parser: Parser { table: inner.table.clone(), stream: self.clone() }, inner })
    }

    async fn send(
        &self,
        kind: EventKind,
        events: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<Pushed> {
        let (text, mut pusher) = (lines_of(events)?, self.pusher(PushOptions::default()).await?);
        pusher.push(&pusher.parser.parse_as(kind, &text, 1)?).await
    }

    /// Inserts events, unless their `_kind` says otherwise. If one is malformed, none is stored.
    pub async fn push(&self, events: impl IntoIterator<Item = impl Serialize>) -> Result<Pushed> {
        self.send(EventKind::Insert, events).await
    }

    /// Each takes the place of the event that has its id.
    pub async fn replace(
        &self,
        events: impl IntoIterator<Item = impl Serialize>,
    ) -> Result<Pushed> {
        self.send(EventKind::Replace, events).await
    }

    /// Each needs only its key's columns, or with no key its `_id`.
    pub async fn delete(&self, events: impl IntoIterator<Item = impl Serialize>) -> Result<Pushed> {
        self.send(EventKind::Delete, events).await
    }
}

fn lines_of(events: impl IntoIterator<Item = impl Serialize>) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    for event in events {
        serde_json::to_writer(&mut text, &event).map_err(|error| {
            Error::new(ErrorKind::Invalid, format!("an event is not JSON: {error}"))
        })?;
        text.push(b'\n');
    }
    Ok(text)
}

impl Parser {
    fn parse_as(&self, kind: EventKind, lines: &[u8], first_line: u64) -> Result<Batch> {
        let (table, has_more) = (&self.table, false);
        let events = dunlin_stream::Events::of_json(table, kind, lines, first_line);
        Ok(Batch { events: self.stream.about("push to", events)?, stream: table.id, has_more })
    }

    /// Reads JSON lines, which count from `first_line`. It fails on the first that is no event.
    pub fn parse(&self, lines: impl AsRef<[u8]>, first_line: u64) -> Result<Batch> {
        self.parse_as(EventKind::Insert, lines.as_ref(), first_line)
    }
}

impl Pusher {
    /// For parsing while this pushes.
    pub fn parser(&self) -> Parser {
        self.parser.clone()
    }

    /// As [`Parser::parse`].
    pub fn parse(&self, lines: impl AsRef<[u8]>, first_line: u64) -> Result<Batch> {
        self.parser.parse(lines, first_line)
    }

    /// Like [`Pusher::parse`], of a program's own types.
    pub fn batch(&self, events: impl IntoIterator<Item = impl Serialize>) -> Result<Batch> {
        self.parse(lines_of(events)?, 1)
    }

    /// If this fails or is cancelled, push the same batch again: what has landed of it does not land
    /// twice. Pushing another gives it up, whatever has landed. An empty batch says that the source is
    /// there, and has nothing to send.
    pub async fn push(&mut self, batch: &Batch) -> Result<Pushed> {
        if batch.stream != self.inner.table.id {
            return Err(Error::new(ErrorKind::Invalid, "the batch was made for another stream"));
        }
        self.parser.stream.peer.check_running()?;
        let pushed = self.inner.push(&batch.events, batch.has_more).await;
        Ok(Pushed::of(&self.parser.stream.about("push to", pushed)?, "line"))
    }
}

impl std::fmt::Debug for Pusher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pusher").field("stream", &self.parser.stream.name).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Batch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Batch").field("events", &self.events.len()).finish_non_exhaustive()
    }
}
