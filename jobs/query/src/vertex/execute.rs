//! Running one partition of a stage's plan, within the vertex's memory.

use std::sync::Arc;

use datafusion::{
    error::DataFusionError,
    execution::{
        TaskContext,
        memory_pool::{FairSpillPool, MemoryLimit, MemoryPool},
        runtime_env::RuntimeEnv,
    },
};
use dunlin_dag::Context;
use dunlin_gossip::codec;

use super::{Inputs, Sink, SqlProgram, rations::Rations, spilling};
use crate::{
    Error,
    host::Host,
    plan::{session::BLANK, wire},
};

const BATCH_ROWS: usize = 8192;
/// When memory has run out once.
const FRUGAL_BATCH_ROWS: usize = 1024;
/// What a sink may gather before it writes: this part of the vertex's memory, up to a limit.
const SINK_SHARE: usize = 8;
const MAX_SINK_BYTES: usize = 16 << 20;

impl SqlProgram {
    /// Hash joins are quick, and cannot spill. No estimate says for sure whether one will fit, so
    /// it is tried, and the vertex starts over by sorting if it does not.
    pub(super) async fn execute(
        &self,
        plan: &[u8],
        sink: Sink,
        context: &Arc<Context>,
        host: &Arc<Host>,
    ) -> Result<(), Error> {
        let sink_bytes = (self.facilities.vertex_memory_bytes / SINK_SHARE).min(MAX_SINK_BYTES);
        let attempt = async |is_frugal: bool| {
            let shares = codec::decode(context.argument()).map_err(std::io::Error::from)?;
            let inputs = Arc::new(Inputs { context: context.clone(), shares, host: host.clone() });
            let bytes = self.facilities.vertex_memory_bytes - sink_bytes;
            let mut task = self.task(inputs.clone(), BATCH_ROWS, FairSpillPool::new(bytes));
            let mut plan = wire::decode(plan, &task)?;
            if is_frugal {
                plan = spilling::without_hash_joins(plan)?;
                task = self.task(inputs, FRUGAL_BATCH_ROWS, Rations::of(bytes, &plan, sink)?);
            }
            sink.fill(plan, task, context, sink_bytes).await
        };
        let is_out_of_memory = |error: &DataFusionError| {
            matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
        };
        let mut outcome = attempt(false).await;
        if outcome.as_ref().is_err_and(is_out_of_memory) {
            context.start_over().await;
            *host.findings.lock() = Default::default();
            outcome = attempt(true).await;
        }
        outcome.map_err(|error| match is_out_of_memory(&error) {
            true => Error::Failed(format!(
                "a vertex needs more than its {} of memory: raise the nodes' `memory`, or lower their `slots`\n  {}",
                bytesize::ByteSize(self.facilities.vertex_memory_bytes as u64),
                Error::from(error)
            )),
            false => error.into(),
        })
    }

    fn task(
        &self,
        inputs: Arc<Inputs>,
        batch_rows: usize,
        pool: impl MemoryPool,
    ) -> Arc<TaskContext> {
        let mut config = BLANK.config().clone().with_batch_size(batch_rows).with_extension(inputs);
        if let MemoryLimit::Finite(bytes) = pool.memory_limit() {
            let reserved = &mut config.options_mut().execution.sort_spill_reservation_bytes;
            *reserved = (bytes / 8).min(*reserved);
        }
        let mut runtime = RuntimeEnv::clone(&self.runtime);
        runtime.memory_pool = Arc::new(pool);
        Arc::new(
            TaskContext::from(&*BLANK).with_session_config(config).with_runtime(runtime.into()),
        )
    }
}
