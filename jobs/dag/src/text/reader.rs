//! A vertex's way through one split.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_placement::Result;
use futures::{TryStreamExt, stream::BoxStream};

use super::{Line, Split, lines::Lines};
use crate::Context;

/// The end of a last line is fetched in steps, since it is mostly near and on another node.
const OVERRUN_STEP_BYTES: u64 = 4 << 10;

pub struct SplitReader {
    context: Arc<Context>,
    split: Split,
    range: Range<u64>,
    chunks: BoxStream<'static, Result<Bytes>>,
    lines: Lines,
}

impl SplitReader {
    pub fn new(context: &Arc<Context>, mut split: Split) -> Self {
        let start = split.pieces.first().map_or(0, |(offset, _)| *offset);
        let end = split.pieces.last().map_or(0, |(offset, piece)| offset + u64::from(piece.length));
        Self {
            chunks: context.read_stored(std::mem::take(&mut split.pieces), start..end),
            lines: Lines::new(start..end, split.begins_mid_line),
            context: context.clone(),
            range: start..end,
            split,
        }
    }

    /// The split's lines are those that begin here.
    pub fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    /// Calls `each` with the offset and bytes of the next few lines. Returns whether more may follow.
    pub async fn feed(&mut self, mut each: impl FnMut(u64, Line)) -> Result<bool> {
        if let Some(chunk) = self.chunks.try_next().await? {
            self.lines.feed(&chunk, each);
            return Ok(true);
        }
        let mut step = self.range.end..self.range.end + OVERRUN_STEP_BYTES;
        while self.lines.is_mid_line() {
            let more: Vec<_> = self
                .context
                .read_stored(self.split.overrun.clone(), step.clone())
                .try_collect()
                .await?;
            more.iter().for_each(|chunk| self.lines.feed(chunk, &mut each));
            if more.is_empty() {
                self.lines.finish(&mut each);
            }
            step = step.end..step.end + 4 * (step.end - step.start);
        }
        Ok(false)
    }
}
