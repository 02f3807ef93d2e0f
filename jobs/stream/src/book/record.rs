//! The bytes of a book's file: records, end to end.
//!
//! ```text
//! record = length:u32 field(events) field(entries) header length(header):u32
//! header = encoded(Header) own
//! event  = marks:u8 field(id) field(old) field(new)
//! entry  = field(key) field(value)
//! field  = length:u32 bytes
//! ```
//!
//! Numbers are little-endian. An empty value or row stands for none. The header comes last, so that
//! the end of the file tells how the book stands.

use std::{collections::VecDeque, fmt};

use bytes::{Buf, BufMut, Bytes};
use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_placement::{Error as Cause, Files, Snapshot};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Result;

/// Well within what the codec decodes at once.
const MAX_TASK_BYTES: usize = 48 << 20;

/// An event's number in its book, from 1. A reader at a position has had the events up to it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position(pub u64);

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A position, and the offset of a record from which the next event is found.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cursor {
    pub position: Position,
    pub offset: u64,
}

/// How far a fragment has read one book.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bookmark {
    pub cursor: Cursor,
    /// It has not seen the rows that were written up to here.
    pub began: Position,
    /// Whether it has gone on without events that its book has yet to get.
    pub is_tentative: bool,
    /// The rows before the cursor that it has shed and not yet taken in, and where those begin.
    pub shed: u64,
    pub first_shed: Cursor,
}

impl Bookmark {
    pub fn lacks_events(&self) -> bool {
        self.is_tentative || self.shed > 0
    }

    /// It may still read the book from here on.
    pub fn needed_offset(&self) -> u64 {
        if self.shed > 0 { self.first_shed.offset } else { self.cursor.offset }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Standing {
    /// Nothing is missing, in this record or before it.
    #[default]
    Settled,
    /// A source has yet to be heard from.
    Awaiting,
    /// It has been waited for long enough.
    Tentative,
}

/// Rows that were left out because an expression failed on them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    pub rows: i64,
    pub last: String,
}

impl Faults {
    /// Of a row that has come, or been taken back.
    pub fn note(&mut self, is_added: bool, cause: impl fmt::Display) {
        const MAX_CHARS: usize = 500;
        self.rows += if is_added { 1 } else { -1 };
        if is_added {
            self.last = cause.to_string().chars().take(MAX_CHARS).collect();
        }
    }
}

/// How a book stands after a record.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// Of the last event so far.
    pub position: Position,
    /// In this record.
    pub events: u32,
    /// So far, and up to where its history begins.
    pub records: u64,
    pub forgotten_records: u64,
    pub time: Timestamp,
    /// When the oldest event was pushed that this record comes of.
    pub pushed: Timestamp,
    pub standing: Standing,
    /// Whether it has had all that its inputs held when it began.
    pub has_caught_up: bool,
    /// Whether it has events to write that wait for no input.
    pub is_busy: bool,
    /// That its table has now.
    pub rows: u64,
    /// Where a new reader begins. Every row that it has now was written after that.
    pub history: Cursor,
    pub inputs: Vec<Bookmark>,
    pub faults: Faults,
    /// Whatever else its owner must remember. It follows the rest as it is, since it may be more
    /// than the codec decodes at once.
    #[serde(skip)]
    pub own: Bytes,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Marks(pub u8);

impl Marks {
    pub const NONE: Self = Self(0);
    pub const TENTATIVE: Self = Self(1);
    /// A delete that retention has made.
    pub const EXPIRED: Self = Self(2);
    /// It changes nothing, and says that what its id has is stable now.
    pub const CONFIRMS: Self = Self(4);
    /// Of a confirmation: its id had a row before the tentative events.
    pub const WAS_THERE: Self = Self(8);
    /// Confirmations follow. In the place of an id it has the last position before the tentative events.
    pub const UNDO: Self = Self(16);

