//! What the steward remembers of one fragment.
//!
//! A fragment that is behind does less than it is asked to. So its work is counted against the stretch
//! of its input that it has **covered**: the time that has passed, less what it has fallen behind.

use std::{collections::VecDeque, time::Duration};

use dunlin_gossip::NodeId;

use super::Sample;
use crate::{fragment::Usage, policy::balance::mean};

/// Rounds that make the present, and the pattern of its load.
const PRESENT: usize = 6;
const PATTERN: usize = 60;
/// Of the time that has passed. In the middle of a large record it seems to cover nothing.
const LEAST_COVERED: (f64, f64) = (0.1, 0.33);

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round(pub usize);

pub struct Track {
    pub node: NodeId,
    pub heard: Round,
    /// When it was last told to move, where, and why.
    pub moved: Option<(Round, NodeId, String)>,
    samples: VecDeque<Sample>,
    /// The cores that it would have needed in each round, had nothing been shed.
    loads: VecDeque<f64>,
}

fn covered(sample: &Sample) -> f64 {
    (sample.span + sample.waited[0]).as_secs_f64() - sample.waited[1].as_secs_f64()
}

impl Track {
    pub fn new(node: NodeId) -> Self {
        let (heard, moved, samples, loads) = Default::default();
        Self { node, heard, moved, samples, loads }
    }

    pub fn note(&mut self, round: Round, node: NodeId, sample: Sample) {
        (self.heard, self.node) = (round, node);
        self.samples.push_front(sample);
        self.samples.truncate(PRESENT);
    }

    /// Once a round. It has got the share `reach` of the original events.
    pub fn extend_pattern(&mut self, reach: f64) {
        let load = self.samples.front().map_or(0.0, |it| {
            let least = LEAST_COVERED.1 * it.span.as_secs_f64();
            it.usage.spent.as_secs_f64() / covered(it).max(least).max(1e-3) / reach
        });
        self.loads.push_front(load);
        self.loads.truncate(PATTERN);
    }

    pub fn rounds(&self) -> usize {
        self.loads.len()
    }

    /// Newest first. Before it was known, it counts as its mean.
    pub fn pattern(&self, rounds: usize, is_flattened: bool) -> Vec<f64> {
        let usual = std::iter::repeat(mean(self.loads.iter().copied()));
        self.loads.iter().copied().filter(|_| !is_flattened).chain(usual).take(rounds).collect()
    }

    /// At present, for each second of its input.
    pub fn rate(&self, of: impl Fn(&Usage) -> f64) -> f64 {
        let sum = |of: &dyn Fn(&Sample) -> f64| self.samples.iter().map(of).sum::<f64>();
        let least = LEAST_COVERED.0 * sum(&|it| it.span.as_secs_f64());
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
