//! The bytes of one file, whether it is stored or lies in a folder.

use std::{collections::BTreeMap, io, ops::Range, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use dunlin_dag::Context;
use dunlin_gossip::{NodeId, seam::Timestamp};
use dunlin_placement::{FilePath, Files, Piece, Placed, Snapshot};
use futures::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};

use crate::Error;

const DISK_READ_BYTES: u64 = 1 << 20;

/// Stretches of a file, each with its offset.
pub type Pieces = Vec<(u64, Piece)>;

pub fn end_of(&(offset, piece): &(u64, Piece)) -> u64 {
    offset + u64::from(piece.length)
}

#[derive(Clone)]
pub enum Reader {
    Client(Arc<Files>),
    Vertex(Arc<Context>),
    /// In place, at that path of this machine.
    Disk(FilePath, Option<Arc<Context>>),
}

fn from_disk(path: FilePath, range: Range<u64>) -> impl Stream<Item = io::Result<Bytes>> {
    let open = async move {
        let file = Arc::new(tokio::fs::File::open(path.as_str()).await?.into_std().await);
        let read = move |offset: u64| {
            let (file, length) = (file.clone(), DISK_READ_BYTES.min(range.end - offset));
            let reading = tokio::task::spawn_blocking(move || {
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, offset).map(|()| bytes.into())
            });
            async { reading.await? }
        };
        io::Result::Ok(stream::iter(range.clone().step_by(DISK_READ_BYTES as usize)).then(read))
    };
    open.try_flatten_stream()
}

impl Reader {
    /// The bytes of `range` that lie in `pieces`.
    pub fn read(
        &self,
        pieces: Pieces,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        match self.clone() {
            Self::Client(files) => {
                let chunks = files.read_pieces(stream::iter(pieces).map(Ok), range);
                chunks.map_ok(|(bytes, _)| bytes).err_into().boxed()
            }
            Self::Vertex(context) => context.read_stored(pieces, range).err_into().boxed(),
            Self::Disk(path, context) => {
                let count = move |bytes: &Bytes| {
                    context.iter().for_each(|it| it.count_outside(bytes.len() as u64))
                };
                let failed = |error: io::Error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => {
                        Error::Failed("it shrank while it was read".into())
                    }
                    _ => Error::Failed(error.to_string()),
                };
                let end = range.end.min(pieces.last().map_or(0, end_of));
                from_disk(path, range.start..end).inspect_ok(count).map_err(failed).boxed()
            }
        }
    }

    pub fn read_whole(
        &self,
        pieces: Pieces,
        range: Range<u64>,
    ) -> impl Future<Output = Result<Bytes, Error>> + use<> {
        let joined = |mut chunks: Vec<Bytes>| {
            if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() }
        };
        self.read(pieces, range).try_collect().map_ok(joined)
    }
}

/// A file as it was at one moment, and where its bytes lie.
pub struct File {
    pub path: FilePath,
    pub reader: Reader,
    pub pieces: Vec<Placed>,
    pub modified: Timestamp,
    /// `None` if it lies in a folder.
    pub snapshot: Option<Snapshot>,
}

impl File {
    /// It begins past 0 if it has been trimmed.
    pub fn range(&self) -> Range<u64> {
        let ends = self.pieces.first().zip(self.pieces.last());
        ends.map_or(0..0, |(first, last)| first.offset..last.range().end)
    }

    pub fn bytes(&self) -> u64 {
        self.range().end - self.range().start
    }

    fn from(&self, offset: u64) -> &[Placed] {
        &self.pieces[self.pieces.partition_point(|placed| placed.range().end <= offset)..]
    }

    pub fn pieces_of(&self, range: &Range<u64>) -> Pieces {
        let overlapping =
            self.from(range.start).iter().take_while(|placed| placed.offset < range.end);
        overlapping.map(|placed| (placed.offset, placed.piece)).collect()
    }

    /// The nodes that have most of it, or within a tenth as much. A row group that lies across two
    /// extents is so read where both are.
    pub fn holders_of(&self, range: &Range<u64>) -> Vec<NodeId> {
        let mut held = BTreeMap::<NodeId, u64>::new();
        for placed in self.from(range.start).iter().take_while(|it| it.offset < range.end) {
            let bytes = range.end.min(placed.range().end) - range.start.max(placed.offset);
            placed.holders.iter().for_each(|node| *held.entry(*node).or_default() += bytes);
        }
        let most = held.values().copied().max().unwrap_or(0);
        held.into_iter()
            .filter(|(_, bytes)| *bytes >= most - most / 10)
            .map(|(node, _)| node)
            .collect()
    }

    pub fn read(&self, range: Range<u64>) -> BoxStream<'static, Result<Bytes, Error>> {
        self.reader.read(self.pieces_of(&range), range)
    }

    pub async fn read_whole(&self, range: Range<u64>) -> Result<Bytes, Error> {
        self.reader.read_whole(self.pieces_of(&range), range).await
    }

    pub async fn front(&self, bytes: u64) -> Result<Bytes, Error> {
        self.read_whole(self.range().start..self.range().start + bytes).await
    }
}