    pub fn has(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Event<'a> {
    pub marks: Marks,
    pub id: &'a [u8],
    pub old: &'a [u8],
    pub new: &'a [u8],
}

pub fn put_field(to: &mut impl BufMut, parts: &[&[u8]]) {
    to.put_u32_le(parts.iter().map(|it| it.len() as u32).sum());
    parts.iter().for_each(|it| to.put_slice(it));
}

pub fn take_field<'a>(from: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = from.try_get_u32_le().ok()?;
    from.split_off(..length as usize)
}

/// Extents verify themselves, so bytes that do not parse were written by another build.
pub fn garbled() -> dunlin_query::Error {
    Cause::Damaged("a stream's file is not in the format that this build reads".into()).into()
}

impl<'a> Event<'a> {
    pub fn write(&self, to: &mut impl BufMut) {
        to.put_u8(self.marks.0);
        [self.id, self.old, self.new].iter().for_each(|it| put_field(to, &[it]));
    }

    pub fn take(from: &mut &'a [u8]) -> Option<Self> {
        let marks = Marks(*from.split_off_first()?);
        Some(Self { marks, id: take_field(from)?, old: take_field(from)?, new: take_field(from)? })
    }

    pub fn all(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || Self::take(&mut bytes))
    }

    pub fn changes_its_row(&self) -> bool {
        !self.marks.has(Marks::CONFIRMS.and(Marks::UNDO))
    }
}

pub fn entries(mut bytes: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || Some((take_field(&mut bytes)?, take_field(&mut bytes)?)))
}

#[derive(Debug, Clone)]
pub struct Record {
    pub header: Header,
    pub events: Bytes,
    pub entries: Bytes,
    pub offset: u64,
    pub end: u64,
}

impl Record {
    pub fn encode(events: &[u8], entries: &[u8], header: &Header) -> Vec<u8> {
        let (front, own) = (codec::encode(header), &header.own);
        let header_bytes = front.len() + own.len();
        let length = events.len() + entries.len() + header_bytes + 3 * size_of::<u32>();
        let mut bytes = Vec::with_capacity(length + size_of::<u32>());
        bytes.put_u32_le(length as u32);
        [events, entries].iter().for_each(|it| put_field(&mut bytes, &[it]));
        bytes.put_slice(&front);
        bytes.put_slice(own);
        bytes.put_u32_le(header_bytes as u32);
        bytes
    }

    /// The whole records at the front of `bytes`, which begin at `offset`.
    pub fn decode_all(bytes: &Bytes, mut offset: u64) -> Result<Vec<Self>> {
        let (mut rest, mut records) = (&bytes[..], Vec::new());
        while let Some(mut body) = take_field(&mut rest) {
            let end = offset + (body.len() + size_of::<u32>()) as u64;
            let mut field =
                || take_field(&mut body).map(|it| bytes.slice_ref(it)).ok_or_else(garbled);
            let (events, entries) = (field()?, field()?);
            let (header, _) = body.split_last_chunk::<4>().ok_or_else(garbled)?;
            records.push(Self { header: Header::decode(header)?, events, entries, offset, end });
            offset = end;
        }
        Ok(records)
    }

    /// At least one, unless the file ends at `offset`, and about `bytes` of them.
    pub async fn read(
        files: &Files,
        file: &Snapshot,
        offset: u64,
        bytes: u64,
    ) -> Result<Vec<Self>> {
        let read = read_whole(files, file, offset..offset + bytes).await?;
        let mut records = Self::decode_all(&read, offset)?;
        // The record that it ends in is finished, or its front would be read twice.
        let next = records.last().map_or(offset, |it| it.end);
        let front = &read[(next - offset) as usize..];
        if let Some(length) = front.first_chunk().filter(|_| read.len() as u64 == bytes) {
            let end = next + u64::from(u32::from_le_bytes(*length)) + size_of::<u32>() as u64;
            let rest = read_whole(files, file, offset + bytes..end).await?;
            records.extend(Self::decode_all(&[front, &rest].concat().into(), next)?);
        }
        if records.is_empty() && !read.is_empty() { Err(garbled()) } else { Ok(records) }
    }

