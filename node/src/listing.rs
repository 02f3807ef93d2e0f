//! Listing files.

use dunlin_placement::{self as placement, Error as Cause, FilePath};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use crate::{Consistency, FileInfo, Files, Result, error::Doing};

/// One line of a listing.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Listed {
    /// A file.
    File(FileInfo),
    /// A prefix, ending in `/`, that has files under it.
    #[non_exhaustive]
    Folder {
        /// The prefix.
        path: String,
        /// See [`FileInfo::stale`].
        stale: bool,
    },
}

/// For [`Files::listing`].
#[derive(Debug, Clone, Default)]
pub struct ListOptions {
    recursive: bool,
    after: Option<String>,
}

impl ListOptions {
    /// Every file under the folder, and no folders.
    pub fn recursive(self) -> Self {
        Self { recursive: true, ..self }
    }

    /// Only what comes after that path.
    pub fn after(self, path: impl Into<String>) -> Self {
        Self { after: Some(path.into()), ..self }
    }
}

/// What is in a folder.
#[non_exhaustive]
pub struct Listing {
    /// In order of path.
    pub entries: BoxStream<'static, Result<Listed>>,
    /// No majority answered, so it may lack the latest changes.
    pub stale: bool,
}

impl Files {
    /// What lies directly in `folder`, in order. It shows every write acknowledged before it.
    pub fn list(&self, folder: &str) -> BoxStream<'static, Result<Listed>> {
        self.lazy_listing(folder, ListOptions::default())
    }

    /// Every file under `folder`, in order. `/logs` does not match `/logs2`.
    pub fn walk(&self, folder: &str) -> BoxStream<'static, Result<FileInfo>> {
        let file = |listed| async {
            Ok(match listed {
                Listed::File(info) => Some(info),
                Listed::Folder { .. } => None,
            })
        };
        self.lazy_listing(folder, ListOptions::default().recursive()).try_filter_map(file).boxed()
    }

    fn lazy_listing(
        &self,
        folder: &str,
        options: ListOptions,
    ) -> BoxStream<'static, Result<Listed>> {
        let (files, folder) = (self.clone(), folder.to_owned());
        let begin = async move {
            match files.listing(&folder, options).await {
                Ok(listing) => listing.entries,
                Err(error) => stream::iter([Err(error)]).boxed(),
            }
        };
        stream::once(begin).flatten().boxed()
    }

    /// Begins a listing that can go on from a path, and that knows if it is stale even when it is empty.
    pub async fn listing(&self, folder: &str, options: ListOptions) -> Result<Listing> {
        self.peer.check_running()?;
        let ListOptions { recursive, after } = options;
        let mut prefix = format!("/{}", folder.strip_prefix('/').unwrap_or(folder));
        if prefix != "/" {
            folder.parse::<FilePath>().doing("use that path")?;
        }
        if !prefix.ends_with('/') {
            prefix.push('/');
        }
        let (files, action) = (self.clone(), format!("list {prefix}"));
        let (inner, may_be_stale) = (&self.inner, self.consistency == Consistency::Available);
        let strict = if may_be_stale { inner.impatient() } else { inner.clone() };
        let grant = (*self.peer.grant).clone();
        let wanted =
            placement::Listing { after, grant, ..placement::Listing::new(&prefix, recursive) };
        let (listing, stale) = match strict.listing(wanted.clone()).into_future().await {
            (Some(Err(Cause::Unavailable(_))), _) if may_be_stale => {
                (inner.listing(placement::Listing { is_stale: true, ..wanted }), true)
            }
            (None, _) => (stream::empty().boxed(), false),
            (first, rest) => (stream::iter(first).chain(rest).boxed(), false),
        };
        let listing = listing.map(move |listed| -> Result<Listed> {
            // The stream keeps its peer running.
            let _ = &files;
            Ok(match listed.doing(&action)? {
                placement::Listed::File(path, file) => {
                    Listed::File(FileInfo::of(&path, &file, stale))
                }
                placement::Listed::Folder(path) => Listed::Folder { path, stale },
            })
        });
        Ok(Listing { entries: listing.boxed(), stale })
    }
}
