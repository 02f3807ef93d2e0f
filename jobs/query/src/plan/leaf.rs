//! The operator that brings a stage its rows.

use std::{fmt, sync::Arc};

use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use datafusion::{
    common::{Statistics, tree_node::TreeNodeRecursion},
    error::Result,
    execution::{SendableRecordBatchStream, TaskContext},
    physical_expr::{EquivalenceProperties, PhysicalExpr, expressions::Column},
    physical_plan::{
        DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties,
        coop::make_cooperative, statistics::StatisticsArgs, stream::RecordBatchStreamAdapter,
    },
};
use dunlin_gossip::NodeId;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::{Plan, properties};
use crate::{
    extract::Scan,
    vertex::{Inputs, Sieve},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Source {
    /// With its number among the scans of its stage, by which a vertex finds its share.
    Stored(usize, Scan, Vec<Sieve>),
    /// With the number of the stage's edge.
    Channels(usize, Deal),
}

/// How the channels that a vertex is given make up a leaf's partitions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deal {
    /// Whichever partition it executes is all of them.
    All,
    /// Partition `n` is what vertex `n` wrote.
    ByProducer,
    /// Each producer is some partition.
    Apart,
}

/// What one vertex reads of a stored file.
#[derive(Debug, Clone)]
pub struct Share {
    pub holders: Vec<NodeId>,
    pub work: Bytes,
}

#[derive(Debug, Clone)]
pub struct Leaf {
    pub source: Source,
    /// For a scan, each partition's. They are not part of the encoded plan, which every vertex
    /// gets: each is sent its own.
    pub shares: Vec<Share>,
    statistics: Arc<Statistics>,
    properties: Arc<PlanProperties>,
}

impl Leaf {
    /// `known` is what the operators above may rely on, such as the order of each partition.
    pub fn new(source: Source, known: EquivalenceProperties, partitions: usize) -> Self {
        let statistics = Arc::new(Statistics::new_unknown(known.schema()));
        Self { source, shares: Vec::new(), statistics, properties: properties(known, partitions) }
    }

    pub fn scan(
        source: Source,
        schema: SchemaRef,
        shares: Vec<Share>,
        statistics: Statistics,
    ) -> Plan {
        let leaf = Self::new(source, EquivalenceProperties::new(schema), shares.len());
        Arc::new(Self { shares, statistics: statistics.into(), ..leaf })
    }

    /// Its shares hold the rows that DataFusion would shuffle to them by the columns at `key`.
    pub fn keyed_scan(
        source: Source,
        schema: SchemaRef,
        shares: Vec<Share>,
        statistics: Statistics,
        key: &[usize],
    ) -> Plan {
        let key = key
            .iter()
            .map(|it| Arc::new(Column::new(schema.field(*it).name(), *it)) as _)
            .collect();
        let leaf = Self::new(source, EquivalenceProperties::new(schema), shares.len());
        let properties = PlanProperties::clone(&leaf.properties)
            .with_partitioning(Partitioning::Hash(key, shares.len()));
        Arc::new(Self {
            shares,
            statistics: statistics.into(),
            properties: properties.into(),
            ..leaf
        })
    }

    /// Of a scan, about how many rows and bytes it reads.
    pub fn size(&self) -> Option<(usize, usize)> {
        let Statistics { num_rows, total_byte_size, .. } = &*self.statistics;
        Some((*num_rows.get_value()?, *total_byte_size.get_value()?))
    }
}

impl DisplayAs for Leaf {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let schema = self.schema();
        let columns = schema
            .fields()
            .iter()
            .map(|field| field.name().as_str())
            .collect::<Vec<_>>()
            .join(", ");
        match &self.source {
            Source::Stored(_, Scan { name, .. }, sieves) => {
                write!(f, "Extract: {name} [{columns}]")?;
                sieves.iter().try_for_each(|sieve| write!(f, ", sieved by input {}", sieve.input))
            }
            Source::Channels(input, _) => write!(f, "Receive: input {input} [{columns}]"),
        }
    }
}

impl ExecutionPlan for Leaf {
    fn name(&self) -> &str {
        match self.source {
            Source::Stored(..) => "ExtractExec",
            Source::Channels(..) => "ReceiveExec",
        }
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

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        args: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        match args.partition() {
            None => Ok(self.statistics.clone()),
            Some(_) => Ok(Statistics::new_unknown(&self.schema()).into()),
        }
    }

    fn execute(
        &self,
        partition: usize,
        task: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let batches =
            Inputs::of(&task)?.open(&self.source, partition, task.session_config().batch_size())?;
        let batches = RecordBatchStreamAdapter::new(self.schema(), batches.err_into());
        Ok(make_cooperative(Box::pin(batches)))
    }
}
