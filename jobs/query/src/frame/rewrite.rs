//! Making a new base of an old one and changes to it. Segments that no change falls in are kept.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use arrow::{array::RecordBatch, compute::interleave_record_batch};
use dunlin_placement::{Condition, Error as Cause, Store, Touch};

use super::{
    Base, Change, Key, Position, Segment, Shape, log, segment::Writer, upkeep::segment_path,
};
use crate::{Error, catalog::Table, extract::Reader};

/// The old segment that is being read.
struct Open {
    segment: Segment,
    /// Its row groups that have not been read, with their first keys.
    unread: VecDeque<(usize, Key)>,
}

pub struct Rewrite {
    store: Store,
    table: Arc<Table>,
    shape: Shape,
    reader: Reader,
    /// What its segments are named after. See [`segment_path`].
    position: Position,
    /// The net changes of the log since the old base, as far as they have not been applied.
    logged: VecDeque<Change>,
    last_pushed: Option<Key>,
    unopened: VecDeque<Segment>,
    open: Option<Open>,
    /// What is left of the row group that was read last.
    rest: RecordBatch,
    writer: Writer,
    /// Of the new base so far, whether kept or written.
    segments: Vec<Segment>,
    pub written: Vec<Segment>,
}

/// `rows` with `changes`, as far as the last of those, and what is left of `rows` after that.
fn merge(shape: &Shape, rows: &RecordBatch, changes: &[Change]) -> Result<[RecordBatch; 2], Error> {
    let new = shape.decode(changes.iter().filter_map(|(_, row)| row.as_ref()))?;
    let (keys, mut picks, mut buffer) = (shape.key_cells(rows), Vec::new(), Vec::new());
    let (mut next_old, mut next_new) = (0, 0..);
    for (key, row) in changes {
        let found = keys.find(key, next_old, &mut buffer);
        let (Ok(place) | Err(place)) = found;
        picks.extend((next_old..place).map(|old| (0, old)));
        picks.extend(row.as_ref().and_then(|_| next_new.next()).map(|new| (1, new)));
        next_old = place + usize::from(found.is_ok());
    }
    let merged = interleave_record_batch(&[rows, &new], &picks)?;
    Ok([merged, rows.slice(next_old, rows.num_rows() - next_old)])
}

impl Rewrite {
    /// It takes in all of the log that `table` has.
    pub async fn new(store: &Store, table: Arc<Table>, position: Position) -> Result<Self, Error> {
        let (shape, base, files) = (table.shape()?, table.base()?, store.files());
        let commits = log::read(files, &table.file, base.position..table.end()).await?;
        Ok(Self {
            reader: Reader::Client(files.clone().into()),
            position,
            logged: log::net(commits).into_iter().collect(),
            unopened: base.segments.iter().cloned().collect(),
            last_pushed: None,
            open: None,
            rest: RecordBatch::new_empty(shape.schema.clone()),
            writer: Writer::new(&shape, store.ring().settings.extent_bytes as usize)?,
            segments: Vec::new(),
            written: Vec::new(),
            store: store.clone(),
            shape,
            table,
        })
    }

    fn extent_bytes(&self) -> usize {
        self.store.ring().settings.extent_bytes as usize
    }

    /// `changes` are in order of key, and after all those before.
    pub async fn push(&mut self, changes: Vec<Change>) -> Result<(), Error> {
        let (Some((first, _)), Some((last, _))) = (changes.first(), changes.last()) else {
            return Ok(());
        };
        if self.last_pushed.replace(last.clone()).is_some_and(|before| before >= first) {
            return Err(Error::Failed("the rows did not come in the order of their keys".into()));
        }
        let due = self.logged.partition_point(|(key, _)| key <= last);
        let both: BTreeMap<_, _> = self.logged.drain(..due).chain(changes).collect();
        let outcome = self.apply(&Vec::from_iter(both)).await;
        self.unless_overtaken(outcome).await
    }

    pub async fn finish(&mut self) -> Result<Vec<Segment>, Error> {
        let logged = Vec::from(std::mem::take(&mut self.logged));
        let outcome = async {
            self.apply(&logged).await?;
            self.pass_all_before(None).await
        };
        let outcome = outcome.await;
        self.unless_overtaken(outcome).await?;
        self.cut().await?;
        Ok(std::mem::take(&mut self.segments))
    }

    /// An old segment that cannot be read is no damage if another base has taken its place, since
    /// this rewrite may have lasted for longer than `gc_after`.
    async fn unless_overtaken(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        if outcome.is_err() {
            let (files, old) = (self.store.files(), &self.table.file);
            if files.snapshot(&old.path).await?.is_none_or(|now| now.labelled != old.labelled) {
                return Err(self.table.conflict());
            }
        }
        outcome
    }

