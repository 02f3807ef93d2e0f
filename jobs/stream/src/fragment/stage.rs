//! One part of one stage of a query: it reads, computes and commits, over and over.

use std::{future::poll_fn, sync::Arc, task::Poll, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use dunlin_query::{
    Table,
    stream::{Evaluator, Query, decode_schema},
};
use futures::{FutureExt, future::try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Liaison, Site, input::Input};
use crate::{
    Result,
    book::{
        self, Book, Bookmark, Event, Faults, Follower, Header, Marks, Position, RECORD_BYTES,
        Standing,
    },
    folder,
    history::History,
    operator::{self, Deltas, Operator, Share, Steps, Tag},
    plan::{self, FragmentId, Origin, Plan},
    row::{self, Decoder, Layouts},
};

/// Records come no oftener, so that a trickle of events does not cost as much as a flood.
const PACE: Duration = Duration::from_millis(10);
/// A record is written after so long, however much more there is to read.
const MAX_STEP: Duration = Duration::from_millis(100);
const IDLE_STEP: Duration = Duration::from_secs(1);
/// For what all its inputs have read ahead, or hold back.
const INPUT_BYTES: usize = 4 << 20;
const TRIM_FROM_BYTES: u64 = 256 << 10;
/// The rest of `max_delay` is for the stages after the first.
const PATIENCE: f32 = 0.6;

struct Branch {
    decoder: Decoder,
    steps: Steps,
    is_right: bool,
    /// Put before each id if there are several branches, whose ids may be the same.
    mark: Option<u8>,
    /// It leaves out the rows that were pushed up to here.
    start: Position,
    /// Whether it takes no expiries. The id of an event that has expired may then be used again.
    keeps_expired: bool,
}

struct Part {
    book: Book,
    operator: Box<dyn Operator>,
    branches: Vec<Branch>,
    /// Each with its branch.
    inputs: Vec<(Input, usize)>,
    /// Of the ids, where its stage is divided by those.
    share: Option<Share>,
    /// Whether it is the one that counts the rows on which steps fail.
    counts_faults: bool,
    next_input: usize,
}

impl Branch {
    async fn new(
        site: &Site,
        query: &Query,
        branch: &plan::Branch,
        mark: Option<u8>,
        evaluator: &Arc<Evaluator>,
    ) -> Result<Self> {
        let columns = decode_schema(&branch.columns)?;
        let decoder = match &branch.origin {
            Origin::Stage(_) => Decoder::exactly(columns.clone()),
            Origin::Table { name, id, .. } => {
                let table = site.client.catalog.find(name).await?.filter(|it| it.id == *id);
                let table = table.ok_or_else(|| {
                    format!("`{name}` has been dropped; ALTER QUERY gives it another input")
                })?;
                Layouts::of(&table).decoder(columns.clone())?
            }
        };
        let (start, keeps_expired) = match branch.origin {
            Origin::Table { start, is_stream, .. } => {
                (start.unwrap_or_default().position, is_stream && query.keeps_expired)
            }
            Origin::Stage(_) => Default::default(),
        };
        let steps = Steps::new(&branch.steps, &columns, evaluator)?;
        Ok(Self { decoder, steps, is_right: branch.is_right, mark, start, keeps_expired })
    }

    /// It has not seen the rows that were written up to where it `began`, and so does not take them back.
    fn deltas<'a>(
        &self,
        bytes: &Bytes,
        events: impl Iterator<Item = &'a Event<'a>>,
        began: Position,
        needs_ids: bool,
    ) -> Result<Deltas> {
        let (mut rows, mut tags, mut marked) = (Vec::new(), Vec::new(), BytesMut::new());
        for event in events.filter(|it| !(self.keeps_expired && it.marks.has(Marks::EXPIRED))) {
            for (row, is_added) in [(event.old, false), (event.new, true)] {
                if row::born(row) <= began || row::pushed_at(row) <= self.start {
                    continue;
                }
                let id = if !needs_ids {
                    Bytes::new()
                } else if self.mark.is_none() && !self.keeps_expired {
                    bytes.slice_ref(&event.id[1..])
                } else {
                    marked.reserve(event.id.len() + size_of::<u64>());
                    marked.extend(self.mark);
                    marked.put_slice(&event.id[1..]);
                    marked.extend(
                        self.keeps_expired
                            .then(|| row::pushed_at(row).0.to_be_bytes())
                            .iter()
                            .flatten(),
                    );
                    marked.split().freeze()
                };
                rows.push(row);
                tags.push(Tag { id, is_added });
            }
        }
        Ok(Deltas { rows: self.decoder.decode(&rows)?, tags })
    }
}

