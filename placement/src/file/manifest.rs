//! Which bytes of which extents make up a file, in order.
//!
//! A manifest is a short list of entries: pieces of extents, and pages that hold further lists.
//! When it grows too long, a stretch of it is folded into a page. Pages are never rewritten, so
//! an append costs the same however long the file is, and a cut opens only the pages that it crosses.

use std::{ops::Range, pin::pin};

use futures::{Stream, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::pages::{PageRef, Pages};
use crate::{Error, ExtentId, Result, extent::Owner};

const MAX_ENTRIES: usize = 40;
/// The fewest entries that are worth a page. It keeps the tree shallow.
const MIN_FOLD: usize = 10;

/// Part of an extent. Several small writes share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Piece {
    pub extent: ExtentId,
    pub(crate) start: u32,
    pub length: u32,
    /// Tells the reader of the next piece whether it begins with a record, without a remote read.
    pub last_byte: u8,
}

impl Piece {
    /// Stands for a stretch of a file outside the swarm, so that it can be divided like a stored
    /// one. `name` must change whenever its bytes do.
    pub fn outside(name: &[u8], length: u32, last_byte: u8) -> Self {
        let mut id = [0; 16];
        blake3::Hasher::new().update(name).finalize_xof().fill(&mut id);
        Self { extent: ExtentId(id), start: 0, length, last_byte }
    }

    /// The part of it, at `offset`, that lies in `range`, with that part's offset.
    pub fn within(self, offset: u64, range: &Range<u64>) -> (u64, Self) {
        let Range { start, end } = self.clip(offset, range);
        (offset.max(range.start), Self { start, length: end - start, ..self })
    }

    /// The part of its extent that holds the bytes `wanted` of a file, when it lies at `offset`.
    pub(super) fn clip(&self, offset: u64, wanted: &Range<u64>) -> Range<u32> {
        let within =
            |at: u64| self.start + at.saturating_sub(offset).min(self.length.into()) as u32;
        within(wanted.start)..within(wanted.end)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    Piece(Piece),
    Page { page: PageRef, length: u64, height: u8 },
}

impl Entry {
    fn length(&self) -> u64 {
        match self {
            Self::Piece(piece) => piece.length.into(),
            Self::Page { length, .. } => *length,
        }
    }

