//! Queries get threads of their own. They can keep one busy for seconds, and a node whose
//! gossip waited for that would be taken for dead.

use std::{io, sync::LazyLock};

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// Plans are walked recursively.
const STACK_BYTES: usize = 32 << 20;

/// One for the process, however many peers live in it, since they share its cores.
static THREADS: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .thread_name("dunlin-query")
        .thread_stack_size(STACK_BYTES)
        .enable_time()
        .build()
});

/// Runs `work` on those threads. Dropping the future cancels it.
pub async fn run<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> Result<T, String> {
    let threads =
        THREADS.as_ref().map_err(|error| format!("cannot start query threads: {error}"))?;
    AbortOnDropHandle::new(threads.spawn(work)).await.map_err(|error| error.to_string())
}
