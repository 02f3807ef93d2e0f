//! What the sources of a stream have sent, and what the watchers of its queries were shown.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Time;

/// Its events are `(n, k, v)`, with `n` for both time and key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Streaming {
    /// One that fails is sent again until it lands. Each event is an `n`, and its new `k` and `v`.
    Push { began: Time, ended: Time, events: Vec<(i64, Option<(i64, i64)>)>, error: Option<String> },
    /// One source was silent, until a watcher was shown a tentative row or it had waited for too long.
    Silence { began: Time, ended: Time, was_noticed: bool },
    /// Watchers are named after their queries.
    Shown { watcher: String, event: Value },
    /// All is settled and has been shown, and the stream has so many events.
    End { position: u64 },
}

impl Streaming {
    /// Of the query `sums`.
    pub const WINDOW: i64 = 100;
    /// The first word of each is its query. One with more words is shown `undo` events.
    pub const WATCHERS: [&str; 3] = ["sums", "sums with undo", "totals"];
}
