//! Which fragment to move.
//!
//! A node's **strain** is the mean square of its load over its capacity. That is the square of the mean
//! plus the variance, and the variance of a sum has the covariances of its terms. So one number asks both
//! for even means, and for fragments whose peaks do not meet. Each move lowers the sum of all strains, so
//! under a load that keeps its pattern no placement comes back.

/// Of its capacity. Fragments leave only a node whose peaks are higher.
const CROWDED: f64 = 0.7;
const PEAK_QUANTILE: f64 = 0.9;
/// Of the strain of the two nodes.
const MIN_RELIEF: f64 = 0.1;

#[derive(Clone)]
pub struct Tenant {
    pub node: usize,
    /// Cores, at the same moments for all.
    pub loads: Vec<f64>,
    pub may_go_to: Vec<usize>,
}

#[derive(Debug, PartialEq)]
pub struct Move {
    pub tenant: usize,
    pub to: usize,
    /// For the node that it leaves and the one that it goes to: the peak as a share of the capacity, and
    /// the correlation of its load with that of the others there.
    pub peaks: [f64; 2],
    pub correlations: [f64; 2],
}

pub fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len().max(1);
    values.sum::<f64>() / count as f64
}

fn mean_product(a: &[f64], b: &[f64]) -> f64 {
    mean(a.iter().zip(b).map(|(a, b)| a * b))
}

/// Zero if either is steady.
fn correlation(a: &[f64], b: &[f64]) -> f64 {
    let covariance = |a: &[f64], b: &[f64]| {
        mean_product(a, b) - mean(a.iter().copied()) * mean(b.iter().copied())
    };
    let spread = (covariance(a, a) * covariance(b, b)).sqrt();
    if spread > 1e-9 { covariance(a, b) / spread } else { 0.0 }
}

fn peak(loads: &[f64]) -> f64 {
    let mut loads = loads.to_vec();
    loads.sort_by(f64::total_cmp);
    loads.get((PEAK_QUANTILE * loads.len() as f64) as usize).copied().unwrap_or(0.0)
}

fn plus(sum: &[f64], sign: f64, loads: &[f64]) -> Vec<f64> {
    sum.iter().zip(loads).map(|(sum, load)| sum + sign * load).collect()
}

/// `capacities` are by node.
pub fn best_move(capacities: &[f64], tenants: &[Tenant]) -> Option<Move> {
    let mut sums = vec![vec![0.0; tenants.first()?.loads.len()]; capacities.len()];
    tenants.iter().for_each(|it| sums[it.node] = plus(&sums[it.node], 1.0, &it.loads));
    let peaks = Vec::from_iter(sums.iter().zip(capacities).map(|(it, most)| peak(it) / most));
    let strain = |node: usize, loads: &[f64]| mean_product(loads, loads) / capacities[node];

    let (mut best, mut best_relief) = (None, 0.0);
    for (tenant, Tenant { node, loads, may_go_to }) in tenants.iter().enumerate() {
        let (from, left) = (*node, plus(&sums[*node], -1.0, loads));
        for &to in may_go_to.iter().filter(|it| **it != from && peaks[from] > CROWDED) {
            let before = strain(from, &sums[from]) + strain(to, &sums[to]);
            let relief = before - strain(from, &left) - strain(to, &plus(&sums[to], 1.0, loads));
            if relief > f64::max(best_relief, MIN_RELIEF * before) {
                let correlations = [correlation(loads, &left), correlation(loads, &sums[to])];
                best = Some(Move { tenant, to, peaks: [peaks[from], peaks[to]], correlations });
                best_relief = relief;
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    /// Every placement on the way.
    fn settle(capacities: &[f64], tenants: &[(usize, Vec<f64>)]) -> Vec<Vec<usize>> {
        let tenant = |(node, loads): &(usize, Vec<f64>)| Tenant {
            node: *node,
            loads: loads.clone(),
            may_go_to: (0..capacities.len()).collect(),
        };
        let (mut tenants, mut seen) = (Vec::from_iter(tenants.iter().map(tenant)), Vec::new());
        loop {
            let placement = Vec::from_iter(tenants.iter().map(|it| it.node));
            assert!(!seen.contains(&placement), "back at {placement:?}");
            seen.push(placement);
            let Some(Move { tenant, to, .. }) = best_move(capacities, &tenants) else { break };
            tenants[tenant].node = to;
        }
        seen
    }

    #[test]
    fn loads_that_peak_together_are_parted_though_the_means_are_even() {
        let (day, night) = (vec![0.8, 0.0], vec![0.0, 0.8]);
        let tenants = [(0, day.clone()), (0, day), (1, night.clone()), (1, night)];
        assert_eq!(settle(&[1.0, 1.0], &tenants).pop().unwrap(), [1, 0, 0, 1]);
    }

    #[test]
    fn steady_loads_are_spread_by_capacity() {
        let placed = settle(&[1.0, 3.0], &vec![(0, vec![0.9]); 4]).pop().unwrap();
        assert_eq!(placed.iter().filter(|it| **it == 1).count(), 3);
    }

    #[test]
    fn nothing_moves_off_a_node_with_room_or_to_no_gain() {
        assert_eq!(settle(&[1.0, 1.0], &vec![(0, vec![0.3]); 2]).len(), 1);
        assert_eq!(settle(&[1.0, 1.0], &[(0, vec![5.0])]).len(), 1);
    }

    proptest! {
        #[test]
        fn moves_come_to_an_end(
            capacities in vec(0.5..4.0, 3), tenants in vec((0..3_usize, vec(0.0..2.0, 6)), 1..10),
        ) {
            prop_assert!(settle(&capacities, &tenants).len() <= 3 * tenants.len());
        }
    }
}
