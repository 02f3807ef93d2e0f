//! The extents on one node: small ones in the log, large ones a file each.

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use bytes::Bytes;
use dunlin_gossip::{
    Call, Env, Rpc,
    seam::{Disk, Lane},
};
use serde::{Deserialize, Serialize};

use super::{
    ExtentId, SMALL_EXTENT_BYTES,
    format::{self, Header, MAX_HEADER_BYTES},
};
use crate::log::{Log, Record, Space};

const FOLDER: &str = "extents";
/// Files are written here and renamed, so every name in [`FOLDER`] is a whole extent.
const INCOMING: &str = "incoming";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ShelfError {
    #[error("it has no copy")]
    Absent,
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for ShelfError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Absent,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<format::Damage> for ShelfError {
    fn from(damage: format::Damage) -> Self {
        Self::Failed(damage.to_string())
    }
}

fn lane_for(bytes: usize) -> Lane {
    if bytes <= SMALL_EXTENT_BYTES { Lane::Direct } else { Lane::Bulk }
}

/// The stored extent follows as bulk. It is answered once the copy is fsynced.
#[derive(Serialize, Deserialize)]
pub struct Keep {
    pub id: ExtentId,
    pub stored_bytes: usize,
}

impl Call for Keep {
    const METHOD: &'static str = "extent.keep";
    type Reply = Result<(), ShelfError>;

    fn lane(&self) -> Lane {
        lane_for(self.stored_bytes)
    }
}

/// Answered with the header and the blocks that `range` touches, as bulk. The reader verifies them.
#[derive(Serialize, Deserialize)]
pub struct Read {
    pub id: ExtentId,
    pub range: Range<u32>,
}

impl Call for Read {
    const METHOD: &'static str = "extent.read";
    type Reply = Result<(), ShelfError>;

    fn lane(&self) -> Lane {
        lane_for(self.range.len())
    }
}

/// Answered with those of the extents that the node holds.
#[derive(Serialize, Deserialize)]
pub struct Holds(pub Vec<ExtentId>);

impl Call for Holds {
    const METHOD: &'static str = "extent.holds";
    type Reply = Result<Vec<ExtentId>, ShelfError>;
}

#[derive(Clone)]
pub struct Shelf {
    env: Env,
    disk: Arc<dyn Disk>,
    log: Log,
    capacity_bytes: u64,
    file_bytes: Arc<AtomicU64>,
}

fn file_name(id: ExtentId) -> String {
    format!("{FOLDER}/{id}")
}

impl Shelf {
    pub async fn open(
        env: Env,
        disk: Arc<dyn Disk>,
        log: Log,
        capacity_bytes: u64,
    ) -> io::Result<Self> {
        for (unfinished, _) in disk.open_folder(INCOMING).await? {
            disk.remove(&format!("{INCOMING}/{unfinished}")).await?;
        }
        let file_bytes = disk.open_folder(FOLDER).await?.iter().map(|(_, size)| size).sum();
        Ok(Self {
            env,
            disk,
            log,
            capacity_bytes,
            file_bytes: Arc::new(AtomicU64::new(file_bytes)),
        })
    }

    pub fn serve(&self, rpc: &Rpc) {
        rpc.router.on_transfer(self, async |shelf: Self, Keep { id, .. }, stored| {
            (shelf.keep(id, stored).await, Bytes::new())
        });
        rpc.router.on_transfer(self, async |shelf: Self, Read { id, range }, _| {
            match shelf.excerpt(id, range).await {
                Ok(excerpt) => (Ok(()), excerpt),
                Err(error) => (Err(error), Bytes::new()),
            }
        });
        rpc.router.on(self, async |shelf: Self, Holds(ids)| Ok(shelf.holds(ids).await?));
    }

    /// Everything that this node stores.
    pub fn bytes(&self) -> u64 {
        self.file_bytes.load(Ordering::Relaxed) + self.log.bytes()
    }

    async fn keep(&self, id: ExtentId, stored: Bytes) -> Result<(), ShelfError> {
        let size = stored.len() as u64;
        if self.bytes() + size > self.capacity_bytes {
            return Err(ShelfError::Failed("it is full".into()));
        }
        if stored.len() <= SMALL_EXTENT_BYTES {
            format::verify(id, &stored)?;
            return Ok(self.log.put(Record::new(Space::Extent, &id.0).body(stored)).await?);
        }
        let stored = self.env.offload(move || format::verify(id, &stored).map(|()| stored)).await?;
        // Unique, since the same extent may be arriving twice.
        let incoming = format!("{INCOMING}/{:016x}", self.env.random::<u64>());
        if let Err(error) = self.write_file(&incoming, id, stored).await {
            self.disk.remove(&incoming).await.ok();
            return Err(ShelfError::Failed(format!("it cannot write: {error}")));
        }
        self.file_bytes.fetch_add(size, Ordering::Relaxed);
        Ok(())
    }

    async fn write_file(&self, incoming: &str, id: ExtentId, stored: Bytes) -> io::Result<()> {
        let file = self.disk.create(incoming).await?;
        file.write(0, stored).await?;
        // G1: both the bytes and their name must outlive a power cut before the copy counts.
        file.sync().await?;
        self.disk.rename(incoming, &file_name(id)).await?;
        self.disk.sync_folder(FOLDER).await
    }

    async fn excerpt(&self, id: ExtentId, range: Range<u32>) -> Result<Bytes, ShelfError> {
        if let Some(row) = self.log.find(Space::Extent, &id.0).await? {
            let stored = self.log.body(&row).await?;
            let (header, header_bytes) = Header::parse(id, &stored)?;
            let (front, blocks) = stored.split_at(header_bytes);
            let touched = blocks.get(header.stored_range(&range)?).unwrap_or_default();
            return Ok([front, touched].concat().into());
        }
        let file = self.disk.open(&file_name(id)).await?;
        let front = file.read(0, MAX_HEADER_BYTES).await?;
        let (header, header_bytes) = Header::parse(id, &front)?;
        let touched = header.stored_range(&range)?;
        // Reading a header's worth too early makes room for it, and saves copying the blocks.
        let mut excerpt =
            Vec::from(file.read(touched.start as u64, header_bytes + touched.len()).await?);
        excerpt[..header_bytes].copy_from_slice(&front[..header_bytes]);
        Ok(excerpt.into())
    }

    async fn holds(&self, ids: Vec<ExtentId>) -> io::Result<Vec<ExtentId>> {
        let names = ids.iter().map(|id| (Space::Extent, Bytes::copy_from_slice(&id.0)));
        let rows = self.log.find_all(names.collect()).await?;
        let mut held = Vec::new();
        for (id, row) in ids.into_iter().zip(rows) {
            if row.is_some() || self.disk.open(&file_name(id)).await.is_ok() {
                held.push(id);
            }
        }
        Ok(held)
    }
}
