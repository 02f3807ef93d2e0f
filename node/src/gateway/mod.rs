//! The ways in for users' own tools: S3, Arrow Flight SQL, and HTTP with its console.
//!
//! A gateway keeps nothing. Keys, buckets and unfinished uploads are files, and prepared statements
//! travel in their handles, so a client may send each request to another node.
//!
//! A request's path through this folder:
//!
//! 1. `listener` accepts its connection, and `visit` watches its body for size and pace.
//! 2. `keyring` turns its key into a clone of the [`Peer`] that has only that key's grant.
//! 3. `s3`, `flight` or `http` answers it through that clone, in memory that `room` has allotted.
//! 4. `outflow` streams the answer for as long as the client keeps reading.

mod flight;
mod headers;
mod http;
mod keyring;
mod listener;
mod metrics;
mod outflow;
mod room;
mod s3;
mod visit;

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    str::FromStr,
    sync::{Arc, LazyLock},
};

use tokio::runtime::Runtime;
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use self::{keyring::Keyring, listener::Listener, metrics::Metrics, room::Room};
use crate::{Error, ErrorKind, Peer, Result, error::Doing, limits::Limits};

/// Signatures, checksums and encoders must not keep gossip waiting.
static THREADS: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().thread_name("dunlin-gateway").enable_all().build()
});

/// A protocol that a peer can serve. It prints and parses as `http`, `s3` or `flight`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Gateway {
    /// The HTTP API, metrics and the console.
    Http,
    /// Amazon's S3 API, with the bucket in the path.
    S3,
    /// Arrow Flight SQL.
    Flight,
}

impl Gateway {
    /// Each of them.
    pub const ALL: &[Self] = &[Self::Http, Self::S3, Self::Flight];

    fn name(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::S3 => "s3",
            Self::Flight => "flight",
        }
    }
}

impl std::fmt::Display for Gateway {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Gateway {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().copied().find(|it| it.name().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            Error::new(ErrorKind::Invalid, format!("`{text}` is not http, s3 or flight"))
        })
    }
}

/// What [`Peer::serve`] is to serve, and where.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct GatewayOptions {
    addresses: BTreeMap<Gateway, String>,
    certificates: BTreeMap<Gateway, (PathBuf, PathBuf)>,
}

impl GatewayOptions {
    /// Serves it at `HOST:PORT`. Port 0 takes a free one.
    pub fn listen(mut self, gateway: Gateway, address: impl Into<String>) -> Self {
        self.addresses.insert(gateway, address.into());
        self
    }

    /// Serves it over TLS only, with a chain of certificates and its private key from PEM files.
    pub fn tls(
        mut self,
        gateway: Gateway,
        chain: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.certificates.insert(gateway, (chain.into(), key.into()));
        self
    }
}

/// Gateways that are being served, until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Gateways {
    urls: BTreeMap<Gateway, String>,
    tasks: TaskTracker,
    stopping: DropGuard,
}

impl Gateways {
    /// Where it listens, if it is served.
    pub fn url(&self, gateway: Gateway) -> Option<&str> {
        self.urls.get(&gateway).map(String::as_str)
    }

    /// Closes every connection, and returns when the ports are free.
    pub async fn stop(self) {
        drop(self.stopping);
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// What the gateways of one peer have in common.
struct Shared {
    /// It may do anything, so requests reach files only by way of [`Keyring::peer_of`].
    peer: Peer,
    limits: Limits,
    keyring: Keyring,
    room: Room,
    metrics: Metrics,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

impl Shared {
    /// Runs `task` beside the caller's, until the gateways stop.
    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.stopping.clone().run_until_cancelled_owned(task));
    }
}

impl Peer {
    /// Lets in S3, Flight SQL and HTTP clients that have one of the swarm's [`crate::Keys`].
    pub async fn serve(&self, options: GatewayOptions) -> Result<Gateways> {
        self.check_running()?;
        let threads = THREADS.as_ref().map_err(|error| Error::new(ErrorKind::Other, error))?;
        let limits = self.running.limits.clone().unwrap_or_else(Limits::of_this_machine);
        let shared = Arc::new(Shared {
            peer: self.clone(),
            keyring: Keyring::new(self),
            room: Room::new(&limits),
            limits,
            metrics: Metrics::new(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        });
        let (tasks, stopping) = (shared.tasks.clone(), shared.stopping.clone().drop_guard());
        let mut urls = BTreeMap::new();
        for (gateway, address) in options.addresses {
            let tls = options.certificates.get(&gateway);
            let listener = Listener::bind(gateway, &address, tls, threads.handle()).await;
            let listener = listener.doing(format_args!("serve {gateway} at {address}"))?;
            urls.insert(gateway, listener.url.clone());
            let answerer = match gateway {
                Gateway::Http => http::answerer(&shared),
                Gateway::S3 => s3::answerer(&shared),
                Gateway::Flight => flight::answerer(&shared),
            };
            let _there = threads.enter();
            shared.spawn(listener.serve(shared.clone(), answerer));
        }
        Ok(Gateways { urls, tasks, stopping })
    }
}
