//! Giving back the log's space, and finding rot in it.
//!
//! Only the oldest segment is ever removed. Its removals can go with it, since whatever they
//! removed was older still.

use std::io;

use bytes::Bytes;
use dunlin_gossip::{codec, seam::for_each_row};

use super::{
    FOLDER, Log, PAGE_ROWS, Position, Record, Row, Space, Task,
    recovery::{self, OLDEST_SEGMENT},
    segment_name,
};

/// Cleaning copies live records, so a busy log waits until that wins as much as it costs.
const BUSY_GARBAGE_BYTES: u64 = 32 << 20;
const QUIET_GARBAGE_BYTES: u64 = 32 << 10;
const QUIET_LIVE_PER_GARBAGE: u64 = 10;
const MOVED_BYTES_AT_ONCE: usize = 512 << 10;

impl Log {
    pub fn segments(&self) -> Vec<u32> {
        self.shared.sizes.lock().keys().copied().collect()
    }

    pub fn is_worth_cleaning(&self, is_quiet: bool) -> bool {
        let fresh = self.shared.fresh.lock().bytes();
        let live = fresh + self.shared.checkpoint.lock().live_bytes;
        let tolerated = match is_quiet {
            true => QUIET_GARBAGE_BYTES + live / QUIET_LIVE_PER_GARBAGE,
            false => BUSY_GARBAGE_BYTES + live,
        };
        self.bytes() > live + tolerated
    }

    /// `is_quiet` if nothing has been written for a while.
    pub async fn tidy(&self, is_quiet: bool) -> io::Result<()> {
        if is_quiet {
            self.ask_writer(Task::Cap).await?;
        }
        self.shared.with_index(move |index| index.tidy(is_quiet)).await
    }

    /// The segment's records, and whether they are all that it was given.
    async fn records_of(&self, segment: u32) -> io::Result<(Vec<(Record, Row)>, bool)> {
        let size = self.shared.sizes.lock().get(&segment).copied().unwrap_or(0);
        let read = async { self.shared.segment(segment).await?.read(0, size as usize).await };
        let Ok(bytes) = read.await else { return Ok((Vec::new(), false)) };
        let start = Position { segment, offset: 0 };
        let found = self.shared.env.offload(move || recovery::read_groups(start, &bytes)).await;
        let is_whole = found.last_loss.is_none() && found.end.offset == size;
        let kept = found.records.into_iter().filter_map(|(record, row)| Some((record, row?)));
        Ok((kept.collect(), is_whole))
    }

    pub async fn is_sound(&self, segment: u32) -> io::Result<bool> {
        Ok(self.records_of(segment).await?.1)
    }

