//! Levels between many producers and their consumer, so that no vertex has too much to take in.

use std::{collections::BTreeSet, sync::Arc};

use datafusion::{
    error::Result,
    physical_expr::EquivalenceProperties,
    physical_plan::{
        ExecutionPlan, Partitioning,
        aggregates::{AggregateExec, AggregateMode},
        sorts::sort_preserving_merge::SortPreservingMergeExec,
    },
};
use dunlin_dag::{Edge, Input, Reach, StageId};

use super::{Cutter, Draft};
use crate::{
    plan::{
        Plan,
        leaf::{Deal, Leaf, Source},
        partitions,
    },
    vertex::Sink,
};

/// A merge holds a batch of each of its runs.
const MERGED_AT_ONCE: usize = 16;
/// With fewer producers than this, or than a few for each node, a level costs more than it saves.
const COMBINE_FROM: usize = 32;
const COMBINE_FROM_PER_NODE: usize = 4;

impl Cutter<'_> {
    /// The stages beneath an exchange. Many partial aggregates are first combined on each node,
    /// and then in each zone, so that less crosses the network.
    pub(super) fn add_producer(
        &mut self,
        plan: &Plan,
        shuffle: Option<&Partitioning>,
    ) -> Result<StageId> {
        let mut draft = Draft::new(partitions(plan));
        let mut root = self.lower(plan, &mut draft, 0)?;
        let nodes = self.ring.members.len();
        let zones =
            self.ring.members.iter().map(|member| &member.zone).collect::<BTreeSet<_>>().len();
        let is_worth_combining = |partial: &&AggregateExec| {
            *partial.mode() == AggregateMode::Partial
                && partitions(plan) >= COMBINE_FROM.max(COMBINE_FROM_PER_NODE * nodes)
                && partial.aggr_expr().iter().all(|function| function.order_bys().is_empty())
        };
        if let Some(partial) = plan.downcast_ref::<AggregateExec>().filter(is_worth_combining) {
            let levels = [(Reach::Node, nodes)]
                .into_iter()
                .chain((1 < zones && zones < nodes).then_some((Reach::Zone, zones)));
            for (reach, vertices) in levels {
                let below = self.finish(draft, root, Sink::Plain, None)?;
                draft = Draft {
                    inputs: vec![Input::new(below, Edge::Nearby(reach))],
                    ..Draft::new(vertices)
                };
                let states = Leaf::new(
                    Source::Channels(0, Deal::All),
                    EquivalenceProperties::new(partial.schema()),
                    1,
                );
                root = Arc::new(AggregateExec::try_new(
                    AggregateMode::PartialReduce,
                    partial.group_expr().as_final(),
                    partial.aggr_expr().to_vec(),
                    vec![None; partial.aggr_expr().len()],
                    Arc::new(states),
                    partial.input_schema(),
                )?);
            }
        }
        self.finish(draft, root, Sink::Plain, shuffle)
    }

    /// The stages beneath `merge`, and the most sorted runs that the last leaves.
    pub(super) fn add_sorted_runs(
        &mut self,
        merge: &SortPreservingMergeExec,
    ) -> Result<(StageId, usize)> {
        let (mut stage, mut runs) =
            (self.add(merge.input(), Sink::Plain)?, partitions(merge.input()));
        while runs > MERGED_AT_ONCE {
            runs = runs.div_ceil(MERGED_AT_ONCE);
            let mut draft = Draft::new(runs);
            let some =
                draft.channels(merge.input(), stage, Edge::Gather, Deal::Apart, MERGED_AT_ONCE);
            let root =
                SortPreservingMergeExec::new(merge.expr().clone(), some).with_fetch(merge.fetch());
            stage = self.finish(draft, Arc::new(root), Sink::Plain, None)?;
        }
        Ok((stage, runs))
    }
}
