use std::{
    io,
    ops::{Bound, Range, RangeBounds},
    pin::Pin,
};

use bytes::Bytes;
use dunlin_placement::{self as placement, Placed, Snapshot};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream, Peekable},
};
use tokio::io::AsyncBufRead;
use tokio_util::io::StreamReader;

use crate::{Error, Extent, FileInfo, Files, Result, error::Doing};

/// One version of a file, from [`Files::open`].
#[derive(Debug, Clone)]
pub struct Reader {
    pub(crate) files: Files,
    pub(crate) snapshot: Snapshot,
    pub(crate) info: FileInfo,
}

/// A stretch of a file, from [`Reader::parts`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Part {
    /// Verified bytes.
    Bytes(Bytes),
    /// No node that answers has the bytes at these offsets. The error says why.
    Lost(Range<u64>, Error),
}

impl Reader {
    pub(crate) fn new(files: Files, snapshot: Snapshot, stale: bool) -> Self {
        Self { info: FileInfo::of(&snapshot.path, &snapshot.summary, stale), files, snapshot }
    }

    /// The version that is read.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }

    fn offsets(&self, range: impl RangeBounds<u64>) -> Range<u64> {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => self.info.start,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => u64::MAX,
        };
        start..end
    }

    fn action(&self) -> String {
        format!("read {}", self.info.path)
    }

    /// The bytes of `range`, verified, as far as the file goes. It ends early only with an error.
    pub fn bytes(&self, range: impl RangeBounds<u64>) -> BoxStream<'static, Result<Bytes>> {
        let (reader, chunks) =
            (self.clone(), self.files.inner.read(&self.snapshot, self.offsets(range)));
        chunks
            .map(move |chunk| reader.files.peer.check_running().and(chunk.doing(reader.action())))
            .boxed()
    }

    /// Like [`Reader::bytes`], but it names each whole stretch that cannot be had, and goes on.
    pub fn parts(&self, range: impl RangeBounds<u64>) -> BoxStream<'static, Result<Part>> {
        let parts = self.files.inner.read_around_gaps(&self.snapshot, self.offsets(range));
        let next = |(reader, mut parts): (Self, Peekable<BoxStream<'static, _>>)| async move {
            reader.files.peer.check_running()?;
            let part = match parts.try_next().await.doing(reader.action())? {
                None => return Ok(None),
                Some(placement::Part::Bytes(bytes, _)) => Part::Bytes(bytes),
                Some(placement::Part::Gap(mut lost, cause)) => {
                    let is_gap = |next: &Result<_, _>| matches!(next, Ok(placement::Part::Gap(..)));
                    while let Some(Ok(placement::Part::Gap(more, _))) =
                        Pin::new(&mut parts).next_if(is_gap).await
                    {
                        lost.end = more.end;
                    }
                    let cause = cause.within(format_args!("bytes {lost:?}"));
                    Part::Lost(lost, Error::of(cause, reader.action()))
                }
            };
            Ok(Some((part, (reader, parts))))
        };
        stream::try_unfold((self.clone(), parts.peekable()), next).boxed()
    }

    /// Waits to be told that the file has been written to, and opens it again. If it has been
    /// removed, this waits until there is a file of that path again. It outwaits a swarm that
    /// does not answer. A [sealed](FileInfo::sealed) file has a next version only if it is trimmed or replaced.
    pub async fn next_version(&self) -> Result<Self> {
        let newer = self.files.peer.while_running(self.files.inner.next_snapshot(&self.snapshot));
        let newer = newer.await?.doing(self.action())?;
        Ok(Self::new(self.files.clone(), newer, false))
    }

    /// The whole file, for code that takes tokio's readers.
    pub fn into_async_read(self) -> impl AsyncBufRead + Send + Unpin {
        StreamReader::new(self.bytes(..).map_err(io::Error::from))
    }

    /// Where the file's bytes are now.
    pub async fn extents(&self) -> Result<Vec<Extent>> {
        self.files.peer.check_running()?;
        let located = self.files.inner.locate(&self.snapshot).await;
        let extent = |Placed { offset, piece, holders }| Extent {
            offset,
            length: piece.length.into(),
            nodes: holders.iter().map(ToString::to_string).collect(),
        };
        Ok(located
            .doing(format_args!("locate {}", self.info.path))?
            .into_iter()
            .map(extent)
            .collect())
    }
}
