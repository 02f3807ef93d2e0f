//! Pushing events, and watching them as server-sent events.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use dunlin_dag::threads;
use futures::{StreamExt, stream};
use http::{HeaderMap, header};
use serde::Deserialize;
use tokio::time::{Instant, timeout_at};

use super::{
    Caller, Name, Query,
    inflow::Inflow,
    problem::{Problem, Reply},
};
use crate::{
    Error, ErrorKind, PushOptions, Pushed, Result, Watch, WatchOptions,
    error::Doing,
    gateway::{Shared, headers::text, visit::Visit},
};

/// A push is checked whole before any of it is stored.
const MAX_PUSH_BYTES: u64 = 16 << 20;
/// So often a watcher's key is checked again, and it is sent a comment that keeps proxies waiting.
const CHECK_EVERY: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PushQuery {
    source: Option<String>,
    id: Option<String>,
    more: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Corrections {
    #[default]
    Rows,
    Undo,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WatchQuery {
    from: Option<String>,
    corrections: Corrections,
}

pub async fn push(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(name): Name,
    Query(PushQuery { source, id, more }): Query<PushQuery>,
    request: Request,
) -> Reply<Json<Pushed>> {
    let options = source.into_iter().fold(PushOptions::default(), PushOptions::source);
    let mut pusher =
        peer.stream(name).pusher(id.into_iter().fold(options, PushOptions::id)).await?;
    let inflow = Inflow::of(request)?;
    let _place = shared
        .room
        .for_events(inflow.length.unwrap_or(MAX_PUSH_BYTES).min(MAX_PUSH_BYTES))
        .await
        .doing("push")?;
    let (lines, parser) = (inflow.whole(MAX_PUSH_BYTES, "a push").await?, pusher.parser());
    let batch =
        threads::run(async move { parser.parse(lines, 1) }).await.map_err(Problem::other)??;
    Ok(Json(pusher.push(&batch.with_more_to_come(more)).await?))
}

struct Watching {
    watch: Watch,
    shared: Arc<Shared>,
    headers: HeaderMap,
    checked: Instant,
}

impl Watching {
    async fn next(&mut self) -> Result<Bytes> {
        let due = self.checked + CHECK_EVERY;
        if Instant::now() < due
            && let Ok(events) = timeout_at(due, self.watch.next_batch()).await
        {
            let messages =
                events?.into_iter().map(|it| format!("id: {}\ndata: {}\n\n", it.position, it.json));
            return Ok(messages.collect::<String>().into());
        }
        let admitted = self
            .shared
            .keyring
            .admit(&self.headers, &Visit::default())
            .await
            .doing("check the key")?;
        admitted.ok_or_else(|| Error::new(ErrorKind::Denied, "the key has been revoked"))?;
        self.checked = Instant::now();
        Ok(": still here\n\n".into())
    }
}

pub async fn watch(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(name): Name,
    Query(query): Query<WatchQuery>,
    headers: HeaderMap,
) -> Reply<Response> {
    // A client that connects again repeats its URL, and says how far it has got.
    let from =
        text(&headers, "last-event-id").filter(|it| !it.is_empty()).or(query.from.as_deref());
    let options =
        WatchOptions::default().since(from.map(str::parse).transpose()?.unwrap_or_default());
    let options = if let Corrections::Undo = query.corrections { options.undo() } else { options };
    let watch = peer.stream(name).watch(options).await?;
    // So that one who watches from now has a position even before the first event.
    let opening = Bytes::from(format!("id: {}\n\n", watch.position()));
    let watching = Watching { watch, shared: shared.clone(), headers, checked: Instant::now() };
    let messages = stream::unfold(Some(watching), async |watching| {
        let mut watching = watching?;
        Some(match watching.next().await {
            Ok(messages) => (Ok(messages), Some(watching)),
            Err(error) => (
                Ok(format!("event: error\ndata: {}\n\n", Problem::from(error).json()).into()),
                None,
            ),
        })
    });
    let body =
        Body::from_stream(shared.relay(stream::iter([Ok(opening)]).chain(messages).boxed(), None));
    Ok(([(header::CONTENT_TYPE, "text/event-stream")], body).into_response())
}
