//! Telling a chore that keeps failing from one that must merely wait.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{Error, FilePath};

/// Longer than any chore waits to try again, so failures further apart are unrelated.
const MAX_GAP: Duration = Duration::from_secs(90);
const WARN_AFTER: Duration = Duration::from_secs(120);
const WARN_EVERY: Duration = Duration::from_secs(600);

/// By chore: when it last failed, and from when on a failure is worth a warning.
#[derive(Default)]
pub struct Setbacks(Mutex<BTreeMap<&'static str, (Instant, Instant)>>);

impl Setbacks {
    pub fn note(&self, chore: &'static str, path: Option<&FilePath>, error: &Error) {
        let path = path.map(FilePath::as_str);
        if self.is_worth_a_warning(chore, Instant::now()) {
            tracing::warn!(chore, path, %error, "a chore keeps failing");
        } else {
            tracing::debug!(chore, path, %error, "a chore must wait");
        }
    }

    fn is_worth_a_warning(&self, chore: &'static str, now: Instant) -> bool {
        let mut chores = self.0.lock();
        let ongoing = chores.get(chore).filter(|(last, _)| now.duration_since(*last) <= MAX_GAP);
        let warn_at = ongoing.map_or(now + WARN_AFTER, |(_, warn_at)| *warn_at);
        let is_due = warn_at <= now;
        chores.insert(chore, (now, if is_due { now + WARN_EVERY } else { warn_at }));
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_chore_that_keeps_failing_is_warned_of_and_seldom() {
        let (setbacks, began) = (Setbacks::default(), Instant::now());
        let warnings = |chore: &'static str, every: usize| {
            let warns = |second: &u64| {
                setbacks.is_worth_a_warning(chore, began + Duration::from_secs(*second))
            };
            (0..1000_u64).step_by(every).filter(warns).collect::<Vec<u64>>()
        };
        assert_eq!(warnings("stuck", 10), [120, 720]);
        assert!(warnings("unlucky", 100).is_empty());
    }
}
