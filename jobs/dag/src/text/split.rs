//! Dividing a text file among vertices, by where its extents lie.
//!
//! A split owns the lines that *begin* in it. So the rows never depend on where extents were cut:
//! a split passes over the end of a line that began earlier, and reads on to finish its last.

use std::{collections::BTreeMap, ops::Range};

use dunlin_gossip::NodeId;
use dunlin_placement::{Piece, Placed, Ring};
use serde::{Deserialize, Serialize};

use super::lines::MAX_LINE_BYTES;

const MAX_SHARES: u64 = 8192;
const SHARE_PIECES: usize = 4096;

/// Consecutive pieces of a file, each with its offset.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Split {
    pub pieces: Vec<(u64, Piece)>,
    pub begins_mid_line: bool,
    /// The pieces that its last line may run on into.
    pub overrun: Vec<(u64, Piece)>,
}

/// The splits of one vertex, which all lie on the same nodes.
#[derive(Debug, Clone, Default)]
pub struct Share {
    pub holders: Vec<NodeId>,
    pub splits: Vec<Split>,
}

impl Split {
    /// Its lines are those that begin here.
    pub fn range(&self) -> Range<u64> {
        let start = self.pieces.first().map_or(0, |(offset, _)| *offset);
        start..self.pieces.last().map_or(0, |(offset, piece)| offset + u64::from(piece.length))
    }
}

fn split(file: &[Placed], own: Range<usize>, ends_a_line: impl Fn(&Placed) -> bool) -> Split {
    let (mut overrun, mut overrun_bytes) = (Vec::new(), 0);
    for pair in file[own.end - 1..].windows(2) {
        if ends_a_line(&pair[0]) || overrun_bytes > MAX_LINE_BYTES {
            break;
        }
        overrun.push((pair[1].offset, pair[1].piece));
        overrun_bytes += pair[1].piece.length as usize;
    }
    Split {
        begins_mid_line: file[..own.start].last().is_some_and(|before| !ends_a_line(before)),
        pieces: file[own].iter().map(|placed| (placed.offset, placed.piece)).collect(),
        overrun,
    }
}

/// What one vertex should read of a file of that size: little enough to keep every node busy, and
/// to be cheap to redo.
pub fn share_bytes(file_bytes: u64, ring: &Ring) -> u64 {
    let (extent_bytes, nodes) =
        (u64::from(ring.settings.extent_bytes), ring.members.len().max(1) as u64);
    (file_bytes / (2 * nodes))
        .clamp(extent_bytes / 16, 2 * extent_bytes)
        .max(file_bytes / MAX_SHARES)
}

/// Pieces go together only if they have the same holders, so a share can move to any of those
/// and still read nothing over the network. There is always at least one share.
pub fn shares(file: &[Placed], share_bytes: u64) -> Vec<Share> {
    let shares = shares_of(file, share_bytes, |_| true, |it| it.piece.last_byte == b'\n');
    if shares.is_empty() { vec![Share::default()] } else { shares }
}

/// The shares of the pieces that are wanted.
pub fn shares_of(
    file: &[Placed],
    share_bytes: u64,
    is_wanted: impl Fn(&Placed) -> bool,
    ends_a_line: impl Fn(&Placed) -> bool,
) -> Vec<Share> {
    let mut by_holders = BTreeMap::<Vec<NodeId>, Vec<usize>>::new();
    for (position, placed) in file.iter().enumerate().filter(|(_, placed)| is_wanted(placed)) {
        let mut holders = placed.holders.clone();
        holders.sort();
        by_holders.entry(holders).or_default().push(position);
    }
    let mut shares = Vec::new();
    for (holders, positions) in by_holders {
        let mut rest = positions.as_slice();
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |position: &&usize| {
                bytes += u64::from(file[**position].piece.length);
                bytes <= share_bytes
            };
            let own;
            (own, rest) =
                rest.split_at(rest.iter().take(SHARE_PIECES).take_while(fits).count().max(1));
            let runs = own.chunk_by(|a, b| a + 1 == *b);
            let splits =
                runs.map(|run| split(file, run[0]..run[0] + run.len(), &ends_a_line)).collect();
            shares.push(Share { holders: holders.clone(), splits });
        }
    }
    shares
}
