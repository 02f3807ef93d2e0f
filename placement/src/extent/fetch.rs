//! Finding extents, and reading them from any holder (G4).

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId, first_success};
use futures::future::join_all;
use tokio::time::Instant;

use super::{
    ExtentId, Extents, format,
    shelf::{Holds, Read, ShelfError},
};
use crate::{
    Error, Result, Ring,
    ring::{COPIES, contacts},
};

const LOCATE_TIMEOUT: Duration = Duration::from_secs(2);
const LOCATED_AT_ONCE: usize = 1024;
/// Inflating less than this takes less time than handing it to another thread.
const INLINE_BYTES: usize = 16 << 10;

/// Where bytes were read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    ThisNode,
    Network,
}

enum Miss {
    /// It may have a good copy.
    Silent(Contact, String),
    Answered(Contact, ShelfError),
}

/// Joiners come last: a writer may already know that they have settled.
fn search_order(ring: &Ring, id: ExtentId) -> Vec<Contact> {
    contacts(ring.holders(id.arc()).into_iter().chain(ring.joiners()))
}

impl Extents {
    /// Exactly the bytes in `range`, verified here. Silent nodes are retried until `deadline`.
    pub async fn read(
        &self,
        id: ExtentId,
        range: Range<u32>,
        deadline: Instant,
    ) -> Result<(Bytes, Source)> {
        let patience = Duration::from_millis(300 + 250 * (range.len() >> 20) as u64);
        let mut attempt = 0;
        loop {
            let mut nodes = self.rpc.peers.live_first(search_order(&self.view.ring(), id));
            nodes.sort_by_key(|node| !self.rpc.is_me(node.id));
            let read = |node| self.read_from(node, Read { id, range: range.clone() }, patience);
            let misses = match first_success(nodes, patience, read).await {
                Ok(found) => return Ok(found),
                Err(misses) => misses,
            };
            let (mut silent, mut damaged) = (Vec::new(), String::new());
            for miss in misses {
                match miss {
                    Miss::Silent(node, cause) => silent.push((node, cause)),
                    Miss::Answered(_, ShelfError::Absent) => {}
                    Miss::Answered(node, cause) => damaged += &format!("\n  {node}: {cause}"),
                }
            }
            if silent.is_empty() {
                return Err(Error::Damaged(format!(
                    "no node has a good copy of extent {id}{damaged}"
                )));
            } else if Instant::now() >= deadline {
                let headline =
                    format!("no node that answers has a good copy of extent {id}{damaged}");
                return Err(Error::too_few(headline, &silent));
            }
            self.rpc.env.back_off(attempt).await;
            attempt += 1;
        }
    }

    async fn read_from(
        &self,
        node: Contact,
        read: Read,
        patience: Duration,
    ) -> Result<(Bytes, Source), Miss> {
        let excerpt = match self.rpc.transfer(&node, &read, Bytes::new(), 16 * patience).await {
            Ok((Ok(()), excerpt)) => excerpt,
            Ok((Err(error), _)) => return Err(Miss::Answered(node, error)),
            Err(error) => return Err(Miss::Silent(node, error.to_string())),
        };
        let is_small = excerpt.len().max(read.range.len()) <= INLINE_BYTES;
        let decode = move || format::decode(read.id, &excerpt, read.range);
        match if is_small { decode() } else { self.rpc.env.offload(decode).await } {
            Ok(data) if self.rpc.is_me(node.id) => Ok((data, Source::ThisNode)),
            Ok(data) => Ok((data, Source::Network)),
            Err(damage) => {
                tracing::warn!(%node, extent = %read.id, %damage, "reading another copy");
                Err(Miss::Answered(node, damage.into()))
            }
        }
    }

    /// The nodes that answer and hold each extent. The first ranks are asked first, and the rest
    /// only about extents that those do not all hold.
    pub async fn locate(
        &self,
        ids: impl IntoIterator<Item = ExtentId>,
    ) -> BTreeMap<ExtentId, Vec<NodeId>> {
        let ring = self.view.ring();
        let mut holders: BTreeMap<_, Vec<NodeId>> =
            ids.into_iter().map(|id| (id, Vec::new())).collect();
        for ranks in [0..COPIES, COPIES..usize::MAX] {
            let mut questions = BTreeMap::<Contact, Vec<ExtentId>>::new();
            for (id, _) in holders.iter().filter(|(_, found)| found.len() < COPIES) {
                for node in search_order(&ring, *id).into_iter().take(ranks.end).skip(ranks.start) {
                    questions.entry(node).or_default().push(*id);
                }
            }
            let answers = questions.iter().map(|(node, ids)| self.held_by(node, ids));
            for (node, held) in questions.keys().zip(join_all(answers).await) {
                held.into_iter().for_each(|id| holders.entry(id).or_default().push(node.id));
            }
        }
        holders
    }

    async fn held_by(&self, node: &Contact, ids: &[ExtentId]) -> Vec<ExtentId> {
        let timeout =
            if self.rpc.peers.doubts(node.id) { LOCATE_TIMEOUT / 10 } else { LOCATE_TIMEOUT };
        let mut held = Vec::new();
        for some in ids.chunks(LOCATED_AT_ONCE) {
            let Ok(Ok(found)) = self.rpc.call(node, &Holds(some.to_vec()), timeout).await else {
                break;
            };
            held.extend(found);
        }
        held
    }
}
