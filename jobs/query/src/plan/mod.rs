//! From a query to the stages that compute it.

mod broadcast;
mod cut;
mod estimate;
mod join_order;
pub mod leaf;
pub mod output;
pub mod session;
mod table;
pub mod wire;

use std::sync::Arc;

use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};

pub use self::{
    broadcast::is_right_across_vertices,
    cut::Cutter,
    table::{Content, FileTable},
};

pub type Plan = Arc<dyn ExecutionPlan>;

pub fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}
