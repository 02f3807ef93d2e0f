//! Code that must be able to wait, such as a decompressor or a reducer, as a stream.

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc;

use crate::Error;

/// Runs `work` on a thread of its own. It is given a way to send, which waits while the reader is
/// behind, and returns false once the reader has gone.
pub fn from_thread<T: Send + 'static, E: From<Error> + Send + 'static>(
    work: impl FnOnce(&dyn Fn(T) -> bool) -> Result<(), E> + Send + 'static,
) -> BoxStream<'static, Result<T, E>> {
    let (sender, mut receiver) = mpsc::channel(1);
    let thread =
        tokio::task::spawn_blocking(move || work(&|item| sender.blocking_send(item).is_ok()));
    // A panic must not pass for the end of the items.
    let ending =
        async { thread.await.unwrap_or_else(|panic| Err(Error::Failed(panic.to_string()).into())) };
    let failure =
        stream::once(ending).filter_map(|ending| std::future::ready(ending.err().map(Err)));
    stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure).boxed()
}
