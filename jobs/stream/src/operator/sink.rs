//! The last stage, which writes a query's result.
//!
//! While an input is tentative it marks what it writes, and notes the ids. When all are settled again
//! it writes an undo, and then confirms each of those ids. A watcher is shown the one or the other.
//!
//! A new plan's rows are set aside until it has caught up. Then only the differences are written.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::stream::Edition;
use serde::{Deserialize, Serialize};

use super::{Deltas, Operator, PAGE};
use crate::{
    Result,
    book::{
        Book, Bookmark, Event, Header, Marks, Position, RECORD_BYTES, Standing, past, record_key,
        space,
    },
    row::{self, Columns, MAX_ROW_BYTES},
};

/// By a row's key, whether it was there before the tentative events.
const UNCONFIRMED: u8 = b't';
/// By edition and then a row's key, one byte and its cells.
const SET_ASIDE: u8 = b's';

/// Those that go through entries are with the key that they go on from.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
enum Phase {
    #[default]
    Live,
    CatchingUp,
    /// The rows that the new plan does not have.
    Deleting(Bytes),
    /// The rows that were set aside.
    Publishing(Bytes),
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    edition: Edition,
    phase: Phase,
    /// The last position before the tentative events, until those have been confirmed.
    stable: Option<Position>,
    confirming: Option<Bytes>,
}

pub struct Sink {
    state: State,
    layout: u8,
    /// By key. Only the last revision in a record is written.
    revised: BTreeMap<Vec<u8>, Option<Bytes>>,
    held_bytes: usize,
}

impl Sink {
    /// The plan whose inputs the header's bookmarks are in, and whether its rows are the result yet.
    pub fn edition(header: &Header) -> Result<(Edition, bool)> {
        header.decode_own::<State>().map(|it| (it.edition, it.phase == Phase::Live))
    }

    pub fn resume(book: &mut Book, edition: Edition, layout: u8) -> Result<Self> {
        let mut state: State = book.header.decode_own()?;
        if state.edition != edition {
            (state.edition, state.phase) = (edition, Phase::CatchingUp);
            (book.header.inputs, book.header.faults, book.header.has_caught_up) =
                Default::default();
        }
        Ok(Self { state, layout, revised: BTreeMap::new(), held_bytes: 0 })
    }

    fn aside(&self, key: &[u8]) -> Vec<u8> {
        [&[SET_ASIDE][..], &self.state.edition.0.to_be_bytes(), key].concat()
    }

    async fn set(&mut self, book: &mut Book, key: &[u8], cells: Option<&[u8]>) -> Result<()> {
        let (old, new) = (book.get(key).await?, cells.map(|it| (it, self.layout)));
        if old.as_deref().map(row::content) == new {
            return Ok(());
        } else if book.header.inputs.iter().any(Bookmark::lacks_events) {
            self.state.stable.get_or_insert(book.header.position);
        }
        let note = [&[UNCONFIRMED], key].concat();
        if self.state.stable.is_some() && book.get(&note).await?.is_none() {
            book.put(&note, &[old.is_some().into()]);
        }
        book.revise(
            self.state.stable.map_or(Marks::NONE, |_| Marks::TENTATIVE),
            key,
            old.as_deref(),
            new,
        );
        Ok(())
    }

    /// Returns where it goes on.
    async fn confirm(&mut self, book: &mut Book, from: &[u8]) -> Result<Option<Bytes>> {
        let (page, next) = book.leaf(from, &past(&[UNCONFIRMED]), PAGE).await?;
        for (note, was_there) in &page {
            if book.pending_bytes() > 2 * RECORD_BYTES {
                return Ok(Some(note.clone()));
            }
            let (id, marks) =
                (&note[1..], if was_there[0] == 1 { Marks::WAS_THERE } else { Marks::NONE });
            let row = book.get(id).await?.unwrap_or_default();
            book.announce(Event { marks: marks.and(Marks::CONFIRMS), id, old: &[], new: &row });
            book.delete(note);
        }
        Ok(next)
    }

    /// Returns the next phase.
    async fn change_over(&mut self, book: &mut Book) -> Result<Phase> {
        Ok(match self.state.phase.clone() {
            Phase::Deleting(from) => {
                let (page, next) = book.leaf(&from, &past(&[space::ROW]), PAGE).await?;
                for (key, _) in &page {
                    if book.get(&self.aside(key)).await?.is_none() {
                        self.set(book, key, None).await?;
                    }
                }
                next.map_or(Phase::Publishing(vec![SET_ASIDE].into()), Phase::Deleting)
            }
            Phase::Publishing(from) => {
                let ((page, next), own) =
                    (book.leaf(&from, &past(&[SET_ASIDE]), PAGE).await?, self.aside(&[]));
                for (key, value) in &page {
                    // The others are of a plan that was replaced before it had caught up.
                    if let Some(key) = key.strip_prefix(&own[..]) {
                        self.set(book, key, Some(&value[1..])).await?;
                    }
                    book.delete(key);
                }
                next.map_or(Phase::Live, Phase::Publishing)
            }
            other => other,
        })
    }
}

#[async_trait]
impl Operator for Sink {
    async fn take(
        &mut self,
        book: &mut Book,
        Deltas { rows, tags }: Deltas,
        _: bool,
    ) -> Result<()> {
        let columns = Columns::of(rows.columns())?;
        for (row, tag) in tags.iter().enumerate() {
            let cells = Some(columns.cells(row)).filter(|it| it.len() <= 16 * MAX_ROW_BYTES);
            if cells.is_none() {
                book.header.faults.note(tag.is_added, "a row of the result is over 16 MiB");
            }
            let cells = cells.filter(|_| tag.is_added);
            self.held_bytes += tag.id.len() + cells.as_ref().map_or(0, Bytes::len);
            self.revised.insert([&[space::ROW], &tag.id[..]].concat(), cells);
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        self.state.confirming.is_some()
            || matches!(self.state.phase, Phase::Deleting(_) | Phase::Publishing(_))
    }

    async fn work(&mut self, book: &mut Book) -> Result<()> {
        match self.state.confirming.take() {
            Some(from) => {
                self.state.confirming = self.confirm(book, &from).await?;
                self.state.stable.take_if(|_| self.state.confirming.is_none());
            }
            None => self.state.phase = self.change_over(book).await?,
        }
        Ok(())
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    async fn close(&mut self, book: &mut Book) -> Result<()> {
        for (key, cells) in std::mem::take(&mut self.revised) {
            match (&self.state.phase, cells) {
                (Phase::Live, cells) => self.set(book, &key, cells.as_deref()).await?,
                (_, Some(cells)) => book.put(&self.aside(&key), &[&[1], &cells[..]].concat()),
                (_, None) => book.delete(&self.aside(&key)),
            }
        }
        if self.state.phase == Phase::CatchingUp && book.header.has_caught_up {
            self.state.phase = Phase::Deleting(vec![space::ROW].into());
        }
        let is_settled =
            book.header.standing == Standing::Settled && self.state.phase == Phase::Live;
        if let Some(stable) = self.state.stable.filter(|_| is_settled && !self.is_busy()) {
            book.announce(Event {
                marks: Marks::UNDO,
                id: &record_key(stable),
                old: &[],
                new: &[],
            });
            self.state.confirming = Some(vec![UNCONFIRMED].into());
        }
        if self.state.stable.is_some() {
            book.header.standing = Standing::Tentative;
        }
        (book.header.own, self.held_bytes) = (codec::encode(&self.state), 0);
        Ok(())
    }
}
