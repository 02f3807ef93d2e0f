//! What the steward remembers of one fragment.
//!
//! A fragment that is behind does less than it is asked to. So its work is counted against the stretch
//! of its input that it has **covered**: the time that has passed, less what it has fallen behind. And
//! it is put down to when that input came, or every burst would seem to last until it is worked off.

use std::{collections::VecDeque, ops::Range, time::Duration};

use dunlin_gossip::NodeId;

use super::{ROUND, Sample};
use crate::{fragment::Usage, policy::balance::mean};

/// Rounds that make the present, and the pattern of its load.
const PRESENT: usize = 6;
const PATTERN: usize = 60;
/// Of the time that has passed. In the middle of a large record it seems to cover nothing.
const LEAST_COVERED: f64 = 0.1;

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round(pub usize);

pub struct Track {
    pub node: NodeId,
    pub heard: Round,
    /// When it was last told to move, where, and why.
    pub moved: Option<(Round, NodeId, String)>,
    samples: VecDeque<Sample>,
    /// The cores that each round's input would have needed, had nothing been shed, as far as it is covered.
    loads: VecDeque<f64>,
    /// What the rest is taken to need.
    present_load: f64,
}

fn covered(sample: &Sample) -> f64 {
    (sample.span + sample.waited[0]).as_secs_f64() - sample.waited[1].as_secs_f64()
}

/// How much of the round that is `age` rounds back lies in a stretch that is counted back likewise.
fn overlap(age: usize, stretch: &Range<f64>) -> f64 {
    (stretch.end.min(age as f64 + 1.0) - stretch.start.max(age as f64)).max(0.0)
}

impl Track {
    pub fn new(node: NodeId) -> Self {
        let (heard, moved, samples, loads, present_load) = Default::default();
        Self { node, heard, moved, samples, loads, present_load }
    }

    pub fn note(&mut self, round: Round, node: NodeId, sample: Sample) {
        (self.heard, self.node) = (round, node);
        self.samples.push_front(sample);
        self.samples.truncate(PRESENT);
    }

    /// Once a round. It has got the share `reach` of the original events.
    pub fn extend_pattern(&mut self, reach: f64) {
        self.present_load = self.rate(|it| it.spent.as_secs_f64()) / reach;
        self.loads.push_front(0.0);
        self.loads.truncate(PATTERN);
        let Some(sample) = self.samples.front() else { return };
        let newest = sample.waited[1].div_duration_f64(ROUND);
        let rounds = (covered(sample) / ROUND.as_secs_f64()).max(LEAST_COVERED);
        let each = sample.usage.spent.div_duration_f64(ROUND) / reach / rounds;
        for (age, load) in self.loads.iter_mut().enumerate() {
            *load += each * overlap(age, &(newest..newest + rounds));
        }
    }

    pub fn rounds(&self) -> usize {
        self.loads.len()
    }

    /// Newest first. Before it was known, it counts as its mean.
    pub fn pattern(&self, rounds: usize, is_flattened: bool) -> Vec<f64> {
        let waiting = 0.0..self.waited().div_duration_f64(ROUND);
        let loads = self.loads.iter().enumerate();
        let loads = loads.map(|(age, load)| load + self.present_load * overlap(age, &waiting));
        let usual = std::iter::repeat(mean(loads.clone()));
        loads.filter(|_| !is_flattened).chain(usual).take(rounds).collect()
    }

    /// At present, for each second of its input.
    pub fn rate(&self, of: impl Fn(&Usage) -> f64) -> f64 {
        let sum = |of: &dyn Fn(&Sample) -> f64| self.samples.iter().map(of).sum::<f64>();
        let least = LEAST_COVERED * sum(&|it| it.span.as_secs_f64());
        sum(&|it| of(&it.usage)) / sum(&covered).max(least).max(1e-3)
    }

    /// Whether it reads a stream or a query, and so is where events are shed.
    pub fn is_head(&self) -> bool {
        self.samples.iter().any(|it| it.usage.offered + it.usage.done > 0)
    }

    pub fn waited(&self) -> Duration {
        self.samples.front().map(|it| it.waited[1]).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pattern of a fragment that has one core, oldest first. Each round brings so many cores' work.
    fn pattern(arrivals: &[f64]) -> Vec<f64> {
        let (mut track, mut queue) = (Track::new(NodeId(1)), VecDeque::new());
        let mut waited = [Duration::ZERO; 2];
        for (round, work) in arrivals.iter().enumerate() {
            let events = (100.0 * work) as usize;
            queue.extend((0..events).map(|it| round as f64 + it as f64 / events as f64));
            let done = queue.drain(..queue.len().min(100)).count();
            let oldest = queue.front().map(|came| ROUND.mul_f64(round as f64 + 1.0 - came));
            waited = [waited[1], oldest.unwrap_or_default()];
            let usage = Usage { spent: ROUND * done as u32 / 100, ..Usage::default() };
            track.note(Round(round), NodeId(1), Sample { usage, span: ROUND, waited });
            track.extend_pattern(1.0);
        }
        track.pattern(arrivals.len(), false).into_iter().rev().collect()
    }

    #[test]
    fn a_pattern_shows_when_work_came_and_not_when_it_was_done() {
        let bursts = [[1.6; 8], [0.0; 8]].concat().repeat(2);
        for arrivals in [bursts, vec![2.0; 32]] {
            let found = pattern(&arrivals);
            let errors = found.iter().zip(&arrivals).map(|(found, came)| (found - came).abs());
            assert!(mean(errors) < 0.15, "{found:.1?}");
        }
    }
}
