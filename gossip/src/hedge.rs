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
    first_success_until(candidates, |it| (attempt(it), tokio::time::sleep(patience))).await
}

/// Like [`first_success`], where each attempt comes with a future that ends the patience with it.
pub async fn first_success_until<C, T, E, F, P>(
    candidates: impl IntoIterator<Item = C>,
    mut attempt: impl FnMut(C) -> (F, P),
) -> Result<T, Vec<E>>
where
    F: Future<Output = Result<T, E>>,
    P: Future<Output = ()>,
{
    let mut candidates = candidates.into_iter();
    let mut running = FuturesUnordered::new();
    let mut errors = Vec::new();
    loop {
        let (begun, patience) = candidates.next().map(&mut attempt).unzip();
        running.extend(begun);
        tokio::select! {
            biased;
            ended = running.next() => match ended {
                Some(Ok(value)) => return Ok(value),
                Some(Err(error)) => errors.push(error),
                None => return Err(errors),
            },
            Some(()) = futures::future::OptionFuture::from(patience) => {}
        }
    }
}
