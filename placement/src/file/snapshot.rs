//! Reading a file as it was at one moment.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::Bytes;
use dunlin_gossip::{ActorGone, NodeId, Revision};
use futures::{
    FutureExt, Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Files, Piece, Summary, Version, label::Label, manifest::Manifest};
use crate::{Error, FilePath, Result, Source, extent::Depth, rare};

/// A whole number of blocks, so that none is fetched twice.
const CHUNK_BYTES: u32 = 2 << 20;

/// One version of a file. Later writes do not change what it reads. If they remove its bytes, it
/// reads on until those are collected, and then fails.
#[derive(Debug, Clone)]
pub struct Snapshot {
    pub path: FilePath,
    pub summary: Summary,
    /// The version at which it got its label.
    pub labelled: Version,
    pub(super) revision: Revision,
    pub(super) manifest: Manifest,
    pub(super) label: Label,
}

/// A piece, its offset in the file, and the nodes that answer and hold it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Placed {
    pub offset: u64,
    pub piece: Piece,
    pub holders: Vec<NodeId>,
}

impl Placed {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.piece.length)
    }
}

/// A stretch of a read.
#[derive(Debug, Clone)]
pub enum Part {
    Bytes(Bytes, Source),
    /// No node that answers has these bytes.
    Gap(Range<u64>, Error),
}

impl Snapshot {
    /// Those that overlap `range`, each with its offset.
    pub fn pieces(
        &self,
        range: Range<u64>,
        files: &Files,
    ) -> impl Stream<Item = Result<(u64, Piece)>> + use<> {
        self.manifest.pieces(self.summary.start, range, files.pages.clone())
    }
}

/// Ends at the first gap or error: a caller that reads on must not be handed what follows it.
fn without_gaps(
    parts: BoxStream<'static, Result<Part>>,
) -> BoxStream<'static, Result<(Bytes, Source)>> {
    let next = |mut parts: BoxStream<'static, Result<Part>>| async {
        match parts.try_next().await? {
            Some(Part::Bytes(bytes, source)) => Ok(Some(((bytes, source), parts))),
            Some(Part::Gap(range, cause)) => Err(cause.within(format_args!("bytes {range:?}"))),
            None => Ok(None),
        }
    };
    stream::try_unfold(parts, next).fuse().boxed()
}

/// One read of a snapshot, which follows its bytes if compaction has moved them.
struct Cursor {
    files: Files,
    snapshot: Snapshot,
    left: Range<u64>,
    parts: Option<BoxStream<'static, Result<Part>>>,
    /// Where the file was last looked at again. Once for each run of failures is enough.
    looked_again_at: Option<u64>,
}

impl Cursor {
    async fn next(&mut self) -> Result<Option<Part>> {
        loop {
            let (files, start) = (&self.files, self.snapshot.summary.start);
            if self.left.start < start && !self.left.is_empty() {
                return Err(Error::Failed(format!("the bytes before offset {start} were trimmed")));
            }
            let begin =
                || files.parts(self.snapshot.pieces(self.left.clone(), files), self.left.clone());
            let mut parts = self.parts.take().unwrap_or_else(begin);
            let part = parts.try_next().await;
            match &part {
                Ok(Some(Part::Bytes(bytes, _))) => self.left.start += bytes.len() as u64,
                Ok(None) => {}
                _ if self.looked_again_at != Some(self.left.start) && self.look_again().await? => {
                    rare::READ_FOLLOWED_MERGE.note();
                    continue;
                }
                Ok(Some(Part::Gap(range, _))) => {
                    (self.left.start, self.looked_again_at) = (range.end, Some(range.end))
                }
                Err(_) => {}
            }
            self.parts = Some(parts);
            return part;
        }
    }

    /// Returns whether the same bytes now have another manifest.
    async fn look_again(&mut self) -> Result<bool> {
        self.looked_again_at = Some(self.left.start);
        let Ok(now) = self.files.impatient().snapshot(&self.snapshot.path).await else {
            return Ok(false);
        };
        let now = now.filter(|now| now.summary.generation == self.snapshot.summary.generation);
        let now =
            now.ok_or(Error::Failed("it was replaced or removed while it was read".into()))?;
        Ok(std::mem::replace(&mut self.snapshot, now).manifest != self.snapshot.manifest)
    }
}

