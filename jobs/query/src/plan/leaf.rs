//! The one operator that Dunlin adds to DataFusion: where a stage's rows come from.

use std::{fmt, sync::Arc};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::{
    common::{internal_datafusion_err, tree_node::TreeNodeRecursion},
    error::{DataFusionError, Result},
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::{EquivalenceProperties, PhysicalExpr},
    physical_plan::{
        DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
        execution_plan::{Boundedness, EmissionType},
        stream::RecordBatchStreamAdapter,
    },
};
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use dunlin_dag::StageId;
use dunlin_gossip::codec;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::{
    extract::{scan::Scan, split::Share},
    ipc,
    vertex::Inputs,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Source {
    Stored(Scan),
    /// Partition `n` is channel `n` of every vertex of `stage`.
    Shuffle {
        stage: StageId,
        producers: usize,
    },
    /// Partition `n` is all that vertex `n` of `stage` wrote.
    Gather {
        stage: StageId,
    },
}

#[derive(Debug)]
pub struct Leaf {
    pub source: Source,
    /// For a scan, each partition's splits. They are not part of the encoded plan, which every
    /// vertex gets: each is sent its own.
    pub shares: Vec<Share>,
    properties: Arc<PlanProperties>,
}

impl Leaf {
    fn build(
        source: Source,
        schema: SchemaRef,
        partitions: usize,
        shares: Vec<Share>,
    ) -> Arc<dyn ExecutionPlan> {
        let properties = PlanProperties::new(
            EquivalenceProperties::new(schema),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self { source, shares, properties: Arc::new(properties) })
    }

    pub fn scan(scan: Scan, schema: SchemaRef, shares: Vec<Share>) -> Arc<dyn ExecutionPlan> {
        Self::build(Source::Stored(scan), schema, shares.len(), shares)
    }

    pub fn channels(
        source: Source,
        schema: SchemaRef,
        partitions: usize,
    ) -> Arc<dyn ExecutionPlan> {
        Self::build(source, schema, partitions, Vec::new())
    }
}

impl DisplayAs for Leaf {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.source)
    }
}

impl ExecutionPlan for Leaf {
    fn name(&self) -> &str {
        match self.source {
            Source::Stored(_) => "ExtractExec",
            Source::Shuffle { .. } | Source::Gather { .. } => "ChannelExec",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let inputs = task.session_config().get_extension::<Inputs>();
        let inputs =
            inputs.ok_or_else(|| internal_datafusion_err!("a stage runs only in a vertex"))?;
        let batches = inputs.open(&self.source, partition, self.schema());
        let batches = batches.map_err(|error| DataFusionError::External(error.into()));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

/// Lets datafusion-proto ship a [`Leaf`].
#[derive(Debug)]
pub struct LeafCodec;

impl PhysicalExtensionCodec for LeafCodec {
    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let Some(leaf) = node.downcast_ref::<Leaf>() else {
            let name = node.name().trim_end_matches("Exec");
            return Err(DataFusionError::NotImplemented(format!(
                "a plan with {name} cannot be sent to other nodes"
            )));
        };
        let schema = ipc::encode_schema(&leaf.schema())?;
        bytes.extend(codec::encode(&(
            &leaf.source,
            leaf.properties.partitioning.partition_count(),
            schema,
        )));
        Ok(())
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        _: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (source, partitions, schema): (Source, usize, Bytes) =
            codec::decode(bytes).map_err(std::io::Error::from)?;
        Ok(Leaf::build(source, ipc::decode_schema(&schema)?, partitions, Vec::new()))
    }
}
