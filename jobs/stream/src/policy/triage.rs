//! Which events run now, if only a share of them can: those with the highest scores.
//!
//! They come a few at a time, so they are ranked among those that have lately come. An allowance holds
//! the share even if scores keep rising or falling.

use std::collections::VecDeque;

const REMEMBERED: usize = 1024;
/// Events that may be saved up, for when better ones come.
const MAX_ALLOWANCE: f64 = 64.0;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// A score, and what breaks ties.
type Rank = (f64, u64);

/// The numbers of successive events, spread evenly and in step with no cycle of keys.
pub fn scattered(number: u64) -> u64 {
    number.wrapping_mul(GOLDEN_RATIO)
}

fn best_first(a: &Rank, b: &Rank) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(b.1.cmp(&a.1))
}

#[derive(Default)]
pub struct Triage {
    recent: VecDeque<Rank>,
    seen: u64,
    allowance: f64,
}

impl Triage {
    /// For each score, whether its event runs now.
    pub fn admit(&mut self, scores: &[f64], share: f64) -> Vec<bool> {
        let ranks = scores.iter().zip(self.seen..).map(|(score, it)| (*score, scattered(it)));
        let mut ranks: Vec<_> = ranks.collect();
        self.seen += ranks.len() as u64;
        self.recent.extend(&ranks);
        self.recent.drain(..self.recent.len().saturating_sub(REMEMBERED.max(ranks.len())));

        let mut recent = Vec::from(self.recent.clone());
        let place = (share * recent.len() as f64) as usize;
        let deserving = ahead_of(place, &mut recent);
        let deserving = ranks.iter().filter(|it| deserving(it)).count() as f64;
        self.allowance += share * ranks.len() as f64;
        let count = deserving.clamp(self.allowance - MAX_ALLOWANCE, self.allowance).floor();
        self.allowance -= count;
        let in_order = ranks.clone();
        in_order.iter().map(ahead_of(count as usize, &mut ranks)).collect()
    }
}

/// Whether a rank is among the best `count` of `ranks`.
fn ahead_of(count: usize, ranks: &mut [Rank]) -> impl Fn(&Rank) -> bool + use<> {
    let bar = (count < ranks.len()).then(|| *ranks.select_nth_unstable_by(count, best_first).1);
    move |rank| bar.is_none_or(|bar| best_first(rank, &bar).is_lt())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn admitted(scores: &[f64], at_once: usize, share: f64) -> Vec<f64> {
        let mut triage = Triage::default();
        let verdicts = scores.chunks(at_once).flat_map(|it| triage.admit(it, share));
        verdicts.zip(scores).filter_map(|(runs, score)| runs.then_some(*score)).collect()
    }

    #[test]
    fn the_lowest_scores_wait_even_if_events_come_one_by_one() {
        let scores = Vec::from_iter((0..5000).map(|it| f64::from(it * 37 % 100)));
        let admitted = admitted(&scores, 1, 0.3);
        let poor = admitted.iter().filter(|it| **it < 69.0).count();
        assert!(admitted.len() > 1400 && poor < 15, "{poor} of {}", admitted.len());
    }

    proptest! {
        #[test]
        fn the_share_holds_wherever_scores_drift(
            drift in -1..=1, at_once in 50..2000_usize, share in 0.0..=1.0,
        ) {
            let scores = Vec::from_iter((0..2000).map(|it| f64::from(it * drift)));
            let short = share * 2000.0 - admitted(&scores, at_once, share).len() as f64;
            prop_assert!((-1e-6..=MAX_ALLOWANCE + 1.0).contains(&short), "{short}");
        }
    }
}
