//! Older rows, in a sorted file that never changes. Numbers are little-endian.
//!
//! ```text
//! run   = block… | outline | length of the outline: u32
//! block = check: [u8; 8] | (key length: u16 | value length: u16 | key | value)…
//! ```
//!
//! The outline is checked like a block. It stays in memory, so that a lookup reads one block, and
//! none for most keys that are absent.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::filter::Filter;
use crate::codec;

const BLOCK_BYTES: usize = 4 << 10;
const CHECK_BYTES: usize = 8;

pub type Row = (Bytes, Bytes);
pub type Rows<'a> = Box<dyn Iterator<Item = io::Result<Row>> + 'a>;

#[derive(Default, Serialize, Deserialize)]
struct Outline {
    rows: usize,
    /// Each block's first key, and where the block ends.
    blocks: Vec<(Vec<u8>, u64)>,
    filter: Filter,
}

pub struct Run {
    pub path: PathBuf,
    file: File,
    outline: Outline,
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a file of the index is damaged")
}

fn checked(bytes: &[u8]) -> Vec<u8> {
    [&blake3::hash(bytes).as_bytes()[..CHECK_BYTES], bytes].concat()
}

fn read_checked(file: &File, start: u64, end: u64) -> io::Result<Bytes> {
    let mut bytes = vec![0; end.saturating_sub(start) as usize];
    file.read_exact_at(&mut bytes, start)?;
    let (check, rest) = bytes.split_at_checked(CHECK_BYTES).ok_or_else(damaged)?;
    let is_whole = blake3::hash(rest).as_bytes().starts_with(check);
    is_whole.then(|| Bytes::from(bytes).split_off(CHECK_BYTES)).ok_or_else(damaged)
}

impl Run {
    /// `rows` are in order, and about `expected` many.
    pub fn write(path: PathBuf, rows: Rows, expected: usize) -> io::Result<Self> {
        let unfinished = path.with_extension("new");
        let written =
            write(&unfinished, rows, expected).and_then(|()| fs::rename(&unfinished, &path));
        written.inspect_err(|_| _ = fs::remove_file(&unfinished))?;
        Self::open(path)
    }

    pub fn open(path: PathBuf) -> io::Result<Self> {
        let (file, mut length) = (File::open(&path)?, [0; 4]);
        let end = file.metadata()?.len().checked_sub(4).ok_or_else(damaged)?;
        file.read_exact_at(&mut length, end)?;
        let start = end.checked_sub(u32::from_le_bytes(length).into()).ok_or_else(damaged)?;
        Ok(Self { outline: codec::decode(&read_checked(&file, start, end)?)?, path, file })
    }

    pub fn rows(&self) -> usize {
        self.outline.rows
    }

    pub fn may_hold(&self, key: &blake3::Hash) -> bool {
        self.outline.filter.may_hold(key)
    }

    /// The rows from `start` on. Blocks are read as they are reached.
    pub fn from(&self, start: Bytes) -> Rows<'_> {
        let blocks = &self.outline.blocks;
        let mut next = blocks.partition_point(|(first, _)| *first <= start).saturating_sub(1);
        let mut unread = Bytes::new();
        let mut read = move || loop {
            if unread.is_empty() {
                let Some((_, end)) = blocks.get(next) else { return Ok(None) };
                unread =
                    read_checked(&self.file, blocks[..next].last().map_or(0, |last| last.1), *end)?;
                next += 1;
            }
            let [key, value] =
                [unread.try_get_u16_le()?, unread.try_get_u16_le()?].map(usize::from);
            if unread.get(..key + value).ok_or_else(damaged)?[..key] >= start[..] {
                return Ok(Some((unread.split_to(key), unread.split_to(value))));
            }
            unread.advance(key + value);
        };
        Box::new(std::iter::from_fn(move || read().transpose()))
    }
}

fn write(path: &Path, rows: Rows, expected: usize) -> io::Result<()> {
    let (mut file, mut outline) =
        (BufWriter::with_capacity(1 << 20, File::create(path)?), Outline::default());
    let mut filter = Filter::for_keys(expected);
    let (mut rows, mut end) = (rows.peekable(), 0);
    while rows.peek().is_some() {
        let (mut block, mut first) = (Vec::new(), None);
        while block.len() < BLOCK_BYTES
            && let Some((key, value)) = rows.next().transpose()?
        {
            for length in [key.len(), value.len()] {
                block.put_u16_le(
                    length.try_into().map_err(|_| io::Error::other("a row is too long"))?,
                );
            }
            block.extend_from_slice(&key);
            block.extend_from_slice(&value);
            filter.insert(&blake3::hash(&key));
            first.get_or_insert_with(|| key.to_vec());
            outline.rows += 1;
        }
        file.write_all(&checked(&block))?;
        end += (CHECK_BYTES + block.len()) as u64;
        outline.blocks.extend(first.map(|first| (first, end)));
    }
    let outline = checked(&codec::encode(&Outline { filter, ..outline }));
    file.write_all(&[&outline[..], &(outline.len() as u32).to_le_bytes()].concat())?;
    // Nothing rests on it. It spares a rebuild after a power cut.
    file.into_inner()?.sync_all()
}

/// One row for each key, from the first of `layers` that has it.
pub fn merged<'a>(layers: impl IntoIterator<Item = Rows<'a>>) -> Rows<'a> {
    let mut layers: Vec<_> = layers.into_iter().map(Iterator::peekable).collect();
    Box::new(std::iter::from_fn(move || {
        // An error sorts before every key.
        let fronts = layers.iter_mut().enumerate().filter_map(|(number, layer)| {
            Some((layer.peek()?.as_ref().ok().map(|(key, _)| key), number))
        });
        let (_, first) = fronts.min()?;
        let row = layers[first].next()?;
        for layer in &mut layers[first + 1..] {
            layer
                .next_if(|older| matches!((older, &row), (Ok(older), Ok(row)) if older.0 == row.0));
        }
        Some(row)
    }))
}
