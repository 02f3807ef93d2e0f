//! The same plan with joins that sort, and so can spill.

use std::sync::Arc;

use arrow::compute::SortOptions;
use datafusion::{
    common::tree_node::{Transformed, TransformedResult, TreeNode},
    error::Result,
    physical_expr::{LexOrdering, PhysicalSortExpr},
    physical_plan::{
        ExecutionPlan, ExecutionPlanProperties,
        joins::{HashJoinExec, PartitionMode, SortMergeJoinExec},
        limit::LocalLimitExec,
        sorts::sort::SortExec,
    },
};

use crate::plan::{
    Plan, is_right_across_vertices,
    leaf::{Deal, Leaf, Source},
    partitions,
};

pub fn without_hash_joins(plan: Plan) -> Result<Plan> {
    let replace = |plan: Plan| match plan
        .downcast_ref::<HashJoinExec>()
        .and_then(|join| Some((join, left_side(join)?)))
    {
        Some((join, left)) => by_sorting(join, left).map(Transformed::yes),
        None => Ok(Transformed::no(plan)),
    };
    plan.transform_up(replace).data()
}

/// With a partition for each of the right side's. `None` if sorting cannot do this join.
fn left_side(join: &HashJoinExec) -> Option<Plan> {
    let wanted = partitions(&join.right);
    match join.left.downcast_ref::<Leaf>() {
        _ if join.null_aware => None,
        _ if join.mode == PartitionMode::Partitioned || wanted == 1 => Some(join.left.clone()),
        Some(Leaf { source: source @ Source::Channels(_, Deal::All), .. })
            if is_right_across_vertices(join.join_type) =>
        {
            Some(Arc::new(Leaf::new(
                source.clone(),
                join.left.equivalence_properties().clone(),
                wanted,
            )))
        }
        _ => None,
    }
}

fn sorted(plan: Plan, order: Option<LexOrdering>) -> Plan {
    match order {
        Some(order) => Arc::new(SortExec::new(order, plan).with_preserve_partitioning(true)),
        None => plan,
    }
}

fn by_sorting(join: &HashJoinExec, left: Plan) -> Result<Plan> {
    let (left_keys, right_keys): (Vec<_>, Vec<_>) = join.on.iter().cloned().unzip();
    let by = |keys: Vec<_>| LexOrdering::new(keys.into_iter().map(PhysicalSortExpr::new_default));
    let merge = SortMergeJoinExec::try_new(
        sorted(left, by(left_keys)),
        sorted(join.right.clone(), by(right_keys)),
        join.on.clone(),
        join.filter.clone(),
        join.join_type,
        vec![SortOptions::default(); join.on.len()],
        join.null_equality,
    )?;
    let merge = merge.with_projection(join.projection.as_deref().map(<[_]>::to_vec))?;
    // A hash join keeps the order of its right side, and what is above may count on that.
    let plan = sorted(Arc::new(merge), join.properties().output_ordering().cloned());
    Ok(match join.fetch() {
        Some(rows) => Arc::new(LocalLimitExec::new(plan, rows)),
        None => plan,
    })
}
