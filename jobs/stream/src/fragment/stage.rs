//! The life of a query's fragment: it reads, computes and commits, over and over. New events come
//! first, and those that it has shed get the time that is left.

use std::{sync::Arc, time::Duration};

use dunlin_query::{Table, stream::Query};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::{
    Liaison, Site,
    input::Input,
    part::{Part, TRIM_FROM_BYTES},
    throttle::Throttle,
};
use crate::{
    Result,
    book::Book,
    folder,
    history::History,
    plan::{FragmentId, Plan},
    scheduler::Seat,
};

/// Records come no oftener, so that a trickle of events does not cost as much as a flood.
const PACE: Duration = Duration::from_millis(10);
/// A record is written after so long, however much more there is to read. Where records are slow to
/// write it is later, up to the second, so that the fragment does not mostly wait for them.
const MAX_STEP: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));
const IDLE_STEP: Duration = Duration::from_secs(1);
/// The threads have other work than fragments.
const YIELD_EVERY: Duration = Duration::from_millis(4);

struct Runner<'a> {
    part: Part,
    query: &'a Query,
    seat: Seat,
    throttle: Throttle,
    liaison: &'a Mutex<Liaison>,
    /// What a record has lately taken to write.
    commit_time: Duration,
}

impl Runner<'_> {
    /// Tells how it is doing, and takes advice.
    fn confer(&mut self) {
        let mut liaison = self.liaison.lock();
        liaison.usage += self.part.usage();
        liaison.usage.spent += std::mem::take(&mut self.seat.spent);
        liaison.waiting_since = self.part.inputs().filter_map(Input::waiting_since).min();
        liaison.shed = self.part.shed();
        let priority = liaison.advice().and_then(|it| it.priority);
        self.seat.priority = priority.unwrap_or(self.query.priority);
        // A plan's first result is whole.
        if self.part.is_head() && self.part.book.header.has_caught_up {
            self.throttle.adjust(self.query, &mut liaison);
        }
        self.part.decisions().into_iter().for_each(|(topic, text)| liaison.decide(topic, text));
    }

    /// Returns whether there was anything to do.
    async fn slice(&mut self) -> Result<bool> {
        self.part.receive(Instant::now()).await?;
        self.confer();
        let Self { part, seat, throttle, .. } = self;
        if part.operator.is_busy() {
            seat.run(part.operator.work(&mut part.book)).await?;
        } else if let Some(lane) = part.due_lane() {
            seat.run(part.read(lane, throttle.kept)).await?;
        } else if part.shed() > 0 && throttle.may_mend() && seat.has_time_to_spare() {
            seat.run(part.mend()).await?;
            throttle.note_mending(seat.spent);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Does a record's worth of what there is to do. Returns whether there is more.
    async fn step(&mut self) -> Result<bool> {
        let (began, mut has_more) = (Instant::now(), true);
        let (mut yielded, lasts) = (began, (3 * self.commit_time).clamp(MAX_STEP.0, MAX_STEP.1));
        while has_more && !self.part.is_full() && began.elapsed() < lasts {
            has_more = self.slice().await?;
            if has_more && yielded.elapsed() > YIELD_EVERY {
                tokio::task::yield_now().await;
                yielded = Instant::now();
            }
        }
        self.seat.run(self.part.close()).await?;
        self.seat.leave();
        let (end, closed) = (self.part.book.end, Instant::now());
        self.part.book.commit().await?;
        if self.part.book.end > end {
            self.commit_time = (3 * self.commit_time + closed.elapsed()) / 4;
        }
        self.liaison.lock().usage.written_bytes += self.part.book.end - end;
        self.confer();
        Ok(has_more || self.part.operator.is_busy())
    }
}

pub async fn run(
    site: Site,
    table: Arc<Table>,
    fragment: FragmentId,
    liaison: Arc<Mutex<Liaison>>,
) -> Result<()> {
    let Some(query) = table.query().filter(|it| it.edition == fragment.edition) else {
        return Ok(());
    };
    let (catalog, is_sink) = (&site.client.catalog, Plan::of(query)?.is_sink(fragment));
    let book = Book::open(
        &site.library,
        if is_sink { folder::log(&table)? } else { folder::book(&table, fragment)? },
    )
    .await?;
    // Whoever alters the query fences its sink afterwards, so it is either seen here or stops the next record.
    if is_sink
        && catalog
            .find(&table.name)
            .await?
            .is_none_or(|now| now.file.labelled != table.file.labelled)
    {
        return Ok(());
    } else if query.is_paused {
        liaison.lock().is_working = true;
        drop(book);
        return std::future::pending().await;
    }
    let mut runner = Runner {
        part: Part::resume(&site, &table, query, fragment, book).await?,
        query,
        seat: site.scheduler.seat(query.priority),
        throttle: Throttle::default(),
        liaison: &liaison,
        commit_time: Duration::ZERO,
    };
    let mut history = History::default();
    loop {
        let book = &runner.part.book;
        let (began, version, bookmarks) =
            (Instant::now(), book.version, book.committed.inputs.clone());
        let (has_more, part) = (runner.step().await?, &mut runner.part);
        let trim_to = {
            let (mut liaison, committed) = (liaison.lock(), &part.book.committed);
            liaison.read_to = committed.inputs.iter().map(|it| it.cursor.offset).collect();
            liaison.is_working |=
                committed.inputs != bookmarks || part.inputs().all(Input::is_at_its_goal);
            liaison.behind_since = part.inputs().filter_map(Input::oldest).min();
            liaison.events = committed.position.0;
            liaison.trim_to
        };
        if is_sink {
            history.tend(&mut part.book, catalog, &table, query.history).await?;
        } else if part.book.spare(trim_to) >= TRIM_FROM_BYTES {
            part.book.trim(trim_to).await?;
        }
        if !has_more {
            if part.book.version != version {
                sleep_until(began + PACE).await;
            }
            let rest = if part.shed() > 0 { 2 * PACE } else { IDLE_STEP };
            part.receive(Instant::now() + rest).await?;
        }
    }
}
