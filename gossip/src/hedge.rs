use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};

/// Tries `candidates` in order and returns the first success, or else every error.
///
/// The next one starts when an attempt fails, and also when none has ended within `patience`:
/// a frozen node costs that long, and a slow one may still win.
pub async fn first_success<C, T, E, F>(
    candidates: impl IntoIterator<Item = C>,
    patience: Duration,
    mut attempt: impl FnMut(C) -> F,
) -> Result<T, Vec<E>>
where
    F: Future<Output = Result<T, E>>,
{
    let mut candidates = candidates.into_iter();
    let mut running = FuturesUnordered::new();
    let mut errors = Vec::new();
    loop {
        running.extend(candidates.next().map(&mut attempt));
        match tokio::time::timeout(patience, running.next()).await {
            Ok(Some(Ok(value))) => return Ok(value),
            Ok(Some(Err(error))) => errors.push(error),
            Ok(None) => return Err(errors),
            Err(_) => {}
        }
    }
}
