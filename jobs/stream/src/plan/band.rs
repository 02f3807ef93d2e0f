//! The interval of a join. It only narrows the search, since the whole condition is checked anyway.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::{
    common::{Column, DFSchema, ScalarValue},
    logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, cast, utils::split_conjunction},
};

const DAY_MICROS: i64 = 86_400_000_000;

/// The least and the most that a term adds to its column, in microseconds or in numbers.
type Offset = (i64, i64);

fn offset_of(value: &ScalarValue) -> Option<Offset> {
    let around =
        |micros: i64, slack: i64| Some((micros.checked_sub(slack)?, micros.checked_add(slack)?));
    match value {
        ScalarValue::IntervalMonthDayNano(Some(it)) => {
            let (months, days) = (i64::from(it.months), i64::from(it.days));
            // Months differ in length, and so do days in a time zone.
            let slack = (months.abs() * 4 + days.abs().min(1)).checked_mul(DAY_MICROS)?;
            let slack = if months == 0 { slack / 12 } else { slack };
            around(
                (months * 30 + days).checked_mul(DAY_MICROS)?.checked_add(it.nanoseconds / 1000)?,
                slack + 1,
            )
        }
        whole if whole.data_type().is_integer() => match whole.cast_to(&DataType::Int64).ok()? {
            ScalarValue::Int64(number) => around(number?, 0),
            _ => None,
        },
        _ => None,
    }
}

/// Whether a cast keeps a time where it is.
fn is_plain(from: &DataType, to: &DataType) -> bool {
    match (from, to) {
        (DataType::Timestamp(from, one), DataType::Timestamp(to, other)) => {
            from <= to && one == other
        }
        _ => from.is_signed_integer() && *to == DataType::Int64,
    }
}

fn term<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<(&'a Column, Offset)> {
    match expr {
        Expr::Column(column) => {
            let data_type = expr.get_type(schema).ok()?;
            (data_type.is_signed_integer() || matches!(data_type, DataType::Timestamp(..)))
                .then_some((column, (0, 0)))
        }
        Expr::Cast(it) if is_plain(&it.expr.get_type(schema).ok()?, it.field.data_type()) => {
            term(&it.expr, schema)
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let (inner, (least, most)) = match (&**left, op, &**right) {
                (inner, Operator::Plus, Expr::Literal(value, _))
                | (Expr::Literal(value, _), Operator::Plus, inner) => (inner, offset_of(value)?),
                (inner, Operator::Minus, Expr::Literal(value, _)) => {
                    let (least, most) = offset_of(value)?;
                    (inner, (most.checked_neg()?, least.checked_neg()?))
                }
                _ => return None,
            };
            let (column, own) = term(inner, schema)?;
            Some((column, (own.0.checked_add(least)?, own.1.checked_add(most)?)))
        }
        _ => None,
    }
}

/// Each side's time as a number, and how far the right one may be after the left.
pub fn band(filter: &Expr, left: &DFSchema, right: &DFSchema) -> Option<([Expr; 2], (i64, i64))> {
    let (both, mut bounds) =
        (left.join(right).ok()?, BTreeMap::<_, (Option<i64>, Option<i64>)>::new());
    for condition in split_conjunction(filter) {
        let (lesser, greater) = match condition {
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Lt | Operator::LtEq, right }) => {
                (left, right)
            }
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Gt | Operator::GtEq, right }) => {
                (right, left)
            }
            _ => continue,
        };
        let Some(((lesser, (least, _)), (greater, (_, most)))) =
            term(lesser, &both).zip(term(greater, &both))
        else {
            continue;
        };
        // The lesser column is at most this far after the greater. One more covers what microseconds cut off.
        let lead = most.saturating_sub(least).saturating_add(1);
        if left.has_column(lesser) && right.has_column(greater) {
            bounds.entry((lesser, greater)).or_default().0 = Some(lead.saturating_neg());
        } else if left.has_column(greater) && right.has_column(lesser) {
            bounds.entry((greater, lesser)).or_default().1 = Some(lead);
        }
    }
    let ((one, other), band) = bounds
        .into_iter()
        .find_map(|(columns, (least, most))| Some((columns, least.zip(most)?)))?;
    let number = |column: &Column| {
        let column = Expr::Column(column.clone());
        match column.get_type(&both) {
            Ok(DataType::Timestamp(_, zone)) => cast(
                cast(column, DataType::Timestamp(TimeUnit::Microsecond, zone)),
                DataType::Int64,
            ),
            _ => cast(column, DataType::Int64),
        }
    };
    Some(([one, other].map(number), band))
}
