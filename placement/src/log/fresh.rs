//! The rows that are durable and not yet in the index. They join it many at a time, behind the
//! writer, so no acknowledgement waits for it, and a key that keeps changing reaches it seldom.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::seam::KeyRange;

use super::{Position, Row, Shared, recovery};

const INDEX_AFTER: Duration = Duration::from_millis(100);
/// With this many, the writer does wait.
const MAX_ROWS: usize = 8192;
const MAX_RECALLED_ROWS: usize = 8192;

#[derive(Default)]
pub struct Fresh {
    /// Of the log.
    pub end: Position,
    /// `None` hides the index's row.
    pub rows: BTreeMap<Bytes, Option<Row>>,
    /// What the index has lately answered. Asking it again would take another thread.
    recalled: BTreeMap<Bytes, Row>,
    is_planned: bool,
}

impl Fresh {
    pub fn at(end: Position) -> Self {
        Self { end, ..Self::default() }
    }

    fn add(&mut self, rows: impl Iterator<Item = (Bytes, Option<Row>)>, end: Position) {
        for (key, row) in rows {
            self.recalled.remove(&key);
            self.rows.insert(key, row);
        }
        self.end = end;
    }

    /// `None` if only the index knows.
    pub fn find(&self, key: &Bytes) -> Option<Option<Row>> {
        self.rows.get(key).cloned().or_else(|| self.recalled.get(key).cloned().map(Some))
    }

    /// `rows` were asked for when the log ended at `asked_at`. Any write since may have replaced one.
    pub fn recall(&mut self, rows: impl Iterator<Item = (Bytes, Row)>, asked_at: Position) {
        if self.recalled.len() >= MAX_RECALLED_ROWS {
            self.recalled.clear();
        }
        self.recalled.extend(rows.filter(|_| asked_at == self.end));
    }

    pub fn has_any_in(&self, keys: &KeyRange) -> bool {
        let first = self.rows.range(keys.start.clone()..).next();
        first.is_some_and(|(key, _)| keys.end.as_ref().is_none_or(|end| key < end))
    }

    pub fn bytes(&self) -> u64 {
        self.rows.values().flatten().map(|row| u64::from(row.length)).sum()
    }
}

impl Shared {
    /// Shows readers `rows`, which must be durable and reach up to `end`.
    pub(super) async fn publish(
        self: &Arc<Self>,
        rows: impl Iterator<Item = (Bytes, Option<Row>)>,
        end: Position,
    ) {
        self.sizes.lock().insert(end.segment, end.offset);
        let (was_planned, count) = {
            let mut fresh = self.fresh.lock();
            fresh.add(rows, end);
            (std::mem::replace(&mut fresh.is_planned, true), fresh.rows.len())
        };
        // A failure marks the index, and the next write is then refused.
        if count >= MAX_ROWS {
            self.index_the_fresh().await.ok();
        }
        if !was_planned {
            let shared = self.clone();
            self.env.spawn(async move {
                tokio::time::sleep(INDEX_AFTER).await;
                shared.fresh.lock().is_planned = false;
                shared.index_the_fresh().await.ok();
            });
        }
    }

    /// Returns once the index has every row that was fresh at the call.
    pub(super) async fn index_the_fresh(self: &Arc<Self>) -> io::Result<()> {
        let shared = self.clone();
        // A task, since a caller that gave up halfway would leave the checkpoint behind the index.
        let indexing = self.env.spawn(async move {
            let _alone = shared.indexing.lock().await;
            shared.check_index()?;
            let (rows, end) = {
                let fresh = shared.fresh.lock();
                (fresh.rows.clone(), fresh.end)
            };
            if end != shared.checkpoint.lock().end {
                recovery::advance(&shared, rows.clone(), end).await?;
            }
            let place = |row: &Option<Row>| row.as_ref().map(|row| row.at);
            let is_newer =
                |key: &Bytes, row: &mut _| rows.get(key).is_none_or(|it| place(it) != place(row));
            shared.fresh.lock().rows.retain(is_newer);
            Ok(())
        });
        indexing.await?.ok_or(dunlin_gossip::ActorGone)?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recalled_row_never_outlives_a_write_even_one_during_its_lookup() {
        let ([first, second], key) =
            ([1, 2].map(|segment| Position { segment, offset: 0 }), Bytes::from("key"));
        let old = Row { at: first, length: 1, has_body: true, note: Bytes::new() };
        let answer = || [(key.clone(), old.clone())].into_iter();
        let mut fresh = Fresh::at(first);
        fresh.recall(answer(), first);
        assert_eq!(fresh.find(&key).flatten().map(|row| row.at), Some(first));

        fresh.add([(key.clone(), None)].into_iter(), second);
        // As when they have joined the index.
        fresh.rows.clear();
        assert!(fresh.find(&key).is_none());
        fresh.recall(answer(), first);
        assert!(fresh.find(&key).is_none());
    }
}
