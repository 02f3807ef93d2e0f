use std::time::SystemTime;

use bytes::Bytes;
use dunlin_placement::{self as placement, Error as Cause, FilePath, Snapshot, Summary};
use futures::TryStreamExt;
use serde::{Serialize, Serializer};

use crate::{AppendOptions, Peer, PutOptions, Reader, Result, Writer, Written, error::Doing};

/// The swarm's files. A path is any UTF-8 of up to 1,100 bytes, and its leading `/` is optional.
#[derive(Clone)]
pub struct Files {
    pub(crate) peer: Peer,
    pub(crate) inner: placement::Files,
    pub(crate) consistency: Consistency,
}

/// What happens where a majority of a path's home nodes cannot be reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Consistency {
    /// The call is refused.
    #[default]
    Strict,
    /// Reads and listings answer from the nodes in reach, marked [`FileInfo::stale`]. Appends of
    /// up to 16 MiB are [`Written::deferred`]. Other writes are refused.
    Available,
}

/// A file at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// With its leading `/`.
    pub path: String,
    /// The offset of its end, where the next append lands.
    pub size: u64,
    /// The offset of its first byte, which [`Files::trim`] raises.
    pub start: u64,
    /// On how many nodes its bytes are kept, where the swarm has that many.
    pub copies: u8,
    /// Rises when the file is replaced. Within a generation an offset always holds one byte.
    pub generation: u64,
    /// Rises with every write, across generations.
    pub version: u64,
    /// It takes no more appends.
    pub sealed: bool,
    /// By the clocks of its home nodes.
    #[serde(serialize_with = "rfc3339")]
    pub modified: SystemTime,
    /// When it will be removed.
    #[serde(serialize_with = "optional_rfc3339")]
    pub expires: Option<SystemTime>,
    /// No majority answered, so the file may have changed since it was like this.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

/// A stretch of a file that is stored in one piece.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Extent {
    /// Where it lies in the file.
    pub offset: u64,
    /// In bytes, before compression.
    pub length: u64,
    /// The ids of the nodes that answer and hold it.
    pub nodes: Vec<String>,
}

pub(crate) fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}

fn optional_rfc3339<S: Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| humantime::format_rfc3339_millis(time).to_string()).serialize(to)
}

impl FileInfo {
    pub(crate) fn of(path: &FilePath, summary: &Summary, stale: bool) -> Self {
        Self {
            stale,
            start: summary.start,
            copies: summary.copies.count() as u8,
            expires: summary.expires.map(Into::into),
            path: path.to_string(),
            size: summary.size,
            generation: summary.generation.0,
            version: summary.version.0,
            sealed: summary.sealed,
            modified: summary.modified.into(),
        }
    }
}

impl std::fmt::Debug for Files {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Files").field("consistency", &self.consistency).finish_non_exhaustive()
    }
}

impl Files {
    fn readable(&self, text: &str) -> Result<FilePath> {
        self.peer.check_running()?;
        let path = text.parse::<FilePath>().doing("use that path")?;
        self.peer.grant.may_read(path.as_str()).doing(format_args!("read {path}")).map(|()| path)
    }

    pub(crate) fn writable(&self, text: &str) -> Result<FilePath> {
        self.may_change(text)?;
        FilePath::writable(text).doing("use that path")
    }

    fn may_change(&self, text: &str) -> Result<()> {
        self.peer.check_running()?;
        let path = text.parse::<FilePath>().doing("use that path")?;
        self.peer.grant.may_write(path.as_str()).doing(format_args!("change {path}"))
    }

    /// The same files, with that consistency.
    #[must_use]
    pub fn with_consistency(self, consistency: Consistency) -> Self {
        Self { consistency, ..self }
    }

    /// The file, and whether that is stale.
    async fn snapshot(&self, path: &FilePath) -> Result<(Option<Snapshot>, bool), Cause> {
        if self.consistency == Consistency::Strict {
            return Ok((self.inner.snapshot(path).await?, false));
        }
        match self.inner.impatient().snapshot(path).await {
            Err(Cause::Unavailable(_)) => Ok((self.inner.stale_snapshot(path).await?, true)),
            strict => Ok((strict?, false)),
        }
    }

    /// Creates or replaces a file, in one step.
    pub async fn put(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<Written> {
        let mut writer = self.start_put(path, PutOptions::default()).await?;
        writer.write(bytes.as_ref()).await?;
        writer.finish().await
    }

    /// Adds to a file, whole and once, and creates it if it is absent.
    pub async fn append(&self, path: &str, bytes: impl AsRef<[u8]>) -> Result<Written> {
        let mut writer = self.start_append(path, AppendOptions::default()).await?;
        writer.write(bytes.as_ref()).await?;
        writer.finish().await
    }

    /// Begins a put of any size. A condition that fails already is reported here.
    pub async fn start_put(&self, path: &str, options: PutOptions) -> Result<Writer> {
        Writer::put(self.clone(), self.writable(path)?, options).await
    }

    /// Begins one atomic append of any size.
    pub async fn start_append(&self, path: &str, options: AppendOptions) -> Result<Writer> {
        Writer::append(self.clone(), self.writable(path)?, options)
    }

    /// The whole file, in memory. [`Files::open`] streams it instead.
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        let chunks: Vec<_> = self.open(path).await?.bytes(..).try_collect().await?;
        Ok(chunks.concat().into())
    }

    /// The file as it is now. Later writes do not change what the reader reads.
    pub async fn open(&self, path: &str) -> Result<Reader> {
        let path = self.readable(path)?;
        match self.snapshot(&path).await.doing(format_args!("read {path}"))? {
            (Some(snapshot), stale) => Ok(Reader::new(self.clone(), snapshot, stale)),
            (None, false) => Err(Cause::NotFound).doing(format_args!("read {path}")),
            (None, true) => {
                Err(Cause::NotFound).doing(format_args!("read {path} (a stale answer)"))
            }
        }
    }

    /// What is known of a file, or `None` if there is none.
    pub async fn stat(&self, path: &str) -> Result<Option<FileInfo>> {
        let path = self.readable(path)?;
        let (snapshot, stale) = self.snapshot(&path).await.doing(format_args!("read {path}"))?;
        Ok(snapshot.map(|snapshot| FileInfo::of(&path, &snapshot.summary, stale)))
    }

    /// Makes a file refuse all further appends. It can still be replaced or removed.
    pub async fn seal(&self, path: &str) -> Result<()> {
        let path = self.writable(path)?;
        self.inner.seal(&path).await.map(drop).doing(format_args!("seal {path}"))
    }

    /// Drops a file's bytes before an offset. The rest keep their offsets.
    pub async fn trim(&self, path: &str, before: u64) -> Result<()> {
        let path = self.writable(path)?;
        self.inner.trim(&path, before).await.map(drop).doing(format_args!("trim {path}"))
    }

    /// Deletes a file. Its space comes back after the setting `gc_after`.
    pub async fn remove(&self, path: &str) -> Result<()> {
        self.may_change(path)?;
        let path = FilePath::removable(path).doing("use that path")?;
        self.inner.remove(&path).await.map(drop).doing(format_args!("remove {path}"))
    }
}
