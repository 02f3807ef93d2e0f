use std::{
    sync::{Arc, LazyLock},
    task::{Poll, ready},
    time::Duration,
};

use futures::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rand::{
    RngExt, SeedableRng,
    distr::{Distribution, StandardUniform},
    rngs::StdRng,
};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    task::JoinHandle,
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::seam::{Clock, SystemClock, Timestamp};

/// Only its threads for blocking work are used. The caller's runtime would start hundreds under
/// load, and each keeps a heap of its own.
static OFFLOADING: LazyLock<Runtime> = LazyLock::new(|| {
    let threads = 8 + 2 * std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_current_thread()
        .max_blocking_threads(threads)
        .thread_name("dunlin-disk")
        .build();
    runtime.expect("a runtime without I/O needs nothing that can fail")
});

/// One peer's clock, randomness and tasks. Timers are tokio's, which the simulator pauses.
#[derive(Clone)]
pub struct Env(Arc<Inner>);

struct Inner {
    clock: Arc<dyn Clock>,
    random: Mutex<StdRng>,
    /// A simulated peer has no threads: they would finish in an order that no seed decides.
    has_threads: bool,
    runtime: Handle,
    tasks: TaskTracker,
    stopping: CancellationToken,
}

/// Work that gets a task of its own if it is dropped before its end. See [`Env::see_through`].
struct Unfinished<T: Send + 'static>(Env, Option<BoxFuture<'static, T>>);

impl<T: Send + 'static> Drop for Unfinished<T> {
    fn drop(&mut self) {
        self.1.take().filter(|_| !std::thread::panicking()).map(|work| self.0.spawn(work));
    }
}

impl Env {
    /// The machine's own clock, entropy and threads. Must be called inside a tokio runtime.
    pub fn system() -> Self {
        Self::new(Arc::new(SystemClock), rand::make_rng(), true)
    }

    pub fn simulated(seed: u64, clock: Arc<dyn Clock>) -> Self {
        Self::new(clock, StdRng::seed_from_u64(seed), false)
    }

    fn new(clock: Arc<dyn Clock>, random: StdRng, has_threads: bool) -> Self {
        Self(Arc::new(Inner {
            clock,
            random: Mutex::new(random),
            has_threads,
            runtime: Handle::current(),
            tasks: TaskTracker::new(),
            stopping: CancellationToken::new(),
        }))
    }

    /// For work that must outlive the peer, such as waiting for it to stop.
    pub fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    pub fn now(&self) -> Timestamp {
        self.0.clock.now()
    }

    pub fn random<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        self.0.random.lock().random()
    }

    pub fn pick<'a, T>(&self, items: &'a [T]) -> Option<&'a T> {
        items.get((self.random::<u32>() as usize).checked_rem(items.len())?)
    }

    /// Sleeps before retry number `attempt`, for a random time so that rivals fall out of step.
    pub async fn back_off(&self, attempt: u32) {
        let ceiling = Duration::from_millis(2 << attempt.min(7));
        tokio::time::sleep(ceiling.mul_f32(self.random())).await;
    }

    /// Runs `task` until it ends or the peer stops, whether or not anyone waits for it.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let (stopping, task) = (self.0.stopping.clone(), Box::pin(task));
        let until_stopped = async move {
            tokio::select! {
                biased;
                () = stopping.cancelled() => None,
                value = task => Some(value),
            }
        };
        self.0.tasks.spawn_on(until_stopped, &self.0.runtime)
    }

    /// Runs `work` in the caller's task, which spares waking another thread. If the caller drops it,
    /// it goes on in a task of its own.
    pub fn see_through<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        work: F,
    ) -> impl Future<Output = T> + use<T, F> {
        let mut unfinished = Unfinished(self.clone(), Some(work.boxed()));
        std::future::poll_fn(move |context| {
            let Unfinished(_, work) = &mut unfinished;
            let value = ready!(work.as_mut().map_or(Poll::Pending, |it| it.poll_unpin(context)));
            *work = None;
            Poll::Ready(value)
        })
    }

    /// Runs blocking or CPU-heavy `work` away from the threads that carry gossip.
    pub async fn offload<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if !self.0.has_threads {
            return work();
        }
        match self.0.tasks.spawn_blocking_on(work, OFFLOADING.handle()).await {
            Ok(value) => value,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and will drop this future too.
            Err(_) => std::future::pending().await,
        }
    }

    /// Ends every spawned task at its next await.
    pub fn cancel_tasks(&self) {
        self.0.stopping.cancel();
        self.0.tasks.close();
    }

    /// Is ready once the tasks have been cancelled.
    pub async fn stopped(&self) {
        self.0.stopping.cancelled().await;
    }

    pub fn is_stopped(&self) -> bool {
        self.0.stopping.is_cancelled()
    }

    /// Waits until cancelled tasks and offloaded work have let go of what they held.
    pub async fn tasks_ended(&self) {
        self.0.tasks.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn work_that_is_seen_through_ends_though_its_caller_gives_up() {
        let ((go, begun), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let work = Env::system().see_through(async { end.send(begun.await) });
        assert!(work.now_or_never().is_none());
        go.send(7).unwrap();
        assert_eq!(ended.await, Ok(Ok(7)));
    }
}
