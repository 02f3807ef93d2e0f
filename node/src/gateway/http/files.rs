//! Reading, listing and deleting files.

use std::{ops::Range, sync::Arc};

use axum::{
    Extension, Json,
    body::Body,
    extract::State,
    response::{IntoResponse, Response},
};
use dunlin_placement::{Condition, Version};
use futures::{StreamExt, TryStreamExt};
use http::{HeaderMap, Method, StatusCode, header};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Caller, Name, Query, page_size,
    problem::{Problem, Reply},
};
use crate::{
    Consistency, Extent, FileInfo, Files, ListOptions, Listed, Listing, Peer, Reader,
    error::Doing,
    gateway::{Shared, headers::text},
};

const DEFAULT_LISTED: usize = 1000;
const MAX_LISTED: usize = 10_000;

/// The parameter `consistency`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wanted {
    #[default]
    Strict,
    Available,
}

impl Wanted {
    pub fn files(self, peer: &Peer) -> Files {
        peer.files().with_consistency(match self {
            Self::Strict => Consistency::Strict,
            Self::Available => Consistency::Available,
        })
    }
}

/// A file's ETag is its version.
fn etag(version: u64) -> String {
    format!("\"{version}\"")
}

/// The condition that its headers put on a write or a delete.
pub fn condition(headers: &HeaderMap) -> Reply<Condition> {
    if let Some(name) =
        ["content-range", "if-unmodified-since"].iter().find(|it| headers.contains_key(**it))
    {
        return Err(Problem::invalid(format!("a write takes no header {name}")));
    }
    let version = |etag: &str| {
        etag.trim().trim_matches('"').parse().ok().map(|it| Condition::IfVersion(Version(it)))
    };
    let condition = match (text(headers, header::IF_MATCH), text(headers, header::IF_NONE_MATCH)) {
        (None, None) => Some(Condition::Always),
        (None, Some("*")) => Some(Condition::IfAbsent),
        (Some(etag), None) => version(etag),
        _ => None,
    };
    condition.ok_or_else(|| {
        Problem::invalid(
            "a write's condition is `If-None-Match: *`, or `If-Match` with one version",
        )
    })
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ReadQuery {
    offset: Option<u64>,
    length: Option<u64>,
    consistency: Wanted,
}

/// The offsets that a `Range` header picks from `whole`. RFC 9110 lets one be ignored that cannot
/// be read, has several ranges, or is meant for another version.
fn picked(headers: &HeaderMap, whole: &Range<u64>, etag: &str) -> Reply<Option<Range<u64>>> {
    let range = text(headers, header::RANGE)
        .filter(|_| text(headers, header::IF_RANGE).is_none_or(|it| it == etag));
    let Some(range) = range.and_then(|it| s3s::dto::Range::parse(it).ok()) else { return Ok(None) };
    let (length, status) = (whole.end - whole.start, StatusCode::RANGE_NOT_SATISFIABLE);
    let within = range.check(length).ok().filter(|it| !it.is_empty());
    within
        .map(Some)
        .ok_or_else(|| Problem::new(status, "invalid", format!("there are only {length} bytes")))
}

pub async fn read(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(path): Name,
    Query(query): Query<ReadQuery>,
    method: Method,
    headers: HeaderMap,
) -> Reply<Response> {
    let files = query.consistency.files(&peer);
    let reader = files.open(&path).await?;
    let (file, etag) = (reader.info().clone(), etag(reader.info().version));
    let start = query.offset.unwrap_or(file.start);
    if !(file.start..=file.size).contains(&start) {
        let message = format!("the file has the offsets from {} to {}", file.start, file.size);
        return Err(Problem::new(StatusCode::RANGE_NOT_SATISFIABLE, "invalid", message));
    }
    let mut bytes = start..file.size.min(start.saturating_add(query.length.unwrap_or(u64::MAX)));
    let mut response =
        Response::builder().header(header::ETAG, &etag).header(header::ACCEPT_RANGES, "bytes");
    response = response
        .header("dunlin-generation", file.generation)
        .header("dunlin-stale", file.stale.to_string());
    let is_named = |name| {
        text(&headers, name).map(|tags| tags.split(',').any(|it| [&etag, "*"].contains(&it.trim())))
    };
    if is_named(header::IF_MATCH) == Some(false) {
        return Err(Problem::new(
            StatusCode::PRECONDITION_FAILED,
            "condition_failed",
            format!("the file is at version {}", file.version),
        ));
    } else if is_named(header::IF_NONE_MATCH) == Some(true) {
        return response
            .status(StatusCode::NOT_MODIFIED)
            .body(Body::empty())
            .map_err(Problem::other);
    } else if let Some(Range { start: first, end }) = picked(&headers, &bytes, &etag)? {
        let said = format!("bytes {first}-{}/{}", end - 1, bytes.end - start);
        response = response.status(StatusCode::PARTIAL_CONTENT).header(header::CONTENT_RANGE, said);
        bytes = start + first..start + end;
    }
    let length = bytes.end - bytes.start;
    let body = if method == Method::HEAD {
        Body::empty()
    } else {
        let (files, place) =
            shared.room.for_transfer(&files, Some(length)).await.doing("read the file")?;
        Body::from_stream(shared.download(Reader { files, ..reader }.bytes(bytes), place).await?)
    };
    let response = response
        .header(header::CONTENT_TYPE, "application/octet-stream")
        .header(header::CONTENT_LENGTH, length);
    response.body(body).map_err(Problem::other)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StatQuery {
    consistency: Wanted,
}

#[derive(Serialize)]
pub struct Stat {
    #[serde(flatten)]
    file: FileInfo,
    extents: Vec<Extent>,
}

pub async fn stat(
    Extension(peer): Caller,
    Name(path): Name,
    Query(query): Query<StatQuery>,
) -> Reply<Json<Stat>> {
    let reader = query.consistency.files(&peer).open(&path).await?;
    Ok(Json(Stat { file: reader.info().clone(), extents: reader.extents().await? }))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    folder: String,
    recursive: bool,
    after: Option<String>,
    limit: Option<usize>,
    consistency: Wanted,
}

pub async fn list(Extension(peer): Caller, Query(query): Query<ListQuery>) -> Reply<Json<Value>> {
    let limit = page_size(query.limit, DEFAULT_LISTED, MAX_LISTED)?;
    let files = query.consistency.files(&peer);
    let options = query.after.into_iter().fold(ListOptions::default(), ListOptions::after);
    let options = if query.recursive { options.recursive() } else { options };
    let Listing { entries, stale: is_stale } = files.listing(&query.folder, options).await?;
    let found: Vec<_> = entries.take(limit + 1).try_collect().await?;
    let (mut files, mut folders, mut last) = (Vec::new(), Vec::new(), None);
    for listed in found.iter().take(limit) {
        let (Listed::File(FileInfo { path, .. }) | Listed::Folder { path, .. }) = listed;
        last = Some(path);
        match listed {
            Listed::File(file) => files.push(file),
            Listed::Folder { .. } => folders.push(path),
        }
    }
    Ok(Json(
        json!({ "files": files, "folders": folders, "next": last.filter(|_| found.len() > limit), "stale": is_stale }),
    ))
}

pub async fn remove(
    Extension(peer): Caller,
    Name(path): Name,
    headers: HeaderMap,
) -> Reply<impl IntoResponse> {
    let (files, condition) = (peer.files(), condition(&headers)?);
    let path = files.writable(&path)?;
    files.inner.remove_if(&path, condition).await.doing(format_args!("remove {path}"))?;
    Ok(StatusCode::NO_CONTENT)
}
