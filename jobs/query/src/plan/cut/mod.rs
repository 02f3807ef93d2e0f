//! Cutting a physical plan into stages, at the operators that move rows between partitions.
//!
//! A vertex decodes its own copy of a stage and executes one partition of the whole of it. That is
//! right for an operator whose partitions share nothing. Any other gets a stage to itself, whose
//! one vertex executes all its partitions, so every plan can be cut.

mod draft;
mod sieve;
mod subquery;
mod tree;

use std::{collections::BTreeMap, sync::Arc};

use datafusion::{
    common::{
        internal_datafusion_err,
        tree_node::{Transformed, TransformedResult, TreeNode},
    },
    error::Result,
    physical_plan::{
        Partitioning,
        coalesce_partitions::CoalescePartitionsExec,
        joins::{HashJoinExec, PartitionMode},
        materialized_cte::{MaterializedCteExec, MaterializedCteScanExec},
        recursive_query::RecursiveQueryExec,
        repartition::RepartitionExec,
        scalar_subquery::ScalarSubqueryExec,
        sorts::sort_preserving_merge::SortPreservingMergeExec,
        union::UnionExec,
        work_table::WorkTableExec,
    },
};
use dunlin_dag::{Edge, Graph, StageId};
use dunlin_placement::Ring;

use self::{draft::Draft, sieve::Awaited, subquery::Scope};
use super::{
    Plan,
    broadcast::can_broadcast,
    leaf::{Deal, Leaf},
    nested::Nested,
    partitions, wire, with_children,
};
use crate::vertex::Sink;

/// Operators whose partition `n` needs partition `n` of each input, and nothing else.
const INDEPENDENT: [&str; 17] = [
    "AggregateExec",
    "ApplyExec",
    "BoundedWindowAggExec",
    "BufferExec",
    "CooperativeExec",
    "DataSourceExec",
    "EmptyExec",
    "FilterExec",
    "LazyMemoryExec",
    "LocalLimitExec",
    "PlaceholderRowExec",
    "ProjectionExec",
    "SortExec",
    "SortExec(TopK)",
    "SortMergeJoinExec",
    "UnnestExec",
    "WindowAggExec",
];

/// A plan that is computed once, when it is first needed, for all that need it.
struct Shared {
    plan: Plan,
    stage: Option<StageId>,
}

pub struct Cutter<'a> {
    pub graph: &'a mut Graph,
    ring: &'a Ring,
    /// The rowsets that have stages of their own.
    shared: Vec<(Plan, StageId)>,
    subqueries: Vec<Scope>,
    materialized: BTreeMap<u64, Shared>,
    sieves: Vec<Awaited>,
    /// Of the stages that have been added, those that run a plan.
    pub plans: BTreeMap<StageId, Plan>,
}

impl<'a> Cutter<'a> {
    pub fn new(graph: &'a mut Graph, ring: &'a Ring) -> Self {
        Self {
            graph,
            ring,
            shared: Vec::new(),
            subqueries: Vec::new(),
            materialized: BTreeMap::new(),
            sieves: Vec::new(),
            plans: BTreeMap::new(),
        }
    }

    /// Adds the stages that compute `plan`. The last has a vertex for each of its partitions, or
    /// fewer if they turn out small.
    pub fn add(&mut self, plan: &Plan, sink: Sink) -> Result<StageId> {
        let mut draft = Draft::new(partitions(plan));
        let root = self.lower(plan, &mut draft, 0)?;
        self.finish(draft, root, sink, None)
    }

    /// The same, unless that very plan has been added in this way before.
    pub fn add_shared(&mut self, plan: &Plan, sink: Sink) -> Result<StageId> {
        if let Some((_, stage)) = self.shared.iter().find(|(it, _)| Arc::ptr_eq(it, plan)) {
            return Ok(*stage);
        }
        self.add(plan, sink).inspect(|stage| self.shared.push((plan.clone(), *stage)))
    }

