//! Keeping channels: in memory while the node has room, and in a file for each attempt after that.

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use dunlin_gossip::{
    Env,
    seam::{Disk, DiskFile},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::FETCH_BYTES;
use crate::task::Digest;

const FOLDER: &str = "channels";
/// What is verified as one, when it is read back from disk.
const CHUNK_BYTES: usize = 128 << 10;
/// What an attempt gathers, over all its partitions, before it asks for room.
const UNSETTLED_BYTES: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 1 << 30;
const MAX_PARTITIONS: usize = 4096;

/// A node's room for channels.
#[derive(Clone)]
pub struct ChannelSpace {
    env: Env,
    disk: Arc<dyn Disk>,
    memory: Arc<Semaphore>,
}

impl ChannelSpace {
    pub async fn open(env: Env, disk: Arc<dyn Disk>, memory_bytes: usize) -> io::Result<Self> {
        for (leftover, _) in disk.open_folder(FOLDER).await? {
            disk.remove(&format!("{FOLDER}/{leftover}")).await?;
        }
        Ok(Self { env, disk, memory: Arc::new(Semaphore::new(memory_bytes)) })
    }

    pub fn channels(&self) -> Channels {
        let (partitions, rooms) = Default::default();
        Channels { space: self.clone(), partitions, unsettled_bytes: 0, rooms, spill: None }
    }
}

enum Chunk {
    InMemory(Bytes),
    OnDisk { file: Arc<dyn DiskFile>, offset: u64, hash: blake3::Hash },
}

#[derive(Default)]
struct Partition {
    /// Each with its length.
    chunks: Vec<(usize, Chunk)>,
    unsettled: Vec<u8>,
    hasher: Box<blake3::Hasher>,
}

/// The channels of one attempt.
pub struct Channels {
    space: ChannelSpace,
    partitions: Vec<Partition>,
    unsettled_bytes: usize,
    rooms: Vec<OwnedSemaphorePermit>,
    spill: Option<(Spill, u64)>,
}

/// Dropping it removes the file.
struct Spill {
    space: ChannelSpace,
    name: String,
    file: Arc<dyn DiskFile>,
}

impl Drop for Spill {
    fn drop(&mut self) {
        let (disk, name) = (self.space.disk.clone(), std::mem::take(&mut self.name));
        self.space.env.spawn(async move { disk.remove(&name).await });
    }
}

impl Channels {
    pub async fn write(&mut self, partition: usize, message: &[u8]) -> io::Result<()> {
        if message.len() > MAX_MESSAGE_BYTES || partition >= MAX_PARTITIONS {
            let limits = "a message has at most 1 GiB, and a vertex at most 4096 partitions";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, limits));
        }
        self.partitions.resize_with(self.partitions.len().max(partition + 1), Partition::default);
        let unsettled = &mut self.partitions[partition].unsettled;
        unsettled.extend_from_slice(&(message.len() as u32).to_le_bytes());
        unsettled.extend_from_slice(message);
        self.unsettled_bytes += size_of::<u32>() + message.len();
        if self.unsettled_bytes >= UNSETTLED_BYTES { self.settle().await } else { Ok(()) }
    }

    /// Makes all that has been written readable.
    pub async fn settle(&mut self) -> io::Result<()> {
        let parts = self.partitions.iter().map(|partition| &partition.unsettled[..]);
        let mut bytes = Bytes::from(parts.collect::<Vec<_>>().concat());
        let mut on_disk = match self.space.memory.clone().try_acquire_many_owned(bytes.len() as u32)
        {
            Ok(room) => {
                self.rooms.push(room);
                None
            }
            Err(_) => Some(self.spill(bytes.clone()).await?),
        };
        for partition in &mut self.partitions {
            for part in std::mem::take(&mut partition.unsettled).chunks(CHUNK_BYTES) {
                let (hash, kept) = (blake3::hash(part), bytes.split_to(part.len()));
                partition.hasher.update(hash.as_bytes());
                let chunk = match &mut on_disk {
                    None => Chunk::InMemory(kept),
                    Some((file, next)) => {
                        let offset = std::mem::replace(next, *next + part.len() as u64);
                        Chunk::OnDisk { file: file.clone(), offset, hash }
                    }
                };
                partition.chunks.push((part.len(), chunk));
            }
        }
        self.unsettled_bytes = 0;
        Ok(())
    }

    /// Returns where the bytes lie.
    async fn spill(&mut self, bytes: Bytes) -> io::Result<(Arc<dyn DiskFile>, u64)> {
        let (spill, length) = match &mut self.spill {
            Some(spill) => spill,
            None => {
                let name = format!("{FOLDER}/{:016x}", self.space.env.random::<u64>());
                // A task, so that a file that is created for a cancelled vertex is removed too.
                let space = self.space.clone();
                let created = self.space.env.spawn(async move {
                    io::Result::Ok(Spill { file: space.disk.create(&name).await?, name, space })
                });
                self.spill.insert((created.await?.ok_or(dunlin_gossip::ActorGone)??, 0))
            }
        };
        let offset = std::mem::replace(length, *length + bytes.len() as u64);
        spill.file.write(offset, bytes).await.map(|()| (spill.file.clone(), offset))
    }

    pub fn clear(&mut self) {
        *self = self.space.channels();
    }

    pub async fn read(&self, partitions: Range<usize>, wanted: Range<u64>) -> io::Result<Bytes> {
        let partitions = self.partitions.iter().take(partitions.end).skip(partitions.start);
        let end = wanted.end.min(wanted.start.saturating_add(FETCH_BYTES));
        let (mut parts, mut reached) = (Vec::new(), 0);
        for (length, chunk) in partitions.flat_map(|partition| &partition.chunks) {
            let within = |at: u64| at.saturating_sub(reached).min(*length as u64) as usize;
            let range = within(wanted.start)..within(end);
            reached += *length as u64;
            match chunk {
                _ if range.is_empty() => {}
                Chunk::InMemory(bytes) => parts.push(bytes.slice(range)),
                Chunk::OnDisk { file, offset, hash } => match file.read(*offset, *length).await? {
                    bytes if blake3::hash(&bytes) == *hash => parts.push(bytes.slice(range)),
                    _ => return Err(io::Error::other("the channel's file is damaged")),
                },
            }
        }
        Ok(parts.concat().into())
    }

    pub fn sizes(&self) -> Vec<u64> {
        let size = |partition: &Partition| partition.chunks.iter().map(|c| c.0 as u64).sum();
        self.partitions.iter().map(size).collect()
    }

    /// The same for two attempts only if they wrote the same.
    pub fn digest(&self) -> Digest {
        let hash = |partition: &Partition| *partition.hasher.finalize().as_bytes();
        Digest::of(&self.partitions.iter().map(hash).collect::<Vec<_>>())
    }
}
