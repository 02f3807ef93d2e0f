//! A query's `score`, for each input that has the metrics which it names.

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::{
    common::DFSchema,
    execution::SessionState,
    logical_expr::{ExprSchemable, cast},
};
use dunlin_gossip::codec;
use dunlin_query::{
    Catalog, Table,
    stream::{Query, decode_schema, encode_expr, encode_schema},
};

use super::{Branch, Metric, Origin, Plan, Score, is_endless};
use crate::Result;

const AGE: &str = "_age";

/// Of two with one name, a score means the first.
fn metrics(table: &Table, branch: &Branch) -> Result<Vec<(Field, Metric)>> {
    let mut all = vec![(Field::new(AGE, DataType::Float64, true), Metric::Age)];
    all.extend(table.schema.fields().iter().map(|it| ((**it).clone(), Metric::Stored)));
    for (step, schema) in &branch.named {
        for (column, field) in decode_schema(schema)?.fields().iter().enumerate() {
            if all.iter().all(|(it, _)| it.name() != field.name()) {
                all.push(((**field).clone(), Metric::Computed { step: *step, column }));
            }
        }
    }
    Ok(all)
}

fn compile(text: &str, mut metrics: Vec<(Field, Metric)>, session: &SessionState) -> Result<Score> {
    let schema = |metrics: &[(Field, Metric)]| {
        let fields = metrics.iter().map(|(it, _)| it.clone().with_nullable(true));
        DFSchema::try_from(Schema::new(Vec::from_iter(fields)))
    };
    let expr = session.create_logical_expr(text, &schema(&metrics)?)?;
    metrics.retain(|(field, _)| expr.column_refs().iter().any(|it| it.name == *field.name()));
    let schema = schema(&metrics)?;
    let kind = expr.get_type(&schema)?;
    if !kind.is_numeric() && kind != DataType::Boolean {
        return Err("it is no number".to_owned().into());
    }
    Ok(Score {
        expr: encode_expr(&session.create_physical_expr(cast(expr, DataType::Float64), &schema)?)?,
        metrics: metrics.into_iter().map(|(_, it)| it).collect(),
        schema: encode_schema(schema.inner())?,
    })
}

pub async fn compile_score(
    catalog: &Catalog,
    session: &SessionState,
    query: &mut Query,
) -> Result<()> {
    let (mut plan, mut flaw) = (Plan::of(query)?, None);
    let mut branches = Vec::from_iter(plan.stages.iter_mut().flat_map(|it| &mut it.branches));
    for branch in &mut branches {
        branch.score = None;
        if let (Some(text), Origin::Table { name, .. }) = (&query.score, &branch.origin)
            && let Some(table) = catalog.find(name).await?.filter(|it| is_endless(it.kind()))
        {
            let metrics = metrics(&table, branch)?;
            let names = Vec::from_iter(metrics.iter().map(|(it, _)| it.name().clone())).join(", ");
            match compile(text, metrics, session) {
                Ok(score) => branch.score = Some(score),
                Err(error) => flaw = Some(format!("{error}\n  an event of `{name}` has {names}")),
            }
        }
    }
    if let Some(text) =
        query.score.as_ref().filter(|_| branches.iter().all(|it| it.score.is_none()))
    {
        let flaw = flaw.unwrap_or("the query reads no stream".into());
        return Err(format!("`{text}` cannot be a score: {flaw}").into());
    }
    query.plan = codec::encode(&plan);
    Ok(())
}
