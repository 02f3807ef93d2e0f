//! The real network: TCP, then libp2p's TLS, then admission, then libp2p's yamux.
//!
//! A connection carries calls one way, from the peer that dialled it. Each peer dials two to
//! another: one for bulk transfers and one for everything else. A call borrows a stream, writes a
//! packet, reads one and puts the stream back.
//!
//! libp2p's `Swarm` is left out: Dunlin has one protocol and knows its peers' addresses, so
//! there is nothing to negotiate or discover, and admission can come before any multiplexing.

mod admission;
mod connection;
mod handshake;
mod listener;
mod muxer;
#[cfg(test)]
mod tests;
mod tls;
mod wire;

use std::{collections::BTreeMap, io, net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use futures::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::{
    net::TcpListener,
    time::{Instant, timeout_at},
};

pub use self::{
    admission::{Secret, SecretTooShort},
    wire::{MAX_BULK_BYTES, MAX_FRAME_BYTES},
};
use self::{connection::Connection, handshake::Handshake};
use crate::{
    Address, CallError, Env, Router,
    seam::{Lane, Network, Packet},
};

/// A connection, or the one attempt at it that all its callers wait for.
type Dial = Shared<BoxFuture<'static, Result<Arc<Connection>, CallError>>>;

pub struct Transport {
    env: Env,
    handshake: Arc<Handshake>,
    /// By address, and by whether the connection is the one for bulk.
    dials: Mutex<BTreeMap<(Address, bool), Dial>>,
}

impl Transport {
    pub fn new(env: Env, secret: Secret) -> io::Result<Self> {
        Ok(Self { env, handshake: Arc::new(Handshake::new(secret)?), dials: Mutex::default() })
    }

    /// Serves `router` at `address` until the peer stops, and returns the address that was bound.
    pub async fn listen(&self, address: &Address, router: Router) -> io::Result<SocketAddr> {
        let socket = TcpListener::bind(address.as_str()).await?;
        let bound = socket.local_addr()?;
        self.env.spawn(listener::accept(socket, self.env.clone(), self.handshake.clone(), router));
        Ok(bound)
    }

    fn dial(&self, to: &Address, lane: Lane) -> Dial {
        let key = (to.clone(), lane == Lane::Bulk);
        let mut dials = self.dials.lock();
        let usable = |dial: &&Dial| match (*dial).clone().now_or_never() {
            Some(outcome) => outcome.is_ok_and(|connection| connection.is_open()),
            None => true,
        };
        if let Some(dial) = dials.get(&key).filter(usable) {
            return dial.clone();
        }
        let (env, handshake, to) = (self.env.clone(), self.handshake.clone(), to.clone());
        let task =
            self.env.spawn(async move { Ok(Connection::new(&env, handshake.dial(&to).await?)) });
        let stopped = || Err(CallError::Unreachable("this peer has stopped".into()));
        let dial =
            task.map(move |ended| ended.ok().flatten().unwrap_or_else(stopped)).boxed().shared();
        dials.insert(key, dial.clone());
        dial
    }
}

#[async_trait]
impl Network for Transport {
    async fn call(
        &self,
        to: &Address,
        lane: Lane,
        request: Packet,
        deadline: Instant,
    ) -> Result<Packet, CallError> {
        wire::check_sizes(request.frame.len(), request.bulk.len())?;
        let connection = timeout_at(deadline, self.dial(to, lane))
            .await
            .map_err(|_| CallError::Unreachable("no connection in time".into()))??;
        connection.call(lane, request, deadline).await
    }
}
