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
        match self.records_of(oldest).await? {
            (records, true) => {
                for some in records.chunks(PAGE_ROWS) {
                    let rows = self.shared.rows(some.iter().map(|(r, _)| r.key.clone()).collect());
                    let is_live = |((record, row), newest): (&(Record, Row), Option<Row>)| {
                        (newest?.at == row.at).then(|| (record.clone(), row.at))
                    };
                    live.extend(some.iter().zip(rows.await?).filter_map(is_live));
                }
            }
            (_, false) => {
                crate::rare::SEGMENT_SALVAGED.note();
                for (key, row) in self.rows_in(oldest).await? {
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

    /// Searches the whole index, since a damaged segment cannot say what it held.
    async fn rows_in(&self, segment: u32) -> io::Result<Vec<(Bytes, Row)>> {
        let search = move |index: &dyn dunlin_gossip::seam::Index| {
            let mut found = Vec::new();
            for_each_row(index, |key, row| {
                let row = (key != recovery::CHECKPOINT_KEY).then(|| codec::decode::<Row>(row).ok());
                let row = row.flatten().filter(|row| row.at.segment == segment);
                found.extend(row.map(|row| (key.clone(), row)));
            })?;
            Ok(found)
        };
        self.shared.index_the_fresh().await?;
        self.shared.with_index(search).await
    }
}