/// `bookmark` is `None` if it has read nothing yet.
async fn open_input(
    site: &Site,
    table: &Table,
    query: &Query,
    (origin, part): (&Origin, usize),
    bookmark: Option<Bookmark>,
    room: usize,
) -> Result<Input> {
    let files = site.library.store.files();
    let (path, is_stream, start) = match origin {
        Origin::Table { name, id, is_stream, start } => {
            (folder::log_of(name, *id)?, *is_stream, *start)
        }
        Origin::Stage(stage) => (
            folder::book(table, FragmentId { edition: query.edition, stage: *stage, part })?,
            false,
            None,
        ),
    };
    // A dataframe is followed from when its book exists.
    let file = book::ensure(files, &path).await?;
    let header = Header::last(files, Some(&file)).await?;
    let cursor = header.history.max(start.unwrap_or_default());
    let bookmark =
        bookmark.unwrap_or(Bookmark { cursor, began: cursor.position, is_tentative: false });
    let goal = (file.summary.size, is_stream || header.has_caught_up);
    let follower = Follower::new(&site.client, path, Some(file), bookmark.cursor.offset);
    Ok(Input::new(follower, bookmark, goal, query.max_delay.mul_f32(PATIENCE), room))
}

impl Part {
    async fn resume(
        site: &Site,
        table: &Table,
        query: &Query,
        fragment: FragmentId,
        mut book: Book,
    ) -> Result<Self> {
        let (plan, evaluator) = (
            Plan::of(query)?,
            Arc::new(Evaluator::new(&site.library.store, site.facilities.clone())),
        );
        let stage = &plan.stages[fragment.stage];
        let (share, layout) =
            (Share { part: fragment.part, parts: stage.parts }, Layouts::of(table).current());
        let operator = operator::resume(
            &stage.operator,
            &mut book,
            share,
            &evaluator,
            (query.edition, layout),
        )?;
        let mut branches = Vec::new();
        for (mark, branch) in (0..=u8::MAX).zip(&stage.branches) {
            let is_one_of_several =
                stage.branches.iter().filter(|it| it.is_right == branch.is_right).count() > 1;
            branches.push(
                Branch::new(site, query, branch, is_one_of_several.then_some(mark), &evaluator)
                    .await?,
            );
        }
        let (room, mut opening) = (INPUT_BYTES / plan.inputs(fragment.stage).count(), Vec::new());
        for (number, (branch, origin, part)) in plan.inputs(fragment.stage).enumerate() {
            let input = open_input(
                site,
                table,
                query,
                (origin, part),
                book.header.inputs.get(number).copied(),
                room,
            );
            opening.push(input.map(move |it| it.map(|input| (input, branch))).boxed());
        }
        let share = matches!(stage.operator, plan::Operator::Pass).then_some(share);
        let (inputs, counts_faults) =
            (try_join_all(opening).await?, share.is_some() || fragment.part == 0);
        book.header.inputs = inputs.iter().map(|(it, _)| it.bookmark).collect();
        Ok(Self { book, operator, branches, inputs, share, counts_faults, next_input: 0 })
    }

    /// Takes in the records that have come, and waits for some until `deadline` if none is due.
    async fn receive(&mut self, deadline: Instant) -> Result<()> {
        let due = self
            .inputs
            .iter()
            .filter_map(|(it, _)| it.due())
            .min()
            .unwrap_or(deadline)
            .min(deadline);
        let coming = poll_fn(|context| {
            let mut outcome = Poll::Pending;
            for (input, _) in &mut self.inputs {
                if input.poll(context)?.is_ready() {
                    outcome = Poll::Ready(Ok(()));
                }
            }
            outcome
        });
        match due <= Instant::now() {
            true => coming.now_or_never().unwrap_or(Ok(())),
            false => timeout_at(due, coming).await.unwrap_or(Ok(())),
        }
    }

