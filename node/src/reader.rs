use std::{
    io,
    ops::{Bound, RangeBounds},
};

use bytes::Bytes;
use dunlin_placement::{FilePath, Placed, Snapshot};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

use crate::{Extent, FileInfo, Files, Result, error::Doing};

/// One version of a file, from [`Files::open`].
#[derive(Debug, Clone)]
pub struct Reader {
    files: Files,
    path: FilePath,
    snapshot: Snapshot,
    info: FileInfo,
}

impl Reader {
    pub(crate) fn new(files: Files, path: FilePath, snapshot: Snapshot) -> Self {
        Self { info: FileInfo::of(&path, &snapshot.summary), files, path, snapshot }
    }

    /// The version that is read.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }

    /// The bytes of `range`, verified, as far as the file goes. It ends early only with an error.
    pub fn bytes(&self, range: impl RangeBounds<u64>) -> BoxStream<'static, Result<Bytes>> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        let (reader, chunks) = (self.clone(), self.files.inner().read(&self.snapshot, start..end));
        chunks.map(move |chunk| chunk.doing(format_args!("read {}", reader.info().path))).boxed()
    }

    /// The whole file, for code that takes tokio's readers.
    pub fn into_async_read(self) -> impl AsyncBufRead + Send + Unpin {
        StreamReader::new(self.bytes(..).map_err(io::Error::from))
    }

    /// Where the file's bytes are now.
    pub async fn extents(&self) -> Result<Vec<Extent>> {
        let located = self.files.inner().locate(&self.snapshot).await;
        let extent = |Placed { offset, piece, holders }| Extent {
            offset,
            length: piece.length.into(),
            nodes: holders.iter().map(ToString::to_string).collect(),
        };
        Ok(located.doing(format_args!("locate {}", self.path))?.into_iter().map(extent).collect())
    }
}
