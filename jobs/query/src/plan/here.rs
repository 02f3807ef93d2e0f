//! Queries that need no job, and run on their submitter: those that read nothing but values, the
//! catalog, and mutable dataframes by key.

use std::sync::{Arc, OnceLock};

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    compute::{cast, concat},
    datatypes::{Field, Schema, SchemaRef},
};
use datafusion::{
    catalog::TableProvider,
    common::tree_node::{Transformed, TreeNode, TreeNodeRecursion},
    datasource::{cte_worktable::CteWorkTable, provider_as_source},
    error::Result,
    execution::{
        TaskContext,
        disk_manager::{DiskManagerBuilder, DiskManagerMode},
        runtime_env::RuntimeEnvBuilder,
    },
    logical_expr::{Expr, LogicalPlan, TableScan},
    physical_plan::execute_stream,
};
use futures::TryStreamExt;

use super::{evaluate::has_user_code, keys::Pinned, rowset::Rowset, session::Session};
pub use super::{
    evaluate::{batch_of, needs_more_than_its_row},
    provider_of,
};
use crate::{Error, catalog::Held, frame::FrameTable};

/// For its operators, and as much again for its rows.
const MEMORY_BYTES: usize = 128 << 20;

/// A plan whose every table is in memory, once its lookups have been made.
pub struct Local {
    plan: LogicalPlan,
    lookups: Vec<(Pinned, Arc<Held>)>,
    pub reads_a_table: bool,
}

/// `input` with `held` in the place of its one table.
fn reading(input: LogicalPlan, held: &Arc<Held>) -> Result<LogicalPlan> {
    let replace = |node| match node {
        LogicalPlan::TableScan(scan) => {
            let source = provider_as_source(held.clone());
            Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan })))
        }
        other => Ok(Transformed::no(other)),
    };
    Ok(input.transform_down(replace)?.data)
}

fn frame_under(plan: &LogicalPlan) -> Option<Arc<FrameTable>> {
    match plan {
        LogicalPlan::SubqueryAlias(alias) => frame_under(&alias.input),
        LogicalPlan::TableScan(scan) => provider_of(scan),
        _ => None,
    }
}

impl Local {
    pub fn of(rowset: &Rowset) -> Result<Option<Self>> {
        let (mut lookups, mut is_local, mut reads_a_table) =
            (Vec::new(), rowset.then.is_none(), false);
        let plan = rowset.query.clone().transform_down_with_subqueries(|node| {
            node.apply_expressions(|it| {
                is_local &= !has_user_code(it);
                Ok(TreeNodeRecursion::Continue)
            })?;
            match &node {
                LogicalPlan::Filter(filter) if let Some(frame) = frame_under(&filter.input) => {
                    let Some(pinned) = Pinned::of(frame, &filter.predicate) else {
                        return Ok(Transformed::no(node));
                    };
                    let held =
                        Arc::new(Held { schema: pinned.frame.schema(), rows: OnceLock::new() });
                    lookups.push((pinned, held.clone()));
                    return node.map_children(|input| reading(input, &held).map(Transformed::yes));
                }
                LogicalPlan::TableScan(scan) if provider_of::<Held>(scan).is_some() => {
                    reads_a_table = true
                }
                LogicalPlan::TableScan(scan) => {
                    is_local &= provider_of::<CteWorkTable>(scan).is_some()
                }
                _ => {}
            }
            Ok(Transformed::no(node))
        })?;
        // Values alone may stand for any number of rows, as in `unnest(range(…))`.
        let is_small = reads_a_table || is_simple(&plan.data);
        Ok((is_local && is_small).then_some(Self { plan: plan.data, lookups, reads_a_table }))
    }

