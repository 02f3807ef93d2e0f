//! One request, whatever its protocol: the limits on its body, its metrics and its line in the log.

use std::{
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::{BoxError, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use bytesize::ByteSize;
use http::{HeaderValue, StatusCode, header};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use prometheus_client::metrics::counter::Counter;
use tokio::{
    sync::watch,
    time::{Instant, Sleep, sleep},
};

use super::{Gateway, Shared, listener::Answerer};

/// A body that comes more slowly uses up `client_timeout`.
const MIN_BYTES_A_SECOND: u32 = 4 << 10;
/// The most that may have been read and not yet handed to storage: one signed chunk of
/// `aws-chunked`, or one XML or JSON document. That is 16 MiB, with room for its framing.
const MAX_HELD_BYTES: usize = 17 << 20;

/// Why a body was not read to its end.
#[derive(Debug, Clone, Copy, thiserror::Error)]
pub enum Breach {
    #[error("the body is larger than this node's `max_body` of {}", ByteSize(*.0))]
    TooLarge(u64),
    #[error("the body has a chunk or a document of over 16 MiB")]
    HeldWhole,
    #[error("the body came too slowly for this node's `client_timeout`")]
    TooSlow,
}

/// What is known of a request so far. It travels in the request's extensions, since s3s, tonic and
/// axum hand on neither a body's error nor the names of the operation and the key.
#[derive(Default)]
pub struct Visit {
    /// Ties what a client was told to a line of the log. It has 53 bits, which JSON keeps.
    pub id: u64,
    /// One of a few names, so that it can label a metric.
    pub operation: OnceLock<String>,
    pub key: OnceLock<String>,
    pub breach: OnceLock<Breach>,
    /// What went wrong on this side.
    pub failure: OnceLock<String>,
    /// What the answer amounts to, where its own status does not say.
    pub status: OnceLock<StatusCode>,
    held_bytes: AtomicUsize,
    is_read: AtomicBool,
}

impl Visit {
    pub fn of(extensions: &http::Extensions) -> Arc<Self> {
        extensions.get().cloned().unwrap_or_default()
    }

    /// Says that the body so far has gone to storage, and no longer counts as held.
    pub fn passed_on(&self) {
        self.held_bytes.store(0, Relaxed);
    }
}

/// Counts a request as under way on its connection.
struct UnderWay(watch::Sender<usize>);

impl Drop for UnderWay {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Has `answerer` answer a request. It counts in `requests` until the answer's body is dropped.
pub fn receive(
    gateway: Gateway,
    shared: Arc<Shared>,
    answerer: Answerer,
    mut request: Request<Incoming>,
    requests: watch::Sender<usize>,
) -> impl Future<Output = Response> {
    requests.send_modify(|count| *count += 1);
    let (under_way, began) = (UnderWay(requests), Instant::now());
    let visit = Arc::new(Visit {
        id: shared.peer.store.rpc().env.random::<u64>() >> 11,
        ..Visit::default()
    });
    let (counts, limits) = (shared.metrics.of(gateway), shared.limits.clone());
    visit.is_read.store(request.body().is_end_stream(), Relaxed);
    // No "100 Continue" comes for an empty body, and botocore then misreads the connection's next answer.
    let is_spoiled =
        request.body().is_end_stream() && request.headers().contains_key(header::EXPECT);
    if request.body().size_hint().lower() > limits.max_body_bytes {
        visit.breach.get_or_init(|| Breach::TooLarge(limits.max_body_bytes));
    }
    request.extensions_mut().insert(visit.clone());
    // Without its query, which may hold a signature.
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    let request = request.map(|body| {
        Body::new(Paced {
            body,
            visit: visit.clone(),
            received: counts.received_bytes,
            bytes: 0,
            max_bytes: limits.max_body_bytes,
            patience: limits.client_timeout,
            patience_left: limits.client_timeout,
            waiting: None,
        })
    });
    async move {
        let mut response = answerer(request).await;
        let status = visit.status.get().copied().unwrap_or(response.status());
        let (operation, key) =
            (visit.operation.get().map_or("other", String::as_str), visit.key.get());
        let (seconds, code, cause) =
            (began.elapsed().as_secs_f64(), status.as_u16(), visit.failure.get());
        shared.metrics.note(gateway, operation, code, seconds);
        match cause {
            Some(_) => {
                tracing::warn!(id = visit.id, %gateway, operation, path, key, status = code, seconds, cause, "a request has failed")
            }
            None => {
                tracing::debug!(target: "dunlin::access", id = visit.id, %gateway, %method, operation, path, key, status = code, seconds, "a request was answered")
            }
        }
        if gateway != Gateway::Flight && (is_spoiled || !visit.is_read.load(Relaxed)) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let count = move |frame: &Frame<Bytes>| {
            let _until_the_last_frame = &under_way;
            counts.sent_bytes.inc_by(frame.data_ref().map_or(0, Bytes::len) as u64);
        };
        response.map(|body| Body::new(body.inspect_frame(count)))
    }
}

/// A request's body, which fails at a [`Breach`]. Only time that is spent waiting for the client
/// counts against it, and not time in which this side was not reading.
struct Paced {
    body: Incoming,
    visit: Arc<Visit>,
    received: Counter,
    bytes: u64,
    max_bytes: u64,
    patience: Duration,
    patience_left: Duration,
    waiting: Option<Pin<Box<Sleep>>>,
}

impl Paced {
    fn took(&mut self, bytes: usize) -> Option<Breach> {
        if let Some(waiting) = self.waiting.take() {
            self.patience_left = waiting.deadline() - Instant::now();
        }
        let earned = Duration::from_secs(bytes as u64) / MIN_BYTES_A_SECOND;
        self.patience_left = self.patience.min(self.patience_left + earned);
        self.bytes += bytes as u64;
        self.received.inc_by(bytes as u64);
        match self.visit.held_bytes.fetch_add(bytes, Relaxed) {
            _ if self.bytes > self.max_bytes => Some(Breach::TooLarge(self.max_bytes)),
            held => (held > MAX_HELD_BYTES).then_some(Breach::HeldWhole),
        }
    }
}

impl http_body::Body for Paced {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = &mut *self;
        let breach = match this.visit.breach.get() {
            Some(breach) => *breach,
            None => match Pin::new(&mut this.body).poll_frame(context)? {
                Poll::Pending => {
                    let left = this.patience_left;
                    ready!(
                        this.waiting
                            .get_or_insert_with(|| Box::pin(sleep(left)))
                            .as_mut()
                            .poll(context)
                    );
                    Breach::TooSlow
                }
                Poll::Ready(frame) => {
                    this.visit.is_read.store(frame.is_none() || this.body.is_end_stream(), Relaxed);
                    match this.took(frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len))
                    {
                        Some(breach) => breach,
                        None => return Poll::Ready(frame.map(Ok)),
                    }
                }
            },
        };
        Poll::Ready(Some(Err((*this.visit.breach.get_or_init(|| breach)).into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
