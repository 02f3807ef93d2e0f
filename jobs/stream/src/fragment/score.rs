//! The scores of rows that may be shed. Only the columns that a score names are decoded.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, Float64Array},
    compute::cast,
    datatypes::{DataType, FieldRef, Float64Type, Int64Type, Schema, TimeUnit},
};
use datafusion::{
    common::tree_node::{Transformed, TreeNode},
    physical_expr::{PhysicalExpr, expressions::Column},
};
use dunlin_gossip::seam::Timestamp;
use dunlin_query::{
    Table,
    stream::{Evaluator, batch_of, decode_schema},
};

use crate::{
    Result,
    operator::evaluate,
    plan::{self, Metric, Step},
    row::{Decoder, Layouts, schema_of},
};

type Expr = Arc<dyn PhysicalExpr>;

enum Source {
    /// Seconds since the time in that column, or else since the push.
    Age(Option<Decoder>),
    Stored(Decoder),
    Computed(Decoder, Expr),
}

pub struct Scorer {
    expr: Expr,
    sources: Vec<Source>,
}

/// What `steps` make of rows with `columns`, as expressions of those. Filters are left out.
fn composed(steps: &[Step], columns: &Schema, evaluator: &Evaluator) -> Result<Vec<Expr>> {
    let mut made: Vec<_> =
        (0..columns.fields().len()).map(|it| Arc::new(Column::new("", it)) as Expr).collect();
    for step in steps {
        let Step::Project(exprs) = step else { continue };
        let types = made.iter().map(|it| it.data_type(columns)).collect::<Result<Vec<_>, _>>()?;
        let inline = |part: Expr| {
            Ok(match part.downcast_ref::<Column>() {
                Some(column) => Transformed::yes(made[column.index()].clone()),
                None => Transformed::no(part),
            })
        };
        let input = schema_of(types);
        let each =
            exprs.iter().map(|it| Ok(evaluator.decode(it, &input)?.transform_up(inline)?.data));
        made = each.collect::<Result<_>>()?;
    }
    Ok(made)
}

impl Scorer {
    pub fn of(branch: &plan::Branch, table: &Table, evaluator: &Evaluator) -> Result<Option<Self>> {
        let Some(score) = &branch.score else { return Ok(None) };
        let (layouts, schema) = (Layouts::of(table), decode_schema(&score.schema)?);
        let decoder = |field: &FieldRef| layouts.decoder(Schema::new([field.clone()]).into());
        let source = |(metric, field): (&Metric, &FieldRef)| {
            Ok(match *metric {
                Metric::Age => {
                    let time = table.stream().map(|it| &table.schema.fields()[it.time]);
                    let time = time.filter(|it| it.data_type().is_temporal());
                    Source::Age(time.map(decoder).transpose()?)
                }
                Metric::Stored => Source::Stored(decoder(field)?),
                Metric::Computed { step, column } => {
                    let columns = decode_schema(&branch.columns)?;
                    let mut exprs = composed(&branch.steps[..=step], &columns, evaluator)?;
                    Source::Computed(layouts.decoder(columns)?, exprs.swap_remove(column))
                }
            })
        };
        let sources =
            score.metrics.iter().zip(schema.fields()).map(source).collect::<Result<_>>()?;
        Ok(Some(Self { expr: evaluator.decode(&score.expr, &schema)?, sources }))
    }

    /// A row on which it fails ranks as NULL does, and that is lowest.
    pub fn scores(&self, rows: &[&[u8]], pushed: Timestamp, now: Timestamp) -> Vec<f64> {
        self.try_all(rows, pushed, now).unwrap_or_else(|_| match rows.split_at(rows.len() / 2) {
            ([], _) => vec![f64::MIN; rows.len()],
            (front, back) => [front, back].map(|it| self.scores(it, pushed, now)).concat(),
        })
    }

    fn try_all(&self, rows: &[&[u8]], pushed: Timestamp, now: Timestamp) -> Result<Vec<f64>> {
        let age = |millis: i64| (now.0 as f64 - millis as f64) / 1e3;
        let metric = |source: &Source| -> Result<ArrayRef> {
            Ok(match source {
                Source::Age(None) => {
                    Arc::new(Float64Array::from_value(age(pushed.0 as i64), rows.len()))
                }
                Source::Age(Some(time)) => {
                    let millis = DataType::Timestamp(TimeUnit::Millisecond, Some("+00:00".into()));
                    let times =
                        cast(&cast(time.decode(rows)?.column(0), &millis)?, &DataType::Int64)?;
                    Arc::new(times.as_primitive::<Int64Type>().unary::<_, Float64Type>(age))
                }
                Source::Stored(column) => column.decode(rows)?.column(0).clone(),
                Source::Computed(columns, expr) => evaluate(expr, &columns.decode(rows)?)?,
            })
        };
        let metrics = self.sources.iter().map(metric).collect::<Result<_>>()?;
        let scores = evaluate(&self.expr, &batch_of(metrics, rows.len())?)?;
        let scores = scores.as_primitive::<Float64Type>().iter();
        Ok(scores.map(|it| it.filter(|it| !it.is_nan()).unwrap_or(f64::MIN)).collect())
    }
}
