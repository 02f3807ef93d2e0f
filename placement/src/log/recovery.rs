//! Bringing the index level with the log, at a start and behind the writer.

use std::{collections::BTreeMap, io, sync::atomic::Ordering};

use bytes::Bytes;
use dunlin_gossip::{
    codec,
    seam::{Index, for_each_row},
};
use serde::{Deserialize, Serialize};

use super::{FOLDER, Fresh, PAGE_ROWS, Position, Record, Row, Shared, Space, format, segment_name};

/// In no [`Space`].
pub const CHECKPOINT_KEY: &[u8] = b"\0checkpoint";
pub const OLDEST_SEGMENT: &[u8] = b"oldest segment";

/// How far the index has followed the log, and what its rows add up to. It is written in the
/// same batch as they are, so an index that lost or garbled anything shows it.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub end: Position,
    pub live_bytes: u64,
    pub last_loss: Option<Position>,
    digest: u128,
}

fn row_digest(key: &[u8], row: &[u8]) -> u128 {
    let mut digest = [0; 16];
    digest.copy_from_slice(&blake3::hash(&[key, row].concat()).as_bytes()[..16]);
    u128::from_le_bytes(digest)
}

pub fn damaged(at: Position) -> io::Error {
    let place = format!("{} at byte {}", segment_name(at.segment), at.offset);
    io::Error::new(io::ErrorKind::InvalidData, format!("the node log is damaged: {place}"))
}

/// Indexes `rows`, which must be durable and reach up to `end`.
pub async fn advance(
    shared: &Shared,
    rows: impl IntoIterator<Item = (Bytes, Option<Row>)>,
    end: Position,
) -> io::Result<()> {
    let mut checkpoint = Checkpoint { end, ..*shared.checkpoint.lock() };
    let newest: BTreeMap<_, _> = rows.into_iter().collect();
    let apply = move |index: &dyn Index| {
        let mut changes = Vec::new();
        for (key, row) in newest {
            let (old, new) = (index.get(&key)?, row.as_ref().map(codec::encode));
            if old == new {
                continue;
            }
            for version in old.iter().chain(&new) {
                checkpoint.digest ^= row_digest(&key, version);
            }
            let old = old.map(|old| codec::decode::<Row>(&old)).transpose()?;
            let [old, row] = [old, row].map(|row| row.map_or(0, |row| u64::from(row.length)));
            checkpoint.live_bytes = (checkpoint.live_bytes + row).saturating_sub(old);
            changes.push((key, new));
        }
        changes.push((CHECKPOINT_KEY.into(), Some(codec::encode(&checkpoint))));
        index.apply(changes).map(|()| checkpoint)
    };
    *shared.checkpoint.lock() = shared.with_raw_index(apply).await?;
    Ok(())
}

/// The index's checkpoint, if its rows add up to it.
fn verified_checkpoint(index: &dyn Index) -> Option<Checkpoint> {
    let (mut checkpoint, mut digest) = (Checkpoint::default(), 0);
    let scanned = for_each_row(index, |key, row| match key == CHECKPOINT_KEY {
        true => checkpoint = codec::decode(row).unwrap_or_default(),
        false => digest ^= row_digest(key, row),
    });
    (scanned.is_ok() && digest == checkpoint.digest).then_some(checkpoint)
}

pub async fn recover(shared: &Shared) -> io::Result<()> {
    let files = shared.disk.open_folder(FOLDER).await?;
    let numbered =
        |(name, size): &(String, u64)| Some((name.parse().ok()?, (*size).try_into().ok()?));
    let mut sizes: BTreeMap<u32, u32> = files.iter().filter_map(numbered).collect();
    if sizes.is_empty() {
        // The index is all that is left, and must not answer for records that are gone.
        shared.with_raw_index(|index| index.clear()).await?;
        shared.disk.create(&segment_name(1)).await?;
        sizes.insert(1, 0);
    }
    shared.disk.sync_folder(FOLDER).await?;
    shared.sizes.lock().clone_from(&sizes);

    catch_up(shared, &sizes).await?;
    let end = shared.checkpoint.lock().end;
    shared.fresh.lock().end = end;
    shared.index_failed.store(false, Ordering::Release);
    Ok(())
}

