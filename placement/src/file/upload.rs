//! Turning a stream of bytes into extents, in bounded memory.

use std::collections::VecDeque;

use bytes::Bytes;
use dunlin_gossip::ActorGone;
use tokio::task::JoinHandle;

use super::{
    Attributes, Files, Intent, Payload, Piece,
    lease::Lease,
    manifest::Manifest,
    operation::{Content, Stored},
};
use crate::{
    Affinity, Copies, Error, FilePath, Result,
    extent::{MAX_EXTENT_BYTES, Owner, SMALL_EXTENT_BYTES},
};

/// Bytes that are being stored while the next extent fills.
const BYTES_IN_FLIGHT: usize = 2 * MAX_EXTENT_BYTES as usize;
/// Of all of a peer's uploads. When disks fall behind, this is where writers wait.
pub const PEER_BYTES_IN_FLIGHT: usize = 2 * BYTES_IN_FLIGHT;
const MAX_EXTENTS_IN_FLIGHT: usize = 8;

/// The task that stores one extent. It ends with the piece and its copies.
type Storing = JoinHandle<Option<Result<(Piece, u8)>>>;

/// Where an upload ends one extent and begins the next. Readers are right wherever that is.
#[derive(Debug, Clone, Copy)]
pub enum Cut {
    Anywhere,
    /// After the last such byte, unless that would leave the extent under half full. Cutting
    /// text after a line end lets each line be read on one node.
    After(u8),
}

impl Cut {
    fn within(self, full: &[u8]) -> usize {
        let half = full.len() / 2;
        let last = match self {
            Self::Anywhere => None,
            Self::After(byte) => memchr::memrchr(byte, &full[half..]),
        };
        last.map_or(full.len(), |last| half + last + 1)
    }
}

/// Bytes on their way to one file. None is part of it until the payload is put or appended,
/// so dropping an upload changes nothing.
pub struct Upload {
    files: Files,
    path: FilePath,
    attributes: Attributes,
    /// The extents of an append are kept like those of the file, if there is one.
    joins_a_file: bool,
    /// Fixed when the first extent is stored.
    write: Option<(Owner, Copies)>,
    lease: Option<Lease>,
    cut: Cut,
    /// Of the extent that is filling.
    affinity: Option<Affinity>,
    extent_bytes: usize,
    filling: Vec<u8>,
    storing: VecDeque<Storing>,
    manifest: Manifest,
    fewest_copies: Option<u8>,
    /// Set while a write is under way, so one that failed or was cancelled leaves it set. Bytes
    /// may be missing then, and the upload must not be finished.
    is_broken: bool,
}

impl Files {
    /// `bytes`, ready to be appended. If they need extents of their own, those get as many copies
    /// as the file has, so a put can use them only if it asks for no more.
    pub async fn payload(
        &self,
        path: &FilePath,
        bytes: &[u8],
        attributes: Attributes,
    ) -> Result<Payload> {
        let mut upload = self.upload(path, Cut::After(b'\n')).creating(attributes).for_append();
        upload.write(bytes).await?;
        upload.finish().await
    }

    pub fn upload(&self, path: &FilePath, cut: Cut) -> Upload {
        Upload {
            files: self.clone(),
            path: path.clone(),
            attributes: Attributes::default(),
            joins_a_file: false,
            write: None,
            lease: None,
            cut,
            affinity: None,
            extent_bytes: self.buffer_bytes.min(self.view.ring().settings.extent_bytes as usize),
            filling: Vec::new(),
            storing: VecDeque::new(),
            manifest: Manifest::default(),
            fewest_copies: None,
            is_broken: false,
        }
    }
}

impl Upload {
    /// Says what a file that it creates is to be like.
    #[must_use]
    pub fn creating(self, attributes: Attributes) -> Self {
        Self { attributes, ..self }
    }

    #[must_use]
    pub fn for_append(self) -> Self {
        Self { joins_a_file: true, ..self }
    }

    /// For [`Files::put_as`]. Whoever made the intent must hold it open.
    #[must_use]
    pub fn for_intent(self, intent: Intent) -> Self {
        Self { write: Some((self.owner(intent), self.attributes.copies)), ..self }
    }

    /// Spares its buffer from growing by steps.
    #[must_use]
    pub fn expecting(mut self, length: u64) -> Self {
        self.filling.reserve_exact(length.min(self.extent_bytes as u64) as usize);
        self
    }

    pub fn extent_bytes(&self) -> usize {
        self.extent_bytes
    }

    fn owner(&self, intent: Intent) -> Owner {
        Owner { path: self.path.clone(), write: intent.write, stamp: intent.seen }
    }

    async fn begun(&mut self) -> Result<(Owner, Copies)> {
        if let Some(write) = &self.write {
            return Ok(write.clone());
        }
        let seen = self.files.seen(&self.path).await?;
        let intent = self.files.new_intent(seen.revision);
        let copies = seen.copies.filter(|_| self.joins_a_file).unwrap_or(self.attributes.copies);
        self.lease = Some(self.files.keep_holding(&self.path, intent));
        Ok(self.write.insert((self.owner(intent), copies)).clone())
    }