    /// Gives the operator a slice of the next input that has one. Returns whether any has.
    async fn read(&mut self) -> Result<bool> {
        let (count, now) = (self.inputs.len(), Instant::now());
        let mut turns = (self.next_input..self.next_input + count).map(|it| it % count);
        let Some(number) = turns.find(|it| self.inputs[*it].0.due().is_some_and(|due| due <= now))
        else {
            return Ok(false);
        };
        let (input, branch) = &mut self.inputs[number];
        let (branch, share) = (&mut self.branches[*branch], self.share);
        let is_wanted =
            |it: &&Event| it.changes_its_row() && share.is_none_or(|share| share.has(it.id));
        let taken = input.take(branch.steps.slice_rows(), |bytes, events, began| {
            branch.deltas(bytes, events.iter().filter(is_wanted), began, self.operator.needs_ids())
        });
        let Some((deltas, pushed)) = taken else { return Ok(false) };
        let (deltas, header, mut uncounted) = (deltas?, &mut self.book.header, Faults::default());
        if !deltas.tags.is_empty() {
            header.pushed = if header.pushed == self.book.committed.pushed {
                pushed
            } else {
                header.pushed.min(pushed)
            };
        }
        self.next_input = number + 1;
        let passed = branch
            .steps
            .apply(&deltas, if self.counts_faults { &mut header.faults } else { &mut uncounted })?;
        if let Some(passed) = passed {
            self.operator.take(&mut self.book, passed, branch.is_right).await?;
        }
        Ok(true)
    }

    /// Does a record's worth of what there is to do. Returns whether there is more.
    async fn step(&mut self) -> Result<bool> {
        let (began, mut has_more) = (Instant::now(), true);
        while has_more
            && self.book.pending_bytes() + self.operator.held_bytes() < RECORD_BYTES
            && began.elapsed() < MAX_STEP
        {
            match self.operator.is_busy() {
                true => self.operator.work(&mut self.book).await?,
                false => {
                    self.receive(began).await?;
                    has_more = self.read().await?;
                }
            }
            tokio::task::coop::consume_budget().await;
        }
        let (header, inputs) = (&mut self.book.header, self.inputs.iter().map(|(it, _)| it));
        let bookmarks: Vec<_> = inputs.clone().map(|it| it.bookmark).collect();
        // Records with no events are passed in silence, until their owner could trim them.
        let mark = |it: &Bookmark| {
            (it.cursor.position, it.is_tentative, it.cursor.offset / TRIM_FROM_BYTES)
        };
        if !bookmarks.iter().map(mark).eq(header.inputs.iter().map(mark)) {
            header.inputs = bookmarks;
        }
        header.standing = if header.inputs.iter().any(|it| it.is_tentative) {
            Standing::Tentative
        } else {
            Standing::Settled
        };
        header.has_caught_up |=
            !self.operator.is_busy() && inputs.clone().all(Input::has_caught_up);
        self.operator.close(&mut self.book).await?;
        self.book.header.is_busy = self.operator.is_busy();
        self.book.commit().await?;
        Ok(has_more || self.operator.is_busy())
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
    let (mut part, mut history) =
        (Part::resume(&site, &table, query, fragment, book).await?, History::default());
    loop {
        let (began, version, bookmarks) =
            (Instant::now(), part.book.version, part.book.committed.inputs.clone());
        let has_more = part.step().await?;
        let trim_to = {
            let mut liaison = liaison.lock();
            liaison.read_to =
                part.book.committed.inputs.iter().map(|it| it.cursor.offset).collect();
            liaison.is_working |= part.book.committed.inputs != bookmarks
                || part.inputs.iter().all(|(it, _)| it.is_at_its_goal());
            liaison.behind_since = part.inputs.iter().filter_map(|(it, _)| it.oldest()).min();
            liaison.events = part.book.committed.position.0;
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
            part.receive(Instant::now() + IDLE_STEP).await?;
        }
    }
}
