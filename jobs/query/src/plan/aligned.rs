//! Joins of tables that are partitioned alike. DataFusion spares the shuffle only if the partition key
//! is all that they are joined on, though part of it is enough.

use std::sync::Arc;

use datafusion::{
    common::tree_node::{Transformed, TransformedResult, TreeNode},
    error::Result,
    physical_expr::PhysicalExpr,
    physical_plan::{
        ExecutionPlanProperties, Partitioning,
        coalesce_partitions::CoalescePartitionsExec,
        filter::FilterExec,
        joins::{HashJoinExec, PartitionMode},
        projection::ProjectionExec,
        repartition::RepartitionExec,
    },
};

use super::{Plan, broadcast::can_broadcast, leaf::Leaf, with_children};

/// Whether rows of `left` and `right` that `join` would match are in partitions of the same number.
pub fn are_aligned(join: &HashJoinExec, left: &Plan, right: &Plan) -> bool {
    let (Partitioning::Hash(left_key, count), Partitioning::Hash(right_key, right_count)) =
        (left.output_partitioning(), right.output_partitioning())
    else {
        return false;
    };
    let is = |side: &Plan, a: &Arc<dyn PhysicalExpr>, b| {
        side.equivalence_properties().eq_group().exprs_equal(a, b)
    };
    let are_compared = |(a, b)| {
        join.on.iter().any(|(on_left, on_right)| is(left, on_left, a) && is(right, on_right, b))
    };
    (count, left_key.len()) == (right_count, right_key.len())
        && left_key.iter().zip(right_key).all(are_compared)
}

fn as_partitioned(plan: &Plan) -> Option<&HashJoinExec> {
    plan.downcast_ref::<HashJoinExec>().filter(|join| join.mode == PartitionMode::Partitioned)
}

/// `plan` without the shuffles of the joins at its top, if those can all do without.
fn unshuffled(plan: &Plan) -> Option<Plan> {
    if let Some(shuffle) = plan.downcast_ref::<RepartitionExec>() {
        return Some(shuffle.input().clone());
    } else if as_partitioned(plan).is_none()
        && !plan.is::<ProjectionExec>()
        && !plan.is::<FilterExec>()
    {
        return Some(plan.clone());
    }
    let children = plan.children().into_iter().map(unshuffled).collect::<Option<Vec<_>>>()?;
    let is_right =
        as_partitioned(plan).is_none_or(|join| are_aligned(join, &children[0], &children[1]));
    is_right.then(|| with_children(plan, children).ok())?
}

/// `is_paired` says that something above matches its partitions with another plan's, by their numbers.
/// Whatever else lies above needs only that equal keys stay together, as they do.
fn mend(plan: &Plan, is_paired: bool) -> Result<Plan> {
    if let Some(mended) = as_partitioned(plan).filter(|_| !is_paired).and_then(|_| unshuffled(plan))
    {
        return Ok(mended);
    }
    let deals_anew = plan.is::<RepartitionExec>() || plan.is::<CoalescePartitionsExec>();
    let is_broadcast = can_broadcast(plan);
    let is_paired = !deals_anew && (is_paired || plan.children().len() > 1 && !is_broadcast);
    let mend_child = |child: Plan| {
        let mended = mend(&child, is_paired)?;
        Ok(Transformed::new_transformed(mended.clone(), !Arc::ptr_eq(&mended, &child)))
    };
    plan.clone().map_children(mend_child).data()
}

/// For a plan that DataFusion is done with, since its rules would put the shuffles back.
pub fn without_needless_shuffles(plan: Plan) -> Result<Plan> {
    let is_keyed = |it: &Plan| {
        Ok(it.is::<Leaf>() && matches!(it.output_partitioning(), Partitioning::Hash(..)))
    };
    if plan.exists(is_keyed)? { mend(&plan, false) } else { Ok(plan) }
}
