//! The bytes of a dataframe's file: encoded [`Commit`]s, end to end.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{Error, Files, Result, Snapshot};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

/// The cells of a row's key columns.
pub type Key = Bytes;

/// A key and its whole new row, or `None` if it is deleted.
pub type Change = (Key, Option<Bytes>);

/// An offset in the log. A commit is at the position where it ends, and a reader at a position sees
/// the commits up to there.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Position(pub u64);

/// Random for each attempt at a transaction, and the same in every send of that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CommitId(pub [u8; 16]);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Commit {
    pub id: CommitId,
    /// In order of key.
    pub changes: Vec<Change>,
    /// A large transaction is several records, which land together.
    pub goes_on: bool,
}

/// `bytes` are whole records, and begin at `start`.
pub fn decode(bytes: &[u8], start: Position) -> Result<Vec<(Position, Commit)>> {
    let (mut rest, mut commits) = (bytes, Vec::new());
    while !rest.is_empty() {
        let commit;
        (commit, rest) = codec::decode_front(rest).map_err(|error| {
            Error::Damaged(format!("a dataframe's log cannot be read: {error}"))
        })?;
        commits.push((Position(start.0 + (bytes.len() - rest.len()) as u64), commit));
    }
    Ok(commits)
}

pub async fn read(
    files: &Files,
    file: &Snapshot,
    range: Range<Position>,
) -> Result<Vec<(Position, Commit)>> {
    let chunks: Vec<_> = files.read(file, range.start.0..range.end.0).try_collect().await?;
    decode(&chunks.concat(), range.start)
}

/// The last change of each key.
pub fn net(commits: Vec<(Position, Commit)>) -> BTreeMap<Key, Option<Bytes>> {
    // A stable sort, after which the last of equal keys stays.
    commits.into_iter().flat_map(|(_, commit)| commit.changes).collect()
}
