//! `SESSION`, whose bounds depend on the rows that are grouped together.
//!
//! Its table gives each row markers in the place of bounds. Once the query is planned, each aggregate
//! that groups by a marker is rewritten to group by session, and the markers are taken out.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::{
    common::{
        Column, plan_err,
        tree_node::{Transformed, TreeNode},
    },
    error::Result,
    functions_aggregate::{
        expr_fn::{max, min},
        sum::sum_udaf,
    },
    functions_window::expr_fn::lag,
    logical_expr::{
        Aggregate, Expr, ExprFunctionExt, LogicalPlan, LogicalPlanBuilder, Volatility, WindowFrame,
        cast, expr::WindowFunction, ident,
    },
    prelude::create_udf,
};

/// Of a time and the gap, both as numbers. As a group key it stands for the time's session.
pub const SESSION_OF: &str = "session_of";
/// Mark the columns of `SESSION` until they have been grouped by.
pub const SESSION_BOUNDS: [&str; 2] = ["session_start", "session_end"];

/// A call that means something to the planner, and is gone before anything runs.
pub fn marker(name: &str, data_type: &DataType, arguments: Vec<Expr>) -> Expr {
    let never = Arc::new(|_: &[_]| plan_err!("the bounds of a session must be grouped by"));
    let types = vec![data_type.clone(), DataType::Int64];
    create_udf(name, types, data_type.clone(), Volatility::Immutable, never).call(arguments)
}

/// If `expr` marks a bound of `SESSION`: that, the gap, and whether it is the end.
fn marked(expr: &Expr) -> Option<(&Expr, &Expr, bool)> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let bound = SESSION_BOUNDS.iter().position(|it| *it == call.name())?;
    Some((call.args.first()?, call.args.last()?, bound == 1))
}

/// The gap, and whether it is the end, if `column` of `plan` is a bound of `SESSION`.
fn gap_of(plan: &LogicalPlan, column: &Column) -> Option<(Expr, bool)> {
    let position = plan.schema().maybe_index_of_column(column)?;
    match plan {
        LogicalPlan::Projection(it) => match it.expr[position].clone().unalias() {
            Expr::Column(column) => gap_of(&it.input, &column),
            other => marked(&other).map(|(_, gap, is_end)| (gap.clone(), is_end)),
        },
        LogicalPlan::SubqueryAlias(it) => {
            gap_of(&it.input, &it.input.schema().qualified_field(position).into())
        }
        LogicalPlan::Filter(_) | LogicalPlan::Join(_) => {
            plan.inputs().into_iter().find_map(|input| gap_of(input, column))
        }
        _ => None,
    }
}

/// `rows` with a last column that tells apart the sessions of each value of `keys`.
fn numbered(rows: LogicalPlan, keys: &[Expr], time: Expr, gap: Expr) -> Result<LogicalPlan> {
    let over = |function: Expr, frame| {
        let order = vec![time.clone().sort(true, true)];
        function.partition_by(keys.to_vec()).order_by(order).window_frame(frame).build()
    };
    let before = over(lag(time.clone(), Some(1), None), WindowFrame::new(Some(true)))?;
    let begins = (time.clone() - ident("session before")).gt(gap).is_not_false();
    let count = WindowFunction::new(sum_udaf(), vec![cast(begins, DataType::Int64)]);
    LogicalPlanBuilder::from(rows)
        .window([before.alias("session before")])?
        .window([over(count.into(), WindowFrame::new(Some(false)))?.alias("session")])?
        .build()
}

/// The same columns, of sessions: a bound that is grouped by is the first or the last of its group.
fn by_session(aggregate: &Aggregate, is_continuous: bool) -> Result<Option<LogicalPlan>> {
    let Aggregate { input, group_expr, aggr_expr, .. } = aggregate;
    // Its schema has a repeated key once.
    let firsts =
        group_expr.iter().enumerate().filter(|(place, it)| !group_expr[..*place].contains(it));
    let groups: Vec<_> =
        firsts.map(|(_, it)| (it, it.try_as_col().and_then(|it| gap_of(input, it)))).collect();
    let Some((bound, Some((gap, _)))) = groups.iter().find(|(_, gap)| gap.is_some()).cloned()
    else {
        return Ok(None);
    };
    let (time, rows) = (cast(bound.clone(), DataType::Int64), LogicalPlan::clone(input));
    let mut keys: Vec<_> =
        groups.iter().filter(|it| it.1.is_none()).map(|it| it.0.clone()).collect();
    let (rows, session) = match is_continuous {
        true => (rows, marker(SESSION_OF, &DataType::Int64, vec![time, gap])),
        false => (numbered(rows, &keys, time, gap)?, ident("session")),
    };
    let (mut values, mut places) = (aggr_expr.clone(), Vec::new());
    let (key_count, mut next_key) = (keys.len() + 1, 0..);
    for (group, gap) in groups {
        let is_end = matches!(gap, Some((_, true)));
        places.extend(if gap.is_some() { Some(key_count + values.len()) } else { next_key.next() });
        let extreme = if is_end { max(group.clone()) } else { min(group.clone()) };
        values.extend(gap.map(|_| extreme.alias(format!("session bound {}", places.len()))));
    }
    keys.push(session);
    let grouped = LogicalPlan::Aggregate(Aggregate::try_new(rows.into(), keys, values)?);
    let columns = grouped.schema().columns();
    let places = places.into_iter().chain(key_count..key_count + aggr_expr.len());
    let picks = places.zip(aggregate.schema.iter()).map(|(place, (table, field))| {
        Expr::Column(columns[place].clone()).alias_qualified(table.cloned(), field.name())
    });
    LogicalPlanBuilder::from(grouped).project(picks)?.build().map(Some)
}

/// Carries out the `calls` of `SESSION` in `plan`.
pub fn with_sessions(plan: LogicalPlan, calls: usize, is_continuous: bool) -> Result<LogicalPlan> {
    let mut found = 0;
    let plan = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::Aggregate(aggregate) = &node else { return Ok(Transformed::no(node)) };
        let rewritten = by_session(aggregate, is_continuous)?.inspect(|_| found += 1);
        Ok(rewritten.map_or(Transformed::no(node), Transformed::yes))
    })?;
    if found < calls {
        return plan_err!(
            "SESSION needs GROUP BY window_start or window_end; each value of the other keys has its own sessions"
        );
    }
    let unmarked = |expr: Expr| {
        Ok(marked(&expr).map(|it| it.0.clone()).map_or(Transformed::no(expr), Transformed::yes))
    };
    let unmark = |node: LogicalPlan| node.map_expressions(|expr| expr.transform_up(unmarked));
    Ok(plan.data.transform_up_with_subqueries(unmark)?.data)
}
