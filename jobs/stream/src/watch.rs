//! Following a table's events from any position. A watcher reads the table's book, so it depends on
//! no one node, and its position is all that another needs to go on.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::{ArrayRef, BooleanArray, Int64Array, RecordBatch, StringArray, StructArray},
    compute::nullif,
    datatypes::SchemaRef,
};
use dunlin_gossip::Vigil;
use dunlin_placement::Error as Cause;
use dunlin_query::{
    Encoder, Error, Format, Table,
    stream::{Kind, cells},
};
use tokio::time::{Instant, sleep};

use crate::{
    Client, Result,
    book::{
        self, Cache, Cursor, Follower, Header, Marks, Position, Record, Shelf, garbled, past,
        record_key, space,
    },
    folder,
    row::{self, Decoder, Layouts},
};

/// It outwaits a swarm that does not answer for so long.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const ID_BYTES: usize = 12;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Beginning,
    Now,
    After(Position),
}

/// How tentative events are put right.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Corrections {
    /// Each row that they have touched is replaced by its stable self.
    #[default]
    Rows,
    /// One event takes them all back, and the right ones follow.
    Undo,
}

pub struct Event {
    pub kind: &'static str,
    pub position: Position,
    pub is_tentative: bool,
    /// Of an undo.
    pub back_to: Option<Position>,
    /// One object, with all of the above and the row.
    pub json: String,
}

pub struct Watcher {
    client: Client,
    table: Arc<Table>,
    decoder: Decoder,
    corrections: Corrections,
    follower: Follower,
    /// That have been read and not returned.
    records: Vec<Record>,
    position: Position,
    /// It has not been shown the rows that were written up to here.
    began: Position,
}

/// One event as a watcher is to see it.
struct Shown<'a> {
    kind: &'static str,
    position: Position,
    event: book::Event<'a>,
}

/// The book's file, once it has all that `table` had when it was read.
async fn current_book(
    client: &Client,
    table: &Table,
) -> Result<(dunlin_placement::Snapshot, Header)> {
    let (files, path) = (client.store().files(), folder::log(table)?);
    let (mut ear, mut deadline, mut size) = (client.bell.listen(&path), files.deadline(), 0);
    loop {
        let file = book::ensure(files, &path).await?;
        let header = Header::last(files, Some(&file)).await?;
        let is_current = header.has_caught_up
            && header.inputs.iter().all(|it| it.cursor.offset >= table.end().0);
        if is_current || matches!(table.kind(), Kind::Stream | Kind::Query) {
            return Ok((file, header));
        } else if std::mem::replace(&mut size, file.summary.size) < size {
            deadline = files.deadline();
        } else if Instant::now() > deadline {
            return Err(Cause::Unavailable("no node has begun to follow its changes".into()).into());
        }
        ear.wait_past(file.summary.version).await;
    }
}

impl Watcher {
    pub async fn open(
        client: &Client,
        table: Arc<Table>,
        start: Start,
        corrections: Corrections,
    ) -> Result<Self> {
        if matches!(table.kind(), Kind::Dataset | Kind::Immutable) {
            return Err(format!(
                "it is a {}, and only streams, queries and mutable dataframes have events",
                table.kind().name()
            )
            .into());
        }
        let (files, (file, header)) = (client.store().files(), current_book(client, &table).await?);
        let (first, last) = (header.history.position, header.position);
        let cursor = match start {
            Start::Beginning => header.history,
            Start::After(position) if position > last => {
                return Err(format!("it has no position {position}: its last is {last}").into());
            }
            Start::After(position) if position < first => {
                return Err(format!("its events up to position {first} are no longer kept; its rows are all there from the start").into());
            }
            Start::After(position) if position < last => {
                let is_wanted = |key: &[u8]| key.first() == Some(&space::RECORD);
                let layers = Shelf::of(files, &file)
                    .await?
                    .load(files, &file, &Cache::new(0), is_wanted)
                    .await?;
                let found = layers
                    .page(&record_key(Position(position.0 + 1)), &past(&[space::RECORD]), 1)
                    .await?;
                let offset = found
                    .first()
                    .and_then(|(_, offset)| offset.first_chunk())
                    .ok_or_else(garbled)?;
                Cursor { position, offset: u64::from_be_bytes(*offset) }
            }
            Start::Now | Start::After(_) => Cursor { position: last, offset: file.summary.size },
        };
        Ok(Self {
            decoder: Layouts::of(&table).decoder(table.schema.clone())?,
            follower: Follower::new(client, file.path.clone(), Some(file), cursor.offset),
            began: if start == Start::Beginning { first } else { Position(0) },
            client: client.clone(),
            records: Vec::new(),
            position: cursor.position,
            corrections,
            table,
        })
    }

    pub fn position(&self) -> Position {
        self.position
    }

    pub fn schema(&self) -> SchemaRef {
        self.table.schema.clone()
    }

