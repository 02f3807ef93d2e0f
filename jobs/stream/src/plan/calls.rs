//! The aggregate functions that can take a row back at a cost that does not grow with its group.

use arrow::datatypes::DataType;
use datafusion::{
    common::DFSchema,
    logical_expr::{
        Expr, ExprSchemable, cast,
        expr::{AggregateFunctionParams, NullTreatment},
        when,
    },
};

use super::{Call, Function, Order, refusal};
use crate::Result;

const KNOWN: &str =
    "COUNT, SUM, AVG, MIN, MAX, FIRST_VALUE, LAST_VALUE, VAR, STDDEV, BOOL_AND and BOOL_OR can";

/// Adds to `columns` those that it needs of the `input`.
pub fn call(
    expr: &Expr,
    result: &DataType,
    input: &DFSchema,
    columns: &mut Vec<Expr>,
) -> Result<Call> {
    let Expr::AggregateFunction(call) = expr.clone().unalias_nested().data else {
        return Err(refusal(format_args!("{expr} is no plain aggregate")));
    };
    let AggregateFunctionParams { args, distinct, filter, order_by, null_treatment } = call.params;
    let (name, unfit) = (call.func.name(), || {
        refusal(format_args!(
            "{} would have to go over its whole group again to take a row back; {KNOWN}",
            call.func.name().to_uppercase()
        ))
    });
    let [mut value] = <[_; 1]>::try_from(args).map_err(|_| unfit())?;
    let (value_type, first) = (value.get_type(input)?, columns.len());
    let mut ordered = |expr: Expr, descends, has_nulls_first| {
        if expr.get_type(input)?.is_nested() {
            return Err(refusal("lists and structs are not ordered"));
        }
        columns.push(expr);
        Ok(Order { column: columns.len() - 1, descends, has_nulls_first })
    };
    let variance = |is_of_sample, is_rooted| Function::Variance { is_of_sample, is_rooted };
    let function = match (name, &value_type, result) {
        ("count", ..) => Function::Count,
        ("sum", _, DataType::Int64 | DataType::UInt64) => {
            Function::SumOfWholes(result.is_signed_integer())
        }
        ("sum", DataType::Decimal128(..), DataType::Decimal128(..)) => Function::SumOfDecimals,
        ("sum", _, DataType::Float64) => Function::SumOfFloats,
        ("avg", _, DataType::Float64) => Function::MeanOfFloats,
        ("avg", DataType::Decimal128(_, from), DataType::Decimal128(_, to)) if from <= to => {
            Function::MeanOfDecimals((to - from) as u32)
        }
        ("sum" | "avg", ..) => {
            return Err(refusal(format_args!(
                "{} takes numbers here, and not {value_type}",
                name.to_uppercase()
            )));
        }
        ("var" | "var_pop" | "stddev" | "stddev_pop", _, DataType::Float64) => {
            variance(!name.ends_with("pop"), name.starts_with("stddev"))
        }
        ("min" | "max" | "bool_and" | "bool_or", ..) => {
            let order = vec![ordered(value.clone(), matches!(name, "max" | "bool_or"), false)?];
            Function::First { order, skips_nulls: true }
        }
        ("first_value" | "last_value", ..) if order_by.is_empty() => {
            return Err(refusal(
                "rows have no first or last without an order, as in LAST_VALUE(price ORDER BY time)",
            ));
        }
        ("first_value" | "last_value", ..) => {
            let is_last = name == "last_value";
            let order = order_by
                .into_iter()
                .map(|it| ordered(it.expr, it.asc == is_last, it.nulls_first != is_last));
            Function::First {
                order: order.collect::<Result<_>>()?,
                skips_nulls: null_treatment == Some(NullTreatment::IgnoreNulls),
            }
        }
        _ => return Err(unfit()),
    };
    if !matches!(function, Function::Count | Function::SumOfDecimals | Function::MeanOfDecimals(_))
        && value_type != *result
    {
        value = cast(value, result.clone());
    }
    let is_distinct = distinct && !matches!(function, Function::First { .. });
    let place =
        columns[first..].iter().position(|it| *it == value).map_or(columns.len(), |it| first + it);
    columns.extend((place == columns.len()).then_some(value));
    let gate = filter.is_some().then_some(columns.len());
    if let Some(filter) = filter {
        // As in a batch, nothing is evaluated on the rows that the filter leaves out.
        for column in &mut columns[first..] {
            *column = when(*filter.clone(), column.clone()).end()?;
        }
        columns.push(*filter);
    }
    Ok(Call { function, value: place, gate, is_distinct })
}
