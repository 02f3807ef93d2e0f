//! A segment is a run of groups, one for each fsync. The last may end in zeros. Numbers are little-endian.
//!
//! ```text
//! group  = "DLG1" | length of its records: u32 | check: [u8; 8] | record…
//! record = length of its payload: u32 | check: [u8; 16] | payload: an encoded `Record`
//! ```
//!
//! Checks are the front of a BLAKE3 hash. A group's covers its length and its own position, so a
//! group header is recognized only where it was written, and never inside a user's bytes.

use dunlin_gossip::codec;

use super::{Position, Record, Row};

const MAGIC: &[u8; 4] = b"DLG1";
const GROUP_HEADER_BYTES: usize = 16;

fn group_header(at: Position, length: u32) -> Vec<u8> {
    let check = blake3::hash(&[at.segment, at.offset, length].map(u32::to_le_bytes).concat());
    [&MAGIC[..], &length.to_le_bytes(), &check.as_bytes()[..8]].concat()
}

fn row(group: Position, within: usize, length: usize, record: &Record) -> Option<Row> {
    let at = Position { offset: group.offset + within as u32, ..group };
    Some(Row {
        at,
        length: length as u32,
        has_body: !record.body.is_empty(),
        note: record.note.clone()?,
    })
}

/// The bytes of a group that will lie `at`, and the row of each record that is no removal.
pub fn encode_group(at: Position, records: &[Record]) -> (Vec<u8>, Vec<Option<Row>>) {
    let mut bytes = vec![0; GROUP_HEADER_BYTES];
    let mut rows = Vec::new();
    for record in records {
        let (start, payload) = (bytes.len(), codec::encode(record));
        bytes.extend_from_slice(&(payload.len() as u32).to_le_bytes());
        bytes.extend_from_slice(&blake3::hash(&payload).as_bytes()[..16]);
        bytes.extend_from_slice(&payload);
        rows.push(row(at, start, bytes.len() - start, record));
    }
    let header = group_header(at, (bytes.len() - GROUP_HEADER_BYTES) as u32);
    bytes[..GROUP_HEADER_BYTES].copy_from_slice(&header);
    (bytes, rows)
}

/// The record at the front of `bytes`, and how many bytes it takes.
pub fn decode_record(bytes: &[u8]) -> Option<(Record, usize)> {
    let (length, rest) = bytes.split_first_chunk::<4>()?;
    let (check, rest) = rest.split_first_chunk::<16>()?;
    let (payload, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    let intact = blake3::hash(payload).as_bytes().starts_with(check);
    intact.then(|| Some((codec::decode(payload).ok()?, bytes.len() - rest.len())))?
}

/// The length of the group that begins at the front of `bytes`, if one was written there.
pub fn group_length(at: Position, bytes: &[u8]) -> Option<usize> {
    let length = u32::from_le_bytes(*bytes.strip_prefix(MAGIC)?.first_chunk()?);
    bytes.starts_with(&group_header(at, length)).then_some(GROUP_HEADER_BYTES + length as usize)
}

/// The records of the group at the front of `bytes` up to the first bad one, and if there is
/// none, the group's length.
pub fn decode_group(at: Position, bytes: &[u8]) -> (Vec<(Record, Option<Row>)>, Option<usize>) {
    let (mut records, mut start) = (Vec::new(), GROUP_HEADER_BYTES);
    let Some(group) = group_length(at, bytes).and_then(|length| bytes.get(..length)) else {
        return (records, None);
    };
    while let Some((record, length)) = decode_record(&group[start..]) {
        let row = row(at, start, length, &record);
        records.push((record, row));
        start += length;
    }
    (records, (start == group.len()).then_some(start))
}
