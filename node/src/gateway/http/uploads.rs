//! Putting and appending, as curl and log shippers post.

use std::{io, pin::Pin, sync::Arc};

use async_compression::tokio::bufread::{GzipDecoder, ZstdDecoder};
use axum::{
    Extension, Json,
    extract::{Request, State},
};
use dunlin_placement::{Condition, Version};
use futures::TryStreamExt;
use http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio_util::io::StreamReader;

use super::{
    Caller, Name, Query,
    files::Wanted,
    problem::{Problem, Reply},
};
use crate::{
    AppendOptions, Consistency, Files, PutOptions, Writer, Written,
    error::Doing,
    gateway::{
        Shared,
        headers::text,
        room::{FREE_BYTES, Place},
        visit::{Breach, Visit},
    },
};

const DECODED_AT_ONCE_BYTES: usize = 64 << 10;
const MAX_JSON_BYTES: u64 = 16 << 20;
/// 8 MiB, as RFC 9659 has it for HTTP. The format would let a client ask for gigabytes.
const MAX_ZSTD_WINDOW_LOG: u32 = 23;

/// A request's body, with its `Content-Encoding` undone.
pub struct Inflow {
    bytes: Pin<Box<dyn AsyncBufRead + Send>>,
    /// Unless it was compressed, or is chunked.
    pub length: Option<u64>,
    visit: Arc<Visit>,
}

fn unreadable(error: io::Error) -> Problem {
    Problem::invalid(format!("the body cannot be read: {error}"))
}

impl Inflow {
    pub fn of(request: Request) -> Reply<Self> {
        let (visit, length) =
            (Visit::of(request.extensions()), http_body::Body::size_hint(request.body()).exact());
        let coding = text(request.headers(), header::CONTENT_ENCODING)
            .unwrap_or_default()
            .trim()
            .to_lowercase();
        let raw =
            StreamReader::new(request.into_body().into_data_stream().map_err(io::Error::other));
        let bytes: Pin<Box<dyn AsyncBufRead + Send>> = match coding.as_str() {
            "" | "identity" => return Ok(Self { bytes: Box::pin(raw), length, visit }),
            "gzip" | "x-gzip" => {
                let mut decoder = GzipDecoder::new(raw);
                decoder.multiple_members(true);
                Box::pin(BufReader::with_capacity(DECODED_AT_ONCE_BYTES, decoder))
            }
            "zstd" => {
                let window =
                    async_compression::zstd::DParameter::window_log_max(MAX_ZSTD_WINDOW_LOG);
                let mut decoder = ZstdDecoder::with_params(raw, &[window]);
                decoder.multiple_members(true);
                Box::pin(BufReader::with_capacity(DECODED_AT_ONCE_BYTES, decoder))
            }
            _ => {
                return Err(Problem::new(
                    StatusCode::UNSUPPORTED_MEDIA_TYPE,
                    "invalid",
                    "a body is plain, gzip or zstd",
                ));
            }
        };
        Ok(Self { bytes, length: None, visit })
    }

    pub async fn whole(self, most_bytes: u64, what: &str) -> Reply<Vec<u8>> {
        let mut bytes = Vec::new();
        self.bytes.take(most_bytes + 1).read_to_end(&mut bytes).await.map_err(unreadable)?;
        match bytes.len() as u64 > most_bytes {
            true => Err(Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "too_large",
                format!("{what} is at most {} MiB", most_bytes >> 20),
            )),
            false => Ok(bytes),
        }
    }

    async fn is_packed(&mut self) -> Reply<bool> {
        let front = self.bytes.fill_buf().await.map_err(unreadable)?;
        Ok(front.starts_with(b"\x1f\x8b") || front.starts_with(b"\x28\xb5\x2f\xfd"))
    }

    /// Returns its last byte. `most_bytes` holds for it as it is decoded too.
    async fn pour(mut self, writer: &mut Writer, most_bytes: u64) -> Reply<Option<u8>> {
        let (mut length, mut last) = (0, None);
        while let chunk @ [.., end] = self.bytes.fill_buf().await.map_err(unreadable)? {
            let taken = chunk.len();
            (length, last) = (length + taken as u64, Some(*end));
            if length > most_bytes {
                return Err(Breach::TooLarge(most_bytes).into());
            }
            writer.write(chunk).await?;
            self.bytes.consume(taken);
            self.visit.passed_on();
        }
        Ok(last)
    }

    /// Waits for room. It is also held whole so many times over, up to [`MAX_JSON_BYTES`].
    async fn admit(
        &mut self,
        shared: &Shared,
        files: Files,
        path: &str,
        times_held: usize,
    ) -> Reply<(Files, Place)> {
        // A key that may not write takes no room from those that may.
        let path = files.writable(path)?;
        // Most that come packed are a few lines, and should not wait behind large ones.
        if self.length.is_none() {
            let mut front = Vec::new();
            (&mut self.bytes)
                .take(FREE_BYTES as u64 + 1)
                .read_to_end(&mut front)
                .await
                .map_err(unreadable)?;
            self.length = (front.len() <= FREE_BYTES).then_some(front.len() as u64);
            let rest = std::mem::replace(&mut self.bytes, Box::pin(tokio::io::empty()));
            self.bytes = Box::pin(io::Cursor::new(front).chain(rest));
        }
        let window = self.length.map_or(1 << MAX_ZSTD_WINDOW_LOG, |_| 0);
        let held = times_held * self.length.unwrap_or(u64::MAX).min(MAX_JSON_BYTES) as usize;
        let room = shared.room.for_transfer_and(&files, self.length, |_| window + held).await;
        Ok(room.doing(format_args!("write {path}"))?)
    }
}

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
        writer
            .write(
                &lines
                    .map_err(|error| Problem::invalid(format!("the body is no JSON: {error}")))?,
            )
            .await?;
    } else if inflow
        .pour(&mut writer, shared.limits.max_body_bytes)
        .await?
        .is_some_and(|last| query.lines && last != b'\n')
    {
        writer.write(b"\n").await?;
    }
    let written = writer.finish().await?;
    Ok((if written.deferred { StatusCode::ACCEPTED } else { StatusCode::OK }, Json(written)))
}
