//! The keys of a book's entries, which sort as bytes.

use bytes::Bytes;

use super::record::{Position, garbled};
use crate::Result;

/// The first bytes of the keys that many know of. A keeper and each operator have some of their own.
pub mod space {
    /// A table's rows, by id. An event with such an id is the entry's change too.
    pub const ROW: u8 = b'r';
    /// A table's records, by their last position.
    pub const RECORD: u8 = b'p';
    /// The id of an event that no entry follows.
    pub const PASSING: u8 = b'-';
    /// Which events of its inputs a fragment has shed.
    pub const SHED: u8 = b'o';
    /// After all keys.
    pub const END: &[u8] = &[0xff];
}

/// Of the entry that has the offset of the record whose last event is `last`.
pub fn record_key(last: Position) -> Vec<u8> {
    [&[space::RECORD][..], &last.0.to_be_bytes()].concat()
}

/// The smallest key that is greater than all that begin with `prefix`.
pub fn past(prefix: &[u8]) -> Bytes {
    dunlin_gossip::seam::KeyRange::with_prefix(prefix).end.unwrap_or(space::END.into())
}

/// Bytes that sort as the number does.
pub fn sortable(number: i64) -> [u8; 8] {
    (number ^ i64::MIN).to_be_bytes()
}

/// Of the first bytes, which [`sortable`] has made.
pub fn number_in(bytes: &[u8]) -> Result<i64> {
    Ok(i64::from_be_bytes(*bytes.first_chunk().ok_or_else(garbled)?) ^ i64::MIN)
}
