//! Putting and appending, as curl and log shippers post.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Request, State},
};
use dunlin_placement::Condition;
use http::{StatusCode, header};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    Caller, Name, Query,
    files::{Wanted, condition},
    inflow::{Inflow, MAX_JSON_BYTES},
    problem::{Problem, Reply},
};
use crate::{
    AppendOptions, Consistency, PutOptions, Written,
    gateway::{Shared, headers::text},
};

fn duration(text: Option<String>) -> Reply<Option<std::time::Duration>> {
    text.map(|it| {
        humantime::parse_duration(&it)
            .map_err(|_| Problem::invalid("`ttl` is a duration, such as 30d"))
    })
    .transpose()
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PutQuery {
    copies: Option<u8>,
    ttl: Option<String>,
}

pub async fn put(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(path): Name,
    Query(query): Query<PutQuery>,
    request: Request,
) -> Reply<Json<Written>> {
    let options = PutOptions::default().on(condition(request.headers())?);
    let options = query.copies.into_iter().fold(options, PutOptions::copies);
    let options = duration(query.ttl)?.into_iter().fold(options, PutOptions::ttl);
    let mut inflow = Inflow::of(request)?;
    let (files, _place) = inflow.admit(&shared, peer.files(), &path, 0).await?;
    let mut writer = files.start_put(&path, options).await?;
    inflow.pour(&mut writer, shared.limits.max_body_bytes).await?;
    Ok(Json(writer.finish().await?))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AppendQuery {
    id: Option<String>,
    lines: bool,
    copies: Option<u8>,
    ttl: Option<String>,
    consistency: Wanted,
}

/// Each value of `json` on a line of its own, and in place of an array its items. Nothing but white
/// space between tokens is changed, since no line end can be inside a string.
fn as_lines(json: &[u8]) -> serde_json::Result<Vec<u8>> {
    let mut lines = Vec::new();
    for value in serde_json::Deserializer::from_slice(json).into_iter::<&RawValue>() {
        let value = value?.get();
        let mut rest =
            value.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(value).trim();
        while let Some(item) =
            serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>().next()
        {
            let item = item?.get();
            lines.extend(item.bytes().filter(|byte| !b"\r\n".contains(byte)).chain([b'\n']));
            rest = rest[item.len()..].trim_start_matches([',', ' ', '\t', '\r', '\n']);
        }
    }
    Ok(lines)
}

pub async fn append(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(path): Name,
    Query(query): Query<AppendQuery>,
    request: Request,
) -> Reply<(StatusCode, Json<Written>)> {
    let headers = request.headers();
    if condition(headers)? != Condition::Always {
        return Err(Problem::invalid("an append takes no condition; with an `id` it lands once"));
    }
    let id = query.id.as_deref().or(text(headers, "idempotency-key"));
    let options = id.into_iter().fold(AppendOptions::default(), AppendOptions::id);
    let options = query.copies.into_iter().fold(options, AppendOptions::copies);
    let options = duration(query.ttl)?.into_iter().fold(options, AppendOptions::ttl);
    let media = text(headers, header::CONTENT_TYPE).and_then(|it| it.split(';').next());
    let media = media.unwrap_or_default().trim().to_lowercase();
    if query.lines && media.ends_with("msgpack") {
        let advice = "MessagePack has no lines: have the shipper send JSON";
        return Err(Problem::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "invalid", advice));
    }
    let (mut inflow, is_held_whole) =
        (Inflow::of(request)?, query.lines && media == "application/json");
    let files = query.consistency.files(&peer);
    // As JSON and as lines, and once more if the append may have to be deferred.
    let times_held =
        2 * usize::from(is_held_whole) + usize::from(files.consistency == Consistency::Available);
    let (files, _place) = inflow.admit(&shared, files, &path, times_held).await?;

    if query.lines && inflow.is_packed().await? {
        return Err(Problem::invalid(
            "the body is gzip or zstd: say so in the header Content-Encoding",
        ));
    }
    let mut writer = files.start_append(&path, options).await?;
    if is_held_whole {
        let lines = as_lines(&inflow.whole(MAX_JSON_BYTES, "JSON that is to become lines").await?);
        let lines =
            lines.map_err(|error| Problem::invalid(format!("the body is no JSON: {error}")))?;
        writer.write(&lines).await?;
    } else {
        let last = inflow.pour(&mut writer, shared.limits.max_body_bytes).await?;
        if query.lines && last.is_some_and(|last| last != b'\n') {
            writer.write(b"\n").await?;
        }
    }
    let written = writer.finish().await?;
    Ok((if written.deferred { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(written)))
}
