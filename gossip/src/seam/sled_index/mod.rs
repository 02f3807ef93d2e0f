//! The real index: sled for the newest rows, over a few sorted runs for the rest.
//!
//! sled takes every change. It is slow to open and to scan at millions of rows, so whenever it has
//! gathered some thousands they are pressed into a run, and it starts empty. Runs of like size are
//! merged behind. In both, an empty value hides the rows beneath it.
//!
//! Each sled has a generation, which is its folder's name. A run is named `FIRST-LAST` for the
//! generations in it, so what a crash leaves behind is known to be superseded.

mod filter;
mod recent;
mod run;
#[cfg(test)]
mod tests;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use self::{
    filter::Filter,
    recent::{Recent, SEGMENT_BYTES},
    run::{Row, Rows, Run, merged},
};
use super::{Index, IndexChange, KeyRange};

/// Pressing makes the writer wait, for a time in proportion to this.
const PRESS_AFTER_CHANGES: usize = if cfg!(test) { 64 } else { 1 << 15 };
/// Beyond this many runs, the writer waits for a merge too.
const MAX_RUNS: usize = 24;
/// sled's file only grows. A quiet one is pressed once it is this large.
const TIDY_FROM_BYTES: u64 = 512 << 10;

#[derive(Clone)]
struct Layer {
    generations: (u64, u64),
    run: Arc<Run>,
}

struct Layers {
    recent: Recent,
    /// It spares most lookups of absent keys from sled.
    recent_keys: Mutex<Filter>,
    generation: u64,
    /// Newest first.
    runs: Vec<Layer>,
}

/// One table, in a folder of its own.
pub struct SledIndex {
    folder: PathBuf,
    layers: RwLock<Layers>,
    /// The changes since the last pressing. It is held to write.
    changes: Mutex<usize>,
    merging: Mutex<()>,
}

fn no_keys() -> Mutex<Filter> {
    Filter::for_keys(PRESS_AFTER_CHANGES).into()
}

impl Layers {
    fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let paths =
            fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        let generations = |path: &PathBuf| {
            let (first, last) = path.file_name()?.to_str()?.split_once('-')?;
            Some((first.parse::<u64>().ok()?, last.parse::<u64>().ok()?))
        };
        let mut named: Vec<_> =
            paths.iter().filter_map(|path| Some((generations(path)?, path))).collect();
        named.sort_by_key(|((first, last), _)| (*first, std::cmp::Reverse(*last)));
        let (mut runs, mut generation) = (Vec::new(), 0);
        for (generations, path) in named {
            if generations.0 == generation {
                runs.insert(0, Layer { generations, run: Run::open(path.clone())?.into() });
                generation = generations.1 + 1;
            }
        }
        let recent = folder.join(generation.to_string());
        for path in paths
            .iter()
            .filter(|path| **path != recent && runs.iter().all(|l| l.run.path != **path))
        {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        let (recent, recent_keys) = (Recent::open(&recent)?, no_keys());
        for (key, _) in recent.scan(&KeyRange::default(), usize::MAX)? {
            recent_keys.lock().insert(&blake3::hash(&key));
        }
        Ok(Self { recent, recent_keys, generation, runs })
    }

    fn afresh(folder: &Path) -> Self {
        fs::remove_dir_all(folder).ok();
        Self {
            recent: Recent::afresh(&folder.join("0")),
            recent_keys: no_keys(),
            generation: 0,
            runs: Vec::new(),
        }
    }

    /// sled is read a page at a time, since its hidden rows do not count towards any limit.
    fn recent_rows(&self, mut rest: KeyRange, page_rows: usize) -> Rows<'_> {
        let mut page = Vec::new().into_iter();
        let mut read = move || {
            if page.len() == 0 {
                page = self.recent.scan(&rest, page_rows)?.into_iter();
                page.as_slice()
                    .last()
                    .into_iter()
                    .for_each(|(last, _)| rest.start = KeyRange::successor(last));
            }
            Ok(page.next())
        };
        Box::new(std::iter::from_fn(move || read().transpose()))
    }
}

fn is_shown(row: &io::Result<Row>) -> bool {
    !row.as_ref().is_ok_and(|(_, value)| value.is_empty())
}

impl SledIndex {
    /// The caller must hold the node's folder exclusively.
    pub fn open(folder: PathBuf) -> Self {
        let layers = Layers::open(&folder).unwrap_or_else(|error| {
            tracing::warn!(%error, "the index cannot be read, and will be rebuilt");
            Layers::afresh(&folder)
        });
        let changes = layers
            .recent
            .scan(&KeyRange::default(), PRESS_AFTER_CHANGES)
            .map_or(0, |rows| rows.len());
        Self {
            folder,
            layers: RwLock::new(layers),
            changes: Mutex::new(changes),
            merging: Mutex::default(),
        }
    }

    fn write_run(&self, generations: (u64, u64), rows: Rows, expected: usize) -> io::Result<Layer> {
        let path = self.folder.join(format!("{}-{}", generations.0, generations.1));
        Ok(Layer { generations, run: Run::write(path, rows, expected)?.into() })
    }

