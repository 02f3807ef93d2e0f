//! Which joins send a [sieve](crate::vertex::Sieve) of one side to a scan under the other.

use std::sync::Arc;

use datafusion::{
    common::{JoinSide, JoinType, tree_node::TreeNode},
    error::Result,
    physical_expr::{
        PhysicalExpr,
        expressions::{Column, IsNotNullExpr},
        split_conjunction,
    },
    physical_plan::{
        ExecutionPlanProperties, Partitioning,
        aggregates::AggregateExec,
        filter::FilterExec,
        joins::{HashJoinExec, utils::build_join_schema},
        projection::ProjectionExec,
        repartition::RepartitionExec,
    },
};
use dunlin_dag::{Edge, Input, Stage, StageId, Vertex};

use super::{Cutter, Draft, can_broadcast, is_independent};
use crate::{
    plan::{Plan, leaf::Leaf, partitions},
    vertex::Code,
};

/// A sieve is made only of a side with this many times fewer rows than the scan.
const MIN_ADVANTAGE: usize = 4;
/// Of an extent's size, which keeps what every scanning vertex fetches to a quarter of one.
const MIN_BYTES_PER_KEY: usize = 8;

/// A sieve for a scan that has not been lowered yet.
pub struct Awaited {
    pub scan: Plan,
    pub keys: Vec<usize>,
    pub stage: StageId,
}

/// The columns of one plan that become a join's keys.
struct Keys<'a> {
    plan: &'a Plan,
    columns: Vec<usize>,
}

fn column(expr: &Arc<dyn PhysicalExpr>) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

impl Keys<'_> {
    /// The same keys one operator down, if dropping a key's rows there drops only that key's here.
    fn below(&self) -> Option<Self> {
        let (plan, children) = (self.plan, self.plan.children());
        let follow = |child: usize, origin: &dyn Fn(usize) -> Option<usize>| {
            let columns = self.columns.iter().map(|key| origin(*key)).collect::<Option<_>>()?;
            Some(Self { plan: children[child], columns })
        };
        let picked = |picks: Option<&[usize]>, key: usize| picks.map_or(key, |picks| picks[key]);
        if plan.fetch().is_some() {
            None
        } else if plan.is::<RepartitionExec>() {
            follow(0, &Some)
        } else if let Some(filter) = plan.downcast_ref::<FilterExec>() {
            follow(0, &|key| Some(picked(filter.projection().as_deref(), key)))
        } else if let Some(projection) = plan.downcast_ref::<ProjectionExec>() {
            follow(0, &|key| column(&projection.expr()[key].expr))
        } else if let Some(aggregate) = plan.downcast_ref::<AggregateExec>() {
            let groups = aggregate.group_expr();
            let is_plain = groups.is_single() && aggregate.limit_options().is_none();
            follow(0, &|key| column(&groups.expr().get(key).filter(|_| is_plain)?.0))
        } else {
            let join = plan.downcast_ref::<HashJoinExec>().filter(|join| !join.null_aware)?;
            let (_, origins) =
                build_join_schema(&join.left.schema(), &join.right.schema(), &join.join_type);
            let on = |side| {
                let origin = |key| Some(&origins[picked(join.projection.as_deref(), key)]);
                follow(usize::from(side == JoinSide::Right), &|key| {
                    origin(key).filter(|origin| origin.side == side).map(|origin| origin.index)
                })
            };
            // A row that lost its match would come out padded with NULLs, and not be dropped.
            match join.join_type {
                JoinType::Left => on(JoinSide::Left),
                JoinType::Right => on(JoinSide::Right),
                JoinType::Full => None,
                _ => on(JoinSide::Right).or_else(|| on(JoinSide::Left)),
            }
        }
    }
}

/// One side of a join, with its keys.
struct Side<'a> {
    plan: &'a Plan,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    /// Whether its rows that match nothing are in the result.
    keeps_unmatched: bool,
}

impl<'a> Side<'a> {
    fn both(join: &'a HashJoinExec) -> [Self; 2] {
        use JoinType::{Full, Left, LeftAnti, LeftMark, Right, RightAnti, RightMark};
        let (left, right) = join.on.iter().cloned().unzip();
        let side = |plan, keys, kinds: [JoinType; 4]| Self {
            plan,
            keys,
            keeps_unmatched: join.null_aware || kinds.contains(&join.join_type),
        };
        [
            side(&join.left, left, [Full, Left, LeftAnti, LeftMark]),
            side(&join.right, right, [Full, Right, RightAnti, RightMark]),
        ]
    }