impl Files {
    /// The bytes of `range`, as far as the file goes. The stream ends early only with an error (G4).
    pub fn read(
        &self,
        snapshot: &Snapshot,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes>> {
        without_gaps(self.read_around_gaps(snapshot, range)).map_ok(|(bytes, _)| bytes).boxed()
    }

    /// Like [`Files::read`], but it names the bytes that cannot be had, and goes on.
    pub fn read_around_gaps(
        &self,
        snapshot: &Snapshot,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Part>> {
        let left = range.start..range.end.min(snapshot.summary.size);
        let (files, snapshot) = (self.clone(), snapshot.clone());
        let cursor = Cursor { files, snapshot, left, parts: None, looked_again_at: None };
        let next =
            |mut cursor: Cursor| async { Ok(cursor.next().await?.map(|part| (part, cursor))) };
        stream::try_unfold(cursor, next).fuse().boxed()
    }

    /// The bytes of `range` that lie in `pieces`, each given with its offset in the file.
    pub fn read_pieces(
        &self,
        pieces: impl Stream<Item = Result<(u64, Piece)>> + Send + 'static,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<(Bytes, Source)>> {
        without_gaps(self.parts(pieces, range))
    }

    fn parts(
        &self,
        pieces: impl Stream<Item = Result<(u64, Piece)>> + Send + 'static,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Part>> {
        let whole = range.clone();
        let chunks = pieces.map_ok(move |(offset, piece)| {
            stream::iter(
                chunks(piece.clip(offset, &range)).map(move |chunk| Ok((offset, piece, chunk))),
            )
        });
        // Silent nodes are waited for once, and not again for each of their extents.
        let (files, has_waited) = (self.clone(), Arc::new(AtomicBool::new(false)));
        let fetches = chunks.try_flatten().map_ok(move |(offset, piece, chunk)| {
            let in_file = |at: u32| offset + u64::from(at - piece.start);
            let range = in_file(chunk.start)..in_file(chunk.end);
            let deadline =
                if has_waited.load(Ordering::Relaxed) { Instant::now() } else { files.deadline() };
            let (extents, has_waited) = (files.extents.clone(), has_waited.clone());
            let is_the_only_one = range == whole;
            let fetch = async move {
                match extents.read(piece.extent, chunk, deadline).await {
                    Ok((bytes, source)) => Part::Bytes(bytes, source),
                    Err(cause) => {
                        has_waited.store(true, Ordering::Relaxed);
                        Part::Gap(range, cause)
                    }
                }
            };
            if is_the_only_one {
                return fetch.map(Ok).boxed();
            }
            // A task, so that a consumer who is busy with another does not let its calls time out.
            files
                .rpc
                .env
                .spawn(fetch)
                .map(|ended| Ok(ended.ok().flatten().ok_or(ActorGone)?))
                .boxed()
        });
        fetches.try_buffered((self.buffer_bytes / CHUNK_BYTES as usize).max(1)).boxed()
    }

    /// What its writer has said of it.
    pub async fn label(&self, snapshot: &Snapshot) -> Result<Bytes> {
        snapshot.label.bytes(&self.pages).await
    }

    /// Where every piece of the file is now.
    pub async fn locate(&self, snapshot: &Snapshot) -> Result<Vec<Placed>> {
        let pieces: Vec<_> = snapshot.pieces(0..u64::MAX, self).try_collect().await?;
        Ok(self.place(pieces).await)
    }

    /// Where some pieces of a file are now.
    pub async fn place(&self, pieces: Vec<(u64, Piece)>) -> Vec<Placed> {
        let extents: Vec<_> = pieces.iter().map(|(_, piece)| piece.extent).collect();
        let found = self.extents.locate(extents, Depth::Listed).await;
        let place = |(offset, piece): (u64, Piece)| Placed {
            offset,
            piece,
            holders: found
                .get(&piece.extent)
                .map(|found| found.holders.clone())
                .unwrap_or_default(),
        };
        pieces.into_iter().map(place).collect()
    }
}

fn chunks(range: Range<u32>) -> impl Iterator<Item = Range<u32>> {
    let numbers = range.start / CHUNK_BYTES..range.end.div_ceil(CHUNK_BYTES);
    let chunk = move |number| {
        range.start.max(number * CHUNK_BYTES)..range.end.min((number + 1) * CHUNK_BYTES)
    };
    numbers.map(chunk).filter(|chunk| !chunk.is_empty())
}
