//! Connections: how many, over what, and for how long.

use std::{
    convert::Infallible,
    io,
    path::PathBuf,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use axum::{body::Body, extract::Request, response::Response};
use dunlin_placement::Error as Cause;
use futures::future::BoxFuture;
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    runtime::Handle,
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

use super::{Gateway, Shared, visit};

const BACKLOG: u32 = 4096;
/// Of a connection's buffer, and so of a request's headers.
const BUFFER_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 32;
/// How long a refused body is read on, so that a client that is still sending gets to see why.
const LINGER: Duration = Duration::from_secs(2);
/// Accepting fails when there are no file descriptors left.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// One gateway's answer to any request.
pub type Answerer = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;

pub struct Listener {
    gateway: Gateway,
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    pub url: String,
}

fn acceptor(gateway: Gateway, (chain, key): &(PathBuf, PathBuf)) -> Result<TlsAcceptor, Cause> {
    // The parser's own message may quote the file.
    let unusable = |what: &str, path: &PathBuf| {
        Cause::Invalid(format!("{} has no {what} in PEM", path.display()))
    };
    let read = |path: &PathBuf| {
        std::fs::read(path)
            .map_err(|error| Cause::Failed(format!("cannot read {}: {error}", path.display())))
    };
    let certificates = CertificateDer::pem_slice_iter(&read(chain)?).collect::<Result<Vec<_>, _>>();
    let certificates = certificates
        .ok()
        .filter(|it| !it.is_empty())
        .ok_or_else(|| unusable("certificate", chain))?;
    let private = PrivateKeyDer::from_pem_slice(&read(key)?)
        .map_err(|_| unusable("unencrypted private key", key))?;
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|config| config.with_no_client_auth().with_single_cert(certificates, private))
        .map_err(|error| {
            Cause::Invalid(format!(
                "{} does not go with {}: {error}",
                key.display(),
                chain.display()
            ))
        })?;
    config.alpn_protocols = vec![if gateway == Gateway::Flight { "h2" } else { "http/1.1" }.into()];
    Ok(Arc::new(config).into())
}

impl Listener {
    pub async fn bind(
        gateway: Gateway,
        address: &str,
        tls: Option<&(PathBuf, PathBuf)>,
        threads: &Handle,
    ) -> Result<Self, Cause> {
        let tls = tls.map(|files| acceptor(gateway, files)).transpose()?;
        address.parse::<dunlin_gossip::Address>().map_err(Cause::Invalid)?;
        let address = tokio::net::lookup_host(address).await?.next();
        let address = address.ok_or_else(|| io::Error::other("that name has no address"))?;
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let _there = threads.enter();
        let socket = socket.listen(BACKLOG)?;
        let scheme = match (gateway, &tls) {
            (Gateway::Flight, None) => "grpc",
            (Gateway::Flight, Some(_)) => "grpc+tls",
            (_, None) => "http",
            (_, Some(_)) => "https",
        };
        Ok(Self { url: format!("{scheme}://{}", socket.local_addr()?), gateway, socket, tls })
    }

    pub async fn serve(self, shared: Arc<Shared>, answerer: Answerer) {
        let places = Arc::new(Semaphore::new(shared.limits.max_connections));
        let counts = shared.metrics.of(self.gateway);
        loop {
            let Ok((stream, _)) = self.socket.accept().await else {
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            };
            let Ok(place) = places.clone().try_acquire_owned() else {
                counts.refused_connections.inc();
                continue;
            };
            let connection = Connection {
                gateway: self.gateway,
                shared: shared.clone(),
                answerer: answerer.clone(),
            };
            let (tls, open) = (self.tls.clone(), counts.connections.clone());
            shared.spawn(async move {
                open.inc();
                if let Err(error) = connection.serve(stream, tls).await {
                    tracing::debug!(%error, "a client's connection has failed");
                }
                open.dec();
                drop(place);
            });
        }
    }
}

struct Connection {
    gateway: Gateway,
    shared: Arc<Shared>,
    answerer: Answerer,
}

impl Connection {
    async fn serve(self, stream: TcpStream, tls: Option<TlsAcceptor>) -> io::Result<()> {
        let patience = self.shared.limits.client_timeout;
        stream.set_nodelay(true)?;
        // It ends the connection of a client that has stopped reading.
        SockRef::from(&stream).set_tcp_user_timeout(Some(patience))?;
        match tls {
            Some(tls) => self.speak(timeout(patience, tls.accept(stream)).await??).await,
            None => self.speak(stream).await,
        }
    }

    async fn speak(self, mut stream: impl AsyncRead + AsyncWrite + Send + Unpin) -> io::Result<()> {
        let (Self { gateway, shared, answerer }, under_way) = (self, watch::Sender::new(0));
        let (patience, requests) = (shared.limits.client_timeout, under_way.subscribe());
        let service = service_fn(move |request: Request<Incoming>| {
            let visit = visit::receive(
                gateway,
                shared.clone(),
                answerer.clone(),
                request,
                under_way.clone(),
            );
            async { Ok::<Response<Body>, Infallible>(visit.await) }
        });
        let io = TokioIo::new(&mut stream);
        let outcome = if gateway == Gateway::Flight {
            let mut options = http2::Builder::new(TokioExecutor::new());
            let connection =
                options.max_concurrent_streams(MAX_STREAMS).serve_connection(io, service);
            until_idle(connection, http2::Connection::graceful_shutdown, requests, patience).await
        } else {
            let connection =
                http1::Builder::new().max_buf_size(BUFFER_BYTES).serve_connection(io, service);
            until_idle(connection, http1::Connection::graceful_shutdown, requests, patience).await
        };
        let linger = async {
            tokio::io::copy(stream.shutdown().await.map(|()| &mut stream)?, &mut tokio::io::sink())
                .await
        };
        timeout(LINGER, linger).await.ok();
        outcome
    }
}

/// Drives a connection until it ends, or has had no request for `patience`. Headers that never end
/// are no request.
async fn until_idle<C: Future<Output = hyper::Result<()>>>(
    connection: C,
    close: fn(Pin<&mut C>),
    mut requests: watch::Receiver<usize>,
    patience: Duration,
) -> io::Result<()> {
    let mut connection = pin!(connection);
    // The first wait ends in a request to close, and the second gives up on that.
    for wait in [patience, LINGER] {
        let idle = async {
            while requests.wait_for(|count| *count == 0).await.is_ok()
                && timeout(wait, requests.changed()).await.is_ok()
            {}
        };
        tokio::select! {
            outcome = connection.as_mut() => return outcome.map_err(io::Error::other),
            () = idle => close(connection.as_mut()),
        }
    }
    Ok(())
}
