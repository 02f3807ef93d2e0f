//! In which order to test rows: first by what costs least for each row that it takes out.

/// Of the cost of the present order. Less is taken for noise.
const MIN_SAVING: f64 = 0.2;

/// What one filter has lately done.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub rows: f64,
    pub passed: f64,
    pub seconds: f64,
    /// Then another filter may be its guard, and it belongs behind them.
    pub has_failed: bool,
}

impl Tally {
    pub fn cost(&self) -> f64 {
        self.seconds / self.rows.max(1.0)
    }

    pub fn selectivity(&self) -> f64 {
        if self.rows > 0.0 { self.passed / self.rows } else { 1.0 }
    }

    fn rank(&self) -> f64 {
        let rejected = 1.0 - self.selectivity();
        if rejected > 0.0 { self.cost() / rejected } else { f64::MAX }
    }
}

/// `None` if theirs is good enough.
pub fn better_order(tallies: &[Tally]) -> Option<Vec<usize>> {
    let present = Vec::from_iter(0..tallies.len());
    let (mut best, cost) = (present.clone(), |order: &[usize]| {
        let all = order.iter().rev().map(|it| tallies[*it]);
        all.fold(0.0, |rest, it| it.cost() + it.selectivity() * rest)
    });
    best.sort_by(|a, b| {
        let (a, b) = (tallies[*a], tallies[*b]);
        a.has_failed.cmp(&b.has_failed).then(a.rank().total_cmp(&b.rank()))
    });
    let lacks_its_guard = !tallies.is_sorted_by_key(|it| it.has_failed);
    (lacks_its_guard || cost(&best) < (1.0 - MIN_SAVING) * cost(&present)).then_some(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(cost: f64, passed: f64) -> Tally {
        Tally { rows: 100.0, passed, seconds: 100.0 * cost, has_failed: false }
    }

    #[test]
    fn both_cost_and_selectivity_count() {
        let all = [filter(50.0, 10.0), filter(1.0, 99.0), filter(5.0, 20.0), Tally::default()];
        assert_eq!(better_order(&all), Some(vec![2, 0, 1, 3]));
    }

    #[test]
    fn a_small_saving_changes_nothing() {
        assert_eq!(better_order(&[filter(1.1, 50.0), filter(1.0, 45.0)]), None);
    }

    #[test]
    fn one_that_has_failed_goes_behind_and_stays() {
        let (failed, guard) = (Tally { has_failed: true, ..filter(1.0, 1.0) }, filter(9.0, 90.0));
        assert_eq!(better_order(&[failed, guard]), Some(vec![1, 0]));
        assert_eq!(better_order(&[guard, failed]), None);
    }
}
