//! Letting go of a table's old events.
//!
//! The rows that old records have written and that still stand are written again, so that what is
//! left of the log always adds up to the table. That is worth it only when most of the log is dead.

use std::time::Duration;

use dunlin_query::{Catalog, Table, stream::ObjectId};
use tokio::time::Instant;

use crate::{
    Result,
    book::{Book, Bookmark, READ_BYTES, Record, Standing, record_key},
    ends::fragment_end,
    plan::{Origin, Plan},
    row,
};

/// The log keeps so many events for each row, however old they are.
const EVENTS_PER_ROW: u64 = 3;
/// As many records, of which some have no events, and these besides.
const SPARE_RECORDS: u64 = 1000;
const LOOK_EVERY: Duration = Duration::from_secs(5);
const MAX_WAIT: Duration = Duration::from_secs(600);

pub struct History {
    due: Instant,
    trimmed: Instant,
}

impl Default for History {
    fn default() -> Self {
        Self { due: Instant::now(), trimmed: Instant::now() }
    }
}

impl History {
    /// Does a bounded part of the work, and returns whether more is due. The book has nothing to commit
    /// before, or after.
    pub async fn tend(
        &mut self,
        book: &mut Book,
        catalog: &Catalog,
        table: &Table,
        keep: Duration,
    ) -> Result<bool> {
        if Instant::now() >= self.due {
            self.due = Instant::now() + shorten(book, keep).await?.min(MAX_WAIT);
            book.commit().await?;
        }
        let start = book.committed.history.offset;
        if book.spare(start) > 0 && self.trimmed.elapsed() > LOOK_EVERY {
            self.trimmed = Instant::now();
            // A query that is made after this listing begins at `start` or later.
            let mut needed = start;
            for reader in catalog.readers_of(table, false).await? {
                needed = needed.min(needed_offset(catalog, &reader, table.id).await?);
            }
            book.trim(needed).await?;
        }
        Ok(Instant::now() >= self.due)
    }
}

/// The offset from which the query `reader` needs the book of the table `input`.
async fn needed_offset(catalog: &Catalog, reader: &Table, input: ObjectId) -> Result<u64> {
    let Some(query) = reader.query() else { return Ok(u64::MAX) };
    let (plan, mut needed) = (Plan::of(query)?, u64::MAX);
    for fragment in Vec::from_iter(plan.fragments(query.edition)) {
        let is_it = |origin: &Origin| matches!(origin, Origin::Table { id, .. } if *id == input);
        let numbers = plan.inputs(fragment.stage).enumerate().filter(|(_, it)| is_it(it.1));
        for number in Vec::from_iter(numbers.map(|(number, _)| number)) {
            let (_, header) = fragment_end(catalog.store.files(), reader, &plan, fragment).await?;
            needed = needed.min(header.inputs.get(number).map_or(0, Bookmark::needed_offset));
        }
    }
    Ok(needed)
}

/// Returns how soon there may be more to do.
async fn shorten(book: &mut Book, keep: Duration) -> Result<Duration> {
    let (header, store) = (&book.header, book.store().clone());
    let is_mostly_dead = header.position.0 - header.history.position.0
        > EVENTS_PER_ROW * header.rows
        || header.records - header.forgotten_records > EVENTS_PER_ROW * header.rows + SPARE_RECORDS;
    if !is_mostly_dead || header.standing == Standing::Tentative || header.is_busy {
        return Ok(LOOK_EVERY);
    }
    let Some(file) = store.files().snapshot(&book.path).await? else { return Ok(LOOK_EVERY) };
    for record in Record::read(store.files(), &file, header.history.offset, READ_BYTES).await? {
        let wait = store.rpc().env.now().until(record.header.time.plus(keep));
        if !wait.is_zero() {
            return Ok(wait.max(LOOK_EVERY / 5));
        }
        for (position, event) in record.events() {
            if row::born(event.new) == position
                && book.get(event.id).await?.is_some_and(|it| it == event.new)
            {
                book.restate(event.id, event.new);
            }
        }
        if record.header.events > 0 {
            book.delete(&record_key(record.header.position));
        }
        (book.header.history, book.header.forgotten_records) =
            (record.after(), record.header.records);
    }
    Ok(Duration::ZERO)
}
