//! yamux, with all the frames that are ready sent in one system call. By itself it flushes each.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures::{AsyncRead, AsyncWrite, io::BufWriter};
use tokio_util::compat::Compat;
use yamux::{Config, Connection, Mode, Stream};

use super::tls::Secured;

/// One stream too many makes yamux close the connection, so this is far above what the lanes use.
const MAX_STREAMS: usize = 2048;
const FRAME_BYTES: usize = 128 << 10;
/// The buffer in which frames gather. Larger ones go straight to the socket.
const GATHERED_BYTES: usize = 32 << 10;

pub struct Muxer {
    connection: Connection<Corked>,
    is_corked: Arc<AtomicBool>,
}

impl Muxer {
    pub fn new(socket: Compat<Secured>, mode: Mode) -> Self {
        let (mut config, is_corked) = (Config::default(), Arc::<AtomicBool>::default());
        config.set_max_num_streams(MAX_STREAMS).set_split_send_size(FRAME_BYTES);
        let socket = BufWriter::with_capacity(GATHERED_BYTES, socket);
        let socket = Corked { socket, is_corked: is_corked.clone() };
        Self { connection: Connection::new(socket, config, mode), is_corked }
    }

    /// `None` once the connection has ended.
    pub fn poll_open(&mut self, context: &mut Context) -> Poll<Option<Stream>> {
        self.connection.poll_new_outbound(context).map(Result::ok)
    }

    /// Moves the connection's bytes, until the other side opens a stream or the connection ends.
    pub fn poll_accept(&mut self, context: &mut Context) -> Poll<Option<Stream>> {
        for is_corked in [true, false] {
            self.is_corked.store(is_corked, Relaxed);
            if let Poll::Ready(opened) = self.connection.poll_next_inbound(context) {
                return Poll::Ready(opened.and_then(Result::ok));
            }
        }
        Poll::Pending
    }
}

/// Passes over flushes while it is corked.
struct Corked {
    socket: BufWriter<Compat<Secured>>,
    is_corked: Arc<AtomicBool>,
}

impl AsyncRead for Corked {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for Corked {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        match self.is_corked.load(Relaxed) {
            true => Poll::Ready(Ok(())),
            false => Pin::new(&mut self.socket).poll_flush(context),
        }
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}
