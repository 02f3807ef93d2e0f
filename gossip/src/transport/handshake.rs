//! From a TCP socket to an encrypted, admitted, multiplexed connection.

use std::{io, time::Duration};

use futures::{AsyncRead, AsyncWrite, io::BufWriter};
use libp2p::{
    PeerId,
    core::{
        muxing::StreamMuxerBox,
        upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade},
    },
    identity::Keypair,
    tls, yamux,
};
use tokio::{io::BufReader, net::TcpStream, time::timeout};
use tokio_util::compat::{Compat, TokioAsyncReadCompatExt};

use super::admission::{self, Ends, Secret};
use crate::{Address, CallError};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
const SOCKET_BUFFER_BYTES: usize = 64 << 10;
/// One stream too many makes yamux close the connection, so this is far above what the lanes use.
const MAX_STREAMS: usize = 2048;

pub struct Handshake {
    secret: Secret,
    tls: tls::Config,
    /// New at each start. It ties proofs to a connection; a node's lasting name is its `NodeId`.
    me: PeerId,
}

impl Handshake {
    pub fn new(secret: Secret) -> io::Result<Self> {
        let keypair = Keypair::generate_ed25519();
        let tls = tls::Config::new(&keypair).map_err(io::Error::other)?;
        Ok(Self { secret, tls, me: keypair.public().to_peer_id() })
    }

    pub async fn dial(&self, to: &Address) -> Result<StreamMuxerBox, CallError> {
        let unreachable = |error: io::Error| CallError::Unreachable(error.to_string());
        let dial = async {
            let socket =
                TcpStream::connect(to.as_str()).await.and_then(buffered).map_err(unreachable)?;
            let secured = self.tls.clone().upgrade_outbound(socket, "").await;
            let (listener, mut socket) = secured.map_err(|_| {
                CallError::Unreachable("what listens there is no Dunlin node".into())
            })?;
            admission::request(&mut socket, &self.secret, Ends { dialler: self.me, listener })
                .await?;
            let muxer = multiplexing().upgrade_outbound(coalesced(socket), "").await;
            muxer.map(StreamMuxerBox::new).map_err(unreachable)
        };
        timeout(HANDSHAKE_TIMEOUT, dial).await.map_err(|late| unreachable(late.into()))?
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<StreamMuxerBox> {
        let accept = async {
            let secured = self.tls.clone().upgrade_inbound(buffered(socket)?, "").await;
            let (dialler, mut socket) = secured.map_err(io::Error::other)?;
            admission::grant(&mut socket, &self.secret, Ends { dialler, listener: self.me })
                .await?;
            multiplexing().upgrade_inbound(coalesced(socket), "").await.map(StreamMuxerBox::new)
        };
        timeout(HANDSHAKE_TIMEOUT, accept).await?
    }
}

/// rustls reads 4 KiB at a time, which would otherwise be one system call each.
fn buffered(socket: TcpStream) -> io::Result<Compat<BufReader<TcpStream>>> {
    socket.set_nodelay(true)?;
    Ok(BufReader::with_capacity(SOCKET_BUFFER_BYTES, socket).compat())
}

/// yamux writes each header and each body apart, which would otherwise be one TLS record each.
fn coalesced<S: AsyncRead + AsyncWrite>(socket: S) -> BufWriter<S> {
    BufWriter::with_capacity(SOCKET_BUFFER_BYTES, socket)
}

fn multiplexing() -> yamux::Config {
    let mut config = yamux::Config::default();
    config.set_max_num_streams(MAX_STREAMS);
    config
}
