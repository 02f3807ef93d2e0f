//! One part of one stage of a query: its inputs, its operator and its book.

use std::{future::poll_fn, sync::Arc, task::Poll};

use dunlin_placement::FilePath;
use dunlin_query::{
    Table,
    stream::{Evaluator, Query},
};
use futures::{FutureExt, future::try_join_all};
use tokio::time::{Instant, timeout_at};

use super::{
    Site,
    branch::Branch,
    debt::{self, Debt},
    input::{Input, Slice},
    liaison::{Topic, Usage},
};
use crate::{
    Result,
    book::{self, Book, Bookmark, Cursor, Event, Faults, Follower, Header, RECORD_BYTES, Standing},
    folder,
    operator::{self, Operator, Share},
    plan::{self, FragmentId, Origin, Plan},
    row::{self, Layouts},
};

/// For what all its inputs have read ahead, or hold back.
const INPUT_BYTES: usize = 4 << 20;
pub const TRIM_FROM_BYTES: u64 = 256 << 10;
/// The rest of `max_delay` is for the stages after the first.
const PATIENCE: f32 = 0.6;

struct Lane {
    input: Input,
    debt: Debt,
    branch: usize,
}

pub struct Part {
    pub book: Book,
    pub operator: Box<dyn Operator>,
    branches: Vec<Branch>,
    lanes: Vec<Lane>,
    /// Of the ids, where its stage is divided by those.
    share: Option<Share>,
    /// Whether it is the one that counts the rows on which steps fail.
    counts_faults: bool,
    next_lane: usize,
    /// Since the last [`Part::usage`].
    usage: Usage,
}

/// `bookmark` is `None` if it has read nothing yet.
async fn open_input(
    site: &Site,
    table: &Table,
    query: &Query,
    (origin, part): (&Origin, usize),
    bookmark: Option<Bookmark>,
    room: usize,
) -> Result<(Input, FilePath)> {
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
        bookmark.unwrap_or(Bookmark { cursor, began: cursor.position, ..Bookmark::default() });
    let goal = (file.summary.size, is_stream || header.has_caught_up);
    let follower = Follower::new(&site.client, path.clone(), Some(file), bookmark.cursor.offset);
    Ok((Input::new(follower, bookmark, goal, query.max_delay.mul_f32(PATIENCE), room), path))
}

