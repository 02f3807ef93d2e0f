//! A vertex's way through one split.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_placement::Result;
use futures::{TryStreamExt, stream::BoxStream};

use super::{
    Line, Split,
    lines::{LineFeeds, Lines},
};
use crate::Context;

const FIRST_STEP_BYTES: u64 = 4 << 10;

/// The end of a last line is fetched in steps, since it is mostly near and on another node.
pub fn overrun_steps(from: u64) -> impl Iterator<Item = Range<u64>> {
    let next = |step: &Range<u64>| Some(step.end..step.end + 4 * (step.end - step.start));
    std::iter::successors(Some(from..from + FIRST_STEP_BYTES), next)
}

pub struct SplitReader {
    context: Arc<Context>,
    split: Split,
    range: Range<u64>,
    chunks: BoxStream<'static, Result<Bytes>>,
    lines: Lines<LineFeeds>,
}

impl SplitReader {
    pub fn new(context: &Arc<Context>, mut split: Split) -> Self {
        let range = split.range();
        Self {
            chunks: context.read_stored(std::mem::take(&mut split.pieces), range.clone()),
            lines: Lines::new(range.clone(), split.begins_mid_line, LineFeeds),
            context: context.clone(),
            range,
            split,
        }
    }

    /// Calls `each` with the offset and bytes of the next few lines. Returns whether more may follow.
    pub async fn feed(&mut self, mut each: impl FnMut(u64, Line)) -> Result<bool> {
        if let Some(chunk) = self.chunks.try_next().await? {
            self.lines.feed(&chunk, each);
            return Ok(true);
        }
        let mut steps = overrun_steps(self.range.end);
        while let Some(step) = steps.next().filter(|_| self.lines.is_mid_line()) {
            let more: Vec<_> =
                self.context.read_stored(self.split.overrun.clone(), step).try_collect().await?;
            more.iter().for_each(|chunk| self.lines.feed(chunk, &mut each));
            if more.is_empty() {
                self.lines.finish(&mut each);
            }
        }
        Ok(false)
    }
}
