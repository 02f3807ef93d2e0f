//! The one client that every system is measured with.

mod connection;
mod s3;

use std::time::{Duration, Instant};

use anyhow::Result;
use futures::future::try_join_all;

pub use self::{
    connection::Connection,
    s3::{Bucket, Key},
};

/// Has each caller make one call after another for `span`, and returns the calls a second. A call is
/// told its caller's place, and how many that one has made before.
pub async fn keep_calling<C>(
    callers: &mut [C],
    span: Duration,
    call: impl AsyncFn(&mut C, usize, usize) -> Result<()>,
) -> Result<f64> {
    let (began, call) = (Instant::now(), &call);
    let calling = callers.iter_mut().enumerate().map(|(place, caller)| async move {
        let mut count = 0;
        while began.elapsed() < span {
            call(caller, place, count).await?;
            count += 1;
        }
        anyhow::Ok(count)
    });
    let calls: usize = try_join_all(calling).await?.into_iter().sum();
    Ok(calls as f64 / began.elapsed().as_secs_f64())
}
