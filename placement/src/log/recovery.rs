//! Bringing the index level with the log, at a start and after every group.

use std::{collections::BTreeMap, io, sync::atomic::Ordering};

use bytes::Bytes;
use dunlin_gossip::{
    codec,
    seam::{Index, for_each_row},
};
use serde::{Deserialize, Serialize};

use super::{FOLDER, Position, Row, Shared, format, segment_name};

/// In no [`super::Space`].
const CHECKPOINT_KEY: &[u8] = b"\0checkpoint";

/// How far the index has followed the log, and what its rows add up to. It is written in the
/// same batch as they are, so an index that lost or garbled anything shows it.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Checkpoint {
    pub end: Position,
    digest: u128,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { end: Position { segment: 1, offset: 0 }, digest: 0 }
    }
}

fn row_digest(key: &[u8], row: &[u8]) -> u128 {
    let mut digest = [0; 16];
    blake3::Hasher::new().update(key).update(row).finalize_xof().fill(&mut digest);
    u128::from_le_bytes(digest)
}

pub fn damaged(at: Position) -> io::Error {
    let place = format!("{} at byte {}", segment_name(at.segment), at.offset);
    io::Error::new(io::ErrorKind::InvalidData, format!("the node log is damaged: {place}"))
}

/// Indexes `rows`, which must be durable and reach up to `end`.
pub async fn advance(shared: &Shared, rows: Vec<(Bytes, Row)>, end: Position) -> io::Result<()> {
    let mut checkpoint = Checkpoint { end, ..*shared.checkpoint.lock() };
    let newest: BTreeMap<_, _> = rows.into_iter().collect();
    let apply = move |index: &dyn Index| {
        let mut changes = Vec::new();
        for (key, row) in newest {
            let row = codec::encode(&row);
            for version in index.get(&key)?.iter().chain([&row]) {
                checkpoint.digest ^= row_digest(&key, version);
            }
            changes.push((key, Some(row)));
        }
        changes.push((CHECKPOINT_KEY.into(), Some(codec::encode(&checkpoint))));
        index.apply(changes).map(|()| checkpoint)
    };
    let applied = shared.with_index(apply).await;
    *shared.checkpoint.lock() =
        applied.inspect_err(|_| shared.index_failed.store(true, Ordering::Release))?;
    Ok(())
}

/// The index's checkpoint if its rows add up to it. Otherwise the index is emptied.
fn verified_checkpoint(index: &dyn Index) -> io::Result<Checkpoint> {
    let (mut checkpoint, mut digest) = (Checkpoint::default(), 0);
    let scanned = for_each_row(index, |key, row| match key == CHECKPOINT_KEY {
        true => checkpoint = codec::decode(row).unwrap_or_default(),
        false => digest ^= row_digest(key, row),
    });
    if scanned.is_ok() && digest == checkpoint.digest {
        return Ok(checkpoint);
    }
    tracing::warn!("the index does not add up, and is being rebuilt from the log");
    index.clear().map(|()| Checkpoint::default())
}

pub async fn recover(shared: &Shared) -> io::Result<()> {
    let checkpoint = shared.with_index(verified_checkpoint).await?;
    *shared.checkpoint.lock() = checkpoint;

    let files = shared.disk.open_folder(FOLDER).await?;
    let mut sizes = Vec::new();
    for (segment, size) in files.iter().filter_map(|(name, size)| Some((name.parse().ok()?, *size)))
    {
        let expected = Position { segment: sizes.len() as u32 + 1, offset: 0 };
        sizes.push(
            u32::try_from(size)
                .ok()
                .filter(|_| expected.segment == segment)
                .ok_or(damaged(expected))?,
        );
    }
    if sizes.is_empty() {
        shared.disk.create(&segment_name(1)).await?;
        sizes.push(0);
    }
    // The index follows fsyncs, so a log that ends before it has lost acknowledged records.
    let indexed_size = sizes.get(checkpoint.end.segment as usize - 1);
    if indexed_size.is_none_or(|size| *size < checkpoint.end.offset) {
        return Err(damaged(checkpoint.end));
    }

    shared.disk.sync_folder(FOLDER).await?;
    let last = sizes.len() as u32;
    for segment in checkpoint.end.segment..=last {
        let offset = if segment == checkpoint.end.segment { checkpoint.end.offset } else { 0 };
        let size = &mut sizes[segment as usize - 1];
        *size = replay(shared, Position { segment, offset }, *size, segment == last).await?;
    }
    shared.bytes.store(sizes.into_iter().map(u64::from).sum(), Ordering::Relaxed);
    Ok(())
}

/// Indexes a segment from `start`, cuts off a torn tail, and returns the size that is left.
async fn replay(shared: &Shared, start: Position, size: u32, is_last: bool) -> io::Result<u32> {
    let file = shared.segment(start.segment).await?;
    let bytes = file.read(start.offset.into(), (size - start.offset) as usize).await?;
    let (rows, end) = shared.env.offload(move || whole_groups(start, &bytes)).await?;
    if end.offset < size {
        if !is_last {
            return Err(damaged(end));
        }
        file.truncate(end.offset.into()).await?;
    }
    // After a mere kill the tail may be in the page cache only. It is about to be believed.
    file.sync().await?;
    advance(shared, rows, end).await?;
    Ok(end.offset)
}

fn whole_groups(start: Position, bytes: &[u8]) -> io::Result<(Vec<(Bytes, Row)>, Position)> {
    let at = |within: usize| Position { offset: start.offset + within as u32, ..start };
    let (mut rows, mut whole) = (Vec::new(), 0);
    while let Some((records, length)) = format::decode_group(at(whole), &bytes[whole..]) {
        rows.extend(records.into_iter().map(|(record, row)| (record.key, row)));
        whole += length;
    }
    // A group is written only after the one before is fsynced. So a bad last group is a torn
    // write that nobody was told of, and a bad group with a successor is damage.
    let mut later = whole + 1..bytes.len();
    if later.any(|within| format::group_length(at(within), &bytes[within..]).is_some()) {
        return Err(damaged(at(whole)));
    }
    Ok((rows, at(whole)))
}

#[cfg(test)]
mod tests {
    use dunlin_gossip::seam::MemoryIndex;
    use proptest::prelude::*;

    use super::*;
    use crate::log::{Record, Space};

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
            let (rows, _) = whole_groups(START, &bytes[..cut]).unwrap();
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
            let kept = whole_groups(START, &bytes).ok().map(|(rows, _)| rows.len());
            prop_assert_eq!(kept, (place >= ends[1]).then_some(4));
        }
    }

    #[test]
    fn an_index_that_lost_a_row_is_emptied() {
        let index = MemoryIndex::default();
        let end = Position { segment: 1, offset: 99 };
        let checkpoint =
            Checkpoint { end, digest: row_digest(b"a", b"1") ^ row_digest(b"b", b"2") };
        let rows =
            [(CHECKPOINT_KEY, codec::encode(&checkpoint)), (b"a", "1".into()), (b"b", "2".into())];
        index.apply(rows.map(|(key, row)| (key.into(), Some(row))).into()).unwrap();
        assert_eq!(verified_checkpoint(&index).unwrap().end, end);

        index.apply(vec![("a".into(), None)]).unwrap();
        assert_eq!(verified_checkpoint(&index).unwrap().end, START);
        assert_eq!(index.get(b"b").unwrap(), None);
    }
}
