//! A job's last rowset as an answer, in the format that was asked for.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    datatypes::SchemaRef,
    error::ArrowError,
    util::display::{ArrayFormatter, FormatOptions},
};
use axum::{
    Json,
    body::Body,
    response::{IntoResponse, Response},
};
use dunlin_query::{Encoder, type_name};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http::header;
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::problem::{Problem, Reply};
use crate::{
    Error, ErrorKind, Job,
    error::Doing,
    gateway::{Shared, room::Place},
};

/// A table is held whole.
const MAX_TABLE_ROWS: usize = 1000;
const MAX_TABLE_BYTES: usize = 4 << 20;
/// Proxies refuse long headers.
const MAX_WARNINGS: usize = 4;
const MAX_WARNING_CHARS: usize = 250;

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Json,
    Csv,
    Parquet,
    Arrow,
    Table,
}

/// Waits for the job, and streams its rows. With no `place`, it takes one when the job has ended.
pub async fn deliver(
    shared: &Arc<Shared>,
    job: Job,
    format: Format,
    place: Place,
) -> Reply<Response> {
    let (id, answer) = (job.id(), job.wait().await.map_err(Problem::of_job)?);
    let place = match place {
        None => shared.room.for_script().await.doing("read the job's rows")?,
        held => held,
    };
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
