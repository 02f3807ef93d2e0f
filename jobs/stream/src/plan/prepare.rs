//! As much of DataFusion's optimizer as leaves a plan that can take revisions.

use std::sync::Arc;

use datafusion::{
    common::tree_node::{TreeNode, TreeNodeRecursion},
    execution::SessionState,
    logical_expr::{Expr, LogicalPlan, Volatility},
    optimizer::{
        Optimizer, decorrelate_predicate_subquery::DecorrelatePredicateSubquery,
        eliminate_cross_join::EliminateCrossJoin,
        eliminate_duplicated_expr::EliminateDuplicatedExpr,
        extract_equijoin_predicate::ExtractEquijoinPredicate,
        optimize_projections::OptimizeProjections, push_down_filter::PushDownFilter,
        replace_distinct_aggregate::ReplaceDistinctWithAggregate,
        simplify_expressions::SimplifyExpressions,
    },
};
use dunlin_query::stream::has_user_code;

use super::refusal;
use crate::Result;

const CLOCKS: [&str; 4] = ["now", "today", "current_date", "current_time"];

/// Why a plan with `expr` has no one answer, or none that revisions could keep up.
fn flaw(expr: &Expr) -> Option<String> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let is_volatile =
        call.func.signature().volatility == Volatility::Volatile && !has_user_code(&call.func);
    (is_volatile || CLOCKS.contains(&call.name()))
        .then(|| format!("{}() gives another value each time, so an event's revision could not take back what the event has done", call.name()))
}

fn refuse_any(plan: &LogicalPlan, flaw: impl Fn(&Expr) -> Option<String>) -> Result<()> {
    let mut found = None;
    plan.apply_with_subqueries(|node| {
        node.apply_expressions(|expr| {
            expr.apply(|part| {
                found = found.take().or_else(|| flaw(part));
                Ok(TreeNodeRecursion::Continue)
            })
        })
    })?;
    found.map_or(Ok(()), |cause| Err(refusal(cause)))
}

pub fn prepare(plan: LogicalPlan, session: &SessionState) -> Result<LogicalPlan> {
    // Before the clock has been folded into a constant.
    refuse_any(&plan, flaw)?;
    let optimizer = Optimizer::with_rules(vec![
        Arc::new(SimplifyExpressions::new()),
        Arc::new(ReplaceDistinctWithAggregate::new()),
        Arc::new(DecorrelatePredicateSubquery::new()),
        Arc::new(ExtractEquijoinPredicate::new()),
        Arc::new(EliminateDuplicatedExpr::new()),
        Arc::new(EliminateCrossJoin::new()),
        Arc::new(PushDownFilter::new()),
        Arc::new(OptimizeProjections::new()),
    ]);
    let plan = optimizer.optimize(plan, session, |_, _| {})?;
    refuse_any(&plan, |expr| {
        matches!(
            expr,
            Expr::ScalarSubquery(_)
                | Expr::Exists(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_)
        )
        .then(|| "with such a subquery one event may change every row; join by a key".into())
    })?;
    Ok(plan)
}