    /// Waits for some. It may be cancelled, and then has lost none.
    pub async fn next(&mut self) -> Result<Vec<Event>> {
        let mut failing = None;
        loop {
            match self.try_next().await {
                Ok(events) if events.is_empty() => failing = None,
                Err(Error::Swarm(Cause::Unavailable(_)))
                    if !failing.get_or_insert_with(Vigil::begin).has_outlasted(PATIENCE) =>
                {
                    sleep(RETRY_AFTER).await
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_next(&mut self) -> Result<Vec<Event>> {
        if self.records.is_empty() {
            self.records = self.follower.next().await?;
        }
        let is_known =
            self.records.iter().flat_map(Record::events).all(|(_, it)| self.decoder.knows(it.new));
        // Nothing in a dataframe's rows says that it has got another column.
        if !is_known || self.table.kind() == Kind::Mutable {
            let table = self.client.catalog.find(&self.table.name).await?;
            self.table = table.filter(|it| it.id == self.table.id).ok_or(Cause::NotFound)?;
            self.decoder = Layouts::of(&self.table).decoder(self.table.schema.clone())?;
        }
        let unseen = self
            .records
            .iter()
            .flat_map(Record::events)
            .filter(|(position, _)| *position > self.position);
        let shown: Vec<_> = unseen
            .filter_map(|(position, event)| {
                Some(Shown { kind: self.kind(&event)?, position, event })
            })
            .collect();
        let mut events = Vec::new();
        let is_bare = |it: &Shown| it.event.new.is_empty() && it.event.old.is_empty();
        for alike in shown.chunk_by(|a, b| !is_bare(a) && !is_bare(b)) {
            events.extend(self.render(alike, is_bare(&alike[0]))?);
        }
        self.position =
            self.records.drain(..).map(|it| it.header.position).fold(self.position, Position::max);
        Ok(events)
    }

    fn kind(&self, event: &book::Event) -> Option<&'static str> {
        let undoes = self.corrections == Corrections::Undo;
        let had_row = match event.marks {
            marks if marks.has(Marks::UNDO) => return undoes.then_some("undo"),
            marks if marks.has(Marks::CONFIRMS) && undoes => marks.has(Marks::WAS_THERE),
            marks if marks.has(Marks::CONFIRMS) => !event.new.is_empty(),
            _ => row::born(event.old) > self.began,
        };
        match (had_row, !event.new.is_empty()) {
            (false, true) => Some("insert"),
            (true, true) => Some("replace"),
            (true, false) => Some("delete"),
            (false, false) => None,
        }
    }

    /// The key's value, or an object of its columns. A query's ids mean nothing to anyone else.
    fn ids(&self, shown: &[Shown], rows: &[ArrayRef]) -> Result<ArrayRef> {
        let (ids, key) = (shown.iter().map(|it| it.event.id), self.table.shape().map(|it| it.key));
        Ok(match key.as_deref() {
            Ok([]) => Arc::new(Int64Array::from_iter(ids.map(|id| cells::as_long(&id[1..])))),
            Ok([only]) => rows[*only].clone(),
            Ok(key) => {
                let column =
                    |it: &usize| (self.table.schema.fields()[*it].clone(), rows[*it].clone());
                Arc::new(StructArray::from(Vec::from_iter(key.iter().map(column))))
            }
            Err(_) => Arc::new(StringArray::from_iter_values(
                ids.map(|id| hex::encode(&blake3::hash(id).as_bytes()[..ID_BYTES])),
            )),
        })
    }

    /// A delete shows the row that it takes away, unless the events are `bare`.
    fn render(&self, shown: &[Shown], is_bare: bool) -> Result<Vec<Event>> {
        let rows = shown
            .iter()
            .filter(|_| !is_bare)
            .map(|it| if it.event.new.is_empty() { it.event.old } else { it.event.new });
        let rows = self.decoder.decode(&Vec::from_iter(rows))?;
        let is_undo = BooleanArray::from_iter(shown.iter().map(|it| Some(it.kind == "undo")));
        let is_tentative = |it: &Shown| it.event.marks.has(Marks::TENTATIVE);
        let own: [(_, ArrayRef); 4] = [
            ("_kind", Arc::new(StringArray::from_iter_values(shown.iter().map(|it| it.kind)))),
            ("_id", nullif(&self.ids(shown, rows.columns())?, &is_undo)?),
            (
                "_tentative",
                Arc::new(BooleanArray::from_iter(shown.iter().map(|it| Some(is_tentative(it))))),
            ),
            (
                "_position",
                Arc::new(Int64Array::from_iter_values(shown.iter().map(|it| it.position.0 as i64))),
            ),
        ];
        let names = self.table.schema.fields().iter().map(|it| it.name().as_str());
        let columns = names.zip(rows.columns().iter().cloned()).filter(|_| !is_bare);
        let all = RecordBatch::try_from_iter(own.into_iter().chain(columns))?;
        let text = Encoder::new(Format::Json, all.schema())?.write(&all)?;
        let event = |(line, shown): (&[u8], &Shown)| {
            let mut json = String::from_utf8_lossy(line).into_owned();
            let back_to = shown
                .event
                .id
                .last_chunk()
                .filter(|_| shown.kind == "undo")
                .map(|it| Position(u64::from_be_bytes(*it)));
            let extra = back_to.map(|to| format!(",\"_to\":{to}"));
            let extra = extra.or(shown
                .event
                .marks
                .has(Marks::EXPIRED)
                .then(|| ",\"_expired\":true".into()));
            json.insert_str(json.len() - 1, &extra.unwrap_or_default());
            Event {
                kind: shown.kind,
                position: shown.position,
                is_tentative: is_tentative(shown),
                back_to,
                json,
            }
        };
        Ok(text.split(|it| *it == b'\n').zip(shown).map(event).collect())
    }
}
