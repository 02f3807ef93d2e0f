//! A disk that keeps only what POSIX promises.
//!
//! When the power is cut, each write that was not synced is kept, dropped or torn, and each name
//! whose folder was not synced is as it was or as it became, all independently.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io,
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_gossip::seam::{Disk, DiskFile};
use parking_lot::Mutex;

use crate::dice::Dice;

/// How often things go wrong while the power is on. A restart clears it.
#[derive(Debug, Clone, Copy, Default)]
pub struct DiskFaults {
    /// The chance, from 0 to 1, that a write stops halfway or a sync fails, as on a full disk.
    pub failed_writes: f64,
    /// The chance that a read has a wrong bit, though the disk has the right one.
    pub garbled_reads: f64,
    /// It reports no free space, though what is written still fits.
    pub is_nearly_full: bool,
}

enum Change {
    Write(usize, Bytes),
    Truncate(usize),
}

impl Change {
    fn apply(&self, content: &mut Vec<u8>) {
        match self {
            Self::Truncate(length) => content.resize(*length, 0),
            Self::Write(offset, bytes) => {
                content.resize(content.len().max(*offset), 0);
                let (over, beyond) = bytes.split_at(bytes.len().min(content.len() - offset));
                content[*offset..][..over.len()].copy_from_slice(over);
                content.extend_from_slice(beyond);
            }
        }
    }
}

#[derive(Default)]
struct Inode {
    cached: Vec<u8>,
    durable: Vec<u8>,
    unsynced: VecDeque<Change>,
    /// How many changes have left `unsynced`.
    synced: usize,
    /// Where the last write that was synced begins.
    last_synced_at: usize,
}

#[derive(Default)]
struct State {
    /// Counts processes. One that has been killed can no longer touch the disk.
    life: u64,
    faults: DiskFaults,
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
}

#[derive(Clone)]
pub struct SimDisk {
    dice: Dice,
    ignores_syncs: bool,
    state: Arc<Mutex<State>>,
}

impl SimDisk {
    pub fn new(dice: Dice, ignores_syncs: bool) -> Self {
        Self { dice, ignores_syncs, state: Arc::default() }
    }

    /// The disk as the next process sees it.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Mount { disk: self.clone(), life: self.state.lock().life })
    }

    /// Ends the process. What it wrote stays in the page cache, still unsynced.
    pub fn unmount(&self) {
        let mut state = self.state.lock();
        state.life += 1;
        state.faults = DiskFaults::default();
    }

    pub fn set_faults(&self, faults: DiskFaults) {
        self.state.lock().faults = faults;
    }

    pub fn cut_power(&self) {
        let state = &mut *self.state.lock();
        // Often everything is lost: that is what finds a missing sync soonest.
        let luck = self.dice.pick(&[0.0, 0.0, 0.5, 0.9]);
        for inode in state.inodes.iter_mut().filter(|inode| !inode.unsynced.is_empty()) {
            for change in inode.unsynced.drain(..).filter(|_| self.dice.chance(luck)) {
                match change {
                    Change::Write(offset, bytes) if self.dice.chance(0.5) => {
                        let ends = [0, 1].map(|_| self.dice.within(0..bytes.len() + 1));
                        let kept = ends[0].min(ends[1])..ends[0].max(ends[1]);
                        Change::Write(offset + kept.start, bytes.slice(kept))
                            .apply(&mut inode.durable);
                    }
                    whole => whole.apply(&mut inode.durable),
                }
            }
            inode.cached.clone_from(&inode.durable);
        }
        let names: BTreeSet<_> =
            state.names.keys().chain(state.durable_names.keys()).cloned().collect();
        for name in names.into_iter().filter(|_| self.dice.chance(luck)) {
            match state.names.get(&name) {
                Some(inode) => state.durable_names.insert(name, *inode),
                None => state.durable_names.remove(&name),
            };
        }
        state.names = state.durable_names.clone();
    }

    /// Whether `bytes` would surely be in some file after a power cut.
    pub fn durably_holds(&self, bytes: &[u8]) -> bool {
        let state = self.state.lock();
        let finder = memchr::memmem::Finder::new(bytes);
        let mut kept = state
            .durable_names
            .iter()
            .filter(|(name, inode)| state.names.get(*name) == Some(inode));
        kept.any(|(_, inode)| finder.find(&state.inodes[*inode].durable).is_some())
    }

    /// Flips a byte in every place that holds `bytes`, and returns whether any did.
    pub fn rot(&self, bytes: &[u8]) -> bool {
        let mut found = false;
        for inode in &mut self.state.lock().inodes {
            for content in [&mut inode.cached, &mut inode.durable] {
                while let Some(place) = memchr::memmem::find(content, bytes) {
                    content[place] ^= 1;
                    found = true;
                }
            }
        }
        found
    }

    /// Flips a byte in some file. The last group of a log is spared: if the index is lost too,
    /// nothing could tell that from a torn write.
    pub fn rot_somewhere(&self) {
        let state = &mut *self.state.lock();
        let files: Vec<_> =
            state.names.iter().map(|(name, inode)| (name.starts_with("log/"), *inode)).collect();
        if files.is_empty() {
            return;
        }
        let (is_log, inode) = self.dice.pick(&files);
        let Inode { cached, durable, last_synced_at, .. } = &mut state.inodes[inode];
        let limit =
            cached.len().min(durable.len()).min(if is_log { *last_synced_at } else { usize::MAX });
        if limit > 0 {
            let place = self.dice.within(0..limit);
            cached[place] ^= 0x04;
            durable[place] ^= 0x04;
        }
    }

    pub fn used_bytes(&self) -> usize {
        let state = self.state.lock();
        state.names.values().map(|inode| state.inodes[*inode].cached.len()).sum()
    }

    pub fn file_names(&self) -> Vec<String> {
        self.state.lock().names.keys().cloned().collect()
    }
}

