//! The operator that passes each partition through user code.

use std::{fmt, sync::Arc};

use arrow::{
    array::{RecordBatch, UInt64Array},
    datatypes::SchemaRef,
};
use cpu_time::ThreadTime;
use datafusion::{
    common::tree_node::TreeNodeRecursion,
    error::Result,
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::{EquivalenceProperties, PhysicalExpr},
    physical_plan::{
        DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties,
        stream::RecordBatchStreamAdapter,
    },
};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use super::{Grouping, Program, UserCode, groups};
use crate::{
    bridge,
    plan::{Plan, partitions, properties},
    vertex::Inputs,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Step {
    Code(UserCode, Grouping),
    Program(Program),
    /// Adds a column that counts the rows, by which their order can be restored.
    Number,
}

/// It asks nothing of the optimizer, which never sees it: its input is shuffled and sorted by hand.
#[derive(Debug)]
pub struct ApplyExec {
    pub step: Step,
    input: Plan,
    properties: Arc<PlanProperties>,
}

impl ApplyExec {
    pub fn over(input: Plan, step: Step, schema: SchemaRef) -> Plan {
        let properties = properties(EquivalenceProperties::new(schema), partitions(&input));
        Arc::new(Self { step, input, properties })
    }

    pub fn verb(&self) -> &'static str {
        match &self.step {
            Step::Code(code, _) if code.role == super::Role::Reducer => "reduce",
            Step::Code(code, _) if code.role == super::Role::Combiner => "combine",
            Step::Code(..) => "process",
            Step::Program(_) => "program",
            Step::Number => "number",
        }
    }
}

impl DisplayAs for ApplyExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.step {
            Step::Code(code, _) => write!(f, "Apply: {} {}", code.role.noun(), code.name),
            Step::Program(program) => write!(f, "Apply: program {:?}", program.command),
            Step::Number => write!(f, "Apply: row numbers"),
        }
    }
}

impl ExecutionPlan for ApplyExec {
    fn name(&self) -> &str {
        "ApplyExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::over(
            children.pop().unwrap_or(self.input.clone()),
            self.step.clone(),
            self.schema(),
        ))
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let (vertex, schema) = (Inputs::of(&task)?, self.schema());
        let input = self.input.execute(partition, task)?;
        let batches = match self.step.clone() {
            Step::Code(code, grouping) => bridge::from_thread(move |send| {
                let began = ThreadTime::try_now();
                let outcome = groups::run(&code, &grouping, input, schema, &vertex.host, send);
                vertex
                    .context
                    .count(0, began.and_then(|began| began.try_elapsed()).unwrap_or_default());
                outcome
            }),
            Step::Program(program) => {
                return Ok(program.stream(input, schema, vertex.host.clone()));
            }
            Step::Number => {
                let mut next = 0;
                let number = move |batch: Result<RecordBatch>| {
                    let (_, mut columns, rows) = batch?.into_parts();
                    columns.push(Arc::new(UInt64Array::from_iter_values(next..next + rows as u64)));
                    next += rows as u64;
                    Ok(RecordBatch::try_new(schema.clone(), columns)?)
                };
                input.map(number).boxed()
            }
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
