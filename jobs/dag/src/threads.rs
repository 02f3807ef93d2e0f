//! Threads for planning and for programs. These can keep one busy for seconds, and a node whose
//! gossip waited for that would be taken for dead. Simulated programs do not use them.

use std::{future::poll_fn, io, pin::pin, sync::LazyLock, time::Duration};

use cpu_time::ThreadTime;
use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// Plans are walked recursively.
const STACK_BYTES: usize = 32 << 20;

/// One for the process, however many peers live in it, since they share its cores.
static THREADS: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .thread_name("dunlin-job")
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
});

/// Runs `work` on those threads. Dropping the future cancels it.
pub async fn run<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, String> {
    let threads =
        THREADS.as_ref().map_err(|error| format!("cannot start threads for jobs: {error}"))?;
    AbortOnDropHandle::new(threads.spawn(work)).await.map_err(|error| error.to_string())
}

/// Also returns the processor time of `work`'s own task.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let (mut work, mut spent) = (pin!(work), Duration::ZERO);
    let outcome = poll_fn(|context| {
        let (began, poll) = (ThreadTime::try_now(), work.as_mut().poll(context));
        spent += began.and_then(|began| began.try_elapsed()).unwrap_or_default();
        poll
    });
    (outcome.await, spent)
}
