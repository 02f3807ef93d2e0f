//! A shipper's memory: a folder of numbered batches.
//!
//! Each is a file with a [`Checkpoint`] and then the batch's lines, fsynced before it is sent. The
//! last that was acknowledged is kept, as `NUMBER.sent`, for its checkpoint.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use dunlin_gossip::{Env, codec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::source::Cursor;

/// Past either, reading pauses, and lines wait in the followed file itself.
const MAX_UNSENT_BYTES: u64 = 1 << 30;
const MAX_UNSENT_BATCHES: usize = 200_000;
/// A shipper that was killed a moment ago may not have let go yet.
const LOCK_ATTEMPTS: u32 = 50;
const LOCK_RETRY: Duration = Duration::from_millis(20);

/// Where reading stood after a batch.
#[derive(Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub cursor: Option<Cursor>,
    /// It has been read, and waits for its line end.
    pub partial_line: Vec<u8>,
}

pub struct Journal {
    folder: PathBuf,
    /// Names this journal's batches in the swarm.
    pub series: String,
    batches: Mutex<Batches>,
    _lock: File,
}

#[derive(Default)]
struct Batches {
    last_sent: Option<u64>,
    /// With their sizes.
    unsent: BTreeMap<u64, u64>,
    unsent_bytes: u64,
}

/// One for each swarm, file and destination. If this name ever changes, files are shipped again
/// from their start.
pub fn folder_for(secret: &str, local: &Path, path: &str) -> anyhow::Result<PathBuf> {
    let folder = local.parent().and_then(|folder| folder.canonicalize().ok());
    let local =
        folder.zip(local.file_name()).map_or(local.into(), |(folder, name)| folder.join(name));
    let names = (
        secret.trim(),
        local.as_os_str().as_encoded_bytes(),
        path.strip_prefix('/').unwrap_or(path),
    );
    let state = dirs::state_dir()
        .or_else(dirs::data_dir)
        .context("there is no home folder: set XDG_STATE_HOME")?;
    Ok(state.join("dunlin/follow").join(&blake3::hash(&codec::encode(&names)).to_hex()[..32]))
}

fn write_whole(folder: &Path, name: &str, parts: &[&[u8]]) -> io::Result<()> {
    let mut file = File::create(folder.join("partial"))?;
    parts.iter().try_for_each(|part| file.write_all(part))?;
    file.sync_all()?;
    fs::rename(folder.join("partial"), folder.join(name))?;
    File::open(folder)?.sync_all()
}

impl Journal {
    pub fn open(folder: &Path) -> io::Result<(Self, Checkpoint)> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let lock = File::open(folder)?;
        let try_lock = |_| lock.try_lock().inspect_err(|_| std::thread::sleep(LOCK_RETRY)).is_ok();
        if !(0..LOCK_ATTEMPTS).any(try_lock) {
            return Err(io::Error::other("another process already ships that file to that path"));
        }
        if !folder.join("series").exists() {
            let series = format!("follow {:032x}", Env::system().random::<u128>());
            write_whole(folder, "series", &[series.as_bytes()])?;
        }
        let mut batches = Batches::default();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            batches.last_sent =
                batches.last_sent.max(name.strip_suffix(".sent").and_then(|n| n.parse().ok()));
            if let Ok(number) = name.parse() {
                batches.unsent.insert(number, entry.metadata()?.len());
            }
        }
        batches.unsent.retain(|number, _| Some(*number) > batches.last_sent);
        batches.unsent_bytes = batches.unsent.values().sum();
        let newest = batches.unsent.keys().last().map(u64::to_string);
        let checkpoint = match newest.or(batches.last_sent.map(|number| format!("{number}.sent"))) {
            Some(name) => codec::decode_front(&fs::read(folder.join(name))?)?.0,
            None => Checkpoint::default(),
        };
        let series = fs::read_to_string(folder.join("series"))?;
        Ok((
            Self { folder: folder.into(), series, batches: batches.into(), _lock: lock },
            checkpoint,
        ))
    }

    pub fn is_full(&self) -> bool {
        let batches = self.batches.lock();
        batches.unsent_bytes >= MAX_UNSENT_BYTES || batches.unsent.len() >= MAX_UNSENT_BATCHES
    }

    pub fn write(&self, checkpoint: &Checkpoint, lines: &[u8]) -> io::Result<()> {
        let number = {
            let batches = self.batches.lock();
            batches.unsent.keys().last().copied().or(batches.last_sent).unwrap_or(0) + 1
        };
        let checkpoint = codec::encode(checkpoint);
        write_whole(&self.folder, &number.to_string(), &[&checkpoint, lines])?;
        let (mut batches, size) = (self.batches.lock(), (checkpoint.len() + lines.len()) as u64);
        batches.unsent.insert(number, size);
        batches.unsent_bytes += size;
        Ok(())
    }

    pub fn unsent(&self) -> usize {
        self.batches.lock().unsent.len()
    }

    pub fn next_unsent(&self) -> Option<u64> {
        self.batches.lock().unsent.keys().next().copied()
    }

    pub fn lines(&self, number: u64) -> io::Result<Vec<u8>> {
        let batch = fs::read(self.folder.join(number.to_string()))?;
        Ok(codec::decode_front::<Checkpoint>(&batch)?.1.into())
    }

    /// Copies the unsent lines to a temporary file that outlives this process.
    pub fn save_unsent(&self) -> io::Result<PathBuf> {
        let numbers: Vec<u64> = self.batches.lock().unsent.keys().copied().collect();
        let mut file = tempfile::Builder::new().prefix("dunlin-unsent-").tempfile()?;
        for number in numbers {
            file.write_all(&self.lines(number)?)?;
        }
        file.as_file().sync_all()?;
        Ok(file.keep()?.1)
    }

    /// Not fsynced: if it is undone, the batch is sent again and the swarm knows it.
    pub fn mark_sent(&self, number: u64) -> io::Result<()> {
        let sent = |number| self.folder.join(format!("{number}.sent"));
        fs::rename(self.folder.join(number.to_string()), sent(number))?;
        let mut batches = self.batches.lock();
        batches.unsent_bytes -= batches.unsent.remove(&number).unwrap_or(0);
        batches.last_sent.replace(number).map_or(Ok(()), |before| fs::remove_file(sent(before)))
    }
}
