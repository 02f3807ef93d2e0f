//! Filters that name the keys of the rows that they want.

use std::sync::Arc;

use arrow::{
    array::{Array, RecordBatch, UInt32Array},
    compute::{cast, concat, take},
    datatypes::{DataType, Field},
};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, utils::split_conjunction};

use super::{evaluate::needs_more_than_its_row, session::Session};
use crate::{Error, frame::FrameTable};

const MAX_KEYS: usize = 10_000;

pub struct Pinned {
    pub frame: Arc<FrameTable>,
    /// For each column of the key, the constants of which it is one.
    choices: Vec<Vec<Expr>>,
}

/// Whether no two values become one, so that the way back finds the only one.
fn is_faithful(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    match (from, to) {
        (Decimal128(_, from), Decimal128(_, to)) => from <= to,
        (Timestamp(from, zone), Timestamp(to, other_zone)) => from <= to && zone == other_zone,
        (Date32, Timestamp(_, None)) => true,
        _ if from.is_integer() => to.is_integer() || matches!(to, Decimal128(_, 0..)),
        _ => from.is_string() && to.is_string() || from.is_binary() && to.is_binary(),
    }
}

/// The constants of which `column` must be one for `condition` to hold.
fn choices(condition: &Expr, column: &Field) -> Option<Vec<Expr>> {
    let is_it = |expr: &Expr| match expr {
        Expr::Cast(it) if is_faithful(column.data_type(), it.field.data_type()) => {
            it.expr.try_as_col().is_some_and(|it| it.name == *column.name())
        }
        _ => expr.try_as_col().is_some_and(|it| it.name == *column.name()),
    };
    let is_constant =
        |it: &Expr| !it.any_column_refs() && !it.is_volatile() && !needs_more_than_its_row(it);
    match condition {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            let mut orders = [(left, right), (right, left)].into_iter();
            orders.find(|(a, b)| is_it(a) && is_constant(b)).map(|(_, it)| vec![Expr::clone(it)])
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Or, right }) => {
            Some([choices(left, column)?, choices(right, column)?].concat())
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::And, .. }) => {
            split_conjunction(condition).into_iter().find_map(|it| choices(it, column))
        }
        Expr::InList(it) if !it.negated && is_it(&it.expr) && it.list.iter().all(is_constant) => {
            Some(it.list.clone())
        }
        _ => None,
    }
}

impl Pinned {
    /// It finds every row that passes, and perhaps more: the filter must still be applied.
    pub fn of(frame: Arc<FrameTable>, filter: &Expr) -> Option<Self> {
        let columns = frame.table.mutable()?.key.iter().map(|it| frame.table.schema.field(*it));
        let choices = columns.map(|column| choices(filter, column)).collect::<Option<Vec<_>>>()?;
        let keys = choices.iter().try_fold(1, |keys: usize, it| keys.checked_mul(it.len()))?;
        (1..=MAX_KEYS).contains(&keys).then_some(Self { frame, choices })
    }

    pub async fn look_up(&self, session: &Session) -> Result<RecordBatch, Error> {
        let (table, count) =
            (&self.frame.table, self.choices.iter().map(Vec::len).product::<usize>());
        let (shape, mut columns, mut stride) = (table.shape()?, Vec::new(), 1);
        for (choices, field) in self.choices.iter().zip(shape.key_fields()) {
            // What does not fit the column becomes NULL, and is no row's key.
            let values =
                choices.iter().map(|it| Ok(cast(&session.constant(it)?, field.data_type())?));
            let values = values.collect::<Result<Vec<_>, Error>>()?;
            let values = concat(&Vec::from_iter(values.iter().map(|it| &**it)))?;
            let picks = UInt32Array::from_iter_values(
                (0..count).map(|key| (key / stride % values.len()) as u32),
            );
            columns.push(take(&values, &picks, None)?);
            stride *= values.len();
        }
        let mut keys = shape.keys_of(&columns);
        keys.sort();
        keys.dedup();
        let found = self.frame.origin.tables.transaction(table).await?.get(&keys).await?;
        shape.decode(found.iter().flatten())
    }
}