    /// For segments that will never be linked. If this fails, upkeep removes them.
    pub async fn discard(&mut self) {
        for segment in &self.written {
            self.store.files().remove(segment.pin.path()).await.ok();
        }
    }

    async fn apply(&mut self, mut changes: &[Change]) -> Result<(), Error> {
        const AT_ONCE: usize = 8192;
        while let Some((first, _)) = changes.first() {
            self.pass_all_before(Some(first)).await?;
            let own =
                changes.partition_point(|(key, _)| self.next_key().is_none_or(|next| key < next));
            let now = changes.split_off(..own.min(AT_ONCE)).unwrap_or_default();
            let [merged, rest] = merge(&self.shape, &self.rest, now)?;
            self.rest = rest;
            self.write(merged).await?;
        }
        Ok(())
    }

    /// The first of the old row group after [`Rewrite::rest`].
    fn next_key(&self) -> Option<&Key> {
        let unread = self.open.as_ref().and_then(|open| open.unread.front());
        unread.map(|(_, key)| key).or(self.unopened.front().map(|it| &it.first_key))
    }

    /// Carries over the old rows up to the row group that `key` belongs in, or else all.
    async fn pass_all_before(&mut self, key: Option<&Key>) -> Result<(), Error> {
        let is_passed = |first_key: &Key| key.is_none_or(|key| first_key <= key);
        // What comes before all old rows joins the first segment, and starts none of its own.
        while self.next_key().is_some_and(is_passed)
            || self.open.is_none() && self.segments.is_empty() && !self.unopened.is_empty()
        {
            self.write_rest().await?;
            if let Some(open) = &mut self.open
                && let Some((number, _)) = open.unread.pop_front()
            {
                self.rest = open.segment.group(number, &self.shape, &self.reader).await?;
            } else if let Some(segment) = self.unopened.pop_front() {
                let is_untouched =
                    self.unopened.front().map_or(key.is_none(), |next| is_passed(&next.first_key));
                let together = self.writer.bytes() + segment.bytes() as usize;
                let joins_the_last = !self.writer.is_empty() && together < self.extent_bytes() / 2;
                if is_untouched && !joins_the_last {
                    self.cut().await?;
                    self.segments.push(segment);
                } else {
                    let unread =
                        segment.first_keys(&self.reader).await?.into_iter().enumerate().collect();
                    self.open = Some(Open { segment, unread });
                }
            }
        }
        if key.is_none() { self.write_rest().await } else { Ok(()) }
    }

    async fn write_rest(&mut self) -> Result<(), Error> {
        let none = self.rest.slice(0, 0);
        let rest = std::mem::replace(&mut self.rest, none);
        self.write(rest).await
    }

    async fn write(&mut self, mut rows: RecordBatch) -> Result<(), Error> {
        while rows.num_rows() > 0 {
            // With its footer, a segment then fits in one extent as a rule.
            if self.writer.bytes() >= self.extent_bytes() / 4 * 3 {
                self.cut().await?;
            }
            rows = self.writer.write(&rows)?;
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn cut(&mut self) -> Result<(), Error> {
        if !self.writer.is_empty() {
            let next = Writer::new(&self.shape, self.extent_bytes())?;
            let path = segment_path(&self.table, self.position, self.store.rpc().env.random())?;
            let segment =
                std::mem::replace(&mut self.writer, next).store(self.store.files(), &path).await?;
            self.written.push(segment.clone());
            self.segments.push(segment);
        }
        Ok(())
    }
}

/// Takes all of the log that `table` has into its base, while writers go on. If it `is_quiet`, no
/// transaction needs that log any more.
pub async fn compact(store: &Store, table: Arc<Table>, is_quiet: bool) -> Result<(), Error> {
    if table.is_loading() {
        return Ok(());
    }
    let (files, position) = (store.files(), table.end());
    let mut rewrite = Rewrite::new(store, table.clone(), position).await?;
    let segments = match rewrite.finish().await {
        Ok(segments) => segments,
        Err(error) => {
            rewrite.discard().await;
            return Err(error);
        }
    };
    let now = store.rpc().env.now();
    let label = table.label_with(match is_quiet {
        true => Base::at(position, segments, now),
        false => table.base()?.followed_by(position, segments, now),
    });
    let unchanged = Condition::IfLabelled(table.file.labelled);
    match files.relabel(&table.file.path, label, unchanged, Touch::KeepTime).await {
        Err(Cause::WrongVersion { .. } | Cause::NotFound) => {
            rewrite.discard().await;
            Err(table.conflict())
        }
        // After any other error the segments may have been linked.
        Err(cause @ (Cause::Invalid(_) | Cause::Unavailable(_))) => {
            rewrite.discard().await;
            Err(cause.into())
        }
        outcome => Ok(outcome.map(drop)?),
    }
}
