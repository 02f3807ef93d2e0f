//! Ordering inner joins by their estimated sizes. DataFusion keeps the order that they are written in.
//!
//! Of all pairs that a key connects, the one with the smallest result is joined first, again and
//! again. The written order stays unless that is clearly cheaper, since these are guesses.

use std::sync::Arc;

use datafusion::{
    common::{Column, NullEquality, tree_node::Transformed},
    error::Result,
    logical_expr::{
        Expr, Join, JoinConstraint, JoinType, LogicalPlan, LogicalPlanBuilder, utils::conjunction,
    },
    optimizer::{ApplyOrder, OptimizerConfig, OptimizerRule},
};

use super::estimate;

/// The search takes the cube of this.
const MAX_TABLES: usize = 24;
const CLEARLY_CHEAPER: f64 = 0.7;

#[derive(Debug)]
pub struct OrderJoins;

impl OptimizerRule for OrderJoins {
    fn name(&self) -> &str {
        "order_joins"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        _: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        Ok(reordered(&plan).map_or(Transformed::no(plan), Transformed::yes))
    }
}

fn as_inner_join(plan: &LogicalPlan) -> Option<&Join> {
    match plan {
        LogicalPlan::Join(
            join @ Join {
                join_type: JoinType::Inner,
                null_equality: NullEquality::NullEqualsNothing,
                ..
            },
        ) => Some(join),
        // Joins that were written as a filter get their keys late, when unused columns are gone.
        LogicalPlan::Projection(picks)
            if picks.expr.iter().all(|expr| expr.try_as_col().is_some()) =>
        {
            as_inner_join(&picks.input)
        }
        _ => None,
    }
}

struct Key {
    sides: (Expr, Expr),
    /// At most so many values are on both sides, whose smaller file has so many rows.
    distinct: f64,
    rows: f64,
}

/// A tree of inner joins, taken apart.
#[derive(Default)]
struct Parts {
    tables: Vec<Side>,
    keys: Vec<Key>,
    filters: Vec<Expr>,
}

#[derive(Clone)]
struct Side {
    plan: LogicalPlan,
    rows: f64,
    /// The rows of all the joins in it.
    cost: f64,
}

impl Side {
    fn has(&self, expr: &Expr) -> bool {
        expr.column_refs().into_iter().all(|column| self.plan.schema().has_column(column))
    }

    fn distinct(&self, expr: &Expr) -> (f64, f64) {
        let name = |column: &Column| estimate::distinct(&self.plan, &column.name);
        expr.try_as_col().and_then(name).unwrap_or((self.rows, self.rows))
    }
}

impl Parts {
    /// Takes `plan` apart, and returns it with its cost as it stands.
    fn add(&mut self, plan: &LogicalPlan) -> Option<Side> {
        let Some(join) = as_inner_join(plan) else {
            self.tables.push(Side { plan: plan.clone(), rows: estimate::rows(plan)?, cost: 0.0 });
            return self.tables.last().cloned().filter(|_| self.tables.len() <= MAX_TABLES);
        };
        let (left, right) = (self.add(&join.left)?, self.add(&join.right)?);
        for sides in &join.on {
            let of = |expr: &Expr| {
                let is_plain = expr.any_column_refs() && !expr.is_volatile();
                Some(self.tables.iter().find(|table| is_plain && table.has(expr))?.distinct(expr))
            };
            let (one, other) = (of(&sides.0)?, of(&sides.1)?);
            self.keys.push(Key {
                sides: sides.clone(),
                distinct: one.0.min(other.0),
                rows: one.1.min(other.1),
            });
        }
        self.filters.extend(join.filter.clone());
        let rows = self.rows_of(&left, &right);
        Some(Side { plan: plan.clone(), rows, cost: left.cost + right.cost + rows })
    }

    /// The keys that connect the two, each with its left side first.
    fn between<'a>(
        &'a self,
        left: &'a Side,
        right: &'a Side,
    ) -> impl Iterator<Item = (&'a Key, (Expr, Expr))> {
        self.keys.iter().filter_map(|key| {
            let (one, other) = &key.sides;
            let facing =
                [(one, other), (other, one)].into_iter().find(|(a, b)| left.has(a) && right.has(b));
            facing.map(|(a, b)| (key, (a.clone(), b.clone())))
        })
    }

    fn rows_of(&self, left: &Side, right: &Side) -> f64 {
        // Several keys together tell apart no more rows than there are.
        let (distinct, rows) =
            self.between(left, right).fold((1.0, 1.0_f64), |(distinct, rows), (key, _)| {
                (distinct * key.distinct, rows.max(key.rows))
            });
        (left.rows * right.rows / distinct.clamp(1.0, rows)).max(1.0)
    }

    fn join_smallest_pair(&mut self) -> Option<()> {
        let pairs =
            (0..self.tables.len()).flat_map(|right| (0..right).map(move |left| (left, right)));
        let judge = |(left, right): (usize, usize)| {
            let (one, other) = (&self.tables[left], &self.tables[right]);
            self.between(one, other).next().map(|_| (self.rows_of(one, other), left, right))
        };
        let (rows, left, right) = pairs.filter_map(judge).min_by(|a, b| a.0.total_cmp(&b.0))?;
        let (right, left) = (self.tables.remove(right), self.tables.remove(left));
        let on = self.between(&left, &right).map(|(_, sides)| sides).collect();
        let is_here = |column: &Column| {
            [&left, &right].iter().any(|side| side.plan.schema().has_column(column))
        };
        let filter = conjunction(
            self.filters.extract_if(.., |filter| filter.column_refs().into_iter().all(is_here)),
        );
        let (cost, inputs) = (left.cost + right.cost + rows, [left.plan, right.plan].map(Arc::new));
        let [left, right] = inputs;
        let join = Join::try_new(
            left,
            right,
            on,
            filter,
            JoinType::Inner,
            JoinConstraint::On,
            NullEquality::NullEqualsNothing,
            false,
        );
        self.tables.push(Side { plan: LogicalPlan::Join(join.ok()?), rows, cost });
        Some(())
    }
}

fn reordered(plan: &LogicalPlan) -> Option<LogicalPlan> {
    let (join, mut parts) = (as_inner_join(plan)?, Parts::default());
    as_inner_join(&join.left).or(as_inner_join(&join.right))?;
    let written = parts.add(plan)?;
    while parts.tables.len() > 1 {
        parts.join_smallest_pair()?;
    }
    let is_better =
        |best: &Side| best.cost < CLEARLY_CHEAPER * written.cost && parts.filters.is_empty();
    let best = parts.tables.pop().filter(is_better)?;
    let columns = plan.schema().columns().into_iter().map(Expr::Column);
    LogicalPlanBuilder::from(best.plan).project(columns).and_then(LogicalPlanBuilder::build).ok()
}
