//! Changing many files, several at a time.

use std::{cell::Cell, future::ready, pin::pin};

use anyhow::Result;
use dunlin::ErrorKind;
use futures::{Stream, StreamExt};

use crate::exit;

/// Counts in `made` those that succeed. After a failure it begins no more, but waits for those
/// under way: one that was dropped might land uncounted.
pub async fn make<F: Future<Output = Result<()>>>(
    changes: impl Stream<Item = F>,
    at_once: usize,
    made: &mut usize,
) -> Result<()> {
    let (has_failed, mut failure) = (Cell::new(false), None);
    let changes = changes.take_while(|_| ready(!has_failed.get()));
    let mut outcomes = pin!(changes.buffer_unordered(at_once));
    while let Some(outcome) = outcomes.next().await {
        match outcome {
            Ok(()) => *made += 1,
            // An unknown outcome matters more than any other failure.
            Err(error) if !has_failed.get() || exit::kind(&error) == Some(ErrorKind::Unknown) => {
                has_failed.set(true);
                failure = Some(error);
            }
            Err(_) => {}
        }
    }
    failure.map_or(Ok(()), Err)
}
