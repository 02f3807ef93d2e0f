//! Running scripts, and looking after jobs.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::SchemaRef,
    error::ArrowError,
    util::display::{ArrayFormatter, FormatOptions},
};
use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use dunlin_query::{Encoder, MAX_SCRIPT_BYTES, type_name};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::{StatusCode, header};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Caller, Name, Query,
    problem::{Problem, Reply},
    uploads::Inflow,
};
use crate::{
    Error, ErrorKind, Job, JobReport, Script,
    error::Doing,
    gateway::{Shared, headers::text, room::Place},
};

const DEFAULT_JOBS: usize = 50;
const MAX_JOBS: usize = 1000;
/// A table is held whole.
const MAX_TABLE_ROWS: usize = 1000;
const MAX_TABLE_BYTES: usize = 4 << 20;
/// Proxies refuse long headers.
const MAX_WARNINGS: usize = 4;
const MAX_WARNING_CHARS: usize = 250;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Csv,
    Parquet,
    Arrow,
    Table,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunQuery {
    format: Format,
    detach: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RowsQuery {
    format: Format,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Posted {
    script: String,
    #[serde(default)]
    params: BTreeMap<String, Value>,
}

async fn script_of(request: Request) -> Reply<Script> {
    let is_json = text(request.headers(), header::CONTENT_TYPE)
        .is_some_and(|it| it.starts_with("application/json"));
    // JSON's escapes may double it. The script's own limit is told by its parser.
    let bytes = Inflow::of(request)?
        .whole(2 * MAX_SCRIPT_BYTES as u64, "a request to run a script")
        .await?;
    if !is_json {
        return Ok(str::from_utf8(&bytes)
            .map_err(|_| Problem::invalid("the script is not UTF-8"))?
            .into());
    }
    let Posted { script, params } = serde_json::from_slice(&bytes).map_err(|error| {
        Problem::invalid(format!("the body is not {{\"script\", \"params\"}}: {error}"))
    })?;
    params.into_iter().try_fold(Script::new(script), |script, (name, value)| {
        use arrow::array::{BooleanArray, Float64Array, Int64Array, NullArray};
        Ok(match value {
            Value::String(text) => script.param(name, text),
            Value::Null => script.value(name, Arc::new(NullArray::new(1))),
            Value::Bool(it) => script.value(name, Arc::new(BooleanArray::from(vec![it]))),
            Value::Number(it) if it.is_i64() => {
                script.value(name, Arc::new(Int64Array::from(vec![it.as_i64()])))
            }
            Value::Number(it) if it.is_f64() => {
                script.value(name, Arc::new(Float64Array::from(vec![it.as_f64()])))
            }
            Value::Number(too_large) => script.param(name, too_large),
            _ => {
                return Err(Problem::invalid(format!(
                    "the value of `{name}` is a string, a number, a boolean or null"
                )));
            }
        })
    })
}

pub async fn run(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Query(query): Query<RunQuery>,
    request: Request,
) -> Reply<Response> {
    let place = shared.room.for_script().await.doing("run the script")?;
    let script = script_of(request).await?;
    if query.detach {
        let job = peer.run_detached(script).await.map_err(Problem::of_job)?;
        return Ok((StatusCode::ACCEPTED, Json(json!({ "job": job.id() }))).into_response());
    }
    deliver(&shared, peer.run(script).await.map_err(Problem::of_job)?, query.format, place).await
}

/// Only the key that has run a job gets its rows, since any other may not reach what it read.
pub async fn rows(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(id): Name,
    Query(query): Query<RowsQuery>,
) -> Reply<Response> {
    if peer.jobs().report(&id).await?.owner != peer.grant.key {
        return Err(Error::new(
            ErrorKind::Denied,
            "a job's rows are only for the key that has run it",
        )
        .into());
    }
    let place = shared.room.for_script().await.doing("wait for the job")?;
    deliver(&shared, peer.jobs().watch(&id)?, query.format, place).await
}

async fn deliver(shared: &Arc<Shared>, job: Job, format: Format, place: Place) -> Reply<Response> {
    let (id, answer) = (job.id(), job.wait().await.map_err(Problem::of_job)?);
    let warnings = answer.warnings().to_vec();
    let (schema, mut batches) = shared.rows(answer, place);
    // Rows that are read from their files as they are asked for mostly fail at once, if at all.
    let first = batches.try_next().await.map_err(Problem::of_job)?;
    let batches = stream::iter(first.map(Ok)).chain(batches).boxed();
    let (format, content_type) = match format {
        Format::Json => (dunlin_query::Format::Json, "application/x-ndjson"),
        Format::Csv => (dunlin_query::Format::Csv(Default::default()), "text/csv; charset=utf-8"),
        Format::Parquet => (dunlin_query::Format::Parquet, "application/vnd.apache.parquet"),
        Format::Arrow => (dunlin_query::Format::Arrow, "application/vnd.apache.arrow.file"),
        Format::Table => {
            return Ok(Json(table(id, warnings, schema, batches).await?).into_response());
        }
    };
    let failed = |error| Error::new(ErrorKind::Other, error);
    let encoder = Encoder::new(format, schema).map_err(failed).map_err(Problem::of_job)?;
    let chunks =
        stream::try_unfold((Some(encoder), batches), move |(encoder, mut batches)| async move {
            let Some(mut encoder) = encoder else { return Ok::<_, Error>(None) };
            Ok(Some(match batches.try_next().await? {
                Some(batch) => (encoder.write(&batch).map_err(failed)?, (Some(encoder), batches)),
                None => (encoder.finish().map_err(failed)?, (None, batches)),
            }))
        });
    let response = Response::builder().header(header::CONTENT_TYPE, content_type);
    let mut response = id.iter().fold(response, |response, id| response.header("dunlin-job", id));
    for warning in warnings.iter().take(MAX_WARNINGS) {
        let short: String = warning.replace('%', "%25").chars().take(MAX_WARNING_CHARS).collect();
        response =
            response.header("dunlin-warning", utf8_percent_encode(&short, CONTROLS).to_string());
    }
    response.body(Body::from_stream(chunks)).map_err(Problem::other)
}

/// The first rows, as text to be shown.
async fn table(
    job: Option<String>,
    warnings: Vec<String>,
    schema: SchemaRef,
    mut batches: BoxStream<'_, crate::Result<RecordBatch>>,
) -> Reply<Value> {
    let (mut rows, mut bytes, mut is_truncated, options) =
        (Vec::new(), 0, false, FormatOptions::new());
    while !is_truncated && let Some(batch) = batches.try_next().await.map_err(Problem::of_job)? {
        let columns = batch
            .columns()
            .iter()
            .map(|it| Ok((it.logical_nulls(), ArrayFormatter::try_new(it, &options)?)));
        let columns = columns.collect::<Result<Vec<_>, ArrowError>>().map_err(Problem::other)?;
        for row in 0..batch.num_rows() {
            is_truncated = rows.len() == MAX_TABLE_ROWS || bytes > MAX_TABLE_BYTES;
            if is_truncated {
                break;
            }
            let cells = columns.iter().map(|(nulls, cells)| {
                nulls
                    .as_ref()
                    .is_none_or(|it| it.is_valid(row))
                    .then(|| cells.value(row).to_string())
            });
            rows.push(
                cells
                    .inspect(|cell| bytes += cell.as_ref().map_or(1, String::len))
                    .collect::<Vec<_>>(),
            );
        }
    }
    let columns = schema.fields().iter().map(|it| {
        json!({ "name": it.name(), "type": type_name(it.data_type()), "numeric": it.data_type().is_numeric() })
    });
    Ok(
        json!({ "job": job, "columns": columns.collect::<Vec<_>>(), "rows": rows, "truncated": is_truncated, "warnings": warnings }),
    )
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobsQuery {
    limit: Option<usize>,
}

pub async fn jobs(
    Extension(peer): Caller,
    Query(query): Query<JobsQuery>,
) -> Reply<Json<Vec<JobReport>>> {
    let limit =
        Some(query.limit.unwrap_or(DEFAULT_JOBS)).filter(|limit| (1..=MAX_JOBS).contains(limit));
    Ok(Json(
        peer.jobs()
            .list(
                limit
                    .ok_or_else(|| Problem::invalid(format!("`limit` is from 1 to {MAX_JOBS}")))?,
            )
            .await?,
    ))
}

pub async fn job(Extension(peer): Caller, Name(id): Name) -> Reply<Json<JobReport>> {
    Ok(Json(peer.jobs().report(&id).await?))
}

pub async fn cancel(Extension(peer): Caller, Name(id): Name) -> Reply<Json<JobReport>> {
    Ok(Json(peer.jobs().cancel(&id).await?))
}