    /// `plan` as part of the stage in `draft`, where vertex `first` executes its partition 0.
    fn lower(&mut self, plan: &Plan, draft: &mut Draft, first: usize) -> Result<Plan> {
        let is_alone = partitions(plan) == 1
            && plan.children().into_iter().all(|child| partitions(child) == 1);
        if let Some(scan) = plan.downcast_ref::<Leaf>() {
            let sieves = self.sieves.extract_if(.., |sieve| Arc::ptr_eq(&sieve.scan, plan));
            Ok(draft.scan(scan, sieves, first))
        } else if let Some(nested) = plan.downcast_ref::<Nested>() {
            if !nested.is_shared {
                return self.lower(&nested.plan, draft, first);
            }
            draft.is_rigid = true;
            Ok(draft.receive(
                plan,
                self.add_shared(&nested.plan, Sink::Plain)?,
                Edge::Pointwise,
                first,
            ))
        } else if let Some(scope) = plan.downcast_ref::<ScalarSubqueryExec>() {
            self.subqueries.push(Scope::of(scope));
            self.lower(scope.input(), draft, first)
        } else if let Some(cte) = plan.downcast_ref::<MaterializedCteExec>() {
            self.materialized
                .insert(cte.buffer().id(), Shared { plan: cte.body().clone(), stage: None });
            self.lower(plan.children()[1], draft, first)
        } else if let Some(scan) = plan.downcast_ref::<MaterializedCteScanExec>() {
            let stage = self.materialize(scan.id(), partitions(plan))?;
            Ok(draft.receive(plan, stage, Edge::Hash, first))
        } else if let Some(query) = plan.downcast_ref::<RecursiveQueryExec>() {
            self.with_whole_inputs(&wire::with_whole_work_table(query)?, draft)
        } else if let Some(shuffle) =
            plan.downcast_ref::<RepartitionExec>().filter(|it| !it.preserve_order())
        {
            let stage = self.add_producer(shuffle.input(), Some(shuffle.partitioning()))?;
            Ok(draft.receive(plan, stage, Edge::Hash, first))
        } else if let Some(sides) = self.sides_with_sieve(plan, draft, first)? {
            with_children(plan, sides)
        } else if is_alone || is_independent(plan) {
            map_children(plan, |child| self.lower(child, draft, first))
        } else if plan.is::<UnionExec>() {
            draft.is_rigid = true;
            let mut next = first;
            map_children(plan, |child| {
                next += partitions(child);
                self.lower(child, draft, next - partitions(child))
            })
        } else if let Some(gather) = plan.downcast_ref::<CoalescePartitionsExec>() {
            let stage = self.add_producer(gather.input(), None)?;
            let everything = draft.receive(plan, stage, Edge::Broadcast, 0);
            map_children(plan, |_| Ok(everything.clone()))
        } else if let Some(merge) = plan.downcast_ref::<SortPreservingMergeExec>() {
            let (stage, runs) = self.add_sorted_runs(merge)?;
            map_children(plan, |child| {
                Ok(draft.channels(child, stage, Edge::Broadcast, Deal::Apart, runs))
            })
        } else if let (true, [left, right]) = (can_broadcast(plan), &plan.children()[..]) {
            with_children(plan, [self.broadcast(left, draft)?.1, self.lower(right, draft, first)?])
        } else {
            let mut alone = Draft::new(1);
            let root = self.with_whole_inputs(plan, &mut alone)?;
            let stage = self.finish(alone, root, Sink::EveryPartition, None)?;
            draft.is_rigid = true;
            Ok(draft.receive(plan, stage, Edge::Hash, first))
        }
    }

    /// Computed once: each vertex's own `LIMIT` or `random()` could give other rows.
    fn broadcast(&mut self, plan: &Plan, draft: &mut Draft) -> Result<(StageId, Plan)> {
        let gather =
            plan.downcast_ref::<CoalescePartitionsExec>().filter(|_| plan.fetch().is_none());
        let stage = self.add(gather.map_or(plan, CoalescePartitionsExec::input), Sink::Plain)?;
        Ok((stage, draft.receive(plan, stage, Edge::Broadcast, 0)))
    }

    /// `plan` for one vertex that executes every partition of it. What lies beneath is computed by
    /// other stages, unless it is the step of a recursion.
    fn with_whole_inputs(&mut self, plan: &Plan, draft: &mut Draft) -> Result<Plan> {
        draft.is_rigid = true;
        map_children(plan, |child| {
            if let Some(query) = child.downcast_ref::<RecursiveQueryExec>() {
                return self.with_whole_inputs(&wire::with_whole_work_table(query)?, draft);
            } else if child.exists(|part| Ok(part.is::<WorkTableExec>()))? {
                return self.with_whole_inputs(child, draft);
            }
            let mut producer = Draft { is_rigid: true, ..Draft::new(partitions(child)) };
            let root = self.lower(child, &mut producer, 0)?;
            let stage = self.finish(producer, root, Sink::Plain, None)?;
            Ok(draft.channels(child, stage, Edge::Broadcast, Deal::ByProducer, partitions(child)))
        })
    }

    fn materialize(&mut self, id: u64, partitions: usize) -> Result<StageId> {
        let unknown = || internal_datafusion_err!("a materialized query is read outside its WITH");
        let Shared { plan, stage } = self.materialized.remove(&id).ok_or_else(unknown)?;
        let stage = match stage {
            Some(stage) => stage,
            None => self.add_producer(&plan, Some(&Partitioning::RoundRobinBatch(partitions)))?,
        };
        self.materialized.insert(id, Shared { plan, stage: Some(stage) });
        Ok(stage)
    }
}

fn is_independent(plan: &Plan) -> bool {
    let is_partitioned = plan
        .downcast_ref::<HashJoinExec>()
        .is_some_and(|join| join.mode == PartitionMode::Partitioned);
    (is_partitioned || INDEPENDENT.contains(&plan.name()))
        && plan.children().into_iter().all(|child| partitions(child) == partitions(plan))
}

fn map_children(plan: &Plan, mut each: impl FnMut(&Plan) -> Result<Plan>) -> Result<Plan> {
    plan.clone().map_children(|child| each(&child).map(Transformed::yes)).data()
}
