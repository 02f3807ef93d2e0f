//! Single expressions, evaluated on the submitter without a physical plan.

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions},
    compute::{cast, filter_record_batch},
    datatypes::{DataType, Field, Schema},
};
use datafusion::{
    common::{DFSchema, DFSchemaRef, tree_node::TreeNode},
    error::Result,
    logical_expr::{Expr, simplify::SimplifyContext},
    optimizer::simplify_expressions::ExprSimplifier,
    physical_expr::create_physical_expr,
};

use super::session::Session;
use crate::user::UserFunction;

pub fn has_subquery(expr: &Expr) -> bool {
    let is_it = |it: &Expr| {
        Ok(matches!(
            it,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::SetComparison(_)
                | Expr::Exists(_)
                | Expr::OuterReferenceColumn(..)
        ))
    };
    expr.exists(is_it).unwrap_or(true)
}

/// Users' code runs only in vertices.
pub fn has_user_code(expr: &Expr) -> bool {
    let is_it = |it: &Expr| {
        Ok(matches!(it, Expr::ScalarFunction(call) if call.func.inner().is::<UserFunction>()))
    };
    expr.exists(is_it).unwrap_or(true)
}

/// If so, [`Session::evaluate`] cannot do it.
pub fn needs_more_than_its_row(expr: &Expr) -> bool {
    has_subquery(expr) || has_user_code(expr)
}

/// Expressions find their columns by position, so the names do not matter.
pub fn batch_of(columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let fields = columns.iter().map(|it| Field::new("", it.data_type().clone(), true));
    let (schema, options) =
        (Schema::new(Vec::from_iter(fields)), RecordBatchOptions::new().with_row_count(Some(rows)));
    Ok(RecordBatch::try_new_with_options(schema.into(), columns, &options)?)
}

impl Session {
    /// `expr` has been analyzed, and `rows` have the columns of `schema`.
    pub fn evaluate(
        &self,
        expr: &Expr,
        schema: &DFSchemaRef,
        rows: &RecordBatch,
    ) -> Result<ArrayRef> {
        let (state, mut expr) = (self.state(), expr.clone());
        // Some functions, such as `now` and `coalesce`, exist only to be simplified.
        if expr.exists(|it| Ok(matches!(it, Expr::ScalarFunction(_))))? {
            let context = SimplifyContext::builder()
                .with_schema(schema.clone())
                .with_config_options(state.config_options().clone())
                .with_query_execution_start_time(
                    state.execution_props().query_execution_start_time,
                );
            expr = ExprSimplifier::new(context.build()).simplify(expr)?;
        }
        let physical =
            create_physical_expr(&expr, schema, state.execution_props(), &Default::default())?;
        physical.evaluate(rows)?.into_array(rows.num_rows())
    }

    pub fn constant(&self, expr: &Expr) -> Result<ArrayRef> {
        match expr {
            Expr::Literal(value, _) => value.to_array(),
            _ => self.evaluate(expr, &DFSchema::empty().into(), &batch_of(Vec::new(), 1)?),
        }
    }

    /// The rows that pass `predicate`.
    pub fn sift(
        &self,
        predicate: &Expr,
        schema: &DFSchemaRef,
        rows: &RecordBatch,
    ) -> Result<RecordBatch> {
        let verdicts = cast(&self.evaluate(predicate, schema, rows)?, &DataType::Boolean)?;
        Ok(filter_record_batch(rows, verdicts.as_boolean())?)
    }
}