    pub async fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        self.check_whole()?;
        self.is_broken = true;
        while !bytes.is_empty() {
            if self.filling.len() == self.extent_bytes {
                let cut = self.cut.within(&self.filling);
                let mut next = Vec::with_capacity(self.extent_bytes);
                next.extend(self.filling.drain(cut..));
                let full = std::mem::replace(&mut self.filling, next);
                self.store(full).await?;
            }
            let (now, later) =
                bytes.split_at(bytes.len().min(self.extent_bytes - self.filling.len()));
            self.filling.extend_from_slice(now);
            bytes = later;
        }
        self.is_broken = false;
        Ok(())
    }

    /// Ends the extent here unless the next `length` bytes fit in it, so that they are cut as
    /// seldom as can be.
    pub async fn keep_together(&mut self, length: usize) -> Result<()> {
        if self.filling.len() + length > self.extent_bytes { self.cut_here().await } else { Ok(()) }
    }

    /// The bytes from here on belong together. They get extents of their own unless too little has
    /// come before them to be worth one.
    pub async fn begin_group(&mut self, affinity: Affinity) -> Result<()> {
        if self.filling.len() >= self.extent_bytes / 16 {
            self.cut_here().await?;
        }
        self.affinity = Some(affinity);
        Ok(())
    }

    /// Stores what it has, so that no byte of that travels in the payload.
    pub async fn cut_here(&mut self) -> Result<()> {
        self.check_whole()?;
        self.is_broken = true;
        let filled = std::mem::take(&mut self.filling);
        self.store(filled).await.map(|()| self.is_broken = false)
    }

    /// Adds what another upload for the same intent has finished with. Its extents are not copied.
    pub async fn join(&mut self, part: Payload) -> Result<()> {
        let stored = match part.content {
            Content::Carried(bytes, _) => return self.write(&bytes).await,
            Content::Stored(stored) => stored,
        };
        self.cut_here().await?;
        self.is_broken = true;
        self.await_all_but(0).await?;
        self.add(stored.manifest, stored.copies).await.map(|()| self.is_broken = false)
    }

    pub async fn finish(mut self) -> Result<Payload> {
        self.check_whole()?;
        let rest = std::mem::take(&mut self.filling);
        if self.storing.is_empty()
            && self.fewest_copies.is_none()
            && rest.len() <= SMALL_EXTENT_BYTES
        {
            let content = Content::Carried(rest.into(), self.attributes.copies);
            return Ok(Payload::new(content, self.attributes));
        }
        self.store(rest).await?;
        self.await_all_but(0).await?;
        let (Owner { write, stamp, .. }, kept_at) = self.begun().await?;
        let copies = self.fewest_copies.unwrap_or(0);
        let content =
            Content::Stored(Stored { manifest: self.manifest, write, stamp, kept_at, copies });
        Ok(Payload::new(content, self.attributes))
    }

    fn check_whole(&self) -> Result<()> {
        match self.is_broken {
            true => {
                Err(Error::Failed("an earlier write to this upload failed or was cancelled".into()))
            }
            false => Ok(()),
        }
    }

    async fn store(&mut self, data: Vec<u8>) -> Result<()> {
        let Some(&last_byte) = data.last() else { return Ok(()) };
        let in_flight = (BYTES_IN_FLIGHT / self.extent_bytes).min(MAX_EXTENTS_IN_FLIGHT);
        self.await_all_but(in_flight - 1).await?;
        let (owner, kept_at) = self.begun().await?;
        let (files, length, affinity) = (self.files.clone(), data.len() as u32, self.affinity);
        let room = files.room_in_flight.clone().acquire_many_owned(length).await;
        self.storing.push_back(self.files.rpc.env.spawn(async move {
            let _room = room;
            let (extent, copies) = files
                .extents
                .store(owner, Bytes::from(data), kept_at, affinity, files.deadline())
                .await?;
            Ok((Piece { extent, start: 0, length, last_byte }, copies))
        }));
        Ok(())
    }

    async fn await_all_but(&mut self, left: usize) -> Result<()> {
        while self.storing.len() > left
            && let Some(oldest) = self.storing.pop_front()
        {
            let (piece, copies) = oldest.await.ok().flatten().ok_or(ActorGone)??;
            self.add(Manifest::of(piece), copies).await?;
        }
        Ok(())
    }

    async fn add(&mut self, stored: Manifest, copies: u8) -> Result<()> {
        self.fewest_copies = Some(self.fewest_copies.unwrap_or(copies).min(copies));
        self.manifest.extend(stored);
        let (owner, _) = self.begun().await?;
        self.manifest.shrink(&self.files.pages, &owner).await
    }
}
