//! Cutting a physical plan into stages, at the operators that move rows between partitions.
//!
//! A vertex decodes its own copy of a stage and executes one partition of the whole of it.

use std::{collections::BTreeMap, sync::Arc};

use datafusion::{
    common::tree_node::{Transformed, TreeNode},
    error::Result,
    physical_plan::{
        ExecutionPlan, ExecutionPlanProperties, Partitioning,
        coalesce_partitions::CoalescePartitionsExec,
        joins::{HashJoinExec, PartitionMode},
        repartition::RepartitionExec,
        sorts::{sort::SortExec, sort_preserving_merge::SortPreservingMergeExec},
        union::UnionExec,
    },
};
use datafusion_proto::bytes::physical_plan_to_bytes_with_extension_codec;
use dunlin_dag::{Graph, Stage, StageId, Vertex};
use dunlin_gossip::codec;

use super::leaf::{Leaf, LeafCodec, Source};
use crate::{
    SqlProgram,
    extract::{scan::InputId, split::Share},
    vertex::Code,
};

type Plan = Arc<dyn ExecutionPlan>;

/// Operators whose partitions share nothing, and need nothing of their input's order or constants
/// that a channel would hide.
const INDEPENDENT: [&str; 14] = [
    "AggregateExec",
    "CoalescePartitionsExec",
    "CooperativeExec",
    "DataSourceExec",
    "EmptyExec",
    "ExtractExec",
    "FilterExec",
    "GlobalLimitExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "ProjectionExec",
    "SortPreservingMergeExec",
    "UnionExec",
    "UnnestExec",
];

pub fn can_cut(plan: &Plan) -> bool {
    let is_safe = if let Some(repartition) = plan.downcast_ref::<RepartitionExec>() {
        matches!(repartition.partitioning(), Partitioning::Hash(..))
            && plan.output_ordering().is_none()
    } else if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        join.mode == PartitionMode::Partitioned && !join.null_aware
    } else {
        INDEPENDENT.contains(&plan.name()) || plan.is::<SortExec>()
    };
    is_safe && plan.children().into_iter().all(can_cut)
}

fn partitions(plan: &Plan) -> usize {
    plan.output_partitioning().partition_count()
}

fn gathered(plan: Plan) -> Plan {
    if partitions(&plan) == 1 { plan } else { Arc::new(CoalescePartitionsExec::new(plan)) }
}

pub fn into_stages(graph: &mut Graph, plan: Plan) -> Result<StageId> {
    let cut = |plan: Plan| {
        let gathers = plan.is::<CoalescePartitionsExec>() || plan.is::<SortPreservingMergeExec>();
        if let Some(repartition) = plan.downcast_ref::<RepartitionExec>() {
            let producers = partitions(repartition.input());
            let source =
                Source::Shuffle { stage: add_stage(graph, &plan, Kind::Shuffling)?, producers };
            Ok(Transformed::yes(Leaf::channels(source, plan.schema(), partitions(&plan))))
        } else if gathers && plan.children().into_iter().any(|child| partitions(child) > 1) {
            plan.map_children(|child| {
                let source = Source::Gather { stage: add_stage(graph, &child, Kind::Plain)? };
                Ok(Transformed::yes(Leaf::channels(source, child.schema(), partitions(&child))))
            })
        } else {
            Ok(Transformed::no(plan))
        }
    };
    let last = gathered(plan).transform_up(cut)?.data;
    add_stage(graph, &last, Kind::Plain)
}

/// Every scan of `plan` must have one partition.
pub fn into_one_vertex(graph: &mut Graph, plan: Plan) -> Result<StageId> {
    add_stage(graph, &gathered(plan), Kind::Whole)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    /// Its root is a repartition, whose input the vertices execute.
    Shuffling,
    Whole,
}

fn add_stage(graph: &mut Graph, plan: &Plan, kind: Kind) -> Result<StageId> {
    let executed = if kind == Kind::Shuffling { plan.children()[0] } else { plan };
    let vertex = |number| {
        let mut shares = BTreeMap::new();
        collect_shares(executed, (kind != Kind::Whole).then_some(number), &mut shares);
        let near = shares.values().next().map(|share| share.holders.clone()).unwrap_or_default();
        let splits: BTreeMap<_, _> =
            shares.into_iter().map(|(input, share)| (input, &share.splits)).collect();
        Vertex { near, argument: codec::encode(&splits) }
    };
    let (mut names, mut inputs) = (Vec::new(), Vec::new());
    describe(executed, &mut names, &mut inputs);
    let plan = physical_plan_to_bytes_with_extension_codec(plan.clone(), &LeafCodec)?;
    Ok(graph.add(Stage {
        name: if names.is_empty() { "gather".into() } else { names.join(", ") },
        program: SqlProgram::NAME.into(),
        code: codec::encode(&Code::Plan { plan, shuffles: kind == Kind::Shuffling }),
        inputs,
        vertices: (0..partitions(executed)).map(vertex).collect(),
        output: None,
    }))
}

/// The shares that `partition` of `plan` reads, or with `None` the only share of every scan.
fn collect_shares<'a>(
    plan: &'a Plan,
    partition: Option<usize>,
    found: &mut BTreeMap<InputId, &'a Share>,
) {
    if let Some(Leaf { source: Source::Stored(scan), shares, .. }) = plan.downcast_ref() {
        found.extend(shares.get(partition.unwrap_or(0)).map(|share| (scan.input, share)));
    }
    let mut first = 0;
    for child in plan.children() {
        match partition {
            // A union's partitions are those of its inputs, one after another.
            Some(number) if plan.is::<UnionExec>() => {
                if (first..first + partitions(child)).contains(&number) {
                    collect_shares(child, Some(number - first), found);
                }
                first += partitions(child);
            }
            _ => collect_shares(child, partition, found),
        }
    }
}

/// Collects what a stage does, for people, and which stages it reads.
fn describe(plan: &Plan, names: &mut Vec<&'static str>, inputs: &mut Vec<StageId>) {
    plan.children().into_iter().for_each(|child| describe(child, names, inputs));
    if let Some(Leaf { source: Source::Shuffle { stage, .. } | Source::Gather { stage }, .. }) =
        plan.downcast_ref()
    {
        inputs.push(*stage);
    }
    let name = match plan.name() {
        "ExtractExec" => "extract",
        "FilterExec" => "filter",
        "AggregateExec" => "aggregate",
        "SortPreservingMergeExec" => "merge",
        name if name.starts_with("SortExec") => "sort",
        name if name.ends_with("JoinExec") => "join",
        _ => return,
    };
    if !names.contains(&name) {
        names.push(name);
    }
}