    /// The position before its first event.
    pub fn start(&self) -> Position {
        Position(self.header.position.0 - u64::from(self.header.events))
    }

    pub fn after(&self) -> Cursor {
        Cursor { position: self.header.position, offset: self.end }
    }

    /// Each with its position.
    pub fn events(&self) -> impl Iterator<Item = (Position, Event<'_>)> {
        (self.start().0 + 1..).map(Position).zip(Event::all(&self.events))
    }
}

async fn read_whole(files: &Files, file: &Snapshot, range: std::ops::Range<u64>) -> Result<Bytes> {
    let mut chunks: Vec<_> = files.read(file, range).try_collect().await?;
    Ok(if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() })
}

impl Header {
    fn decode(bytes: &[u8]) -> Result<Self> {
        let (header, own) = codec::decode_front::<Self>(bytes)?;
        Ok(Self { own: Bytes::copy_from_slice(own), ..header })
    }

    /// Puts `state` into `own`, and then each of the `tasks` by itself, so that any number can be read.
    pub fn set_agenda<S: Serialize, T: Serialize>(
        &mut self,
        state: &S,
        tasks: &VecDeque<T>,
    ) -> Result<()> {
        let mut own = codec::encode(state).to_vec();
        for task in tasks {
            let task = codec::encode(task);
            if task.len() > MAX_TASK_BYTES {
                return Err("its rows are too large: one of them takes over 48 MiB"
                    .to_owned()
                    .into());
            }
            own.extend_from_slice(&task);
        }
        self.own = own.into();
        Ok(())
    }

    /// What [`Header::set_agenda`] was given, or the default if it has yet to be called.
    pub fn agenda<S: Default + DeserializeOwned, T: DeserializeOwned>(
        &self,
    ) -> Result<(S, VecDeque<T>)> {
        let mut tasks = VecDeque::new();
        if self.own.is_empty() {
            return Ok((S::default(), tasks));
        }
        let (state, mut rest) = codec::decode_front::<S>(&self.own)?;
        while !rest.is_empty() {
            let (task, after) = codec::decode_front::<T>(rest)?;
            tasks.push_back(task);
            rest = after;
        }
        Ok((state, tasks))
    }

    /// What its owner has put into `own`, or the default if that has yet to write anything.
    pub fn decode_own<T: Default + DeserializeOwned>(&self) -> Result<T> {
        Ok(if self.own.is_empty() { T::default() } else { codec::decode(&self.own)? })
    }

    /// Of the last record, which is never trimmed.
    pub async fn last(files: &Files, file: Option<&Snapshot>) -> Result<Self> {
        let Some(file) = file.filter(|it| it.summary.size > 0) else { return Ok(Self::default()) };
        let (size, mut wanted) = (file.summary.size, 512);
        for _ in 0..2 {
            let tail =
                read_whole(files, file, size.saturating_sub(wanted).max(file.summary.start)..size)
                    .await?;
            let (rest, length) = tail.split_last_chunk().ok_or_else(garbled)?;
            let length = u32::from_le_bytes(*length) as usize;
            match rest.len().checked_sub(length) {
                Some(start) => return Self::decode(&rest[start..]),
                None => wanted = (length + size_of::<u32>()) as u64,
            }
        }
        Err(garbled())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_may_have_more_of_its_own_than_the_codec_decodes_at_once() {
        let header = Header { rows: 3, own: vec![7; 65 << 20].into(), ..Header::default() };
        let records = Record::decode_all(&Record::encode(&[], &[], &header).into(), 0).unwrap();
        assert!(records.len() == 1 && records[0].header == header);
    }

    #[test]
    fn an_agenda_of_any_length_is_read_back() {
        let mut header = Header::default();
        let tasks = VecDeque::from(vec![Bytes::from(vec![7_u8; 1 << 20]); 65]);
        header.set_agenda(&5_i64, &tasks).unwrap();
        assert!(header.agenda::<i64, Bytes>().unwrap() == (5, tasks));
    }
}
