//! Mutable dataframes: rows by primary key, changed in serializable transactions.
//!
//! A dataframe is one file. Its bytes are a **log** of commits, each a list of keys with their new
//! rows. Its label names the **base**: Parquet segments, in order of key, that hold the rows as they
//! were at some position of the log. So one read of the head is a snapshot of everything.
//!
//! ```text
//!            horizon        base.position                 end
//! log  ·········┃━━━━━━━━━━━━━━━┃━━━━━━━━━━━━━━━━━━━━━━━━━━━┫
//!      trimmed  │ in the base   │ laid over the base by readers
//!               └─ what transactions are validated against ─┘
//! ```
//!
//! A [`Transaction`] reads at one position, and keeps its changes to itself. The **keeper**, on the
//! file's first live home, has the log since the horizon in memory. It answers lookups, refuses a
//! transaction that has read a key which has changed since, and appends the others many at a time,
//! on condition of the file's version. That condition is all that safety rests on: any node may act
//! as keeper, and of two that do so at once one catches up and validates again.
//!
//! **Compaction** writes the segments anew that the log has touched, and swaps them in by changing
//! the label. A transaction too large for the keeper does the same with its own changes, and appends
//! them and swaps in one step.
//!
//! A commit holds whole rows and its position never changes, so the log can be followed as a stream.

mod attempts;
pub mod cells;
mod conform;
mod keeper;
pub mod log;
mod lookup;
mod overlay;
mod protocol;
mod provider;
mod recent;
mod rewrite;
mod segment;
mod shape;
mod transaction;
mod typed;
mod upkeep;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Supervisor, seam::Timestamp};
use serde::{Deserialize, Serialize};

pub use self::{
    attempts::{Attempts, RightOfWay},
    conform::{conform, storable},
    log::{Change, Key, Position},
    lookup::all_rows,
    overlay::Merged,
    provider::FrameTable,
    rewrite::compact,
    segment::Segment,
    shape::Shape,
    transaction::{Freshness, Transaction},
    typed::{Dataframe, Edit, typed_rows},
};
use crate::Catalog;

/// What a mutable dataframe's definition has beside its schema.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Mutable {
    /// Positions among the columns.
    pub key: Vec<usize>,
    /// For each column, as a cell. Rows that are older than a column have its default.
    pub defaults: Vec<Bytes>,
    pub base: Base,
    /// Its first rows are on their way. Until they land it holds its name, and nobody sees it.
    pub is_loading: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Base {
    pub segments: Vec<Segment>,
    pub position: Position,
    /// The log is kept from here on, which is at or before `position`.
    pub horizon: Position,
    /// Where the horizon will go next, and when the log ended there.
    pub next_horizon: (Position, Timestamp),
}

impl Base {
    /// One that keeps no log before itself.
    pub fn at(position: Position, segments: Vec<Segment>, now: Timestamp) -> Self {
        Self { segments, position, horizon: position, next_horizon: (position, now) }
    }

    /// The next one. Its horizon lags, so that a commit whose reply was lost is still recognized
    /// when it is sent again.
    pub fn followed_by(&self, position: Position, segments: Vec<Segment>, now: Timestamp) -> Self {
        const LAG: Duration = Duration::from_secs(30);
        const MAX_LAG_BYTES: u64 = 8 << 20;
        let (next, since) = self.next_horizon;
        // A clock that was wrong then, or is now, must not hold it back for long.
        match since.until(now) > LAG || since > now || position.0 - self.horizon.0 > MAX_LAG_BYTES {
            true => Self { horizon: next, ..Self::at(position, segments, now) },
            false => Self { segments, position, ..self.clone() },
        }
    }
}

/// Lets this node keep dataframes, and look after the catalog.
pub async fn serve(
    catalog: &Arc<Catalog>,
    supervisor: &Supervisor,
) -> dunlin_placement::Result<()> {
    let store = &catalog.store;
    let keepers = Arc::new(keeper::Keepers::new(store.clone()));
    protocol::serve(store, &keepers);
    upkeep::start(catalog, supervisor, keepers).await
}