async fn catch_up(shared: &Shared, sizes: &BTreeMap<u32, u32>) -> io::Result<()> {
    let checkpoint = shared.with_raw_index(|index| Ok(verified_checkpoint(index))).await?;
    let Some(checkpoint) = checkpoint.filter(|kept| kept.end != Position::default()) else {
        return rebuild(shared).await;
    };
    let Position { segment, offset } = checkpoint.end;
    *shared.checkpoint.lock() = checkpoint;
    match sizes.get(&segment) {
        Some(size) if *size >= offset && replay(shared, checkpoint.end).await.is_ok() => Ok(()),
        // The index is behind, or cannot be written.
        Some(size) if *size >= offset => rebuild(shared).await,
        None if sizes.keys().all(|kept| *kept > segment) => rebuild(shared).await,
        // The index follows fsyncs, so a log that ends before it has lost acknowledged records.
        _ => {
            rebuild(shared).await?;
            let end = shared.checkpoint.lock().end;
            note_loss(shared, end);
            Ok(())
        }
    }
}

fn note_loss(shared: &Shared, at: Position) {
    tracing::error!(error = %damaged(at), "records are lost");
    let last_loss = &mut shared.checkpoint.lock().last_loss;
    *last_loss = Some(at).max(*last_loss);
}

/// Leaves the index marked as failed: whether to believe it depends on what was lost.
pub async fn rebuild(shared: &Shared) -> io::Result<()> {
    let _alone = shared.indexing.lock().await;
    shared.index_failed.store(true, Ordering::Release);
    shared.with_raw_index(|index| index.clear()).await?;
    *shared.checkpoint.lock() = Checkpoint::default();
    let first = shared.sizes.lock().keys().next().copied().unwrap_or(1);
    let start = Position { segment: first, offset: 0 };
    replay(shared, start).await?;
    let end = shared.checkpoint.lock().end;
    if std::mem::replace(&mut *shared.fresh.lock(), Fresh::at(end)).end > end {
        note_loss(shared, end);
    }

    let oldest = shared.with_raw_index(|index| index.get(&Space::Node.key(OLDEST_SEGMENT))).await?;
    let oldest = oldest.map(|row| codec::decode::<Row>(&row)?.note::<u32>()).transpose()?;
    if first > oldest.unwrap_or(1) {
        note_loss(shared, start);
    }
    Ok(())
}

/// Indexes the log from `start`, and cuts off a torn tail.
async fn replay(shared: &Shared, start: Position) -> io::Result<()> {
    let sizes = shared.sizes.lock().clone();
    // An empty segment may be left from a roll that failed, with later groups in the one before.
    let last = sizes.iter().rev().find(|(_, size)| **size > 0).map_or(0, |(last, _)| *last);
    for segment in start.segment..=sizes.keys().last().copied().unwrap_or(0) {
        let from = if segment == start.segment { start } else { Position { segment, offset: 0 } };
        let Some(&size) = sizes.get(&segment) else {
            note_loss(shared, from);
            continue;
        };
        let file = shared.segment(segment).await?;
        let length = (size - from.offset) as usize;
        let decode = |bytes: Bytes| shared.env.offload(move || read_groups(from, &bytes));
        let mut found = decode(file.read(from.offset.into(), length).await?).await;
        if found.last_loss.is_some() || found.end.offset < size {
            found = decode(shared.read_for_sure(from, length).await?).await;
        }
        let Found { records, end, last_loss } = found;
        last_loss.into_iter().for_each(|at| note_loss(shared, at));
        if end.offset < size && segment < last {
            note_loss(shared, end);
        } else if end.offset < size {
            file.truncate(end.offset.into()).await?;
            shared.sizes.lock().insert(segment, end.offset);
        }
        // After a mere kill the tail may be in the page cache only. It is about to be believed.
        file.sync().await?;
        let mut rows: Vec<_> = records.into_iter().map(|(record, row)| (record.key, row)).collect();
        // Replaying from `from` again is harmless, so the checkpoint moves only with the last part.
        while rows.len() > PAGE_ROWS {
            advance(shared, rows.drain(..PAGE_ROWS).collect::<Vec<_>>(), from).await?;
        }
        advance(shared, rows, end).await?;
    }
    Ok(())
}

