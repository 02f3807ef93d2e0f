//! The calling end of a connection.

use std::{
    future::poll_fn,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, mpsc, oneshot},
    task::AbortHandle,
    time::{Instant, timeout_at},
};
use yamux::Stream;

use super::{
    muxer::Muxer,
    wire::{self, Lengths},
};
use crate::{
    CallError, Env,
    seam::{Lane, Packet},
};

/// How many calls of each [`Lane`] may be in flight, in the order of its variants. The sum
/// stays under 256: with that many new streams unanswered, yamux opens no more for any lane.
const LANE_STREAMS: [usize; 4] = [8, 96, 136, 8];
/// Calls in flight or waiting for their lane. More are refused at once.
const MAX_CALLS: usize = 8192;
/// A connection that answers nothing for this long is dialled again: TCP takes minutes to
/// notice that a machine has gone.
const SILENCE: Duration = Duration::from_millis(1900);

type StreamRequest = oneshot::Sender<Stream>;

pub struct Connection {
    driver: AbortHandle,
    opener: mpsc::Sender<StreamRequest>,
    idle: Mutex<Vec<Stream>>,
    calls: Semaphore,
    lanes: [Semaphore; 4],
    replies: AtomicU64,
}

impl Connection {
    pub fn new(env: &Env, muxer: Muxer) -> Arc<Self> {
        let (opener, requests) = mpsc::channel(16);
        Arc::new(Self {
            driver: env.spawn(drive(muxer, requests)).abort_handle(),
            opener,
            idle: Mutex::default(),
            calls: Semaphore::new(MAX_CALLS),
            lanes: LANE_STREAMS.map(Semaphore::new),
            replies: AtomicU64::new(0),
        })
    }

    pub fn is_open(&self) -> bool {
        !self.opener.is_closed()
    }

    pub async fn call(
        &self,
        lane: Lane,
        request: Packet,
        deadline: Instant,
    ) -> Result<Packet, CallError> {
        let unsent = |cause: &str| CallError::Unreachable(cause.into());
        let _call = self.calls.try_acquire().map_err(|_| unsent("too many calls wait for it"))?;
        let borrowing =
            async { Some((self.lanes[lane as usize].acquire().await, self.stream().await?)) };
        let (_lane, mut stream) = timeout_at(deadline, borrowing)
            .await
            .map_err(|_| unsent("it is too busy"))?
            .ok_or_else(|| unsent("the connection closed"))?;

        let (sent, replies_before) = (Instant::now(), self.replies.load(Ordering::Relaxed));
        match timeout_at(deadline, exchange(&mut stream, request)).await {
            Ok(Ok(reply)) => {
                self.replies.fetch_add(1, Ordering::Relaxed);
                self.idle.lock().push(stream);
                Ok(reply)
            }
            Ok(Err(error)) => Err(CallError::Unanswered(format!("the connection broke: {error}"))),
            Err(_) => {
                if sent.elapsed() >= SILENCE
                    && self.replies.load(Ordering::Relaxed) == replies_before
                {
                    self.driver.abort();
                }
                Err(CallError::timed_out())
            }
        }
    }

    async fn stream(&self) -> Option<Stream> {
        if let Some(stream) = self.idle.lock().pop().filter(|_| self.is_open()) {
            return Some(stream);
        }
        let (request, opened) = oneshot::channel();
        self.opener.send(request).await.ok()?;
        opened.await.ok()
    }
}

async fn exchange(stream: &mut Stream, request: Packet) -> io::Result<Packet> {
    wire::write(stream, &request).await?;
    drop(request);
    Lengths::read(stream).await?.map_err(io::Error::other)?.read_packet(stream).await
}

/// Moves the connection's bytes and opens its streams, until it breaks or is dropped.
async fn drive(mut muxer: Muxer, mut requests: mpsc::Receiver<StreamRequest>) {
    let mut waiting = None;
    poll_fn(|context| {
        use std::task::Poll::{Pending, Ready};
        loop {
            if waiting.is_none() {
                match requests.poll_recv(context) {
                    Ready(None) => return Ready(()),
                    Ready(request) => waiting = request,
                    Pending => break,
                }
            }
            match muxer.poll_open(context) {
                Ready(Some(stream)) => waiting.take().map(|request| request.send(stream)),
                Ready(None) => return Ready(()),
                Pending => break,
            };
        }
        // The listener opens no streams, so this is ready only when the connection has ended.
        muxer.poll_accept(context).map(drop)
    })
    .await;
}
