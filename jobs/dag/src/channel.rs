//! A vertex's output: a stream of bytes for each partition, kept on its node until the job ends.
//!
//! Channels are never synced or copied. Losing one costs a rerun of its vertex.

use std::{collections::BTreeMap, io, sync::Arc};

use bytes::Bytes;
use dunlin_gossip::{
    Call, Contact, Env, Rpc,
    seam::{Disk, DiskFile, Lane},
};
use dunlin_placement::Error;
use futures::{Stream, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{CALL_TIMEOUT, JobId, graph::Attempt};

const FOLDER: &str = "channels";
const MAX_CHUNK_BYTES: usize = 1 << 20;

/// The attempt whose channels count, and where they are.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Producer {
    pub node: Contact,
    pub attempt: Attempt,
}

/// Answered with the chunk as bulk, and the number of chunks in its partition.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Fetch {
    pub job: JobId,
    pub attempt: Attempt,
    pub partition: usize,
    pub chunk: usize,
}

impl Call for Fetch {
    const METHOD: &'static str = "channel.fetch";
    type Reply = Result<usize, String>;

    fn lane(&self) -> Lane {
        Lane::Bulk
    }
}

pub fn read(
    rpc: &Rpc,
    job: JobId,
    producer: &Producer,
    partition: usize,
) -> impl Stream<Item = Result<Bytes, Error>> + use<> {
    let first = Fetch { job, attempt: producer.attempt, partition, chunk: 0 };
    let (rpc, node) = (rpc.clone(), producer.node.clone());
    stream::try_unfold(Some(first), move |next| {
        let (rpc, node) = (rpc.clone(), node.clone());
        async move {
            let Some(fetch) = next else { return Ok(None) };
            let lost =
                |cause| Error::Unavailable(format!("rows that {node} computed are lost: {cause}"));
            // A task, so that the call goes on while its consumer is busy with another channel.
            let (env, node) = (rpc.env.clone(), node.clone());
            let call =
                env.spawn(
                    async move { rpc.transfer(&node, &fetch, Bytes::new(), CALL_TIMEOUT).await },
                );
            let reply = call.await.ok().flatten().ok_or(dunlin_gossip::ActorGone)?;
            let (chunks, bytes) = reply.map_err(|error| lost(error.to_string()))?;
            let next = Fetch { chunk: fetch.chunk + 1, ..fetch };
            Ok(Some((bytes, (next.chunk < chunks.map_err(lost)?).then_some(next))))
        }
    })
}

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
        Channels {
            space: self.clone(),
            partitions: Mutex::default(),
            spill: tokio::sync::Mutex::default(),
        }
    }
}

#[derive(Clone)]
enum Chunk {
    InMemory { bytes: Bytes, _room: Arc<OwnedSemaphorePermit> },
    OnDisk { file: Arc<dyn DiskFile>, offset: u64, length: usize, hash: blake3::Hash },
}

#[derive(Default)]
struct Partition {
    chunks: Vec<Chunk>,
    hasher: Box<blake3::Hasher>,
}

struct Spill {
    name: String,
    file: Arc<dyn DiskFile>,
    length: u64,
}

/// The channels of one attempt.
pub struct Channels {
    space: ChannelSpace,
    partitions: Mutex<BTreeMap<usize, Partition>>,
    spill: tokio::sync::Mutex<Option<Spill>>,
}

impl Channels {
    pub async fn write(&self, partition: usize, bytes: Bytes) -> io::Result<()> {
        for part in bytes.chunks(MAX_CHUNK_BYTES) {
            let bytes = bytes.slice_ref(part);
            let chunk = match self.space.memory.clone().try_acquire_many_owned(bytes.len() as u32) {
                Ok(room) => Chunk::InMemory { bytes, _room: Arc::new(room) },
                Err(_) => self.spill(bytes).await?,
            };
            let mut partitions = self.partitions.lock();
            let partition = partitions.entry(partition).or_default();
            partition.hasher.update(part);
            partition.chunks.push(chunk);
        }
        Ok(())
    }

    async fn spill(&self, bytes: Bytes) -> io::Result<Chunk> {
        let mut spill = self.spill.lock().await;
        let spill = match &mut *spill {
            Some(spill) => spill,
            None => {
                let name = format!("{FOLDER}/{:016x}", self.space.env.random::<u64>());
                spill.insert(Spill { file: self.space.disk.create(&name).await?, name, length: 0 })
            }
        };
        let (file, offset, length, hash) =
            (spill.file.clone(), spill.length, bytes.len(), blake3::hash(&bytes));
        file.write(offset, bytes).await?;
        spill.length += length as u64;
        Ok(Chunk::OnDisk { file, offset, length, hash })
    }

    /// A chunk, and how many its partition has. One that was never written to is empty.
    pub async fn chunk(&self, partition: usize, number: usize) -> io::Result<(usize, Bytes)> {
        let found = self
            .partitions
            .lock()
            .get(&partition)
            .map(|p| (p.chunks.len(), p.chunks.get(number).cloned()));
        let (count, chunk) = found.unwrap_or_default();
        let bytes = match chunk {
            None => Bytes::new(),
            Some(Chunk::InMemory { bytes, .. }) => bytes,
            Some(Chunk::OnDisk { file, offset, length, hash }) => {
                Some(file.read(offset, length).await?)
                    .filter(|bytes| blake3::hash(bytes) == hash)
                    .ok_or_else(|| io::Error::other("the channel's file is damaged"))?
            }
        };
        Ok((count, bytes))
    }

    /// The same for two attempts exactly if they wrote the same.
    pub fn digest(&self) -> [u8; 32] {
        let mut digest = blake3::Hasher::new();
        for (number, partition) in self.partitions.lock().iter() {
            digest
                .update(&(*number as u64).to_le_bytes())
                .update(partition.hasher.finalize().as_bytes());
        }
        digest.finalize().into()
    }
}

impl Drop for Channels {
    fn drop(&mut self) {
        if let Some(Spill { name, .. }) = self.spill.get_mut().take() {
            let disk = self.space.disk.clone();
            self.space.env.spawn(async move { disk.remove(&name).await });
        }
    }
}
