//! What those who know another SQL may write, and what it is called or means here.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Query, Value,
    visit_expressions,
};

/// The beginnings of DataFusion's complaints, and the advice that each gets.
const REFUSED: [(&[&str], &str); 7] = [
    (&["table function 'read_"], "a file is read by its path, as in FROM 'a.csv'"),
    (
        &[
            "Invalid function 'year'",
            "Invalid function 'month'",
            "Invalid function 'day'",
            "Invalid function 'hour'",
        ],
        "`date_part('year', t)` gives a part of a time",
    ),
    (&["Invalid function 'strftime'"], "`to_char(t, '%Y-%m-%d')` writes a time"),
    (&["Invalid function 'strptime'"], "`to_timestamp(text, '%d.%m.%Y %H:%M')` reads a time"),
    (
        &["Invalid function 'date_diff'", "Invalid function 'datediff'"],
        "subtract dates, or the `to_unixtime` of times",
    ),
    (&["TOP"], "TOP is not supported; write LIMIT at the end"),
    (&["Invalid function"], "your own needs CREATE FUNCTION … USING LUA, or USING RUST"),
];

pub fn advice(complaint: &str) -> Option<&'static str> {
    let is_met = |starts: &[&str]| starts.iter().any(|it| complaint.starts_with(it));
    REFUSED.iter().find(|(starts, _)| is_met(starts)).map(|(_, advice)| *advice)
}

fn literal(expr: &Expr) -> Option<&Value> {
    if let Expr::Value(it) = expr { Some(&it.value) } else { None }
}

fn difference(expr: &Expr) -> Option<(&Expr, &Expr)> {
    match expr {
        Expr::BinaryOp { left, op: BinaryOperator::Minus, right } => Some((left, right)),
        _ => None,
    }
}

fn is_bare_date(expr: &Expr) -> Option<bool> {
    let (front, day) = difference(expr)?;
    let (year, month) = difference(front)?;
    let digits =
        |it| if let Value::Number(text, _) = literal(it)? { Some(text.len()) } else { None };
    Some([digits(year)?, digits(month)?, digits(day)?] == [4, 2, 2])
}

fn has_foreign_pattern(expr: &Expr) -> Option<bool> {
    let Expr::Function(call) = expr else { return None };
    let FunctionArguments::List(list) = &call.args else { return None };
    let FunctionArg::Unnamed(FunctionArgExpr::Expr(pattern)) = list.args.get(1)? else {
        return None;
    };
    let Value::SingleQuotedString(pattern) = literal(pattern)? else { return None };
    let name = call.name.to_string().to_lowercase();
    Some(["to_char", "date_format"].contains(&name.as_str()) && !pattern.contains('%'))
}

/// Warnings of what is valid, and likely does not mean what its writer thinks.
pub fn surprises(query: &Query) -> Vec<String> {
    let mut warnings = Vec::new();
    _ = visit_expressions(query, |expr| {
        if let Expr::BinaryOp { op: BinaryOperator::BitwiseXor, .. } = expr {
            warnings.push("`^` is a bitwise XOR; `power(a, b)` raises a number".into());
        } else if is_bare_date(expr) == Some(true) {
            let date = expr.to_string().replace(' ', "");
            warnings.push(format!("{date} is a subtraction; the date is '{date}'"));
        } else if has_foreign_pattern(expr) == Some(true) {
            warnings.push(
                "a time's pattern with no `%` is printed as it is; write it like '%Y-%m-%d %H:%M'"
                    .into(),
            );
        }
        ControlFlow::<()>::Continue(())
    });
    warnings
}
