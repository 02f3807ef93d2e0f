//! Which joins may have their left side sent whole to every vertex.

use std::sync::Arc;

use datafusion::{
    common::{
        JoinType,
        tree_node::{Transformed, TransformedResult, TreeNode},
    },
    config::ConfigOptions,
    error::Result,
    physical_optimizer::PhysicalOptimizerRule,
    physical_plan::joins::{CrossJoinExec, HashJoinExec, NestedLoopJoinExec, PartitionMode},
};

use super::{Plan, aligned::are_aligned};

/// The others give a left row's fate only when every right row has been seen, which no vertex has.
pub fn is_right_across_vertices(join: JoinType) -> bool {
    use JoinType::{Inner, Right, RightAnti, RightMark, RightSemi};
    matches!(join, Inner | Right | RightSemi | RightAnti | RightMark)
}

pub fn can_broadcast(plan: &Plan) -> bool {
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        join.mode == PartitionMode::CollectLeft && is_right_across_vertices(join.join_type)
    } else if let Some(join) = plan.downcast_ref::<NestedLoopJoinExec>() {
        is_right_across_vertices(*join.join_type())
    } else {
        plan.is::<CrossJoinExec>()
    }
}

/// Has the hash joins that cannot be broadcast shuffle both sides instead, and likewise those
/// whose sides need no shuffle.
#[derive(Debug)]
pub struct SafeBroadcasts;

impl PhysicalOptimizerRule for SafeBroadcasts {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let mend = |plan: Plan| match plan.downcast_ref::<HashJoinExec>() {
            // `NOT IN` needs every NULL of both sides, and runs in one vertex.
            Some(join)
                if (!can_broadcast(&plan) || are_aligned(join, &join.left, &join.right))
                    && !join.null_aware
                    && config.execution.target_partitions > 1 =>
            {
                let join =
                    join.builder().with_partition_mode(PartitionMode::Partitioned).build()?;
                Ok(Transformed::yes(Arc::new(join) as Plan))
            }
            _ => Ok(Transformed::no(plan)),
        };
        plan.transform_up(mend).data()
    }

    fn name(&self) -> &str {
        "safe_broadcasts"
    }

    fn schema_check(&self) -> bool {
        true
    }
}
