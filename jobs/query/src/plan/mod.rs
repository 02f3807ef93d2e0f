//! From a query to the stages that compute it.

mod aligned;
mod broadcast;
mod cut;
mod estimate;
mod evaluate;
pub mod here;
mod join_order;
mod keys;
pub mod leaf;
mod nested;
pub mod output;
pub mod rowset;
pub mod session;
mod sharing;
pub mod wire;

use std::sync::Arc;

use datafusion::{
    catalog::TableProvider,
    common::tree_node::{Transformed, TransformedResult, TreeNode},
    datasource::source_as_provider,
    error::Result,
    logical_expr::TableScan,
    physical_expr::EquivalenceProperties,
    physical_plan::{
        ExecutionPlan, ExecutionPlanProperties, Partitioning, PlanProperties,
        execution_plan::{Boundedness, EmissionType, SchedulingType},
    },
};

pub use self::{broadcast::is_right_across_vertices, cut::Cutter};

pub type Plan = Arc<dyn ExecutionPlan>;

pub fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

/// The table that `scan` reads, if it is a `T`.
pub fn provider_of<T: TableProvider>(scan: &TableScan) -> Option<Arc<T>> {
    (source_as_provider(&scan.source).ok()? as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()
}

fn with_children(plan: &Plan, children: impl IntoIterator<Item = Plan>) -> Result<Plan> {
    let mut children = children.into_iter();
    plan.clone().map_children(|old| Ok(Transformed::yes(children.next().unwrap_or(old)))).data()
}

/// Those of Dunlin's own operators. `known` is what the operators above may rely on.
pub fn properties(known: EquivalenceProperties, partitions: usize) -> Arc<PlanProperties> {
    let partitioning = Partitioning::UnknownPartitioning(partitions);
    let properties =
        PlanProperties::new(known, partitioning, EmissionType::Incremental, Boundedness::Bounded);
    Arc::new(properties.with_scheduling_type(SchedulingType::Cooperative))
}
