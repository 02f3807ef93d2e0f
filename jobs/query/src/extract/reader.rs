//! The bytes of one file, wherever it lies.

use std::{collections::BTreeMap, fmt, ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_dag::Context;
use dunlin_gossip::{NodeId, seam::Timestamp};
use dunlin_placement::{Files, Piece, Placed, Snapshot, Store};
use futures::{
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    outside::{Site, disk},
};

/// A path, or the URL of a file outside the swarm.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileName(Arc<str>);

impl FileName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for FileName {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl fmt::Display for FileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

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
    Disk(FileName, Option<disk::Mark>, Option<Arc<Context>>),
    Outside(Arc<(Store, Site, FileName)>, Option<Arc<Context>>),
}

impl Reader {
    /// The bytes of `range` that lie in `pieces`.
    pub fn read(
        &self,
        pieces: Pieces,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let within = range.start..range.end.min(pieces.last().map_or(0, end_of));
        let counted = |chunks: BoxStream<'static, Result<Bytes, Error>>,
                       context: Option<Arc<Context>>,
                       is_local| {
            let count = move |bytes: &Bytes| {
                context.iter().for_each(|it| it.count_outside(bytes.len() as u64, is_local))
            };
            chunks.inspect_ok(count).map_err(Error::by_chance).boxed()
        };
        match self.clone() {
            Self::Client(files) => {
                let chunks = files.read_pieces(stream::iter(pieces).map(Ok), range);
                chunks.map_ok(|(bytes, _)| bytes).err_into().boxed()
            }
            Self::Vertex(context) => context.read_stored(pieces, range).err_into().boxed(),
            Self::Disk(path, mark, context) => {
                counted(disk::read(path, mark, within).boxed(), context, true)
            }
            Self::Outside(file, context) => {
                let (store, site, name) = &*file;
                let is_local = matches!(site, Site::Folder(nodes, _) if nodes.iter().any(|it| store.rpc().is_me(*it)));
                counted(site.read(store, name, within), context, is_local)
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
    pub path: FileName,
    pub site: Site,
    pub reader: Reader,
    pub pieces: Vec<Placed>,
    pub modified: Timestamp,
    /// `None` unless it is a file of the swarm.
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

    fn pieces_from(&self, offset: u64) -> &[Placed] {
        &self.pieces[self.pieces.partition_point(|placed| placed.range().end <= offset)..]
    }

    pub fn pieces_of(&self, range: &Range<u64>) -> Pieces {
        let overlapping =
            self.pieces_from(range.start).iter().take_while(|placed| placed.offset < range.end);
        overlapping.map(|placed| (placed.offset, placed.piece)).collect()
    }

    /// The nodes that have most of it, or within a tenth as much. A row group that lies across two
    /// extents is so read where both are.
    pub fn holders_of(&self, range: &Range<u64>) -> Vec<NodeId> {
        let mut held = BTreeMap::<NodeId, u64>::new();
        for placed in self.pieces_from(range.start).iter().take_while(|it| it.offset < range.end) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_disk_that_fails_is_no_fault_of_the_script() {
        let folder = tempfile::tempdir().unwrap();
        let reader = Reader::Disk(folder.path().to_str().unwrap().into(), None, None);
        let error =
            reader.read_whole(vec![(0, Piece::outside(b"", 1, 0))], 0..1).await.unwrap_err();
        assert!(matches!(error, Error::Swarm(dunlin_placement::Error::Failed(_))), "{error:?}");
    }
}
