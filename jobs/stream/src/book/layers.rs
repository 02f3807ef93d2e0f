//! A book's entries: those of its last records in memory, over its runs.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use bytes::Bytes;

use super::{
    record::{Record, entries, take_field},
    run::Run,
    space,
};
use crate::Result;

pub type Entry = (Bytes, Bytes);
pub type Sorted = BTreeMap<Bytes, Bytes>;

/// Each hides what those after it have for the same key, and an empty value hides it with nothing.
#[derive(Default)]
pub struct Layers {
    pub recent: Sorted,
    /// While it is being written as a run.
    pub frozen: Option<Arc<Sorted>>,
    pub runs: Vec<Arc<Run>>,
}

enum Source<'a> {
    Memory(std::collections::btree_map::Range<'a, Bytes, Bytes>),
    /// With what is left of its last read, and where the next begins.
    Run(&'a Run, Bytes, Option<Bytes>),
}

/// The entries of a range of keys, in order.
pub struct Walk<'a> {
    sources: Vec<(Source<'a>, Option<Entry>)>,
    to: &'a [u8],
    is_bulk: bool,
}

impl Layers {
    /// Of its entries, it takes those that `is_wanted`.
    pub fn replay(&mut self, record: &Record, is_wanted: impl Fn(&[u8]) -> bool) {
        let rows = record
            .events()
            .map(|(_, it)| it)
            .filter(|it| it.changes_its_row() && it.id.first() == Some(&space::ROW));
        for event in rows.filter(|it| is_wanted(it.id)) {
            self.recent
                .insert(record.events.slice_ref(event.id), record.events.slice_ref(event.new));
        }
        for (key, value) in entries(&record.entries).filter(|(key, _)| is_wanted(key)) {
            self.recent.insert(record.entries.slice_ref(key), record.entries.slice_ref(value));
        }
    }

    fn in_memory(&self) -> impl Iterator<Item = &Sorted> {
        [&self.recent].into_iter().chain(self.frozen.as_deref())
    }

    pub async fn get(&self, key: &[u8]) -> Result<Option<Bytes>> {
        // Most new ids are greater than all before them.
        let may_have = |it: &&Sorted| it.last_key_value().is_some_and(|(last, _)| key <= &last[..]);
        let mut found = self.in_memory().filter(may_have).find_map(|it| it.get(key)).cloned();
        for run in &self.runs {
            if found.is_none() && run.may_overlap(key, key) {
                found = run.get(key).await?;
            }
        }
        Ok(found.filter(|it| !it.is_empty()))
    }

    /// From `from` up to, and without, `to`.
    pub fn walk<'a>(&'a self, from: &[u8], to: &'a [u8], is_bulk: bool) -> Walk<'a> {
        let range = (Bound::Included(from), Bound::Excluded(to.max(from)));
        let memory = self.in_memory().map(|it| Source::Memory(it.range::<[u8], _>(range)));
        let runs = self.runs.iter().filter(|it| it.may_overlap(from, to));
        let runs = runs.map(|it| Source::Run(it, Bytes::new(), Some(Bytes::copy_from_slice(from))));
        Walk { sources: memory.chain(runs).map(|it| (it, None)).collect(), to, is_bulk }
    }

    /// The first `most` entries of a range.
    pub async fn page(&self, from: &[u8], to: &[u8], most: usize) -> Result<Vec<Entry>> {
        let (mut walk, mut page) = (self.walk(from, to, false), Vec::new());
        while page.len() < most
            && let Some(entry) = walk.next().await?
        {
            page.extend((!entry.1.is_empty()).then_some(entry));
        }
        Ok(page)
    }
}

impl Source<'_> {
    async fn next(&mut self, to: &[u8], is_bulk: bool) -> Result<Option<Entry>> {
        let (run, unread, next) = match self {
            Self::Memory(range) => {
                return Ok(range.next().map(|(key, value)| (key.clone(), value.clone())));
            }
            Self::Run(run, unread, next) => (run, unread, next),
        };
        while unread.is_empty()
            && let Some(key) = next.take().filter(|it| &it[..] < to)
        {
            (*unread, *next) = Box::pin(run.entries(&key, is_bulk)).await?;
        }
        let mut rest = &unread[..];
        let Some((key, value)) =
            take_field(&mut rest).filter(|it| *it < to).zip(take_field(&mut rest))
        else {
            return Ok(None);
        };
        let (entry, used) =
            ((unread.slice_ref(key), unread.slice_ref(value)), unread.len() - rest.len());
        bytes::Buf::advance(unread, used);
        Ok(Some(entry))
    }
}

impl Walk<'_> {
    /// Those of deleted keys too, with empty values.
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        for (source, head) in self.sources.iter_mut().filter(|(_, head)| head.is_none()) {
            *head = source.next(self.to, self.is_bulk).await?;
        }
        self.sources.retain(|(_, head)| head.is_some());
        let heads = self.sources.iter_mut().map(|(_, head)| head);
        // Of equal keys this is the first, and so the newest.
        let least =
            heads.min_by(|a, b| a.as_ref().map(|it| &it.0).cmp(&b.as_ref().map(|it| &it.0)));
        let Some(entry) = least.and_then(Option::take) else { return Ok(None) };
        self.sources.iter_mut().for_each(|(_, head)| _ = head.take_if(|it| it.0 == entry.0));
        Ok(Some(entry))
    }
}
