use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use rustix::buffer::spare_capacity;

use crate::Env;

/// Copying this much from the page cache takes less time than handing it to another thread.
const INLINE_READ_BYTES: usize = 128 << 10;

/// A node's folder. Names are `folder/file`.
///
/// It promises as little as POSIX does. A power cut may keep any part of the bytes written since
/// [`DiskFile::sync`], and may undo any creation, rename or removal since [`Disk::sync_folder`].
#[async_trait]
pub trait Disk: Send + Sync {
    /// Creates `folder` durably if it is absent, and returns its files' names and sizes in order.
    async fn open_folder(&self, folder: &str) -> io::Result<Vec<(String, u64)>>;
    async fn sync_folder(&self, folder: &str) -> io::Result<()>;
    /// Creates an empty file, in place of any other of that name.
    async fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    async fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>>;
    async fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    async fn remove(&self, name: &str) -> io::Result<()>;
    async fn free_bytes(&self) -> io::Result<u64>;
}

#[async_trait]
pub trait DiskFile: Send + Sync {
    /// Reads exactly `length` bytes, or fails.
    async fn read(&self, offset: u64, length: usize) -> io::Result<Bytes>;
    async fn write(&self, offset: u64, bytes: Bytes) -> io::Result<()>;
    async fn truncate(&self, length: u64) -> io::Result<()>;
    async fn sync(&self) -> io::Result<()>;

    async fn write_and_sync(&self, offset: u64, bytes: Bytes) -> io::Result<()> {
        self.write(offset, bytes).await?;
        self.sync().await
    }
}

/// A real folder.
pub struct FolderDisk {
    env: Env,
    root: PathBuf,
}

impl FolderDisk {
    pub fn new(env: Env, root: PathBuf) -> Self {
        Self { env, root }
    }

    async fn open_with(&self, name: &str, fresh: bool) -> io::Result<Arc<dyn DiskFile>> {
        let path = self.root.join(name);
        let mut options = File::options();
        options.read(true).write(true).create(fresh).truncate(fresh);
        let file = self.env.offload(move || options.open(path)).await?;
        Ok(Arc::new(OpenFile { env: self.env.clone(), file: Arc::new(file) }))
    }
}

#[async_trait]
impl Disk for FolderDisk {
    async fn open_folder(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        let (root, path) = (self.root.clone(), self.root.join(folder));
        let list = move || {
            fs::create_dir_all(&path)?;
            File::open(root)?.sync_all()?;
            let mut files = Vec::new();
            for entry in fs::read_dir(path)? {
                let entry = entry?;
                let name = entry.file_name().to_string_lossy().into_owned();
                files.push((name, entry.metadata()?.len()));
            }
            files.sort();
            Ok(files)
        };
        self.env.offload(list).await
    }

    async fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let path = self.root.join(folder);
        self.env.offload(move || File::open(path)?.sync_all()).await
    }

    async fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_with(name, true).await
    }

    async fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.open_with(name, false).await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let (from, to) = (self.root.join(from), self.root.join(to));
        self.env.offload(move || fs::rename(from, to)).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.root.join(name);
        self.env.offload(move || fs::remove_file(path)).await
    }

    async fn free_bytes(&self) -> io::Result<u64> {
        let root = self.root.clone();
        self.env.offload(move || free_bytes(&root)).await
    }
}

pub(super) fn free_bytes(path: &Path) -> io::Result<u64> {
    let system = rustix::fs::statvfs(path)?;
    Ok(system.f_bavail.saturating_mul(system.f_frsize))
}

/// Fills `bytes` as far as that takes no waiting for the disk, and returns whether that was all.
#[cfg(target_os = "linux")]
fn read_if_cached(file: &File, offset: u64, length: usize, bytes: &mut Vec<u8>) -> bool {
    use rustix::io::{ReadWriteFlags, preadv2};
    bytes.resize(length, 0);
    let read = preadv2(file, &mut [io::IoSliceMut::new(bytes)], offset, ReadWriteFlags::NOWAIT);
    bytes.truncate(read.unwrap_or(0));
    bytes.len() == length
}

#[cfg(not(target_os = "linux"))]
fn read_if_cached(_: &File, _: u64, _: usize, _: &mut Vec<u8>) -> bool {
    false
}

struct OpenFile {
    env: Env,
    file: Arc<File>,
}

impl OpenFile {
    async fn with<T: Send + 'static>(&self, work: impl FnOnce(&File) -> T + Send + 'static) -> T {
        let file = self.file.clone();
        self.env.offload(move || work(&file)).await
    }
}

#[async_trait]
impl DiskFile for OpenFile {
    async fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        // Allocated here, so that idle blocking threads do not each keep a heap of large buffers.
        let mut bytes = Vec::with_capacity(length);
        if length <= INLINE_READ_BYTES && read_if_cached(&self.file, offset, length, &mut bytes) {
            return Ok(bytes.into());
        }
        let read = move |file: &File| {
            // Unlike `read_exact_at`, this needs no buffer that has been zeroed first.
            while let filled = bytes.len()
                && filled < length
            {
                if rustix::io::pread(file, spare_capacity(&mut bytes), offset + filled as u64)? == 0
                {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            bytes.truncate(length);
            Ok(bytes.into())
        };
        self.with(read).await
    }

    async fn write(&self, offset: u64, bytes: Bytes) -> io::Result<()> {
        self.with(move |file| file.write_all_at(&bytes, offset)).await
    }

    async fn truncate(&self, length: u64) -> io::Result<()> {
        self.with(move |file| file.set_len(length)).await
    }

    async fn sync(&self) -> io::Result<()> {
        self.with(File::sync_data).await
    }

    async fn write_and_sync(&self, offset: u64, bytes: Bytes) -> io::Result<()> {
        self.with(move |file| file.write_all_at(&bytes, offset).and_then(|()| file.sync_data()))
            .await
    }
}
