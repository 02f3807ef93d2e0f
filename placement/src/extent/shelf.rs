//! The extents on one node: small ones in the log, large ones a file each.
//!
//! Each has two records in the log, one under its id and one under its owner's path.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{
    Env, Revision,
    seam::{Disk, DiskFile, KeyRange},
};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    ExtentId, Holding, Owner, SMALL_EXTENT_BYTES, WriteId,
    format::{self, Header, MAX_HEADER_BYTES},
    stock::Stock,
};
use crate::{
    FilePath,
    log::{Log, Record, Space},
    upkeep::Board,
};

const FOLDER: &str = "extents";
/// Files are written here and renamed, so every name in [`FOLDER`] is a whole extent.
const INCOMING: &str = "incoming";
/// Extents leave this much of the disk to heads, so that files can still be removed.
const RESERVE_BYTES: u64 = 64 << 20;
const FREE_BYTES_FRESH_FOR: Duration = Duration::from_millis(100);
/// No byte of UTF-8, so it ends a path.
const PATH_END: u8 = 0xff;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum ShelfError {
    #[error("it has no copy")]
    Absent,
    #[error("it is full")]
    Full,
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for ShelfError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull => Self::Full,
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl From<format::Damage> for ShelfError {
    fn from(damage: format::Damage) -> Self {
        Self::Failed(damage.to_string())
    }
}

/// The note of an extent's record.
#[derive(Serialize, Deserialize)]
pub struct Tag {
    pub path: FilePath,
    pub stored_bytes: usize,
}

impl Tag {
    fn is_file(&self) -> bool {
        self.stored_bytes > SMALL_EXTENT_BYTES
    }
}

/// A large extent on its way in. Dropping it removes what has been written.
pub struct Incoming {
    shelf: Shelf,
    name: Option<String>,
    pub file: Arc<dyn DiskFile>,
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if let Some(name) = self.name.take() {
            let disk = self.shelf.disk.clone();
            self.shelf.env.spawn(async move { disk.remove(&name).await });
        }
    }
}

#[derive(Clone)]
pub struct Shelf {
    env: Env,
    disk: Arc<dyn Disk>,
    log: Log,
    pub(crate) board: Arc<Board>,
    capacity_bytes: u64,
    free_bytes: Arc<Mutex<Option<(Instant, u64)>>>,
    stock: Arc<Mutex<Stock>>,
    /// By an id's last byte. A copy is never acknowledged or vouched for while it is being dropped.
    locks: Arc<[tokio::sync::Mutex<()>]>,
}

fn file_name(id: ExtentId) -> String {
    format!("{FOLDER}/{id}")
}

fn owned_name(path: &FilePath, id: &[u8]) -> Vec<u8> {
    [path.as_str().as_bytes(), &[PATH_END], id].concat()
}

fn id_at_end(name: &[u8]) -> Option<ExtentId> {
    name.last_chunk().copied().map(ExtentId)
}

impl Shelf {
    pub async fn open(
        env: Env,
        disk: Arc<dyn Disk>,
        log: Log,
        board: Arc<Board>,
        capacity_bytes: u64,
    ) -> io::Result<Self> {
        for (unfinished, _) in disk.open_folder(INCOMING).await? {
            disk.remove(&format!("{INCOMING}/{unfinished}")).await?;
        }
        let locks = (0..=u8::MAX).map(|_| Default::default()).collect();
        let shelf = Self {
            env,
            disk,
            log,
            board,
            capacity_bytes,
            free_bytes: Arc::default(),
            stock: Arc::default(),
            locks,
        };
        shelf.take_stock().await?;
        if shelf.log.last_loss().is_some() {
            shelf.pair_records().await?;
        }
        Ok(shelf)
    }

    /// A log that has lost records may have one of an extent's two, and then could not collect it.
    async fn pair_records(&self) -> io::Result<()> {
        let (mut unpaired, mut rest) = (self.stock().ids(), KeyRange::default());
        while let Some(rows) = self.log.next_page(Space::Owned, &mut rest).await? {
            for (name, _) in rows {
                if !id_at_end(&name).is_some_and(|id| unpaired.remove(&id)) {
                    self.log.put([Record::removal(Space::Owned, &name)]).await?;
                }
            }
        }
        for id in unpaired {
            let stored = self.stored(id, 0, usize::MAX).await.unwrap_or_default();
            if self.keep(id, stored, None).await.is_err()
                && self.verify(id).await == Holding::Damaged
            {
                self.discard(id).await?;
            }
        }
        Ok(())
    }

