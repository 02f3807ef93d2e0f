//! Where a vertex's rows go.

use std::{sync::Arc, time::Duration};

use arrow::{array::RecordBatch, compute::concat_batches};
use datafusion::{
    common::{internal_err, utils::memory::get_record_batch_memory_size},
    error::{DataFusionError, Result},
    execution::TaskContext,
    physical_plan::{
        Partitioning,
        metrics::Time,
        repartition::{BatchPartitioner, RepartitionExec},
        scalar_subquery::ScalarSubqueryExec,
    },
};
use dunlin_dag::Context;
use futures::{TryStreamExt, future::try_join_all};
use serde::{Deserialize, Serialize};

use crate::{
    ipc,
    plan::{Plan, partitions},
};

/// The most partitions that [`Sink::Runs`] deals to. The last takes the rest.
pub const RUNS: usize = 64;
/// A message becomes one batch of its reader.
const MESSAGE_ROWS: usize = 8192;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sink {
    Plain,
    /// As the repartition at the root of the plan says.
    Shuffle,
    /// In order, about so many bytes to each partition, so that several vertices can write them out.
    Runs(u64),
    /// The vertex executes every partition of the plan, each into its own channel.
    EveryPartition,
}

impl Sink {
    /// It gathers rows up to `buffer_bytes`, since a few large messages cost less than many small.
    pub async fn fill(
        self,
        plan: Plan,
        task: Arc<TaskContext>,
        context: &Context,
        buffer_bytes: usize,
    ) -> Result<()> {
        let (plan, partitioning) = if self == Self::Shuffle {
            without_shuffle(&plan)?
        } else {
            (plan, Partitioning::UnknownPartitioning(1))
        };
        let own = if partitions(&plan) == 1 { 0 } else { context.number() };
        let pour = async |partition, route, buffer_bytes| {
            let mut outlet = Outlet { context, route, gathered: Vec::new(), rows: 0, bytes: 0 };
            let (mut batches, enough_rows) = (
                plan.execute(partition, task.clone())?,
                MESSAGE_ROWS * partitioning.partition_count(),
            );
            while let Some(batch) = batches.try_next().await? {
                outlet.rows += batch.num_rows();
                outlet.bytes += get_record_batch_memory_size(&batch);
                outlet.gathered.push(batch);
                if outlet.rows >= enough_rows / 2 || outlet.bytes >= buffer_bytes {
                    outlet.flush().await?;
                }
            }
            outlet.flush().await
        };
        match self {
            Self::Plain => pour(own, Route::To(0), buffer_bytes).await,
            Self::Runs(run_bytes) => {
                pour(own, Route::Runs { run_bytes, sent_bytes: 0 }, buffer_bytes).await
            }
            Self::Shuffle => {
                let partitioner = BatchPartitioner::try_new(
                    partitioning.clone(),
                    Time::new(),
                    own,
                    partitions(&plan),
                )?;
                pour(own, Route::Shuffle(partitioner.into()), buffer_bytes).await
            }
            Self::EveryPartition => {
                let each = |partition| {
                    pour(partition, Route::To(partition), buffer_bytes / partitions(&plan))
                };
                try_join_all((0..partitions(&plan)).map(each)).await.map(drop)
            }
        }
    }
}

/// The subqueries stay above, since the partitioning may use them too.
fn without_shuffle(plan: &Plan) -> Result<(Plan, Partitioning)> {
    if let Some(shuffle) = plan.downcast_ref::<RepartitionExec>() {
        Ok((shuffle.input().clone(), shuffle.partitioning().clone()))
    } else if let Some(scope) = plan.downcast_ref::<ScalarSubqueryExec>() {
        let (input, partitioning) = without_shuffle(scope.input())?;
        Ok((
            Arc::new(ScalarSubqueryExec::new(
                input,
                scope.subqueries().to_vec(),
                scope.results().clone(),
            )),
            partitioning,
        ))
    } else {
        internal_err!("a stage that shuffles has no repartition")
    }
}

enum Route {
    To(usize),
    Shuffle(Box<BatchPartitioner>),
    Runs { run_bytes: u64, sent_bytes: u64 },
}

struct Outlet<'a> {
    context: &'a Context,
    route: Route,
    gathered: Vec<RecordBatch>,
    rows: usize,
    bytes: usize,
}

impl Outlet<'_> {
    async fn flush(&mut self) -> Result<()> {
        (self.rows, self.bytes) = (0, 0);
        let batch = match &std::mem::take(&mut self.gathered)[..] {
            [] => return Ok(()),
            [only] => only.clone(),
            several => concat_batches(several[0].schema_ref(), several)?,
        };
        self.context.count(batch.num_rows() as u64, Duration::ZERO);
        let parts = match &mut self.route {
            Route::To(partition) => vec![(*partition, batch)],
            Route::Runs { run_bytes, sent_bytes } => {
                vec![(((*sent_bytes / *run_bytes) as usize).min(RUNS - 1), batch)]
            }
            Route::Shuffle(partitioner) => {
                partitioner.partition_iter(batch)?.collect::<Result<_>>()?
            }
        };
        for (partition, part) in parts {
            for start in (0..part.num_rows()).step_by(MESSAGE_ROWS) {
                let message =
                    ipc::encode(&part.slice(start, MESSAGE_ROWS.min(part.num_rows() - start)))?;
                if let Route::Runs { sent_bytes, .. } = &mut self.route {
                    *sent_bytes += message.len() as u64;
                }
                let sent = self.context.send(partition, &message).await;
                sent.map_err(|error| DataFusionError::External(error.into()))?;
            }
        }
        Ok(())
    }
}
