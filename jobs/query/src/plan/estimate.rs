//! Guesses at the sizes in a logical plan, from the statistics of its files.

use arrow::datatypes::DataType;
use datafusion::{
    common::{ScalarValue, Statistics},
    datasource::source_as_provider,
    logical_expr::{BinaryExpr, Expr, JoinType, LogicalPlan, Operator, TableScan},
};

fn statistics(scan: &TableScan) -> Option<Statistics> {
    source_as_provider(&scan.source).ok()?.statistics()
}

/// What the scan reads, decoded. Text is parsed whole, whichever columns are wanted.
pub fn bytes(scan: &TableScan) -> Option<u64> {
    let whole = statistics(scan)?;
    let (all, rows) =
        (whole.total_byte_size.get_value().copied(), whole.num_rows.get_value().copied());
    let columns = whole.project(scan.projection.as_ref()).column_statistics;
    let wanted = columns.iter().map(|column| column.byte_size.get_value()).sum::<Option<usize>>();
    Some(wanted.filter(|bytes| *bytes > 0).or(all).or(rows)? as u64)
}

pub fn rows(plan: &LogicalPlan) -> Option<f64> {
    let inputs = plan.inputs().into_iter().map(rows).collect::<Option<Vec<_>>>()?;
    let guess = match (plan, &inputs[..]) {
        (LogicalPlan::TableScan(scan), _) => *statistics(scan)?.num_rows.get_value()? as f64,
        (LogicalPlan::Filter(filter), [input]) => input * selectivity(&filter.predicate),
        (LogicalPlan::Aggregate(aggregate), _) if aggregate.group_expr.is_empty() => 1.0,
        (LogicalPlan::Aggregate(_), [input]) => input / 4.0,
        (LogicalPlan::Join(join), [left, _])
            if matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti) =>
        {
            left / 2.0
        }
        (LogicalPlan::Join(_), [left, right]) => left.max(*right),
        (_, []) => return None,
        (_, inputs) => inputs.iter().sum(),
    };
    Some(guess.max(1.0))
}

fn selectivity(predicate: &Expr) -> f64 {
    match predicate {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => match op {
            Operator::And => selectivity(left) * selectivity(right),
            Operator::Or => (selectivity(left) + selectivity(right)).min(1.0),
            Operator::Eq => 0.1,
            Operator::NotEq => 0.9,
            _ => 0.4,
        },
        Expr::InList(list) if !list.negated => (0.1 * list.list.len() as f64).min(0.5),
        Expr::Like(like) if !like.negated => 0.1,
        Expr::IsNotNull(_) => 1.0,
        _ => 0.5,
    }
}

/// At most how many different values the column of that name has in the file that it comes from,
/// and that file's rows.
pub fn distinct(plan: &LogicalPlan, name: &str) -> Option<(f64, f64)> {
    let LogicalPlan::TableScan(scan) = plan else {
        return plan.inputs().into_iter().find_map(|input| distinct(input, name));
    };
    let file = statistics(scan)?;
    let column = file.column_statistics.get(scan.source.schema().index_of(name).ok()?)?;
    let number = |value: Option<&ScalarValue>| match value
        .filter(|v| v.data_type().is_integer())?
        .cast_to(&DataType::Float64)
    {
        Ok(ScalarValue::Float64(number)) => number,
        _ => None,
    };
    let span = number(column.max_value.get_value()).zip(number(column.min_value.get_value()));
    let rows = *file.num_rows.get_value()? as f64;
    Some((span.map_or(rows, |(max, min)| rows.min(max - min + 1.0)), rows))
}