    async fn take_stock(&self) -> io::Result<()> {
        let with_id =
            |(name, size): (String, u64)| Some((id_at_end(&hex::decode(name).ok()?)?, size));
        let files = self.disk.open_folder(FOLDER).await?.into_iter().filter_map(with_id);
        let (mut files, mut rest) = (files.collect::<BTreeMap<_, _>>(), KeyRange::default());
        while let Some(rows) = self.log.next_page(Space::Extent, &mut rest).await? {
            let mut stock = self.stock();
            for (id, row) in rows.iter().filter_map(|(name, row)| Some((id_at_end(name)?, row))) {
                let size = files.remove(&id);
                let is_whole = row.has_body || size == Some(row.note::<Tag>()?.stored_bytes as u64);
                stock.file_bytes += size.unwrap_or(0);
                stock.mark(id, is_whole);
            }
        }
        // The node died before it recorded these, or after it dropped them, or has lost its log.
        for (id, size) in files {
            let front =
                async { self.disk.open(&file_name(id)).await?.read(0, MAX_HEADER_BYTES).await };
            if let Ok(Ok((header, _))) = front.await.map(|front| Header::parse(id, &front)) {
                self.record(id, header.owner, size as usize, Bytes::new()).await.ok();
            }
        }
        Ok(())
    }