    /// The caller holds `changes`. If the disk is full, the rows move to memory.
    fn press(&self) -> io::Result<()> {
        let (rows, generation) = {
            let layers = self.layers.read();
            (layers.recent.scan(&KeyRange::default(), usize::MAX)?, layers.generation)
        };
        let all = Box::new(rows.iter().cloned().map(Ok));
        let pressed = if let Ok(layer) = self.write_run((generation, generation), all, rows.len()) {
            let fresh = Recent::afresh(&self.folder.join((generation + 1).to_string()));
            let mut layers = self.layers.write();
            layers.runs.insert(0, layer);
            (layers.generation, layers.recent_keys) = (generation + 1, no_keys());
            std::mem::replace(&mut layers.recent, fresh)
        } else {
            let held = Recent::Memory(Default::default());
            held.apply(rows.into_iter().map(|(key, value)| (key, Some(value))).collect())?;
            std::mem::replace(&mut self.layers.write().recent, held)
        };
        drop(pressed);
        fs::remove_dir_all(self.folder.join(generation.to_string())).ok();
        Ok(())
    }

    /// Merges the newest runs, for as far as each is at most twice the size of all before it.
    fn merge(&self) -> io::Result<()> {
        let _merging = self.merging.lock();
        let (mut runs, mut rows) = (self.layers.read().runs.clone(), 0);
        let is_worth_it = |layer: &&Layer| {
            let is_small = rows == 0 || layer.run.rows() <= 2 * rows;
            rows += if is_small { layer.run.rows() } else { 0 };
            is_small
        };
        runs.truncate(runs.iter().take_while(is_worth_it).count());
        let [newest, .., oldest] = &runs[..] else { return Ok(()) };
        let generations = (oldest.generations.0, newest.generations.1);
        let all = merged(runs.iter().map(|layer| layer.run.from(Bytes::new())));
        let kept = all.filter(|row| generations.0 > 0 || is_shown(row));
        let layer = match self.write_run(generations, Box::new(kept), rows) {
            Err(error) if error.kind() == io::ErrorKind::StorageFull => return Ok(()),
            layer => layer?,
        };
        let present = &mut self.layers.write().runs;
        let from = present.partition_point(|newer| newer.generations.0 > generations.1);
        for superseded in present.splice(from..from + runs.len(), [layer]) {
            fs::remove_file(&superseded.run.path).ok();
        }
        Ok(())
    }
}

impl Index for SledIndex {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let (layers, hash) = (self.layers.read(), blake3::hash(key));
        let may_be_recent = layers.recent_keys.lock().may_hold(&hash);
        let mut found = if may_be_recent { layers.recent.get(key)? } else { None };
        let mut likely = layers.runs.iter().filter(|layer| layer.run.may_hold(&hash));
        while found.is_none()
            && let Some(Layer { run, .. }) = likely.next()
        {
            let next = run.from(Bytes::copy_from_slice(key)).next().transpose()?;
            // A copy, so that whoever keeps it does not keep its whole block.
            found = next.filter(|row| row.0 == key).map(|row| Bytes::copy_from_slice(&row.1));
        }
        Ok(found.filter(|value| !value.is_empty()))
    }

    fn may_hold(&self, key: &[u8]) -> bool {
        let hash = blake3::hash(key);
        self.layers.try_read().is_none_or(|layers| {
            layers.recent_keys.lock().may_hold(&hash)
                || layers.runs.iter().any(|layer| layer.run.may_hold(&hash))
        })
    }

    fn scan(&self, range: &KeyRange, limit: usize) -> io::Result<Vec<(Bytes, Bytes)>> {
        let layers = self.layers.read();
        let runs = layers.runs.iter().map(|layer| layer.run.from(range.start.clone()));
        let is_past = |(key, _): &Row| range.end.as_ref().is_some_and(|end| key >= end);
        merged([layers.recent_rows(range.clone(), limit.clamp(1, 64))].into_iter().chain(runs))
            .take_while(|row| !row.as_ref().is_ok_and(is_past))
            .filter(is_shown)
            .take(limit)
            .collect()
    }

    fn apply(&self, mut changes: Vec<IndexChange>) -> io::Result<()> {
        let (mut count, layers) = (self.changes.lock(), self.layers.read());
        for (key, value) in &mut changes {
            let hash = blake3::hash(key);
            if value.is_none() && layers.runs.iter().any(|layer| layer.run.may_hold(&hash)) {
                *value = Some(Bytes::new());
            }
            value.iter().for_each(|_| layers.recent_keys.lock().insert(&hash));
        }
        *count += changes.len();
        layers.recent.apply(changes)?;
        let has_too_many_runs = layers.runs.len() >= MAX_RUNS;
        // sled shortens its file when it has freed segments, and can then deadlock every sled of
        // the process: it waits for its thread pool, under a lock that the pool waits for.
        let has_filled_a_segment = layers.recent.bytes_on_disk()? >= SEGMENT_BYTES as u64;
        drop(layers);
        if *count >= PRESS_AFTER_CHANGES || has_filled_a_segment {
            *count = 0;
            self.press()?;
            return if has_too_many_runs { self.merge() } else { Ok(()) };
        }
        Ok(())
    }

    fn clear(&self) -> io::Result<()> {
        let (mut count, _merging, mut layers) =
            (self.changes.lock(), self.merging.lock(), self.layers.write());
        // The old database must be closed before its folder is removed.
        layers.recent = Recent::Memory(Default::default());
        (*layers, *count) = (Layers::afresh(&self.folder), 0);
        Ok(())
    }

    fn tidy(&self, is_quiet: bool) -> io::Result<()> {
        let mut count = self.changes.lock();
        if is_quiet && *count > 0 && self.layers.read().recent.bytes_on_disk()? > TIDY_FROM_BYTES {
            *count = 0;
            self.press()?;
        }
        drop(count);
        self.merge()
    }
}
