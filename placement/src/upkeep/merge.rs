//! Merging a file's small pieces into large ones, behind its writers.

use std::{ops::Range, pin::pin, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};

use super::{Chore, Node};
use crate::{
    Attributes, Cut, Error, FilePath, Part, Result,
    file::operation::{Merge, Upkeep},
};

/// A file is looked at after this many writes.
pub const FROM_WRITES: u64 = 8;
const FILES_AT_ONCE: usize = 2;
/// Bounds the reads of one step.
const MAX_RUN_PIECES: usize = 8192;

#[derive(Default)]
pub struct Merger;

impl Chore for Merger {
    const NAME: &'static str = "merge";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        loop {
            let paths = node.board.to_merge.take_due(64);
            if paths.is_empty() {
                break;
            }
            let one = |path: FilePath| async move {
                match node.board.pace.behind_users(step(node, &path)).await {
                    Ok(Step::Last) => {}
                    Ok(Step::More) => node.board.to_merge.note(path, Duration::ZERO),
                    Err(error) => node.retry::<Merger>(&node.board.to_groom, path, &error),
                }
            };
            stream::iter(paths).for_each_concurrent(FILES_AT_ONCE, one).await;
        }
        if node.board.to_merge.take_sweep() {
            node.board.to_groom.sweep_after(Duration::ZERO);
        }
        Ok(())
    }
}

#[derive(Debug, PartialEq, Eq)]
enum Step {
    More,
    Last,
}

/// Chooses the next pieces to merge, from a file's pieces in order.
struct Plan {
    extent_bytes: u64,
    /// Nothing before this offset will be worth merging, once the run has been.
    done_to: u64,
    /// Consecutive small pieces that fit in one extent.
    run: Vec<Range<u64>>,
}

impl Plan {
    /// Returns whether the run is complete.
    fn take(&mut self, piece: Range<u64>) -> bool {
        let is_small = piece.end - piece.start < self.extent_bytes / 4;
        let fits =
            self.run.first().is_none_or(|first| piece.end - first.start <= self.extent_bytes);
        if !(is_small && fits) {
            self.done_to = if is_small { piece.start } else { piece.end };
            if self.run.len() > 1 {
                return true;
            }
            self.run.clear();
        }
        self.run.extend(is_small.then_some(piece));
        self.run.len() >= MAX_RUN_PIECES
    }

    /// A run that may yet grow leaves out pieces that are larger than all after them. So a
    /// byte is copied a few times in all, however slowly the file grows.
    fn range(&self) -> Option<Range<u64>> {
        let end = self.run.last()?.end;
        let is_closed = self.done_to >= end;
        let mut worth_it = self.run[..self.run.len() - 1].iter();
        Some(
            worth_it.find(|piece| is_closed || piece.end - piece.start <= end - piece.end)?.start
                ..end,
        )
    }
}

async fn step(node: &Node, path: &FilePath) -> Result<Step> {
    let files = &node.files;
    let head = files.sight(path).await?.head;
    let merged_to = head.merged_to();
    let Some(snapshot) = head.into_snapshot(path) else { return Ok(Step::Last) };
    let (file, extent_bytes) = (snapshot.summary, files.view.ring().settings.extent_bytes.into());

    let mut plan = Plan { extent_bytes, done_to: merged_to, run: Vec::new() };
    let (mut pieces, mut step) = (pin!(snapshot.pieces(merged_to..u64::MAX, files)), Step::Last);
    while step == Step::Last
        && let Some((offset, piece)) = pieces.try_next().await?
    {
        if plan.take(offset..offset + u64::from(piece.length)) {
            step = Step::More;
        }
    }
    let done_at = (step == Step::Last).then_some(file.version);
    let mut merge =
        Merge { generation: file.generation, merged: None, done_to: plan.done_to, done_at };
    if let Some(range) = plan.range() {
        let attributes = Attributes { copies: file.copies, ttl: None };
        let mut upload = files.upload(path, Cut::Anywhere).creating(attributes);
        let mut parts = files.read_around_gaps(&snapshot, range.clone());
        while let Some(part) = parts.try_next().await? {
            match part {
                Part::Bytes(bytes, _) => upload.write(&bytes).await?,
                // What is lost for good must not keep the rest of the file from being merged.
                Part::Gap(lost, Error::Damaged(_)) => {
                    let skip = Merge { done_to: lost.end, done_at: None, ..merge };
                    return files.keep_up(path, Upkeep::Merge(skip)).await.map(|()| Step::More);
                }
                Part::Gap(_, cause) => return Err(cause),
            }
        }
        merge.merged = Some((range.start, upload.finish().await?));
    }
    files.keep_up(path, Upkeep::Merge(merge)).await.map(|()| step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slowly_growing_file_ends_in_few_pieces_and_each_byte_is_copied_a_few_times() {
        let (extent_bytes, mut done_to, mut copied) = (1 << 20, 0, 0);
        let mut pieces: Vec<Range<u64>> = Vec::new();
        for end in (1..=100_000).map(|appends| appends * 100) {
            pieces.push(end - 100..end);
            if end % (100 * FROM_WRITES) == 0 {
                let mut plan = Plan { extent_bytes, done_to, run: Vec::new() };
                pieces
                    .iter()
                    .filter(|piece| piece.end > done_to)
                    .any(|piece| plan.take(piece.clone()));
                done_to = plan.done_to;
                let range = plan.range().unwrap();
                copied += range.end - range.start;
                pieces.retain(|piece| !range.contains(&piece.start));
                pieces.insert(pieces.partition_point(|piece| piece.start < range.start), range);
            }
        }
        assert!(pieces.len() < 45, "{} pieces", pieces.len());
        assert!(copied < 8 * 10_000_000, "{copied} bytes were copied");
    }
}