#[derive(Clone)]
struct Mount {
    disk: SimDisk,
    life: u64,
}

impl Mount {
    /// Does `work` after up to `latency_ms`, or never if this process has been killed by then.
    async fn after<T>(&self, latency_ms: usize, work: impl FnOnce(&mut State) -> T) -> T {
        let latency = self.disk.dice.millis(0..latency_ms + 1);
        if !latency.is_zero() {
            tokio::time::sleep(latency).await;
        }
        if self.disk.state.lock().life != self.life {
            std::future::pending::<()>().await;
        }
        work(&mut self.disk.state.lock())
    }

    fn check_space(&self, state: &State) -> io::Result<()> {
        match self.disk.dice.chance(state.faults.failed_writes) {
            true => Err(io::ErrorKind::StorageFull.into()),
            false => Ok(()),
        }
    }

    fn file(&self, inode: usize) -> Arc<dyn DiskFile> {
        Arc::new(SimFile { mount: self.clone(), inode })
    }
}

fn in_folder<'a>(name: &'a str, folder: &str) -> Option<&'a str> {
    name.strip_prefix(folder)?.strip_prefix('/')
}

#[async_trait]
impl Disk for Mount {
    async fn open_folder(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        self.after(1, |state| {
            let size = |inode: &usize| state.inodes[*inode].cached.len() as u64;
            let entry = |(name, inode): (&String, _)| {
                Some((in_folder(name, folder)?.to_owned(), size(inode)))
            };
            Ok(state.names.iter().filter_map(entry).collect())
        })
        .await
    }

    async fn sync_folder(&self, folder: &str) -> io::Result<()> {
        self.after(3, |state| {
            self.check_space(state)?;
            state.durable_names.retain(|name, _| in_folder(name, folder).is_none());
            let current = state.names.iter().filter(|(name, _)| in_folder(name, folder).is_some());
            state.durable_names.extend(current.map(|(name, inode)| (name.clone(), *inode)));
            Ok(())
        })
        .await
    }

    async fn create(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.after(0, |state| {
            self.check_space(state)?;
            state.names.insert(name.into(), state.inodes.len());
            state.inodes.push(Inode::default());
            Ok(self.file(state.inodes.len() - 1))
        })
        .await
    }

    async fn open(&self, name: &str) -> io::Result<Arc<dyn DiskFile>> {
        self.after(0, |state| Ok(self.file(*state.names.get(name).ok_or(io::ErrorKind::NotFound)?)))
            .await
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.after(0, |state| {
            let inode = state.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
            state.names.insert(to.into(), inode);
            Ok(())
        })
        .await
    }

    async fn free_bytes(&self) -> io::Result<u64> {
        self.after(0, |state| Ok(if state.faults.is_nearly_full { 0 } else { 1 << 40 })).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.after(0, |state| {
            state.names.remove(name).map(drop).ok_or(io::ErrorKind::NotFound.into())
        })
        .await
    }
}

struct SimFile {
    mount: Mount,
    inode: usize,
}

impl SimFile {
    fn change(&self, state: &mut State, change: Change) {
        let inode = &mut state.inodes[self.inode];
        change.apply(&mut inode.cached);
        inode.unsynced.push_back(change);
    }
}

#[async_trait]
impl DiskFile for SimFile {
    async fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let dice = &self.mount.disk.dice;
        let read = |state: &mut State| {
            let content = &state.inodes[self.inode].cached;
            let range = offset as usize..offset as usize + length;
            let mut bytes = content.get(range).ok_or(io::ErrorKind::UnexpectedEof)?.to_vec();
            if length > 0 && dice.chance(state.faults.garbled_reads) {
                bytes[dice.within(0..length)] ^= 0x10;
            }
            Ok(bytes.into())
        };
        self.mount.after(0, read).await
    }

    async fn write(&self, offset: u64, mut bytes: Bytes) -> io::Result<()> {
        let write = |state: &mut State| {
            let space = self.mount.check_space(state);
            if space.is_err() {
                bytes.truncate(self.mount.disk.dice.within(0..bytes.len() + 1));
            }
            self.change(state, Change::Write(offset as usize, bytes));
            space
        };
        self.mount.after(1, write).await
    }

    async fn truncate(&self, length: u64) -> io::Result<()> {
        self.mount.after(0, |state| self.change(state, Change::Truncate(length as usize))).await;
        Ok(())
    }

    /// Covers the changes that were made before it began, and no later ones.
    async fn sync(&self) -> io::Result<()> {
        let made = |state: &mut State| {
            state.inodes[self.inode].synced + state.inodes[self.inode].unsynced.len()
        };
        let covered = self.mount.after(0, made).await;
        let sync = |state: &mut State| {
            self.mount.check_space(state)?;
            let inode = &mut state.inodes[self.inode];
            while inode.synced < covered
                && !self.mount.disk.ignores_syncs
                && let Some(change) = inode.unsynced.pop_front()
            {
                if let Change::Write(offset, _) = change {
                    inode.last_synced_at = offset;
                }
                change.apply(&mut inode.durable);
                inode.synced += 1;
            }
            Ok(())
        };
        self.mount.after(4, sync).await
    }
}
