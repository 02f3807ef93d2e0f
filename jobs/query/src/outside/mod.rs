//! Files that are not stored in the swarm: in another S3 store, or on a disk.
//!
//! Each is described as if it were stored, by pieces of an extent's size, so that it is divided among
//! vertices and read like any other.

mod bucket;
pub mod disk;
pub mod folder;

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_gossip::{NodeId, seam::Timestamp};
use dunlin_placement::{Placed, Store};
use futures::{StreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};

pub use self::bucket::Bucket;
use crate::{
    Error,
    extract::FileName,
    source::{Found, Glob},
};

/// Where a file is. It may hold credentials, so it has no `Debug` that shows them.
#[derive(Clone, Default, Serialize, Deserialize)]
pub enum Site {
    /// Where a script's paths are: in the swarm, or in the current folder of a command that has none.
    #[default]
    Script,
    /// In the swarm, as part of a table.
    Table,
    /// With the ETag of the object that is meant, once there is one.
    Bucket(Arc<Bucket>, Option<String>),
    /// On the disk of any of these nodes, which allow it. With the file's mark, once there is one.
    Folder(Vec<NodeId>, Option<disk::Mark>),
    /// A file of a command that has no swarm, once it has been opened.
    Local(disk::Mark),
}

impl std::fmt::Debug for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Site")
    }
}

/// One of a dataset's places.
#[derive(Clone, Serialize, Deserialize)]
pub struct Location {
    /// A path or a glob. Outside the swarm it begins with `s3://BUCKET` or `file://`.
    pub text: String,
    pub site: Site,
}

/// A file outside, as it was at one moment.
#[derive(Serialize, Deserialize)]
pub struct Outline {
    pub pieces: Vec<Placed>,
    pub modified: Timestamp,
}

/// `s3://BUCKET` or `file://NODE`, and the path after it. Of a plain path the first is empty.
pub fn split_url(text: &str) -> (&str, &str) {
    let is_scheme = |it: &str| !it.is_empty() && it.chars().all(|c| c.is_ascii_alphanumeric());
    match text.split_once("://").filter(|(scheme, _)| is_scheme(scheme)) {
        Some((scheme, rest)) => {
            text.split_at(scheme.len() + 3 + rest.find('/').unwrap_or(rest.len()))
        }
        None => ("", text),
    }
}

impl Site {
    pub fn is_outside(&self) -> bool {
        matches!(self, Self::Bucket(..) | Self::Folder(..))
    }

    /// The files that match `text`, of a site that is outside.
    pub async fn find(&self, store: &Store, text: &str) -> Result<Vec<Found>, Error> {
        let (root, pattern) = split_url(text);
        let pattern = if pattern.len() > 1 { pattern } else { "/**" };
        let found = match self {
            Self::Bucket(bucket, _) => bucket.find(&Glob::new(pattern)?).await,
            _ => folder::find(store, self, pattern).await,
        };
        let placed = |it: Found| Found {
            path: format!("{root}{}", it.path).as_str().into(),
            site: self.clone(),
            ..it
        };
        Ok(found
            .map_err(|error| error.about(format_args!("cannot list {text}")))?
            .into_iter()
            .map(placed)
            .collect())
    }

    /// With the site that its readers are to be given.
    pub async fn open(
        &self,
        store: &Store,
        name: &FileName,
    ) -> Result<Option<(Self, Outline)>, Error> {
        let (path, piece_bytes) = (split_url(name.as_str()).1, store.ring().settings.extent_bytes);
        Ok(match self {
            Self::Bucket(bucket, _) => {
                let opened = bucket.open(path, piece_bytes).await?;
                opened.map(|(tag, outline)| (Self::Bucket(bucket.clone(), tag), outline))
            }
            _ => folder::open(store, self, path).await?,
        })
    }

    pub fn read(
        &self,
        store: &Store,
        name: &FileName,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let path = split_url(name.as_str()).1.to_owned();
        match self {
            Self::Bucket(bucket, tag) => bucket.clone().read(path, tag.clone(), range).boxed(),
            _ => folder::read(store.clone(), self.clone(), path, range).boxed(),
        }
    }
}
