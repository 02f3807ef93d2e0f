//! A stage while its plan is being lowered, and how it becomes part of the graph.

use std::{collections::BTreeMap, sync::Arc};

use bytes::Bytes;
use datafusion::{
    error::Result,
    physical_plan::{ExecutionPlanProperties, Partitioning, repartition::RepartitionExec},
};
use dunlin_dag::{Edge, Input, Stage, StageId, Vertex};
use dunlin_gossip::{NodeId, codec};

use super::{Awaited, Cutter};
use crate::{
    plan::{
        Plan,
        leaf::{Deal, Leaf, Source},
        partitions, wire,
    },
    user::ApplyExec,
    vertex::{Code, Sieve, Sink},
};

pub struct Draft {
    pub inputs: Vec<Input>,
    /// For each vertex: where it had best run, and its work by the number of the scan.
    pub vertices: Vec<(Vec<NodeId>, BTreeMap<usize, Bytes>)>,
    pub scans: usize,
    /// Whether a vertex must read its own partition and no other.
    pub is_rigid: bool,
}

impl Draft {
    pub fn new(vertices: usize) -> Self {
        Self {
            inputs: Vec::new(),
            vertices: vec![Default::default(); vertices],
            scans: 0,
            is_rigid: false,
        }
    }

    pub fn scan(
        &mut self,
        leaf: &Leaf,
        awaited: impl Iterator<Item = Awaited>,
        first: usize,
    ) -> Plan {
        let mut leaf = leaf.clone();
        if let Source::Stored(number, _, sieves) = &mut leaf.source {
            *number = self.scans;
            for Awaited { keys, stage, .. } in awaited {
                sieves.push(Sieve { input: self.inputs.len(), keys });
                self.inputs.push(Input::new(stage, Edge::Broadcast));
            }
        }
        for (share, (near, work)) in
            std::mem::take(&mut leaf.shares).into_iter().zip(&mut self.vertices[first..])
        {
            // Scans that are joined in place have a vertex together.
            match near.iter().any(|node| share.holders.contains(node)) {
                true => near.retain(|node| share.holders.contains(node)),
                false if near.is_empty() => *near = share.holders,
                false => {}
            }
            work.insert(self.scans, share.work);
        }
        (self.scans, self.is_rigid) = (self.scans + 1, true);
        Arc::new(leaf)
    }

    /// A leaf in the place of `plan`, whose rows `stage` has written.
    pub fn receive(&mut self, plan: &Plan, stage: StageId, edge: Edge, first: usize) -> Plan {
        // Two ordered partitions, one after the other, are not ordered.
        self.is_rigid |= edge == Edge::Hash && plan.output_ordering().is_some();
        let leaf = self.channels(plan, stage, edge, Deal::All, partitions(plan));
        self.inputs.last_mut().into_iter().for_each(|input| input.first = first);
        leaf
    }

    pub fn channels(
        &mut self,
        plan: &Plan,
        stage: StageId,
        edge: Edge,
        deal: Deal,
        partitions: usize,
    ) -> Plan {
        self.inputs.push(Input::new(stage, edge));
        let source = Source::Channels(self.inputs.len() - 1, deal);
        Arc::new(Leaf::new(source, plan.equivalence_properties().clone(), partitions))
    }
}

impl Cutter<'_> {
    /// With `shuffle`, the stage's rows are partitioned so.
    pub(super) fn finish(
        &mut self,
        mut draft: Draft,
        mut root: Plan,
        mut sink: Sink,
        shuffle: Option<&Partitioning>,
    ) -> Result<StageId> {
        let is_elastic = !draft.is_rigid
            && partitions(&root) > 1
            && draft.inputs.iter().any(|input| input.edge == Edge::Hash);
        if let Some(partitioning) = shuffle {
            (root, sink) =
                (Arc::new(RepartitionExec::try_new(root, partitioning.clone())?), Sink::Shuffle);
        }
        let root = self.with_subqueries(root, &mut draft)?;
        let mut verbs = Vec::new();
        describe(&root, &mut verbs);
        let vertex = |(near, work)| Vertex { near, argument: codec::encode(&work) };
        self.plans.insert(StageId(self.graph.stages.len()), root.clone());
        let name = if verbs.is_empty() { "gather".into() } else { verbs.join(", ") };
        let code = Code::Plan { plan: wire::encode(root)?, sink };
        Ok(self.graph.add(Stage {
            inputs: draft.inputs,
            vertices: draft.vertices.into_iter().map(vertex).collect(),
            merges_up_to: is_elastic.then_some(u64::from(self.ring.settings.extent_bytes) / 2),
            ..code.stage(name)
        }))
    }
}

/// Collects what a stage does, for people.
fn describe(plan: &Plan, verbs: &mut Vec<&'static str>) {
    plan.children().into_iter().for_each(|child| describe(child, verbs));
    let verb = match plan.name() {
        "ExtractExec" => "extract",
        "ApplyExec" => plan.downcast_ref().map_or("apply", ApplyExec::verb),
        "FilterExec" => "filter",
        "AggregateExec" => "aggregate",
        "SortPreservingMergeExec" => "merge",
        "RecursiveQueryExec" => "recurse",
        name if name.starts_with("SortExec") => "sort",
        name if name.ends_with("JoinExec") => "join",
        name if name.ends_with("WindowAggExec") => "window",
        _ => return,
    };
    if !verbs.contains(&verb) {
        verbs.push(verb);
    }
}