    fn height(&self) -> u8 {
        match self {
            Self::Piece(_) => 0,
            Self::Page { height, .. } => *height,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest(Vec<Entry>);

impl Manifest {
    pub fn of(piece: Piece) -> Self {
        Self(vec![Entry::Piece(piece)])
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(Entry::length).sum()
    }

    pub fn extend(&mut self, more: Self) {
        for entry in more.0 {
            match (self.0.last_mut(), entry) {
                (Some(Entry::Piece(last)), Entry::Piece(next))
                    if last.extent == next.extent && last.start + last.length == next.start =>
                {
                    *last = Piece { start: last.start, length: last.length + next.length, ..next };
                }
                _ => self.0.push(entry),
            }
        }
    }

    pub async fn shrink(&mut self, pages: &Pages, owner: &Owner) -> Result<()> {
        while self.0.len() > MAX_ENTRIES {
            let stretch = self.stretch_to_fold();
            let folded = Self(self.0[stretch.clone()].to_vec());
            let (length, height) = (folded.length(), folded.height() + 1);
            let page = pages.store(owner, folded).await?;
            self.0.splice(stretch, [Entry::Page { page, length, height }]);
        }
        Ok(())
    }

    fn height(&self) -> u8 {
        self.0.iter().map(Entry::height).max().unwrap_or(0)
    }

    /// The longest stretch of the lowest entries that is worth a page.
    fn stretch_to_fold(&self) -> Range<usize> {
        let longest_up_to = |height: u8| {
            let mut start = 0;
            let stretches = self.0.split(|entry| entry.height() > height).map(|stretch| {
                let range = start..start + stretch.len();
                start = range.end + 1;
                range
            });
            stretches.max_by_key(Range::len).filter(|stretch| stretch.len() >= MIN_FOLD)
        };
        (0..self.height()).find_map(longest_up_to).unwrap_or(0..self.0.len())
    }

    /// The extent of a manifest that is one piece.
    pub fn sole_extent(&self) -> Option<ExtentId> {
        match self.0[..] {
            [Entry::Piece(piece)] => Some(piece.extent),
            _ => None,
        }
    }

    /// What comes before `offset`, and what comes from it on. The first part's last byte is
    /// right only if a piece ends there.
    pub async fn cut(&self, offset: u64, pages: &Pages) -> Result<(Self, Self)> {
        let (mut before, mut reached) = (Vec::new(), 0);
        let mut after: Vec<_> = self.0.iter().rev().copied().collect();
        while let Some(entry) = after.pop_if(|_| reached < offset) {
            match entry {
                _ if reached + entry.length() <= offset => {
                    reached += entry.length();
                    before.push(entry);
                }
                Entry::Page { page, .. } => {
                    after.extend(pages.load::<Self>(page).await?.0.iter().rev())
                }
                Entry::Piece(piece) => {
                    let front = (offset - reached) as u32;
                    let back =
                        Piece { start: piece.start + front, length: piece.length - front, ..piece };
                    after.extend([back, Piece { length: front, ..piece }].map(Entry::Piece));
                }
            }
        }
        after.reverse();
        Ok((Self(before), Self(after)))
    }

    /// Whether a piece begins or ends at `offset`.
    pub async fn has_seam_at(&self, offset: u64, pages: &Pages) -> Result<bool> {
        let first = pin!(self.pieces(0, offset..u64::MAX, pages.clone())).try_next().await?;
        Ok(first.map_or(self.length(), |(start, _)| start) == offset)
    }

    /// Every extent that it needs, pages too, with the bytes that each is needed for.
    pub async fn uses(&self, base: u64, pages: &Pages) -> Result<Vec<(ExtentId, Range<u64>)>> {
        let (mut unvisited, mut uses) = (Vec::new(), Vec::new());
        self.push_overlapping(base, &(0..u64::MAX), &mut unvisited);
        while let Some((offset, entry)) = unvisited.pop() {
            let range = offset..offset + entry.length();
            match entry {
                Entry::Piece(piece) => uses.push((piece.extent, range)),
                Entry::Page { page, .. } => {
                    let within = |error: Error| error.within(format_args!("bytes {range:?}"));
                    let entries = pages.load::<Self>(page).await.map_err(within)?;
                    entries.push_overlapping(offset, &range, &mut unvisited);
                    uses.push((page.extent, range));
                }
            }
        }
        Ok(uses)
    }

    /// The pieces that overlap `range`, each with its offset in a file that begins at `base`.
    pub fn pieces(
        &self,
        base: u64,
        range: Range<u64>,
        pages: Pages,
    ) -> impl Stream<Item = Result<(u64, Piece)>> + use<> {
        let mut unvisited = Vec::new();
        self.push_overlapping(base, &range, &mut unvisited);
        stream::try_unfold((unvisited, range, pages), |(mut unvisited, range, pages)| async move {
            while let Some((offset, entry)) = unvisited.pop() {
                match entry {
                    Entry::Piece(piece) => {
                        return Ok(Some(((offset, piece), (unvisited, range, pages))));
                    }
                    Entry::Page { page, .. } => {
                        pages.load::<Self>(page).await?.push_overlapping(
                            offset,
                            &range,
                            &mut unvisited,
                        );
                    }
                }
            }
            Ok(None)
        })
    }

    /// Pushes entries last first, so that the stack yields them in order.
    fn push_overlapping(&self, start: u64, range: &Range<u64>, stack: &mut Vec<(u64, Entry)>) {
        let mut end = start + self.length();
        for entry in self.0.iter().rev() {
            let offset = end - entry.length();
            if offset.max(range.start) < end.min(range.end) {
                stack.push((offset, *entry));
            }
            end = offset;
        }
    }
}

#[cfg(test)]
pub(super) fn test_piece(extent: [u8; 16], start: u32, length: u32) -> Piece {
    Piece { extent: ExtentId(extent), start, length, last_byte: 0 }
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use proptest::{collection::vec, prelude::*, sample::Index};

    use super::*;
    use crate::file::pages::in_memory;

    /// Byte `at` of a made-up extent.
    fn byte(extent: ExtentId, at: u32) -> u8 {
        extent.0[0].wrapping_mul(31).wrapping_add(at as u8)
    }

    /// Few extents and offsets, so that neighbours often merge.
    fn pieces() -> impl Strategy<Value = Vec<Piece>> {
        let piece = (0..3_u8, 0..4_u32, 1..4_u32).prop_map(|(extent, start, length)| {
            let piece = test_piece([extent; 16], start, length);
            Piece { last_byte: byte(piece.extent, start + length - 1), ..piece }
        });
        prop_oneof![8 => vec(piece.clone(), 0..4), 1 => vec(piece, 0..300)]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn a_manifest_reads_like_a_plain_byte_vector(
            appends in vec(pieces(), 0..150),
            ranges in vec(any::<(Index, Index)>(), 8),
        ) {
            let (pages, owner) = in_memory();
            let (mut file, mut plain) = (Manifest::default(), Vec::new());
            for append in appends {
                let mut upload = Manifest::default();
                for piece in append {
                    plain.extend((piece.start..piece.start + piece.length).map(|at| byte(piece.extent, at)));
                    upload.extend(Manifest::of(piece));
                    block_on(upload.shrink(&pages, &owner)).unwrap();
                }
                file.extend(upload);
                block_on(file.shrink(&pages, &owner)).unwrap();
                prop_assert!(file.0.len() <= MAX_ENTRIES);
            }
            prop_assert_eq!(file.length(), plain.len() as u64);

            let ranges = ranges.iter().map(|(a, b)| (a.index(plain.len() + 1), b.index(plain.len() + 1)));
            for (start, end) in ranges.map(|(a, b)| (a.min(b), a.max(b))).chain([(0, plain.len())]) {
                let range = start as u64..end as u64;
                let found: Vec<_> = block_on(file.pieces(0, range.clone(), pages.clone()).try_collect()).unwrap();
                let mut read = Vec::new();
                for (offset, piece) in found {
                    prop_assert_eq!(piece.last_byte, plain[offset as usize + piece.length as usize - 1]);
                    read.extend(piece.clip(offset, &range).map(|at| byte(piece.extent, at)));
                }
                prop_assert_eq!(read, &plain[start..end]);

                let (before, after) = block_on(file.cut(range.start, &pages)).unwrap();
                let bytes_of = |part: Manifest| {
                    let pieces: Vec<_> = block_on(part.pieces(0, 0..u64::MAX, pages.clone()).try_collect()).unwrap();
                    let bytes = |(_, p): (u64, Piece)| (p.start..p.start + p.length).map(move |at| byte(p.extent, at));
                    pieces.into_iter().flat_map(bytes).collect::<Vec<_>>()
                };
                prop_assert_eq!((&bytes_of(before)[..], &bytes_of(after)[..]), plain.split_at(start));
            }
        }
    }

    #[test]
    fn a_hundred_thousand_appends_make_a_shallow_tree() {
        let ((pages, owner), mut file) = (in_memory(), Manifest::default());
        for _ in 0..100_000 {
            file.extend(Manifest::of(test_piece([0; 16], 0, 1)));
            block_on(file.shrink(&pages, &owner)).unwrap();
        }
        assert_eq!(file.length(), 100_000);
        assert!(file.height() <= 6, "the tree is {} deep", file.height());
    }
}
