//! The rows of one input that a fragment has shed.
//!
//! They stay in that input's book. The fragment's own has a bit for each, by the position of the event
//! that wrote it. A row that is replaced or deleted meanwhile was never taken in, so it is not taken
//! back, and only loses its bit. Whatever has a bit is thus a row that still stands, and can be taken in
//! at any time, like an event that comes late.

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{Error as Cause, FilePath};
use dunlin_query::stream::Edition;
use serde::{Deserialize, Serialize};

use super::input::Slice;
use crate::{
    Result,
    book::{Book, Bookmark, Cursor, Position, READ_BYTES, Record, garbled, past, space},
};

const WORDS: usize = 16;
const POSITIONS_A_BLOCK: u64 = WORDS as u64 * 64;

#[derive(Default, Serialize, Deserialize)]
struct Block {
    /// Of a record at or before its first row.
    offset: u64,
    bits: [u64; WORDS],
}

pub struct Debt {
    input: FilePath,
    /// Of its keys, which end with a block's number.
    prefix: Vec<u8>,
    /// Until [`Debt::store`], with whether each has changed.
    blocks: BTreeMap<u64, (Block, bool)>,
    /// That have been read again.
    records: VecDeque<Record>,
}

fn edition_prefix(edition: Edition) -> Vec<u8> {
    [&[space::SHED][..], &edition.0.to_be_bytes()].concat()
}

/// A sink's book outlasts its plans.
pub async fn cancel_before(edition: Edition, book: &mut Book) -> Result<()> {
    for (key, _) in book.page(&[space::SHED], &edition_prefix(edition), 1 << 16).await? {
        book.delete(&key);
    }
    Ok(())
}

impl Block {
    /// Returns whether it has changed.
    fn set(&mut self, position: Position, is_shed: bool) -> bool {
        let (word, bit) = (&mut self.bits[position.0 as usize / 64 % WORDS], position.0 % 64);
        let changes = (*word >> bit & 1 == 1) != is_shed;
        *word ^= u64::from(changes) << bit;
        changes
    }

    fn first(&self) -> Option<u64> {
        let (number, word) = (0..).zip(self.bits).find(|(_, word)| *word != 0)?;
        Some(64 * number + u64::from(word.trailing_zeros()))
    }
}

impl Debt {
    /// Of the input with that number.
    pub fn new(input: FilePath, edition: Edition, number: usize) -> Self {
        let prefix = [&edition_prefix(edition)[..], &(number as u32).to_be_bytes()].concat();
        Self { input, prefix, blocks: BTreeMap::new(), records: VecDeque::new() }
    }

    fn key(prefix: &[u8], block: u64) -> Vec<u8> {
        [prefix, &block.to_be_bytes()].concat()
    }

    async fn block(&mut self, book: &Book, position: Position) -> Result<&mut (Block, bool)> {
        Ok(match self.blocks.entry(position.0 / POSITIONS_A_BLOCK) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let stored = book.get(&Self::key(&self.prefix, *place.key())).await?;
                let block = stored.map(|it| codec::decode(&it)).transpose()?;
                place.insert((block.unwrap_or_default(), false))
            }
        })
    }

    /// `row` is later than all that it has.
    pub async fn incur(&mut self, book: &Book, mark: &mut Bookmark, row: Cursor) -> Result<()> {
        let (block, has_changed) = self.block(book, row.position).await?;
        if block.first().is_none() {
            block.offset = row.offset;
        }
        if mark.shed == 0 {
            mark.first_shed = row;
        }
        *has_changed |= block.set(row.position, true);
        mark.shed += 1;
        Ok(())
    }

    /// Returns whether the row that was `born` there had been shed.
    pub async fn forgive(
        &mut self,
        book: &Book,
        mark: &mut Bookmark,
        born: Position,
    ) -> Result<bool> {
        if mark.shed == 0 || born < mark.first_shed.position {
            return Ok(false);
        }
        let (block, has_changed) = self.block(book, born).await?;
        let was_shed = block.set(born, false);
        (*has_changed, mark.shed) = (*has_changed || was_shed, mark.shed - u64::from(was_shed));
        Ok(was_shed)
    }

    pub fn store(&mut self, book: &mut Book) {
        for (number, (block, has_changed)) in std::mem::take(&mut self.blocks) {
            let value = block.first().map_or(Bytes::new(), |_| codec::encode(&block));
            if has_changed {
                book.put(&Self::key(&self.prefix, number), &value);
            }
        }
    }

    /// The record that has `row`, whose offset is that of one at or before it.
    async fn record_of(&mut self, book: &Book, mut row: Cursor) -> Result<Record> {
        let files = book.store().files();
        loop {
            match self.records.front() {
                Some(record) if record.header.position >= row.position => return Ok(record.clone()),
                Some(record) => {
                    row.offset = row.offset.max(record.end);
                    self.records.pop_front();
                }
                None => {
                    let file = files.snapshot(&self.input).await?.ok_or(Cause::NotFound)?;
                    self.records = Record::read(files, &file, row.offset, READ_BYTES).await?.into();
                    self.records.front().ok_or_else(garbled)?;
                }
            }
        }
    }

    /// Up to `most` of the oldest, as inserts. There are some.
    pub async fn repay(
        &mut self,
        book: &mut Book,
        mark: &mut Bookmark,
        most: usize,
    ) -> Result<Slice> {
        let from = Self::key(&self.prefix, mark.first_shed.position.0 / POSITIONS_A_BLOCK);
        let (key, value) =
            book.page(&from, &past(&self.prefix), 1).await?.pop().ok_or_else(garbled)?;
        let number = u64::from_be_bytes(*key.last_chunk().ok_or_else(garbled)?);
        let (mut block, start): (Block, _) = (codec::decode(&value)?, number * POSITIONS_A_BLOCK);
        let position = Position(start + block.first().ok_or_else(garbled)?);
        let offset = block.offset.max(mark.first_shed.offset);
        let record = self.record_of(book, Cursor { position, offset }).await?;

        let (mut events, mut count) = (Vec::new(), 0);
        let later = record.events().skip_while(|(it, _)| *it < position);
        let in_block = later.take_while(|(it, _)| it.0 < start + POSITIONS_A_BLOCK);
        for (_, event) in in_block.filter(|(it, _)| block.set(*it, false)).take(most) {
            crate::book::Event { old: &[], ..event }.write(&mut events);
            count += 1;
        }
        mark.shed -= count as u64;
        mark.first_shed = Cursor { position, offset: record.offset };
        self.blocks.insert(number, (block, true));
        self.store(book);
        if mark.shed == 0 {
            self.records.clear();
        }
        Ok(Slice {
            events: events.into(),
            count,
            offset: record.offset,
            pushed: record.header.pushed,
        })
    }
}
