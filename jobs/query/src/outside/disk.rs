//! The files of this machine.

use std::{
    fs, io,
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_placement::{Piece, Placed};
use futures::{Stream, StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Outline;
use crate::{
    Error,
    extract::FileName,
    source::{Found, Glob, Matches},
};

const READ_BYTES: u64 = 1 << 20;
const MARKED_BYTES: u64 = 1 << 10;

/// Tells a file from one that has taken its place, by how its first `size` bytes begin and end.
/// Unlike an inode or a time, it holds for a log that grows, and for a copy on another node.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    size: u64,
    hash: [u8; 32],
}

impl Mark {
    fn of(file: &fs::File, size: u64) -> io::Result<Self> {
        let length = size.min(MARKED_BYTES);
        let mut bytes = vec![0; 2 * length as usize];
        let (front, back) = bytes.split_at_mut(length as usize);
        file.read_exact_at(front, 0)?;
        file.read_exact_at(back, size - length)?;
        Ok(Self { size, hash: *blake3::hash(&bytes).as_bytes() })
    }
}

/// The matches of `glob`, as if `root` were the top folder.
pub async fn find(root: PathBuf, glob: Arc<Glob>) -> Result<Vec<Found>, Error> {
    on_disk(move || walk(&root, &glob)).await
}

pub async fn open(path: FileName, piece_bytes: u32) -> Result<Option<(Mark, Outline)>, Error> {
    on_disk(move || {
        outline(&path, piece_bytes).map_err(|error| format!("cannot read {path}: {error}").into())
    })
    .await
}

pub fn read(
    path: FileName,
    mark: Option<Mark>,
    range: Range<u64>,
) -> impl Stream<Item = Result<Bytes, Error>> {
    let open = async move {
        let file = Arc::new(tokio::fs::File::open(path.as_str()).await?.into_std().await);
        let read = move |offset: u64| {
            let (file, length) = (file.clone(), READ_BYTES.min(range.end - offset));
            let reading = tokio::task::spawn_blocking(move || -> io::Result<Bytes> {
                let mut bytes = vec![0; length as usize];
                file.read_exact_at(&mut bytes, offset)?;
                // After the read, since a log may be emptied in place at any moment.
                if let Some(mark) = mark
                    && Mark::of(&file, mark.size)? != mark
                {
                    return Err(io::Error::other("it was replaced while it was read"));
                }
                Ok(bytes.into())
            });
            async { reading.await? }
        };
        io::Result::Ok(stream::iter(range.clone().step_by(READ_BYTES as usize)).then(read))
    };
    open.try_flatten_stream().map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::Failed("it shrank while it was read".into()),
        _ => Error::Failed(error.to_string()),
    })
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

fn walk(root: &Path, glob: &Glob) -> Result<Vec<Found>, Error> {
    let (root, mut matches) = (root.to_string_lossy(), Matches::default());
    let (root, folder) = (root.trim_end_matches('/'), glob.folder());
    let start = format!("{root}{folder}");
    if let (false, Ok(file)) = (glob.has_wildcards, fs::metadata(start.trim_end_matches('/')))
        && file.is_file()
    {
        matches.offer(glob, &glob.prefix, start.trim_end_matches('/').into(), file.len());
        return Ok(matches.best());
    } else if !Path::new(&start).is_dir() {
        return Ok(Vec::new());
    }
    // Folders that match are entered only if no file does.
    for depth in [glob.depth(), usize::MAX] {
        for entry in
            walkdir::WalkDir::new(&start).max_depth(depth).follow_links(true).sort_by_file_name()
        {
            let (path, metadata) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
                Ok((metadata, entry)) => (entry.into_path(), Ok(metadata)),
                Err(error) => (error.path().unwrap_or(Path::new(&start)).into(), Err(error)),
            };
            let path = path.to_string_lossy();
            let name = &path[root.len()..];
            match metadata {
                Ok(metadata) if metadata.is_file() && glob.matches(name).is_some() => {
                    matches.offer(glob, name, (*path).into(), metadata.len())
                }
                Err(error) if glob.matches(name).is_some() => return Err(error.to_string().into()),
                _ => {}
            }
        }
        if matches.has_files() {
            break;
        }
    }
    Ok(matches.best())
}

fn outline(path: &FileName, piece_bytes: u32) -> io::Result<Option<(Mark, Outline)>> {
    let metadata = match fs::metadata(path.as_str()) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Ok(None);
        }
        metadata => metadata?,
    };
    if metadata.is_dir() {
        return Ok(None);
    } else if !metadata.is_file() {
        return Err(io::Error::other(
            "it is a pipe or a device, and a script reads its files more than once",
        ));
    }
    let (file, size) = (fs::File::open(path.as_str())?, metadata.len());
    let placed = |offset: u64| {
        let (length, mut last_byte) = ((size - offset).min(piece_bytes.into()), [0]);
        file.read_exact_at(&mut last_byte, offset + length - 1)?;
        let name = codec::encode(&(
            path,
            metadata.ino(),
            metadata.ctime(),
            metadata.ctime_nsec(),
            size,
            offset,
        ));
        Ok(Placed {
            offset,
            piece: Piece::outside(&name, length as u32, last_byte[0]),
            holders: Vec::new(),
        })
    };
    let pieces = (0..size).step_by(piece_bytes as usize).map(placed).collect::<io::Result<_>>()?;
    let modified = Timestamp(1000 * metadata.mtime().max(0) as u64);
    Ok(Some((Mark::of(&file, size)?, Outline { pieces, modified })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_log_may_grow_while_it_is_read_and_may_not_be_rotated() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let path = FileName::from(log.path().to_str().unwrap());
        fs::write(&log, "one\n").unwrap();
        let (mark, _) = open(path.clone(), 4096).await.unwrap().unwrap();
        let front = || read(path.clone(), Some(mark), 0..4).try_collect::<Vec<_>>();
        fs::write(&log, "one\ntwo\n").unwrap();
        assert_eq!(front().await.unwrap().concat(), b"one\n");
        fs::write(&log, "three\nfour\n").unwrap();
        assert!(front().await.unwrap_err().to_string().contains("replaced"));
    }
}
