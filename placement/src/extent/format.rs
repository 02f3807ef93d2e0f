//! An extent is the same bytes on the wire, in a file and in the node log:
//!
//! ```text
//! header length: u32 LE | BLAKE3 of the header: [u8; 32] | header | block…
//! ```
//!
//! The header names the extent and its owner, and lists each block's stored length and BLAKE3.
//! A block is 128 KiB of data, compressed by zstd where that saves a quarter: less is not worth
//! inflating at every read. So a range is verified and inflated without the rest, and a holder can
//! verify without inflating.

use std::{io::Cursor, ops::Range};

use bytes::Bytes;
use dunlin_gossip::codec;
use serde::{Deserialize, Serialize};
use zstd::bulk::{Compressor, Decompressor};

use super::{ExtentId, MAX_EXTENT_BYTES, Owner};

const BLOCK_BYTES: usize = 128 << 10;
const PREAMBLE_BYTES: usize = 4 + 32;
/// Enough for the preamble, the longest path and a full extent's blocks.
pub const MAX_HEADER_BYTES: usize = 8 << 10;
const ZSTD_LEVEL: i32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("the copy is damaged: {0}")]
pub struct Damage(&'static str);

#[derive(Debug, Serialize, Deserialize)]
struct Block {
    stored_bytes: u32,
    is_compressed: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Header {
    id: ExtentId,
    pub owner: Owner,
    data_bytes: u32,
    blocks: Vec<Block>,
    /// The blocks', end to end. As arrays they would be decoded byte by byte, for every read.
    hashes: Bytes,
}

pub fn encode(id: ExtentId, owner: Owner, data: &[u8]) -> Bytes {
    // The header's size depends on the blocks', so it is written last, into room left for it.
    let mut bytes = Vec::with_capacity(MAX_HEADER_BYTES + data.len());
    bytes.resize(MAX_HEADER_BYTES, 0);
    let (mut blocks, mut hashes, mut packer) = (Vec::new(), Vec::new(), None);
    for plain in data.chunks(BLOCK_BYTES) {
        let worth_trying = plain.len() >= 512;
        if worth_trying && packer.is_none() {
            packer = Compressor::new(ZSTD_LEVEL).ok();
        }
        let packed =
            packer.as_mut().filter(|_| worth_trying).and_then(|it| it.compress(plain).ok());
        let packed = packed.filter(|packed| packed.len() <= plain.len() - plain.len() / 4);
        let stored = packed.as_deref().unwrap_or(plain);
        hashes.extend_from_slice(blake3::hash(stored).as_bytes());
        blocks.push(Block { stored_bytes: stored.len() as u32, is_compressed: packed.is_some() });
        bytes.extend_from_slice(stored);
    }
    let (data_bytes, hashes) = (data.len() as u32, hashes.into());
    let header = codec::encode(&Header { id, owner, data_bytes, blocks, hashes });
    let length = (header.len() as u32).to_le_bytes();
    let front = [&length[..], blake3::hash(&header).as_bytes(), &header].concat();
    let start = MAX_HEADER_BYTES - front.len();
    bytes[start..MAX_HEADER_BYTES].copy_from_slice(&front);
    Bytes::from(bytes).slice(start..)
}

/// Checks every byte of a whole stored extent.
pub fn verify(id: ExtentId, stored: &[u8]) -> Result<Owner, Damage> {
    let (header, header_bytes) = Header::parse(id, stored)?;
    header.verified_blocks(0..header.blocks.len(), &stored[header_bytes..])?;
    Ok(header.owner)
}

/// The data in `range`, from a header followed by just the blocks that the range touches.
pub fn decode(id: ExtentId, excerpt: &Bytes, range: Range<u32>) -> Result<Bytes, Damage> {
    let (header, header_bytes) = Header::parse(id, excerpt)?;
    let touched = header.blocks_of(&range)?;
    let blocks = header.verified_blocks(touched.clone(), &excerpt[header_bytes..])?;
    let first_byte = touched.start * BLOCK_BYTES;
    let plain_bytes = (touched.end * BLOCK_BYTES).min(header.data_bytes as usize) - first_byte;

    let plain = if blocks.iter().any(|(block, _)| block.is_compressed) {
        let (mut plain, mut unpacker) = (Vec::with_capacity(plain_bytes), Decompressor::default());
        for (block, stored) in blocks {
            let (start, expected) = (plain.len(), BLOCK_BYTES.min(plain_bytes - plain.len()));
            let mut end = Cursor::new(&mut plain);
            end.set_position(start as u64);
            if !block.is_compressed {
                plain.extend_from_slice(stored);
            } else if unpacker.decompress_to_buffer(stored, &mut end).ok() != Some(expected) {
                return Err(Damage("a block does not inflate"));
            }
        }
        plain.into()
    } else {
        excerpt.slice(header_bytes..)
    };
    Ok(plain.slice(range.start as usize - first_byte..range.end as usize - first_byte))
}

impl Header {
    /// The header at the front of `bytes`, and where the blocks begin.
    pub fn parse(id: ExtentId, bytes: &[u8]) -> Result<(Self, usize), Damage> {
        let parts = || {
            let (length, rest) = bytes.split_first_chunk::<4>()?;
            let (hash, rest) = rest.split_first_chunk::<32>()?;
            let encoded = rest.get(..u32::from_le_bytes(*length) as usize)?;
            let header: Self =
                (blake3::hash(encoded) == *hash).then(|| codec::decode(encoded).ok())??;
            Some((header, PREAMBLE_BYTES + encoded.len()))
        };
        let parts = parts().filter(|(header, _)| header.is_consistent());
        match parts.ok_or(Damage("its header fails its checksum"))? {
            (header, _) if header.id != id => Err(Damage("it is another extent")),
            parts => Ok(parts),
        }
    }

    fn is_consistent(&self) -> bool {
        let data_bytes = self.data_bytes as usize;
        let fits = |(number, block): (usize, &Block)| {
            let plain = (data_bytes - number * BLOCK_BYTES).min(BLOCK_BYTES);
            let stored = block.stored_bytes as usize;
            if block.is_compressed { stored < plain } else { stored == plain }
        };
        self.data_bytes <= MAX_EXTENT_BYTES
            && self.blocks.len() == data_bytes.div_ceil(BLOCK_BYTES)
            && self.hashes.len() == self.blocks.len() * blake3::OUT_LEN
            && self.blocks.iter().enumerate().all(fits)
    }

    fn blocks_of(&self, range: &Range<u32>) -> Result<Range<usize>, Damage> {
        if range.is_empty() || range.end > self.data_bytes {
            return Err(Damage("it does not hold that range"));
        }
        Ok(range.start as usize / BLOCK_BYTES..(range.end as usize).div_ceil(BLOCK_BYTES))
    }

    /// Where the blocks that `range` touches lie, counted from the first block.
    pub fn stored_range(&self, range: &Range<u32>) -> Result<Range<usize>, Damage> {
        let touched = self.blocks_of(range)?;
        let before =
            |end: usize| self.blocks[..end].iter().map(|block| block.stored_bytes as usize).sum();
        Ok(before(touched.start)..before(touched.end))
    }

    /// Cuts `stored` into exactly the blocks `numbers`.
    fn verified_blocks<'a>(
        &self,
        numbers: Range<usize>,
        mut stored: &'a [u8],
    ) -> Result<Vec<(&Block, &'a [u8])>, Damage> {
        let mut blocks = Vec::new();
        let hashes = self.hashes.chunks(blake3::OUT_LEN).skip(numbers.start);
        for (block, hash) in self.blocks[numbers].iter().zip(hashes) {
            let bytes =
                stored.split_off(..block.stored_bytes as usize).ok_or(Damage("it is cut short"))?;
            if blake3::hash(bytes) != *hash {
                return Err(Damage("a block fails its checksum"));
            }
            blocks.push((block, bytes));
        }
        if stored.is_empty() { Ok(blocks) } else { Err(Damage("it is too long")) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;
    use crate::{MAX_PATH_BYTES, extent::WriteId};
    use dunlin_gossip::Revision;

    const ID: ExtentId = ExtentId([7; 16]);

    fn stored(data: &[u8]) -> Bytes {
        let path = "p".repeat(MAX_PATH_BYTES - 1).parse().unwrap();
        encode(ID, Owner { path, write: WriteId(u64::MAX), stamp: Revision(u64::MAX) }, data)
    }

    fn noise(length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        bytes
    }

    /// Stretches that compress and stretches that do not.
    fn data() -> impl Strategy<Value = Vec<u8>> {
        let stretch = |(length, plain)| if plain { vec![b'x'; length] } else { noise(length) };
        vec((1..200_000_usize, any::<bool>()).prop_map(stretch), 1..4)
            .prop_map(|parts| parts.concat())
    }

    fn excerpt(stored: &[u8], range: &Range<u32>) -> Bytes {
        let (header, header_bytes) = Header::parse(ID, stored).unwrap();
        let (front, blocks) = stored.split_at(header_bytes);
        [front, &blocks[header.stored_range(range).unwrap()]].concat().into()
    }

    #[test]
    fn text_shrinks_and_the_largest_noise_grows_only_by_its_header() {
        assert!(stored(&b"GET /index.html 200\n".repeat(50_000)).len() < 10_000);
        let largest = MAX_EXTENT_BYTES as usize;
        assert!(stored(&noise(largest)).len() <= largest + MAX_HEADER_BYTES);
    }

    #[test]
    fn another_extent_is_not_taken_for_the_one_asked_for() {
        assert_eq!(verify(ExtentId([8; 16]), &stored(b"abc")), Err(Damage("it is another extent")));
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn any_range_reads_back_from_its_blocks_alone(data in data(), a: Index, b: Index) {
            let (a, b) = (a.index(data.len()), b.index(data.len()));
            let range = a.min(b) as u32..a.max(b) as u32 + 1;
            let read = decode(ID, &excerpt(&stored(&data), &range), range).unwrap();
            prop_assert!(read == data[a.min(b)..=a.max(b)]);
        }

        #[test]
        fn any_changed_or_missing_byte_is_noticed(data in data(), place: Index, flip in 1..=u8::MAX) {
            let mut bytes = stored(&data).to_vec();
            let (place, whole) = (place.index(bytes.len()), 0..data.len() as u32);
            prop_assert!(verify(ID, &bytes).is_ok());
            prop_assert!(verify(ID, &bytes[..place]).is_err());
            bytes[place] ^= flip;
            prop_assert!(verify(ID, &bytes).is_err() && decode(ID, &bytes.into(), whole).is_err());
        }
    }
}
