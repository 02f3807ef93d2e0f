//! The rows that are durable and not yet in the index. They join it many at a time, behind the
//! writer, so no acknowledgement waits for it, and a key that keeps changing reaches it seldom.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::seam::KeyRange;

use super::{Position, Row, Shared, recovery};

const INDEX_AFTER: Duration = Duration::from_millis(100);
/// With this many, the writer does wait.
const MAX_ROWS: usize = 8192;

#[derive(Default)]
pub struct Fresh {
    /// Of the log.
    pub end: Position,
    /// `None` hides the index's row.
    pub rows: BTreeMap<Bytes, Option<Row>>,
    is_planned: bool,
}

impl Fresh {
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
            fresh.rows.extend(rows);
            fresh.end = end;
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
