//! How much each query sheds, as a linear program.
//!
//! A query's **reach** is the share of the original events that it gets through, after all that is shed
//! by it and before it. Every load is in proportion to one reach. The program makes the most of the
//! queries' worth within every limit. What a reader would shed is then shed by the query that it reads,
//! if that has no use for it either.

use microlp::{ComparisonOp, LinearExpr, OptimizationDirection, Problem, Variable};

/// Each quarter of a reach is worth a little less than the last, so that equals shed alike.
const SLOPES: [f64; 4] = [1.15, 1.05, 0.95, 0.85];
/// Against a worth of 1. Even what is worth nothing is not shed for nothing.
const LEAST_WORTH: f64 = 1e-3;
/// For each capacity by which a limit is passed, as it must be if what may not be shed does not fit.
const PENALTY: f64 = 100.0;

#[derive(Debug, Clone)]
pub struct Flow {
    /// Of its full output.
    pub worth: f64,
    pub may_shed: bool,
    /// Each a flow before it, or else a stream.
    pub inputs: Vec<Option<usize>>,
}

/// The cores of a node, or its link.
#[derive(Debug, Clone)]
pub struct Limit {
    pub capacity: f64,
    /// At the full reach of that flow, or whatever is shed.
    pub loads: Vec<(Option<usize>, f64)>,
}

impl Limit {
    /// As a share of its capacity.
    pub fn demand(&self) -> f64 {
        self.loads.iter().map(|(_, load)| load).sum::<f64>() / self.capacity
    }
}

impl Flow {
    /// The reach of its inputs.
    pub fn supply(&self, reaches: &[f64]) -> f64 {
        super::balance::mean(self.inputs.iter().map(|it| it.map_or(1.0, |flow| reaches[flow])))
    }
}

/// Of some reaches, each with its factor. Also returns the constant part.
fn sum(
    reaches: &[[Variable; 4]],
    terms: impl Iterator<Item = (Option<usize>, f64)>,
) -> (LinearExpr, f64) {
    let (mut factors, mut constant) = (std::collections::BTreeMap::new(), 0.0);
    for (flow, factor) in terms {
        *flow.map_or(&mut constant, |it| factors.entry(it).or_default()) += factor;
    }
    let parts = factors.into_iter().flat_map(|(flow, factor)| reaches[flow].map(|it| (it, factor)));
    (parts.collect(), constant)
}

/// Each flow's reach. `None` if the solver fails.
pub fn plan(flows: &[Flow], limits: &[Limit]) -> Option<Vec<f64>> {
    let mut problem = Problem::new(OptimizationDirection::Maximize);
    let most = flows.iter().map(|it| it.worth).fold(f64::MIN_POSITIVE, f64::max);
    let quarters = |flow: &Flow| {
        SLOPES.map(|it| problem.add_var(it * LEAST_WORTH.max(flow.worth / most), (0.0, 0.25)))
    };
    let reaches: Vec<_> = flows.iter().map(quarters).collect();
    for (number, flow) in flows.iter().enumerate() {
        let supply = flow.inputs.iter().map(|it| (*it, -1.0 / flow.inputs.len() as f64));
        let (excess, constant) = sum(&reaches, supply.chain([(Some(number), 1.0)]));
        let comparison = if flow.may_shed { ComparisonOp::Le } else { ComparisonOp::Eq };
        problem.add_constraint(excess, comparison, -constant);
    }
    for Limit { capacity, loads } in limits {
        let (mut load, constant) = sum(&reaches, loads.iter().map(|it| (it.0, it.1 / capacity)));
        load.add(problem.add_var(-PENALTY, (0.0, f64::INFINITY)), -1.0);
        problem.add_constraint(load, ComparisonOp::Le, 1.0 - constant);
    }
    let solution = problem.solve().ok()?.into_solution().ok()?;
    Some(reaches.iter().map(|it| it.iter().map(|it| solution.var_value(*it)).sum()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(worth: f64, input: Option<usize>) -> Flow {
        Flow { worth, may_shed: true, inputs: vec![input] }
    }

    fn limit(capacity: f64, loads: &[(usize, f64)]) -> Limit {
        Limit { capacity, loads: loads.iter().map(|it| (Some(it.0), it.1)).collect() }
    }

    fn losses(flows: &[Flow], limits: &[Limit]) -> Vec<f64> {
        plan(flows, limits).unwrap().iter().map(|it| (100.0 * (1.0 - it)).round()).collect()
    }

    #[test]
    fn the_reference_case_loses_9_and_64_per_cent() {
        let limits = [limit(4.0, &[(0, 4.0), (1, 1.0)]), limit(2.0, &[(0, 1.0), (1, 3.0)])];
        assert_eq!(losses(&[flow(1.0, None), flow(1.0, None)], &limits), [9.0, 64.0]);
    }

    #[test]
    fn a_query_sheds_for_its_reader_on_another_node() {
        let flows = [flow(0.0, None), flow(0.0, None), flow(1.0, Some(0)), flow(1.0, Some(1))];
        let limits = [limit(4.0, &[(0, 4.0), (1, 1.0)]), limit(2.0, &[(2, 1.0), (3, 3.0)])];
        assert_eq!(losses(&flows, &limits), [9.0, 64.0, 9.0, 64.0]);
    }

    #[test]
    fn equals_shed_alike_and_the_worthier_last() {
        let limits = [limit(1.0, &[(0, 1.0), (1, 1.0)])];
        assert_eq!(losses(&[flow(1.0, None), flow(1.05, None)], &limits), [50.0, 50.0]);
        assert_eq!(losses(&[flow(1.0, None), flow(2.0, None)], &limits), [100.0, 0.0]);
    }

    #[test]
    fn what_may_not_be_shed_is_not_even_if_it_does_not_fit() {
        let flows = [Flow { may_shed: false, ..flow(1.0, None) }, flow(9.0, None), flow(0.0, None)];
        assert_eq!(losses(&flows, &[limit(1.0, &[(0, 3.0), (1, 1.0)])]), [0.0, 100.0, 0.0]);
    }
}
