use std::time::SystemTime;

use bytes::Bytes;
use dunlin_placement::{self as placement, Error as Cause, FilePath, Summary};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::{Serialize, Serializer};

use crate::{AppendOptions, Peer, PutOptions, Reader, Result, Writer, Written, error::Doing};

/// The swarm's files. A path is any UTF-8 of up to 1,100 bytes, and its leading `/` is optional.
#[derive(Debug, Clone)]
pub struct Files {
    pub(crate) peer: Peer,
}

/// A file at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// With its leading `/`.
    pub path: String,
    /// In bytes.
    pub size: u64,
    /// Rises when the file is replaced. Within a generation an offset always holds one byte.
    pub generation: u64,
    /// Rises with every write, across generations.
    pub version: u64,
    /// It takes no more appends.
    pub sealed: bool,
    /// By the clock of the node that took the last write.
    #[serde(serialize_with = "rfc3339")]
    pub modified: SystemTime,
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

/// One line of a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listed {
    /// A file.
    File(FileInfo),
    /// A prefix, ending in `/`, that has files under it.
    Folder(String),
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}

impl FileInfo {
    pub(crate) fn of(path: &FilePath, summary: &Summary) -> Self {
        Self {
            path: path.to_string(),
            size: summary.size,
            generation: summary.generation.0,
            version: summary.version.0,
            sealed: summary.sealed,
            modified: summary.modified.into(),
        }
    }
}

pub(crate) fn writable(path: &str) -> Result<FilePath> {
    FilePath::writable(path).doing("use that path")
}

fn readable(path: &str) -> Result<FilePath> {
    path.parse::<FilePath>().doing("use that path")
}

impl Files {
    pub(crate) fn inner(&self) -> &placement::Files {
        self.peer.store.files()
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
        Writer::put(self.clone(), writable(path)?, options).await
    }

    /// Begins one atomic append of any size.
    pub async fn start_append(&self, path: &str, options: AppendOptions) -> Result<Writer> {
        Ok(Writer::append(self.clone(), writable(path)?, options))
    }

    /// The whole file, in memory. [`Files::open`] streams it instead.
    pub async fn read(&self, path: &str) -> Result<Bytes> {
        let chunks: Vec<_> = self.open(path).await?.bytes(..).try_collect().await?;
        Ok(chunks.concat().into())
    }

    /// The file as it is now. Later writes do not change what the reader reads.
    pub async fn open(&self, path: &str) -> Result<Reader> {
        let path = readable(path)?;
        let snapshot = self.inner().snapshot(&path).await;
        let snapshot = snapshot.and_then(|snapshot| snapshot.ok_or(Cause::NotFound));
        let snapshot = snapshot.doing(format_args!("read {path}"))?;
        Ok(Reader::new(self.clone(), path, snapshot))
    }

    /// What is known of a file, or `None` if there is none.
    pub async fn stat(&self, path: &str) -> Result<Option<FileInfo>> {
        let path = readable(path)?;
        let snapshot = self.inner().snapshot(&path).await.doing(format_args!("read {path}"))?;
        Ok(snapshot.map(|snapshot| FileInfo::of(&path, &snapshot.summary)))
    }

    /// What lies directly in `folder`, in order. It shows every write acknowledged before it.
    pub fn list(&self, folder: &str) -> BoxStream<'static, Result<Listed>> {
        self.listing(folder, false)
    }

    /// Every file under `folder`, in order. `/logs` does not match `/logs2`.
    pub fn walk(&self, folder: &str) -> BoxStream<'static, Result<FileInfo>> {
        let file = |listed| async {
            Ok(match listed {
                Listed::File(info) => Some(info),
                Listed::Folder(_) => None,
            })
        };
        self.listing(folder, true).try_filter_map(file).boxed()
    }

    fn listing(&self, folder: &str, recursive: bool) -> BoxStream<'static, Result<Listed>> {
        let mut prefix = format!("/{}", folder.strip_prefix('/').unwrap_or(folder));
        if prefix != "/"
            && let Err(error) = readable(folder)
        {
            return futures::stream::iter([Err(error)]).boxed();
        }
        if !prefix.ends_with('/') {
            prefix.push('/');
        }
        let (files, listing) = (self.clone(), self.inner().list(&prefix, recursive));
        let convert = move |listed: Result<placement::Listed, Cause>| {
            // The stream keeps its peer running.
            let _ = &files;
            Ok(match listed.doing(format_args!("list {prefix}"))? {
                placement::Listed::File(path, file) => Listed::File(FileInfo::of(&path, &file)),
                placement::Listed::Folder(folder) => Listed::Folder(folder),
            })
        };
        listing.map(convert).boxed()
    }

    /// Copies a file's bytes to another path, which appears in one step.
    pub async fn copy(&self, from: &str, to: &str) -> Result<Written> {
        let mut bytes = self.open(from).await?.bytes(..);
        let mut writer = self.start_put(to, PutOptions::default()).await?;
        while let Some(chunk) = bytes.try_next().await? {
            writer.write(&chunk).await?;
        }
        writer.finish().await
    }

    /// Makes a file refuse all further appends. It can still be replaced or removed.
    pub async fn seal(&self, path: &str) -> Result<()> {
        let path = writable(path)?;
        self.inner().seal(&path).await.map(drop).doing(format_args!("seal {path}"))
    }

    /// Deletes a file.
    pub async fn remove(&self, path: &str) -> Result<()> {
        let path = writable(path)?;
        self.inner().remove(&path).await.map(drop).doing(format_args!("remove {path}"))
    }
}
