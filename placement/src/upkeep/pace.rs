//! Keeping upkeep behind users' work.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How long after a user's call the node still counts as busy.
const BUSY_FOR: Duration = Duration::from_millis(500);
/// On a busy node, upkeep rests this many times as long as it works.
const REST_PER_WORK: u32 = 6;
const MAX_REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Pace(Mutex<Option<Instant>>);

impl Pace {
    pub fn note_user(&self) {
        *self.0.lock() = Some(Instant::now());
    }

    pub fn has_users(&self) -> bool {
        self.0.lock().is_some_and(|last| last.elapsed() < BUSY_FOR)
    }

    /// Follows a step of upkeep that `began` then.
    pub async fn rest_after(&self, began: Instant) {
        if self.has_users() {
            tokio::time::sleep((began.elapsed() * REST_PER_WORK).min(MAX_REST)).await;
        }
    }

    pub async fn behind_users<T>(&self, step: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = step.await;
        self.rest_after(began).await;
        outcome
    }
}