pub struct Found {
    pub records: Vec<(Record, Option<Row>)>,
    /// Where the last whole group ends.
    pub end: Position,
    pub last_loss: Option<Position>,
}

pub fn read_groups(start: Position, bytes: &[u8]) -> Found {
    let at = |within: usize| Position { offset: start.offset + within as u32, ..start };
    let (mut found, mut next) = (Found { records: Vec::new(), end: start, last_loss: None }, 0);
    loop {
        found.end = at(next);
        let (records, length) = format::decode_group(at(next), &bytes[next..]);
        // A group is written only after the one before is fsynced. So a bad last group is a torn
        // write that nobody was told of, and a bad group with a successor is damage.
        let begins_a_group =
            |within: &usize| format::group_length(at(*within), &bytes[*within..]).is_some();
        next = match length {
            Some(length) => next + length,
            None => match (next + 1..bytes.len()).find(begins_a_group) {
                Some(successor) => {
                    found.last_loss = Some(at(next));
                    successor
                }
                None => return found,
            },
        };
        found.records.extend(records);
    }
}

#[cfg(test)]
mod tests {
    use dunlin_gossip::seam::MemoryIndex;
    use proptest::prelude::*;

    use super::*;

    const START: Position = Position { segment: 1, offset: 0 };

    /// Three groups of two records, and where each group ends.
    fn segment() -> (Vec<u8>, Vec<usize>) {
        let (mut bytes, mut ends) = (Vec::new(), Vec::new());
        for group in 0..3_u8 {
            let records =
                [0, 1].map(|n| Record::new(Space::Extent, &[group, n]).body(vec![n; 40].into()));
            let at = Position { offset: bytes.len() as u32, ..START };
            bytes.extend(format::encode_group(at, &records).0);
            ends.push(bytes.len());
        }
        (bytes, ends)
    }

    proptest! {
        #[test]
        fn a_log_cut_anywhere_keeps_its_whole_groups(cut: prop::sample::Index) {
            let (bytes, ends) = segment();
            let cut = cut.index(bytes.len() + 1);
            let Found { records: rows, last_loss, .. } = read_groups(START, &bytes[..cut]);
            prop_assert_eq!(last_loss, None);
            prop_assert_eq!(rows.len(), 2 * ends.iter().filter(|end| **end <= cut).count());
        }

        #[test]
        fn a_bad_byte_is_a_torn_tail_in_the_last_group_and_damage_before_it(
            place: prop::sample::Index,
            flip in 1..=u8::MAX,
        ) {
            let (mut bytes, ends) = segment();
            let place = place.index(bytes.len());
            bytes[place] ^= flip;
            let Found { records, last_loss, .. } = read_groups(START, &bytes);
            prop_assert_eq!(last_loss.is_some(), place < ends[1]);
            prop_assert!((4..6).contains(&records.len()));
        }
    }

    #[test]
    fn an_index_that_lost_a_row_is_not_believed() {
        let index = MemoryIndex::default();
        let end = Position { segment: 1, offset: 99 };
        let checkpoint = Checkpoint {
            end,
            digest: row_digest(b"a", b"1") ^ row_digest(b"b", b"2"),
            ..Checkpoint::default()
        };
        let rows =
            [(CHECKPOINT_KEY, codec::encode(&checkpoint)), (b"a", "1".into()), (b"b", "2".into())];
        index.apply(rows.map(|(key, row)| (key.into(), Some(row))).into()).unwrap();
        assert_eq!(verified_checkpoint(&index).unwrap().end, end);

        index.apply(vec![("a".into(), None)]).unwrap();
        assert!(verified_checkpoint(&index).is_none());
    }
}
