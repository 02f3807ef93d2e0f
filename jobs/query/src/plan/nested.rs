//! A finished plan as a leaf of another, where no optimizer can reach it.

use std::{fmt, sync::Arc};

use datafusion::{
    common::{internal_err, tree_node::TreeNodeRecursion},
    error::Result,
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::{EquivalenceProperties, PhysicalExpr},
    physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties},
};

use super::{Plan, partitions, properties};

#[derive(Debug)]
pub struct Nested {
    pub plan: Plan,
    /// If so it gets stages of its own, which all its readers read. If not it joins its reader's.
    pub is_shared: bool,
    properties: Arc<PlanProperties>,
}

impl Nested {
    pub fn of(plan: Plan, is_shared: bool) -> Plan {
        let properties = properties(EquivalenceProperties::new(plan.schema()), partitions(&plan));
        Arc::new(Self { plan, is_shared, properties })
    }
}

impl DisplayAs for Nested {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Nested")
    }
}

impl ExecutionPlan for Nested {
    fn name(&self) -> &str {
        "NestedExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Plan>) -> Result<Plan> {
        Ok(self)
    }

    fn execute(&self, _: usize, _: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        internal_err!("a nested plan was not cut into stages")
    }
}
