//! Finding extents, and reading them from any holder (G4).

use std::{collections::BTreeMap, ops::Range, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId, first_success};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{ExtentId, Extents, Holding, Holds, ShelfError, format, service::Read};
use crate::{Epoch, Error, Result, Ring, rare, ring::contacts};

const LOCATE_TIMEOUT: Duration = Duration::from_secs(2);
const LOCATED_AT_ONCE: usize = 1024;
const VERIFY_TIMEOUT: Duration = Duration::from_secs(60);
const VERIFIED_AT_ONCE: usize = 32;
/// Inflating less than this takes less time than handing it to another thread.
const INLINE_BYTES: usize = 16 << 10;

/// Where bytes were read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    ThisNode,
    Network,
}

/// How hard a node looks before it says that it holds an extent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Depth {
    Listed,
    /// It reads its copy, and checks every byte.
    Verified,
}

/// The nodes that answer and have an extent.
#[derive(Debug, Clone, Default)]
pub struct Whereabouts {
    pub holders: Vec<NodeId>,
    pub damaged: Vec<NodeId>,
}

enum Miss {
    /// It may have a good copy.
    Silent(Contact, String),
    Answered(Contact, ShelfError),
}

/// Joiners come last: a writer may already know that they have settled.
fn search_order(ring: &Ring, id: ExtentId) -> Vec<Contact> {
    contacts(ring.holders(id.group().arc()).into_iter().chain(ring.joiners()))
}

impl Extents {
    /// Exactly the bytes in `range`, verified here. Silent nodes are retried until `deadline`.
    pub async fn read(
        &self,
        id: ExtentId,
        range: Range<u32>,
        deadline: Instant,
    ) -> Result<(Bytes, Source)> {
        let patience = super::patience(range.len());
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
            // Once more in any case: it may have moved behind the search, or to a new member.
            if attempt > 0 && silent.is_empty() {
                return Err(Error::Damaged(format!(
                    "no node has a good copy of extent {id}{damaged}"
                )));
            } else if attempt > 0 && Instant::now() >= deadline {
                let headline =
                    format!("no node that answers has a good copy of extent {id}{damaged}");
                return Err(Error::too_few(headline, &silent));
            }
            futures::join!(self.rpc.env.back_off(attempt), self.view.ask_for_news());
            attempt += 1;
        }
    }

    async fn read_from(
        &self,
        node: Contact,
        read: Read,
        patience: Duration,
    ) -> Result<(Bytes, Source), Miss> {
        let reply = self.rpc.transfer(&node, &read, Bytes::new(), 20 * patience);
        let excerpt = match self.rpc.peers.doubting_after(patience, node.id, reply).await {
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
                rare::READ_ANOTHER_COPY.note();
                // Its holder mends whatever it finds to be damaged.
                self.rpc.notify(
                    node.clone(),
                    Holds(vec![read.id], Depth::Verified),
                    VERIFY_TIMEOUT,
                );
                Err(Miss::Answered(node, damage.into()))
            }
        }
    }

    /// The first ranks are asked first, and the rest only about extents that those do not all hold.
    pub async fn locate(
        &self,
        ids: impl IntoIterator<Item = ExtentId>,
        depth: Depth,
    ) -> BTreeMap<ExtentId, Whereabouts> {
        let ring = self.view.ring();
        let mut found: BTreeMap<_, _> =
            ids.into_iter().map(|id| (id, Whereabouts::default())).collect();
        for is_first_round in [true, false] {
            let mut questions = BTreeMap::<Contact, Vec<ExtentId>>::new();
            for (id, so_far) in &found {
                let (mut first, copies) = (search_order(&ring, *id), id.group().copies().count());
                let rest = first.split_off(copies.min(first.len()));
                if so_far.holders.len() < copies {
                    let nodes = if is_first_round { first } else { rest };
                    nodes.into_iter().for_each(|node| questions.entry(node).or_default().push(*id));
                }
            }
            let answers =
                join_all(questions.iter().map(|(node, ids)| self.ask(node, ids, depth))).await;
            for ((node, ids), answers) in questions.iter().zip(answers) {
                for (id, (_, holding)) in ids.iter().zip(answers) {
                    let so_far = found.entry(*id).or_default();
                    match holding {
                        Holding::Good => so_far.holders.push(node.id),
                        Holding::Damaged => so_far.damaged.push(node.id),
                        Holding::Absent => {}
                    }
                }
            }
        }
        found
    }

    /// What `node` says of each id and in which epoch, for as long as it answers.
    pub async fn ask(
        &self,
        node: &Contact,
        ids: &[ExtentId],
        depth: Depth,
    ) -> Vec<(Epoch, Holding)> {
        let (at_once, timeout) = match depth {
            _ if self.rpc.peers.doubts(node.id) => (VERIFIED_AT_ONCE, LOCATE_TIMEOUT / 10),
            Depth::Listed => (LOCATED_AT_ONCE, LOCATE_TIMEOUT),
            Depth::Verified => (VERIFIED_AT_ONCE, VERIFY_TIMEOUT),
        };
        let mut answers = Vec::new();
        for some in ids.chunks(at_once) {
            match self.rpc.call(node, &Holds(some.to_vec(), depth), timeout).await {
                Ok((epoch, held)) => {
                    answers.extend(held.into_iter().map(|holding| (epoch, holding)))
                }
                Err(_) => break,
            }
        }
        answers
    }
}
