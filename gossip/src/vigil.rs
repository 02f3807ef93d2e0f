//! How long this peer has listened in vain.

use std::time::Duration;

use tokio::time::Instant;

/// In a longer gap between two looks, this peer has probably stood still itself.
const LONGEST_GAP: Duration = Duration::from_secs(10);

/// A stopwatch for giving up on others. A peer that was stopped or starved could not have heard
/// them, so most of that time does not count. It must be read every few seconds.
pub struct Vigil {
    looked: Instant,
    kept: Duration,
}

impl Vigil {
    pub fn begin() -> Self {
        Self { looked: Instant::now(), kept: Duration::ZERO }
    }

    pub fn has_outlasted(&mut self, patience: Duration) -> bool {
        let now = Instant::now();
        self.kept += (now - self.looked).min(LONGEST_GAP);
        self.looked = now;
        self.kept > patience
    }
}
