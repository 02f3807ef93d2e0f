//! Running a script that is posted.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    Extension, Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use dunlin_query::MAX_SCRIPT_BYTES;
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Caller, Query,
    inflow::Inflow,
    problem::{Problem, Reply},
    rowset::{Format, deliver},
};
use crate::{
    Script,
    error::Doing,
    gateway::{Shared, headers::text},
};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RunQuery {
    format: Format,
    detach: bool,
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
        Ok(match value {
            Value::String(text) => script.param(name, text),
            Value::Null => script.param(name, crate::Value::Null),
            Value::Bool(it) => script.param(name, it),
            Value::Number(it) if it.is_i64() => script.param(name, it.as_i64()),
            Value::Number(it) if it.is_f64() => script.param(name, it.as_f64()),
            Value::Number(too_large) => script.param(name, too_large.to_string()),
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
        return Ok((StatusCode::ACCEPTED, Json(json!({ "id": job.id() }))).into_response());
    }
    deliver(&shared, peer.run(script).await.map_err(Problem::of_job)?, query.format, place).await
}
