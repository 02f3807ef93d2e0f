//! From a TCP socket to an encrypted, admitted, multiplexed connection.

use std::{io, time::Duration};

use tokio::{net::TcpStream, time::timeout};
use tokio_util::compat::TokioAsyncReadCompatExt;
use yamux::Mode;

use super::{
    admission::{self, Credentials, Ends, Secret},
    muxer::Muxer,
    tls::Tls,
};
use crate::{Address, CallError, Formats};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Handshake {
    own: Credentials,
    tls: Tls,
}

impl Handshake {
    pub fn new(secret: Secret) -> io::Result<Self> {
        Ok(Self { own: Credentials { secret, formats: Formats::OWN }, tls: Tls::new()? })
    }

    pub async fn dial(&self, to: &Address) -> Result<Muxer, CallError> {
        let unreachable = |error: io::Error| CallError::Unreachable(error.to_string());
        let dial = async {
            let socket = TcpStream::connect(to.as_str()).await.map_err(unreachable)?;
            let (listener, socket) = self.tls.dial(socket).await.map_err(|_| {
                CallError::Unreachable("what listens there is no Dunlin node".into())
            })?;
            let (mut socket, ends) = (socket.compat(), Ends { dialler: self.tls.me, listener });
            admission::request(&mut socket, &self.own, ends).await?;
            Ok(Muxer::new(socket, Mode::Client))
        };
        timeout(HANDSHAKE_TIMEOUT, dial).await.map_err(|late| unreachable(late.into()))?
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Muxer> {
        let accept = async {
            let (dialler, socket) = self.tls.accept(socket).await?;
            let (mut socket, ends) = (socket.compat(), Ends { dialler, listener: self.tls.me });
            admission::grant(&mut socket, &self.own, ends).await?;
            Ok(Muxer::new(socket, Mode::Server))
        };
        timeout(HANDSHAKE_TIMEOUT, accept).await?
    }
}