    /// Removes the oldest segment, and returns the keys whose bodies had rotted. Their notes are
    /// kept, so a node never forgets what it has promised.
    pub async fn clean_oldest(&self) -> io::Result<Vec<Bytes>> {
        let Some(&oldest) = self.segments().first() else { return Ok(Vec::new()) };
        if oldest == self.end().segment {
            self.ask_writer(Task::Roll).await?;
        }
        let (mut live, mut lost) = (Vec::new(), Vec::new());
        let follows_a_loss = self.last_loss().is_some_and(|at| at.segment + 1 == oldest);
        match self.records_of(oldest).await? {
            (records, true) if !follows_a_loss => {
                for some in records.chunks(PAGE_ROWS) {
                    let rows = self.shared.rows(some.iter().map(|(r, _)| r.key.clone()).collect());
                    let is_live = |((record, row), newest): (&(Record, Row), Option<Row>)| {
                        (newest?.at == row.at).then(|| (record.clone(), row.at))
                    };
                    live.extend(some.iter().zip(rows.await?).filter_map(is_live));
                }
            }
            _ => {
                crate::rare::SEGMENT_SALVAGED.note();
                for (key, row) in self.rows_through(oldest).await? {
                    let record = self.shared.salvage(&row).await?.unwrap_or_else(|| {
                        lost.extend(row.has_body.then(|| key.clone()));
                        Record { key, note: Some(row.note.clone()), body: Bytes::new() }
                    });
                    live.push((record, row.at));
                }
            }
        }
        while !live.is_empty() {
            let mut bytes = 0;
            let fits = |(record, _): &&(Record, Position)| {
                bytes += record.body.len();
                bytes <= MOVED_BYTES_AT_ONCE
            };
            let count = live.iter().take(PAGE_ROWS).take_while(fits).count().max(1);
            self.ask_writer(Task::Move(live.drain(..count).collect())).await?;
        }

        // Recorded, so that a segment that goes missing is told from one that was cleaned.
        self.put([Record::new(Space::Node, OLDEST_SEGMENT).note(&(oldest + 1))]).await?;
        self.ask_writer(Task::Cap).await?;
        // The last removal must be durable first, or a power cut could leave a gap.
        self.shared.disk.sync_folder(FOLDER).await?;
        match self.shared.disk.remove(&segment_name(oldest)).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => self.shared.sizes.lock().remove(&oldest),
        };
        self.shared.open_segments.lock().remove(&oldest);
        Ok(lost)
    }

    /// Searches the whole index, since a damaged segment cannot say what it held. A row lies in an
    /// earlier one, which is gone, if the record that moved it was lost before the index had it.
    async fn rows_through(&self, segment: u32) -> io::Result<Vec<(Bytes, Row)>> {
        let search = move |index: &dyn dunlin_gossip::seam::Index| {
            let mut found = Vec::new();
            for_each_row(index, |key, row| {
                let row = (key != recovery::CHECKPOINT_KEY).then(|| codec::decode::<Row>(row).ok());
                let row = row.flatten().filter(|row| row.at.segment <= segment);
                found.extend(row.map(|row| (key.clone(), row)));
            })?;
            Ok(found)
        };
        self.shared.index_the_fresh().await?;
        self.shared.with_index(search).await
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::File,
        os::unix::fs::FileExt,
        path::Path,
        sync::{Arc, atomic::Ordering},
    };

    use dunlin_gossip::{
        Env, Supervisor,
        seam::{FolderDisk, Index, KeyRange, MemoryIndex},
    };

    use super::*;

    async fn open(folder: &Path, rows: Vec<(Bytes, Bytes)>) -> Log {
        let (env, index) = (Env::system(), Arc::new(MemoryIndex::default()));
        index.apply(rows.into_iter().map(|(key, row)| (key, Some(row))).collect()).unwrap();
        let supervisor = Supervisor::start(env.clone()).await.unwrap();
        let disk = Arc::new(FolderDisk::new(env.clone(), folder.into()));
        Log::open(env, &supervisor, disk, index).await.unwrap()
    }

    #[tokio::test]
    async fn a_loss_that_a_rebuild_finds_in_the_last_group_is_known_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let log = open(folder.path(), Vec::new()).await;
        let at = log.end();
        log.put([Record::new(Space::Promised, b"key").note(&7)]).await.unwrap();
        let segment = File::options().write(true).open(folder.path().join(segment_name(1)));
        segment.unwrap().write_all_at(b"rot", at.offset.into()).unwrap();
        log.shared.index_failed.store(true, Ordering::Release);
        assert!(!log.mend_index(at).await.unwrap());

        assert_eq!(open(folder.path(), Vec::new()).await.last_loss(), Some(at));
    }

    #[tokio::test]
    async fn a_row_that_only_the_index_has_is_in_the_log_again_before_the_loss_is_forgotten() {
        for is_segment_gone in [false, true] {
            let folder = tempfile::tempdir().unwrap();
            let log = open(folder.path(), Vec::new()).await;
            log.put([Record::new(Space::Owned, b"key").note(&7)]).await.unwrap();
            log.ask_writer(Task::Roll).await.unwrap();
            log.shared.index_the_fresh().await.unwrap();
            let before_the_move = log.shared.index.scan(&KeyRange::default(), usize::MAX).unwrap();
            if is_segment_gone {
                log.ask_writer(Task::Roll).await.unwrap();
            }
            log.clean_oldest().await.unwrap();
            let moved = log.find(Space::Owned, b"key").await.unwrap().unwrap().at;
            log.ask_writer(Task::Roll).await.unwrap();
            let segment = folder.path().join(segment_name(moved.segment));
            if is_segment_gone {
                std::fs::remove_file(segment).unwrap();
            } else {
                let segment = File::options().write(true).open(segment).unwrap();
                segment.write_all_at(b"rot", moved.offset.into()).unwrap();
            }

            let log = open(folder.path(), before_the_move).await;
            let loss = log.last_loss().unwrap();
            while log.segments()[0] <= loss.segment + u32::from(is_segment_gone) {
                log.clean_oldest().await.unwrap();
            }
            let log = open(folder.path(), Vec::new()).await;
            let row = log.find(Space::Owned, b"key").await.unwrap();
            assert_eq!((log.last_loss(), row.map(|row| row.note().unwrap())), (None, Some(7)));
        }
    }
}
