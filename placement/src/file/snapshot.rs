//! Reading a file as it was at one moment.

use std::ops::Range;

use bytes::Bytes;
use dunlin_gossip::{ActorGone, NodeId};
use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{Files, Piece, Summary, manifest::Manifest};
use crate::{Result, Source};

/// A whole number of blocks, so that none is fetched twice.
const CHUNK_BYTES: u32 = 2 << 20;
const CHUNKS_AHEAD: usize = 8;

/// One version of a file. Later writes, even a removal, do not change what it reads.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub summary: Summary,
    pub(super) manifest: Manifest,
}

/// A piece, its offset in the file, and the nodes that answer and hold it.
#[derive(Debug, Clone)]
pub struct Placed {
    pub offset: u64,
    pub piece: Piece,
    pub holders: Vec<NodeId>,
}

impl Files {
    /// The bytes of `range`, as far as the file goes. The stream ends early only with an error (G4).
    pub fn read(
        &self,
        snapshot: &Snapshot,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes>> {
        let pieces = snapshot.manifest.pieces(range.clone(), self.pages.clone());
        self.read_pieces(pieces, range).map_ok(|(bytes, _)| bytes).boxed()
    }

    /// The bytes of `range` that lie in `pieces`, each given with its offset in the file.
    pub fn read_pieces(
        &self,
        pieces: impl Stream<Item = Result<(u64, Piece)>> + Send + 'static,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<(Bytes, Source)>> {
        let chunks = pieces.map_ok(move |(offset, piece)| {
            stream::iter(
                chunks(piece.clip(offset, &range)).map(move |chunk| Ok((piece.extent, chunk))),
            )
        });
        let files = self.clone();
        // Each fetch is a task, so that a slow consumer does not let its calls time out.
        let fetches = chunks.try_flatten().map_ok(move |(extent, chunk)| {
            let (extents, deadline) = (files.extents.clone(), files.deadline());
            let task =
                files.rpc.env.spawn(async move { extents.read(extent, chunk, deadline).await });
            task.map(|ended| ended.ok().flatten().ok_or(ActorGone)?)
        });
        // A caller that reads on after an error must not be handed the bytes after the gap.
        let until_error = |failed: &mut bool, chunk: Result<_>| {
            let goes_on = !std::mem::replace(failed, chunk.is_err());
            std::future::ready(goes_on.then_some(chunk))
        };
        fetches.try_buffered(CHUNKS_AHEAD).scan(false, until_error).fuse().boxed()
    }

    /// Where every piece of the file is now.
    pub async fn locate(&self, snapshot: &Snapshot) -> Result<Vec<Placed>> {
        let pieces: Vec<_> =
            snapshot.manifest.pieces(0..u64::MAX, self.pages.clone()).try_collect().await?;
        let extents: Vec<_> = pieces.iter().map(|(_, piece)| piece.extent).collect();
        let holders = self.extents.locate(extents).await;
        let place = |(offset, piece): (u64, Piece)| Placed {
            offset,
            piece,
            holders: holders.get(&piece.extent).cloned().unwrap_or_default(),
        };
        Ok(pieces.into_iter().map(place).collect())
    }
}

fn chunks(range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let numbers = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
    let chunk = move |number| {
        range.start.max(number * CHUNK_BYTES)..range.end.min((number + 1) * CHUNK_BYTES)
    };
    numbers.map(chunk).filter(|chunk| !chunk.is_empty())
}
