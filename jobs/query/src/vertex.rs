//! What a node runs for each vertex of a script.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::{
    execution::{
        SessionState, SessionStateBuilder, TaskContext,
        memory_pool::FairSpillPool,
        runtime_env::{RuntimeEnv, RuntimeEnvBuilder},
    },
    physical_plan::{
        ExecutionPlan,
        metrics::Time,
        repartition::{BatchPartitioner, RepartitionExec},
    },
};
use datafusion_proto::bytes::physical_plan_from_bytes_with_extension_codec;
use dunlin_dag::{Context, Failure, Product, Program, StageId};
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Intent, Payload, Upload};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    Encoder, Error, Format,
    extract::{
        scan::{Findings, InputId},
        split::Split,
    },
    ipc::{self, ChannelWriter},
    plan::{
        self,
        leaf::{LeafCodec, Source},
    },
    threads,
};

/// The code of a stage. A plan's vertices each get their splits as their argument.
#[derive(Serialize, Deserialize)]
pub enum Code {
    Plan {
        plan: Bytes,
        shuffles: bool,
    },
    /// Writes the rows of a stage of one vertex to a file, in their order.
    Output {
        rows: StageId,
        schema: Bytes,
        path: FilePath,
        intent: Intent,
        format: Format,
    },
}

/// What the leaves of a vertex's plan read from.
pub struct Inputs {
    context: Arc<Context>,
    splits: BTreeMap<InputId, Vec<Split>>,
    findings: Arc<Mutex<Findings>>,
}

impl Inputs {
    pub fn open(
        &self,
        source: &Source,
        partition: usize,
        schema: SchemaRef,
    ) -> BoxStream<'static, Result<RecordBatch, Error>> {
        let context = self.context.clone();
        match *source {
            Source::Stored(ref scan) => {
                let splits = self.splits.get(&scan.input).cloned().unwrap_or_default();
                scan.clone().batches(schema, splits, context, self.findings.clone()).boxed()
            }
            // In producer order, so that a rerun reads the same rows in the same order.
            Source::Shuffle { stage, producers } => stream::iter(0..producers)
                .flat_map(move |producer| ipc::batches(context.receive(stage, producer, partition)))
                .boxed(),
            Source::Gather { stage } => ipc::batches(context.receive(stage, partition, 0)).boxed(),
        }
    }
}

/// Runs the stages of scripts, all within one pool of memory.
#[derive(Clone)]
pub struct SqlProgram {
    runtime: Arc<RuntimeEnv>,
    /// Built at the first vertex, so that a node that only stores pays nothing for it.
    session: Arc<tokio::sync::OnceCell<SessionState>>,
}

impl SqlProgram {
    pub const NAME: &str = "sql";

    /// Sorts and aggregates that outgrow `memory_bytes` spill into `spill_folder`.
    pub fn new(memory_bytes: usize, spill_folder: &Path) -> Result<Self, Error> {
        let runtime =
            RuntimeEnvBuilder::new().with_memory_pool(Arc::new(FairSpillPool::new(memory_bytes)));
        Ok(Self {
            runtime: runtime.with_temp_file_path(spill_folder).build_arc()?,
            session: Arc::default(),
        })
    }

    async fn task_context(&self, inputs: Inputs) -> Result<Arc<TaskContext>, Error> {
        let build = || async {
            SessionStateBuilder::new()
                .with_default_features()
                .with_runtime_env(self.runtime.clone())
                .build()
        };
        let session = self.session.get_or_init(build).await;
        let config = plan::config(1)?.with_extension(Arc::new(inputs));
        Ok(Arc::new(TaskContext::from(session).with_session_config(config)))
    }

    async fn run_code(
        &self,
        context: Arc<Context>,
        findings: Arc<Mutex<Findings>>,
    ) -> Result<Option<Payload>, Error> {
        let unreadable = |error| Error::Failed(format!("a stage cannot be read: {error}"));
        match codec::decode(context.code()).map_err(unreadable)? {
            Code::Output { rows, schema, path, intent, format } => {
                let upload = context.files().upload(&path, format.cut()).for_intent(intent);
                write_output(&context, rows, ipc::decode_schema(&schema)?, upload, format)
                    .await
                    .map(Some)
            }
            Code::Plan { plan, shuffles } => {
                let splits = codec::decode(context.argument()).map_err(unreadable)?;
                let task = self
                    .task_context(Inputs { context: context.clone(), splits, findings })
                    .await?;
                let plan = physical_plan_from_bytes_with_extension_codec(&plan, &task, &LeafCodec)?;
                match plan.downcast_ref::<RepartitionExec>().filter(|_| shuffles) {
                    Some(repartition) => shuffle(&context, repartition, task).await?,
                    None => pass_on(&context, &*plan, task).await?,
                }
                Ok(None)
            }
        }
    }
}

#[async_trait]
impl Program for SqlProgram {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let findings = Arc::<Mutex<Findings>>::default();
        let (program, found) = (self.clone(), findings.clone());
        let outcome = threads::run(async move { program.run_code(context, found).await }).await;
        let Findings { tallies, fatal } = std::mem::take(&mut *findings.lock());
        match outcome.map_err(Failure::program)? {
            Ok(output) => Ok(Product { output, note: codec::encode(&tallies) }),
            Err(Error::Swarm(error)) => Err(error.into()),
            Err(error) => {
                Err(Failure::Program { message: error.to_string(), detail: codec::encode(&fatal) })
            }
        }
    }
}

async fn pass_on(
    context: &Context,
    plan: &dyn ExecutionPlan,
    task: Arc<TaskContext>,
) -> Result<(), Error> {
    let mut batches = plan.execute(context.number(), task)?;
    let mut channel = ChannelWriter::new(0, &plan.schema())?;
    while let Some(batch) = batches.try_next().await? {
        channel.write(&batch, context).await?;
    }
    channel.finish(context).await
}

async fn shuffle(
    context: &Context,
    repartition: &RepartitionExec,
    task: Arc<TaskContext>,
) -> Result<(), Error> {
    let (partitioning, schema) = (repartition.partitioning(), repartition.schema());
    let channels =
        (0..partitioning.partition_count()).map(|partition| ChannelWriter::new(partition, &schema));
    let mut channels = channels.collect::<Result<Vec<_>, _>>()?;
    let mut partitioner = BatchPartitioner::try_new(partitioning.clone(), Time::new(), 0, 1)?;
    let mut batches = repartition.input().execute(context.number(), task)?;
    while let Some(batch) = batches.try_next().await? {
        for part in partitioner.partition_iter(batch)? {
            let (partition, rows) = part?;
            channels[partition].write(&rows, context).await?;
        }
    }
    for channel in channels {
        channel.finish(context).await?;
    }
    Ok(())
}

async fn write_output(
    context: &Arc<Context>,
    rows: StageId,
    schema: SchemaRef,
    mut upload: Upload,
    format: Format,
) -> Result<Payload, Error> {
    let mut encoder = Encoder::new(format, schema)?;
    let mut batches = ipc::batches(context.receive(rows, 0, 0)).boxed();
    while let Some(batch) = batches.try_next().await? {
        upload.write(&encoder.write(&batch)?).await?;
    }
    upload.write(&encoder.finish()?).await?;
    Ok(upload.finish().await?)
}
