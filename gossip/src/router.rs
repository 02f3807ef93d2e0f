use std::{
    collections::BTreeMap,
    future::poll_fn,
    panic::AssertUnwindSafe,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Poll,
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use crate::{
    Call, Env, NodeId,
    codec::{self, DecodeError},
    seam::Packet,
};

/// In each lane. Handlers outlive their callers, so a disk that hangs would gather them without end.
const MAX_UNFINISHED_CALLS: usize = 16_384;

/// Why a node did not look at a request. A refused request has had no effect.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the request could not be read: {0}")]
    Unreadable(String),
    #[error("another node answers at that address")]
    WrongNode,
    #[error("the node does not serve `{0}`: it is starting, stopping, or of another build")]
    NotServed(String),
    #[error("it has too many unfinished calls")]
    Busy,
}

impl Refusal {
    pub(crate) fn into_packet(self) -> Packet {
        Packet { frame: codec::encode(&Err::<(), _>(self)), bulk: Bytes::new() }
    }
}

impl From<DecodeError> for Refusal {
    fn from(error: DecodeError) -> Self {
        Self::Unreadable(error.to_string())
    }
}

/// A request's frame is an envelope and then the call; a reply's is a `Result<Reply, Refusal>`.
#[derive(Serialize, Deserialize)]
struct Envelope {
    to: Option<NodeId>,
    method: String,
}

pub(crate) fn request_packet<C: Call>(to: Option<NodeId>, call: &C, bulk: Bytes) -> Packet {
    let envelope = codec::encode(&Envelope { to, method: C::METHOD.into() });
    Packet { frame: [envelope, codec::encode(call)].concat().into(), bulk }
}

type Answer = BoxFuture<'static, Packet>;
type Handler = Arc<dyn Fn(&[u8], Bytes) -> Result<Answer, Refusal> + Send + Sync>;

fn refuse(refusal: Refusal) -> Answer {
    std::future::ready(refusal.into_packet()).boxed()
}

/// Hands each request to the handler of its method.
#[derive(Clone)]
pub struct Router(Arc<Inner>);

struct Inner {
    env: Env,
    id: OnceLock<NodeId>,
    handlers: RwLock<BTreeMap<&'static str, Handler>>,
    calls: AtomicU64,
    /// By lane.
    room: [Arc<Semaphore>; 4],
}

impl Router {
    pub fn new(env: Env) -> Self {
        Self(Arc::new(Inner {
            env,
            id: OnceLock::new(),
            handlers: RwLock::default(),
            calls: 0.into(),
            room: std::array::from_fn(|_| Semaphore::new(MAX_UNFINISHED_CALLS).into()),
        }))
    }

    /// Says which node this is, once its folder has been read. A client never does.
    pub fn identify(&self, id: NodeId) {
        self.0.id.get_or_init(|| id);
    }

    pub fn id(&self) -> Option<NodeId> {
        self.0.id.get().copied()
    }

    /// Answers calls of type `C` with `handler`, which gets its own clone of `service`.
    pub fn on<S, C, F>(&self, service: &S, handler: impl Fn(S, C) -> F + Send + Sync + 'static)
    where
        S: Clone + Send + Sync + 'static,
        C: Call,
        F: Future<Output = C::Reply> + Send + 'static,
    {
        let service = service.clone();
        self.insert(move |call, _| {
            handler(service.clone(), call).map(|reply| (reply, Bytes::new()))
        });
    }

    /// Like [`Router::on`], for calls that carry bulk bytes in either direction.
    pub fn on_transfer<S, C, F>(
        &self,
        service: &S,
        handler: impl Fn(S, C, Bytes) -> F + Send + Sync + 'static,
    ) where
        S: Clone + Send + Sync + 'static,
        C: Call,
        F: Future<Output = (C::Reply, Bytes)> + Send + 'static,
    {
        let service = service.clone();
        self.insert(move |call, bulk| handler(service.clone(), call, bulk));
    }

    fn insert<C, F>(&self, handler: impl Fn(C, Bytes) -> F + Send + Sync + 'static)
    where
        C: Call,
        F: Future<Output = (C::Reply, Bytes)> + Send + 'static,
    {
        let room = self.0.room.clone();
        let handler: Handler = Arc::new(move |call, bulk| {
            let call: C = codec::decode(call)?;
            let place = room[call.lane() as usize].clone().try_acquire_owned();
            let place = place.map_err(|_| Refusal::Busy)?;
            let packet = move |(reply, bulk)| {
                drop(place);
                Packet { frame: codec::encode(&Ok::<_, Refusal>(reply)), bulk }
            };
            Ok(handler(call, bulk).map(packet).boxed())
        });
        self.0.handlers.write().insert(C::METHOD, handler);
    }

    /// Answers one request, or returns `None` if the peer stopped or the handler panicked.
    ///
    /// The handler runs to its end even if the caller gives up. Handlers rely on that: they hold
    /// locks across disk writes, and must not let go while a write is in flight.
    pub async fn dispatch(&self, request: Packet) -> Option<Packet> {
        let mut answer = self.route(request).unwrap_or_else(refuse);
        // Most that only read are answered at once, and need no task.
        let first_step = poll_fn(|context| {
            let _own_runtime = self.0.env.runtime().enter();
            Poll::Ready(AssertUnwindSafe(&mut answer).catch_unwind().poll_unpin(context))
        });
        match first_step.await {
            Poll::Ready(reply) => reply.ok(),
            Poll::Pending => self.0.env.spawn(answer).await.ok().flatten(),
        }
    }

    /// For a request from the network, in a task that runs it to its end.
    pub(crate) fn answer(&self, request: Packet) -> Answer {
        self.0.calls.fetch_add(1, Relaxed);
        self.route(request).unwrap_or_else(refuse)
    }

    /// How many requests have come from the network.
    pub fn calls(&self) -> u64 {
        self.0.calls.load(Relaxed)
    }

    fn route(&self, request: Packet) -> Result<Answer, Refusal> {
        let (Envelope { to, mut method }, call) = codec::decode_front(&request.frame)?;
        let Some(handler) = self.0.handlers.read().get(method.as_str()).cloned() else {
            method.truncate(method.floor_char_boundary(64));
            return Err(Refusal::NotServed(method));
        };
        if to.is_some() && to != self.id() {
            return Err(Refusal::WrongNode);
        }
        handler(call, request.bulk)
    }

    /// Stops serving. Handlers hold the services that hold this router, so this also frees them.
    pub fn close(&self) {
        let handlers = std::mem::take(&mut *self.0.handlers.write());
        drop(handlers);
    }
}