    /// The batches have the types of `schema`.
    pub async fn run(
        self,
        session: &Session,
        schema: &SchemaRef,
    ) -> Result<(SchemaRef, Vec<RecordBatch>), Error> {
        for (pinned, held) in self.lookups {
            held.rows.set(pinned.look_up(session).await?).ok();
        }
        let batches = match is_simple(&self.plan) {
            true => vec![session.interpret(&self.plan)?],
            false => session.execute(&self.plan).await?,
        };
        let fields = schema.fields().iter().map(|it| it.as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
        let typed = |batch: RecordBatch| {
            let columns = batch
                .columns()
                .iter()
                .zip(schema.fields())
                .map(|(it, field)| cast(it, field.data_type()));
            let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            RecordBatch::try_new_with_options(
                schema.clone(),
                columns.collect::<Result<_, _>>()?,
                &options,
            )
        };
        Ok((schema.clone(), batches.into_iter().map(typed).collect::<Result<_, _>>()?))
    }
}

/// Optimizing such a plan would take several times as long as its lookup.
fn is_simple(plan: &LogicalPlan) -> bool {
    use LogicalPlan::*;
    let stop_if_hard = |it: &Expr| {
        Ok(if needs_more_than_its_row(it) {
            TreeNodeRecursion::Stop
        } else {
            TreeNodeRecursion::Continue
        })
    };
    let is_plain = match plan {
        TableScan(scan) => scan.projection.is_none(),
        other => matches!(
            other,
            Projection(_) | Filter(_) | SubqueryAlias(_) | Values(_) | EmptyRelation(_)
        ),
    };
    is_plain
        && plan.apply_expressions(stop_if_hard).is_ok_and(|it| it != TreeNodeRecursion::Stop)
        && plan.inputs().into_iter().all(is_simple)
}

impl Session {
    /// For a plan that [`is_simple`].
    fn interpret(&self, plan: &LogicalPlan) -> Result<RecordBatch> {
        match plan {
            LogicalPlan::SubqueryAlias(alias) => self.interpret(&alias.input),
            LogicalPlan::Filter(it) => {
                self.sift(&it.predicate, it.input.schema(), &self.interpret(&it.input)?)
            }
            LogicalPlan::Projection(it) => {
                let rows = self.interpret(&it.input)?;
                let columns =
                    it.expr.iter().map(|expr| self.evaluate(expr, it.input.schema(), &rows));
                batch_of(columns.collect::<Result<_>>()?, rows.num_rows())
            }
            LogicalPlan::Values(it) => {
                let column = |(position, field): (usize, &Arc<Field>)| {
                    let cells = it
                        .values
                        .iter()
                        .map(|row| Ok(cast(&self.constant(&row[position])?, field.data_type())?));
                    let cells = cells.collect::<Result<Vec<_>>>()?;
                    Ok(concat(&Vec::from_iter(cells.iter().map(|it| &**it)))?)
                };
                batch_of(
                    it.schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?,
                    it.values.len(),
                )
            }
            LogicalPlan::TableScan(scan)
                if let Some(rows) =
                    provider_of::<Held>(scan).and_then(|it| it.rows.get().cloned()) =>
            {
                Ok(rows)
            }
            LogicalPlan::EmptyRelation(it) if it.produce_one_row => batch_of(Vec::new(), 1),
            empty => Ok(RecordBatch::new_empty(empty.schema().inner().clone())),
        }
    }

    async fn execute(&self, plan: &LogicalPlan) -> Result<Vec<RecordBatch>, Error> {
        let mut state = self.state().clone();
        state.config_mut().options_mut().execution.target_partitions = 1;
        let no_disk = DiskManagerBuilder::default().with_mode(DiskManagerMode::Disabled);
        let runtime = RuntimeEnvBuilder::new()
            .with_memory_limit(MEMORY_BYTES, 1.0)
            .with_disk_manager_builder(no_disk);
        let task = TaskContext::from(&state).with_runtime(runtime.build_arc()?);
        let mut stream = execute_stream(state.create_physical_plan(plan).await?, task.into())?;
        let (mut batches, mut bytes) = (Vec::new(), 0);
        while let Some(batch) = stream.try_next().await? {
            bytes += batch.get_array_memory_size();
            if bytes > MEMORY_BYTES {
                return Err(Error::Failed("a query that runs no job has at most 128 MiB of rows: does a recursion never end?".into()));
            }
            batches.push(batch);
            tokio::task::yield_now().await;
        }
        Ok(batches)
    }
}