    pub fn stock(&self) -> MutexGuard<'_, Stock> {
        self.stock.lock()
    }

    /// Everything that this node stores.
    pub fn bytes(&self) -> u64 {
        let file_bytes = self.stock().file_bytes;
        file_bytes + self.log.bytes()
    }

    async fn lock(&self, id: ExtentId) -> tokio::sync::MutexGuard<'_, ()> {
        self.locks[usize::from(id.0[15])].lock().await
    }

    pub fn holding(&self, id: ExtentId) -> Holding {
        let stock = self.stock();
        match (stock.good.contains(&id), stock.damaged.contains(&id)) {
            (true, _) => Holding::Good,
            (_, true) => Holding::Damaged,
            _ => Holding::Absent,
        }
    }

    pub async fn check_room(&self, bytes: usize) -> Result<(), ShelfError> {
        let known =
            self.free_bytes.lock().filter(|(asked, _)| asked.elapsed() < FREE_BYTES_FRESH_FOR);
        let free = match known.filter(|_| bytes <= SMALL_EXTENT_BYTES) {
            Some((_, free)) => free,
            None => {
                let free = self.disk.free_bytes().await?;
                self.free_bytes.lock().insert((Instant::now(), free)).1
            }
        };
        let bytes = bytes as u64;
        let is_full = self.bytes() + bytes > self.capacity_bytes || free < RESERVE_BYTES + bytes;
        if is_full { Err(ShelfError::Full) } else { Ok(()) }
    }

    pub async fn incoming(&self) -> io::Result<Incoming> {
        // Unique, since the same extent may be arriving twice.
        let name = format!("{INCOMING}/{:016x}", self.env.random::<u64>());
        Ok(Incoming { file: self.disk.create(&name).await?, name: Some(name), shelf: self.clone() })
    }

    async fn checked(&self, id: ExtentId, stored: &Bytes) -> Result<Owner, ShelfError> {
        let (is_small, stored) = (stored.len() <= SMALL_EXTENT_BYTES, stored.clone());
        let verify = move || format::verify(id, &stored);
        Ok(if is_small { verify() } else { self.env.offload(verify).await }?)
    }

    /// Returns once the copy is fsynced. `written` is a file that holds `stored` already.
    pub async fn keep(
        &self,
        id: ExtentId,
        stored: Bytes,
        written: Option<Incoming>,
    ) -> Result<(), ShelfError> {
        let (owner, size) = (self.checked(id, &stored).await?, stored.len());
        if size <= SMALL_EXTENT_BYTES {
            let _lock = self.lock(id).await;
            return Ok(self.record(id, owner, size, stored).await?);
        }
        let mut incoming = match written {
            Some(incoming) => incoming,
            None => {
                let incoming = self.incoming().await?;
                incoming.file.write(0, stored).await.map(|()| incoming)?
            }
        };
        // G1: both the bytes and their name must outlive a power cut before the copy counts.
        incoming.file.sync().await?;
        let _lock = self.lock(id).await;
        self.disk.rename(incoming.name.as_deref().unwrap_or_default(), &file_name(id)).await?;
        incoming.name = None;
        let was_absent = self.holding(id) == Holding::Absent;
        let kept = async {
            self.disk.sync_folder(FOLDER).await?;
            self.record(id, owner, size, Bytes::new()).await
        };
        let kept = kept.await;
        if kept.is_err() && was_absent {
            self.disk.remove(&file_name(id)).await.ok();
        }
        Ok(kept?)
    }

    async fn record(
        &self,
        id: ExtentId,
        owner: Owner,
        stored_bytes: usize,
        body: Bytes,
    ) -> io::Result<()> {
        let tag = Tag { path: owner.path, stored_bytes };
        let by_path = Record::new(Space::Owned, &owned_name(&tag.path, &id.0));
        let by_id = Record::new(Space::Extent, &id.0).note(&tag).body(body);
        self.log.put([by_id, by_path.note(&(owner.write, owner.stamp))]).await?;
        let is_new_file = tag.is_file() && self.holding(id) == Holding::Absent;
        let mut stock = self.stock();
        stock.file_bytes += if is_new_file { stored_bytes as u64 } else { 0 };
        stock.mark(id, true);
        self.board.extent_arrived(tag.path);
        Ok(())
    }

    /// The caller must have the evidence that G7 asks for.
    pub async fn discard(&self, id: ExtentId) -> io::Result<()> {
        let _lock = self.lock(id).await;
        let Some(tag) = self.tag(id).await? else { return Ok(()) };
        self.stock().mark(id, false);
        // The file goes first: on a full disk, that makes the room to record it.
        if tag.is_file()
            && let Err(error) = self.disk.remove(&file_name(id)).await
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error);
        }
        let by_path = Record::removal(Space::Owned, &owned_name(&tag.path, &id.0));
        self.log.put([Record::removal(Space::Extent, &id.0), by_path]).await?;
        let mut stock = self.stock();
        stock.damaged.remove(&id);
        stock.file_bytes = stock.file_bytes.saturating_sub(if tag.is_file() {
            tag.stored_bytes as u64
        } else {
            0
        });
        Ok(())
    }

    pub async fn tag(&self, id: ExtentId) -> io::Result<Option<Tag>> {
        self.log.find(Space::Extent, &id.0).await?.map(|row| row.note()).transpose()
    }

    /// The extents here that belong to `path`, each with its write and its stamp.
    pub async fn owned_by(
        &self,
        path: &FilePath,
    ) -> io::Result<Vec<(ExtentId, WriteId, Revision)>> {
        let (mut rest, mut owned) = (KeyRange::with_prefix(&owned_name(path, &[])), Vec::new());
        while let Some(rows) = self.log.next_page(Space::Owned, &mut rest).await? {
            for (id, row) in rows.iter().filter_map(|(name, row)| Some((id_at_end(name)?, row))) {
                let (write, stamp) = row.note()?;
                owned.push((id, write, stamp));
            }
        }
        Ok(owned)
    }

    /// The owners of the next few extents, taken off the front of `rest`.
    pub async fn next_owners(&self, rest: &mut KeyRange) -> io::Result<Option<Vec<FilePath>>> {
        let owner = |(name, _): (Bytes, _)| {
            FilePath::of_name(name.split(|byte| *byte == PATH_END).next()?).ok()
        };
        let rows = self.log.next_page(Space::Owned, rest).await?;
        Ok(rows.map(|rows| rows.into_iter().filter_map(owner).collect()))
    }

    /// Up to `length` bytes of the copy as it is stored, unverified.
    pub async fn stored(
        &self,
        id: ExtentId,
        offset: usize,
        length: usize,
    ) -> Result<Bytes, ShelfError> {
        let tag = self.tag(id).await?.ok_or(ShelfError::Absent)?;
        let range =
            offset.min(tag.stored_bytes)..offset.saturating_add(length).min(tag.stored_bytes);
        if tag.is_file() {
            return Ok(self
                .disk
                .open(&file_name(id))
                .await?
                .read(range.start as u64, range.len())
                .await?);
        }
        let (_, body) = self.log.read(Space::Extent, &id.0).await?.ok_or(ShelfError::Absent)?;
        Ok(body.slice(range.start.min(body.len())..range.end.min(body.len())))
    }

    /// Reads the whole copy, and notes whether it is good.
    pub async fn verify(&self, id: ExtentId) -> Holding {
        let _lock = self.lock(id).await;
        // If the index has failed, that says nothing about the copy.
        let Ok(Some(tag)) = self.tag(id).await else { return Holding::Absent };
        let check = async { self.checked(id, &self.stored(id, 0, usize::MAX).await?).await };
        let checked = check.await;
        if let (Err(cause), Holding::Good) = (&checked, self.holding(id)) {
            tracing::warn!(extent = %id, path = %tag.path, %cause, "a copy is damaged, and will be mended");
            if !tag.is_file() {
                self.board.suspect_the_log();
            }
        }
        self.stock().mark(id, checked.is_ok());
        self.holding(id)
    }

    /// The header, and the blocks that `range` touches.
    pub async fn excerpt(&self, id: ExtentId, range: Range<u32>) -> Result<Bytes, ShelfError> {
        let row = self.log.find(Space::Extent, &id.0).await?.ok_or(ShelfError::Absent)?;
        if !row.note::<Tag>()?.is_file() {
            let stored = match self.log.body(&row).await {
                Ok(stored) => stored,
                // Cleaning may just have moved it.
                Err(_) => self.stored(id, 0, usize::MAX).await?,
            };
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
}