    fn columns(&self) -> Option<Vec<usize>> {
        // Grouping may merge floats that hash differently, such as 0 and -0.
        let is_exact = |key: &usize| {
            let kind = self.plan.schema().field(*key).data_type().clone();
            kind.is_string() || kind.is_primitive() && !kind.is_floating()
        };
        self.keys.iter().map(|key| column(key).filter(is_exact)).collect()
    }

    /// The scan that its keys come from, if that would shuffle rows that a sieve could drop.
    fn shuffled_scan(&self) -> Option<Keys<'a>> {
        let columns = self.columns().filter(|_| !self.keeps_unmatched)?;
        let (mut keys, mut is_shuffled) = (Keys { plan: self.plan, columns }, false);
        while !keys.plan.is::<Leaf>() {
            is_shuffled |= keys.plan.is::<RepartitionExec>();
            keys = keys.below()?;
        }
        is_shuffled.then_some(keys)
    }

    /// Whether its rows, shuffled by its keys, are sure to meet those of `other` as they lie.
    fn can_be_shuffled_to(&self, other: &Self) -> bool {
        let is_key =
            |(by, key)| other.plan.equivalence_properties().eq_group().exprs_equal(by, key);
        let Partitioning::Hash(by, _) = other.plan.output_partitioning() else { return false };
        by.len() == other.keys.len()
            && by.iter().zip(&other.keys).all(is_key)
            && self.plan.output_ordering().is_none()
    }

    /// By more than the filter of NULL keys, which every join's sides get.
    fn is_filtered(&self) -> bool {
        let selects = |filter: &FilterExec| {
            split_conjunction(filter.predicate())
                .into_iter()
                .any(|part| !part.is::<IsNotNullExpr>())
        };
        self.plan.exists(|part| Ok(part.downcast_ref().is_some_and(selects))).unwrap_or(false)
    }
}

impl Cutter<'_> {
    /// The lowered sides of `plan`, if it is a join that may gain by a sieve. Whether one is made
    /// depends on the size that its source turns out to have.
    pub(super) fn sides_with_sieve(
        &mut self,
        plan: &Plan,
        draft: &mut Draft,
        first: usize,
    ) -> Result<Option<[Plan; 2]>> {
        let Some(join) = plan.downcast_ref::<HashJoinExec>() else { return Ok(None) };
        let (sides, extent_bytes) = (Side::both(join), self.ring.settings.extent_bytes as usize);
        let opportunity = |from: usize| {
            let (source, target) = (&sides[from], &sides[1 - from]);
            let can_cut = from == 0 && can_broadcast(plan)
                || is_independent(plan) && source.can_be_shuffled_to(target);
            let scan = target.shuffled_scan().filter(|_| can_cut)?;
            let size = scan.plan.downcast_ref::<Leaf>()?.size();
            let (rows, _) = size.filter(|(_, bytes)| 2 * bytes >= extent_bytes)?;
            let most_rows = (rows / MIN_ADVANTAGE).min(extent_bytes / MIN_BYTES_PER_KEY);
            Some((from, scan, Code::Sieve { keys: source.columns()?, most_rows }))
        };
        // A whole table has, as a rule, every key that another refers to.
        let best =
            (0..2).filter_map(opportunity).min_by_key(|(from, ..)| !sides[*from].is_filtered());
        let Some((from, scan, code)) = best else { return Ok(None) };

        let Side { plan: source, keys, .. } = &sides[from];
        let (stage, received) = if can_broadcast(plan) {
            self.broadcast(source, draft)?
        } else {
            let stage = self.add_producer(
                source.downcast_ref::<RepartitionExec>().map_or(*source, RepartitionExec::input),
                Some(&Partitioning::Hash(keys.clone(), partitions(plan))),
            )?;
            (stage, draft.receive(source, stage, Edge::Hash, first))
        };
        let stage = self.graph.add(Stage {
            inputs: vec![Input::new(stage, Edge::Broadcast)],
            vertices: vec![Vertex::default()],
            ..code.stage("sieve".into())
        });
        self.sieves.push(Awaited { scan: scan.plan.clone(), keys: scan.columns, stage });
        let mut lowered = [received, self.lower(sides[1 - from].plan, draft, first)?];
        lowered.rotate_left(from);
        Ok(Some(lowered))
    }
}