impl Part {
    pub async fn resume(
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
            let bookmark = book.header.inputs.get(number).copied();
            let lane = async move {
                let (input, path) =
                    open_input(site, table, query, (origin, part), bookmark, room).await?;
                Result::<_>::Ok(Lane {
                    input,
                    debt: Debt::new(path, query.edition, number),
                    branch,
                })
            };
            opening.push(lane.boxed());
        }
        let share = matches!(stage.operator, plan::Operator::Pass).then_some(share);
        let (lanes, counts_faults) =
            (try_join_all(opening).await?, share.is_some() || fragment.part == 0);
        book.header.inputs = lanes.iter().map(|it| it.input.bookmark).collect();
        debt::cancel_before(query.edition, &mut book).await?;
        let (next_lane, usage) = Default::default();
        Ok(Self { book, operator, branches, lanes, share, counts_faults, next_lane, usage })
    }

    pub fn inputs(&self) -> impl Iterator<Item = &Input> + Clone {
        self.lanes.iter().map(|it| &it.input)
    }

    pub fn is_head(&self) -> bool {
        self.branches.iter().any(|it| it.is_head)
    }

    /// The rows that it has shed and not yet taken in.
    pub fn shed(&self) -> u64 {
        self.inputs().map(|it| it.bookmark.shed).sum()
    }

    /// Whether it has enough for a record.
    pub fn is_full(&self) -> bool {
        self.book.pending_bytes() + self.operator.held_bytes() >= RECORD_BYTES
    }

    pub fn usage(&mut self) -> Usage {
        let read = self.lanes.iter_mut().map(|it| std::mem::take(&mut it.input.read_bytes));
        Usage { read_bytes: read.sum(), ..std::mem::take(&mut self.usage) }
    }

    pub fn decisions(&mut self) -> Vec<(Topic, String)> {
        let filters = self.branches.iter_mut().filter_map(|it| it.steps.review());
        let join = self.operator.decision().map(|it| (Topic::Join, it));
        filters.map(|it| (Topic::Filters, it)).chain(join).collect()
    }

    /// Takes in the records that have come, and waits for some until `deadline` if none is due.
    pub async fn receive(&mut self, deadline: Instant) -> Result<()> {
        let due = self
            .lanes
            .iter()
            .filter_map(|it| it.input.due())
            .min()
            .unwrap_or(deadline)
            .min(deadline);
        let coming = poll_fn(|context| {
            let mut outcome = Poll::Pending;
            for Lane { input, .. } in &mut self.lanes {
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

    /// The next of those whose record may be read.
    pub fn due_lane(&self) -> Option<usize> {
        let (count, now) = (self.lanes.len(), Instant::now());
        let mut turns = (self.next_lane..self.next_lane + count).map(|it| it % count);
        turns.find(|it| self.lanes[*it].input.due().is_some_and(|due| due <= now))
    }

    /// Gives the operator a slice of that input. If it is a head's, only the share `kept` of its new rows.
    pub async fn read(&mut self, lane: usize, kept: f64) -> Result<()> {
        let Lane { input, debt, branch: number } = &mut self.lanes[lane];
        let (number, branch, share) = (*number, &mut self.branches[*number], self.share);
        let kept = if branch.is_head { kept } else { 1.0 };
        let Some(slice) = input.take(branch.appetite(kept)) else { return Ok(()) };
        let (mark, mut events) = (&mut input.bookmark, Vec::with_capacity(slice.count));
        let own = Event::all(&slice.events).filter(|it| share.is_none_or(|share| share.has(it.id)));
        events.extend(own.filter_map(|it| branch.sees(it, mark.began)));

        let mut shed = 0;
        if kept < 1.0 || mark.shed > 0 {
            let rows = Vec::from_iter(events.iter().map(|it| it.new).filter(|it| !it.is_empty()));
            let now = self.book.store().rpc().env.now();
            let verdicts = (kept < 1.0).then(|| branch.admit(&rows, kept, slice.pushed, now));
            let mut verdicts = verdicts.into_iter().flatten();
            for event in &mut events {
                if debt.forgive(&self.book, mark, row::born(event.old)).await? {
                    event.old = &[];
                }
                if !event.new.is_empty() && verdicts.next() == Some(false) {
                    let row = Cursor { position: row::born(event.new), offset: slice.offset };
                    debt.incur(&self.book, mark, row).await?;
                    (event.new, shed) = (&[], shed + 1);
                }
            }
            debt.store(&mut self.book);
        }
        if branch.is_head {
            self.usage.offered += events.len() as u64;
            self.usage.done += events.len() as u64 - shed;
        }
        self.next_lane = lane + 1;
        self.feed(number, &slice, &events, (slice.count as f64 * kept).ceil() as usize).await
    }

    /// Gives the operator some rows that were shed.
    pub async fn mend(&mut self) -> Result<()> {
        let Some(Lane { input, debt, branch }) =
            self.lanes.iter_mut().find(|it| it.input.bookmark.shed > 0)
        else {
            return Ok(());
        };
        let (branch, most) = (*branch, self.branches[*branch].appetite(1.0));
        let slice = debt.repay(&mut self.book, &mut input.bookmark, most).await?;
        self.usage.done += slice.count as u64;
        self.feed(branch, &slice, &Vec::from_iter(Event::all(&slice.events)), slice.count).await
    }

    /// `events` are of `slice`, and are about as much work as `count` of those.
    async fn feed(
        &mut self,
        branch: usize,
        slice: &Slice,
        events: &[Event<'_>],
        count: usize,
    ) -> Result<()> {
        let (branch, began) = (&mut self.branches[branch], Instant::now());
        let deltas = branch.deltas(&slice.events, events, self.operator.needs_ids())?;
        let (header, mut uncounted) = (&mut self.book.header, Faults::default());
        if !deltas.tags.is_empty() {
            let is_first = header.pushed == self.book.committed.pushed;
            header.pushed = if is_first { slice.pushed } else { header.pushed.min(slice.pushed) };
        }
        let faults = if self.counts_faults { &mut header.faults } else { &mut uncounted };
        let passed = branch.steps.apply(&deltas, faults)?;
        // Not with the operator's time, which may be spent waiting for a disk. Events that were all
        // shed, or another part's, say nothing of what the next will cost.
        if !deltas.tags.is_empty() {
            branch.note_cost(count, began.elapsed());
        }
        match passed {
            Some(passed) => self.operator.take(&mut self.book, passed, branch.is_right).await,
            None => Ok(()),
        }
    }

    /// Makes the book ready for a record.
    pub async fn close(&mut self) -> Result<()> {
        let (header, inputs) = (&mut self.book.header, self.lanes.iter().map(|it| &it.input));
        let bookmarks: Vec<_> = inputs.clone().map(|it| it.bookmark).collect();
        // Records with no events are passed in silence, until their owner could trim them.
        let mark = |it: &Bookmark| {
            (it.cursor.position, it.is_tentative, it.shed, it.cursor.offset / TRIM_FROM_BYTES)
        };
        if !bookmarks.iter().map(mark).eq(header.inputs.iter().map(mark)) {
            header.inputs = bookmarks;
        }
        header.standing = match header.inputs.iter().any(Bookmark::lacks_events) {
            true => Standing::Tentative,
            false => Standing::Settled,
        };
        header.has_caught_up |=
            !self.operator.is_busy() && inputs.clone().all(Input::has_caught_up);
        self.operator.close(&mut self.book).await?;
        self.book.header.is_busy = self.operator.is_busy();
        Ok(())
    }
}
