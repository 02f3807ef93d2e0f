//! The paths that a chore must look at, and when.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::FilePath;

const MAX_PATHS: usize = 50_000;
/// An agenda that keeps overflowing must not keep its chore sweeping.
const MIN_SWEEP_DELAY: Duration = Duration::from_secs(60);

/// When it is full it drops the path that is due last, and asks for a sweep of all paths instead.
#[derive(Default)]
pub struct Agenda(Mutex<State>);

#[derive(Default)]
struct State {
    due: BTreeMap<FilePath, Instant>,
    soonest_first: BTreeSet<(Instant, FilePath)>,
    sweep_at: Option<Instant>,
}

impl State {
    fn sweep_by(&mut self, time: Instant) {
        self.sweep_at = Some(self.sweep_at.map_or(time, |asked| asked.min(time)));
    }
}

impl Agenda {
    /// If the path is noted already, the earlier time stands.
    pub fn note(&self, path: FilePath, after: Duration) {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let Some(time) = now.checked_add(after) else { return };
        match state.due.get(&path).copied() {
            Some(noted) if noted <= time => return,
            Some(noted) => _ = state.soonest_first.remove(&(noted, path.clone())),
            None => {}
        }
        state.due.insert(path.clone(), time);
        state.soonest_first.insert((time, path));
        if state.due.len() > MAX_PATHS
            && let Some((time, last)) = state.soonest_first.pop_last()
        {
            state.due.remove(&last);
            state.sweep_by(time.max(now + MIN_SWEEP_DELAY));
        }
    }

    pub fn take_due(&self, limit: usize) -> Vec<FilePath> {
        let (mut state, now, mut paths) = (self.0.lock(), Instant::now(), Vec::new());
        while paths.len() < limit
            && state.soonest_first.first().is_some_and(|(time, _)| *time <= now)
            && let Some((_, path)) = state.soonest_first.pop_first()
        {
            state.due.remove(&path);
            paths.push(path);
        }
        paths
    }

    pub fn sweep_after(&self, delay: Duration) {
        self.0.lock().sweep_by(Instant::now() + delay);
    }

    pub fn take_sweep(&self) -> bool {
        self.0.lock().sweep_at.take_if(|time| *time <= Instant::now()).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_agenda_keeps_what_is_due_first_and_sweeps_for_the_rest() {
        let (agenda, path) = (Agenda::default(), |n: usize| format!("/{n}").parse().unwrap());
        (0..=MAX_PATHS).for_each(|n| agenda.note(path(n), Duration::from_millis(100 + n as u64)));
        agenda.note(path(7), Duration::ZERO);
        assert_eq!((agenda.take_due(9), agenda.take_sweep()), (vec![path(7)], false));
        tokio::time::advance(MIN_SWEEP_DELAY).await;
        assert_eq!(agenda.take_due(usize::MAX).last(), Some(&path(MAX_PATHS - 1)));
        assert!(agenda.take_sweep() && !agenda.take_sweep());
    }
}
