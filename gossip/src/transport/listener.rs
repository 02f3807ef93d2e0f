//! The answering end of connections.

use std::{future::poll_fn, io, sync::Arc, time::Duration};

use tokio::{net::TcpListener, sync::Semaphore, time::timeout};
use yamux::Stream;

use super::{
    handshake::Handshake,
    muxer::Muxer,
    wire::{self, Lengths, MAX_BULK_BYTES},
};
use crate::{Env, Router};

const MAX_CONNECTIONS: usize = 8192;
/// Bulk bytes that are being received or stored. Further senders are held back by flow control.
const INBOUND_BULK_BYTES: usize = 3 * MAX_BULK_BYTES;
/// A peer that stalls in mid-packet gives back its share of that memory after this long.
const PACKET_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
struct Server {
    env: Env,
    router: Router,
    bulk_room: Arc<Semaphore>,
}

pub async fn accept(listener: TcpListener, env: Env, handshake: Arc<Handshake>, router: Router) {
    let server = Server { env, router, bulk_room: Arc::new(Semaphore::new(INBOUND_BULK_BYTES)) };
    let connections = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(room) = connections.clone().acquire_owned().await {
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let (handshake, serving) = (handshake.clone(), server.clone());
        server.env.spawn(async move {
            match handshake.accept(socket).await {
                Ok(muxer) => serving.serve_connection(muxer).await,
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    tracing::warn!(%from, %error, "refused a peer");
                }
                Err(error) => tracing::debug!(%from, %error, "a handshake failed"),
            }
            drop(room);
        });
    }
}

impl Server {
    async fn serve_connection(self, mut muxer: Muxer) {
        while let Some(stream) = poll_fn(|context| muxer.poll_accept(context)).await {
            self.env.spawn(self.clone().serve_stream(stream));
        }
    }

    /// Answers calls until the stream ends or carries something that is no packet.
    async fn serve_stream(self, mut stream: Stream) -> io::Result<()> {
        loop {
            let lengths = match Lengths::read(&mut stream).await? {
                Ok(lengths) => lengths,
                Err(refusal) => {
                    tracing::warn!(%refusal, "refused an oversized request");
                    let reply = refusal.into_packet();
                    return timeout(PACKET_TIMEOUT, wire::write(&mut stream, &reply)).await?;
                }
            };
            let room = self.bulk_room.acquire_many(lengths.bulk()).await;
            let request = timeout(PACKET_TIMEOUT, lengths.read_packet(&mut stream)).await??;
            let reply = self.router.answer(request).await;
            drop(room);
            timeout(PACKET_TIMEOUT, wire::write(&mut stream, &reply)).await??;
        }
    }
}
