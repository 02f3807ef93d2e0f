//! Keeping deferred appends, and delivering them when a majority can be reached (G6).

use std::collections::BTreeSet;

use bytes::Bytes;
use dunlin_gossip::{codec, seam::KeyRange};

use super::{Chore, Node};
use crate::{
    Error, FilePath, Result,
    file::deferral::Stash,
    log::{Record, Row, Space},
};

/// Must end before stashes are served or repair runs: a draining node leaves once it counts none.
pub async fn count_spool(node: &Node) -> Result<()> {
    let mut rest = KeyRange::default();
    while let Some(rows) = node.log.next_page(Space::Spool, &mut rest).await? {
        node.board.backlog.lock().deferred += rows.len() as u64;
    }
    Ok(())
}

pub fn serve(node: &Node) {
    node.files.rpc.router.on_transfer(node, async |node: Node, stash: Stash, bytes: Bytes| {
        (keep(&node, &stash, &bytes).await, Bytes::new())
    });
}

async fn keep(node: &Node, stash: &Stash, bytes: &[u8]) -> Result<()> {
    let is_staying = || match node.files.view.ring().member(node.id) {
        Some(me) if me.takes_extents() => Ok(()),
        _ => Err(Error::Failed("it is leaving the swarm".into())),
    };
    is_staying()?;
    node.shelf.check_room(bytes.len()).await.map_err(|error| Error::Failed(error.to_string()))?;
    let record = Record::new(Space::Spool, &stash.key()).note(&stash.path);
    node.log.put([record.body(stash.with_bytes(bytes))]).await?;
    node.board.backlog.lock().deferred += 1;
    // Again, since a node that has been found empty must not have taken anything after that.
    is_staying()
}

#[derive(Default)]
pub struct Courier;

impl Chore for Courier {
    const NAME: &'static str = "courier";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let counted = node.board.backlog.lock().deferred;
        // An append that must wait holds up the later ones to its file, so that they keep their order.
        let (mut rest, mut blocked, mut waiting) = (KeyRange::default(), BTreeSet::new(), 0);
        while let Some(rows) = node.log.next_page(Space::Spool, &mut rest).await? {
            for (key, row) in rows {
                let path: FilePath = row.note()?;
                if blocked.contains(&path) {
                    waiting += 1;
                } else if let Err(error) = deliver(node, &key, &row).await {
                    node.board.setbacks.note(Self::NAME, Some(&path), &error);
                    blocked.insert(path);
                    waiting += 1;
                }
            }
        }
        let deferred = &mut node.board.backlog.lock().deferred;
        *deferred = *deferred - counted + waiting;
        Ok(())
    }
}

async fn deliver(node: &Node, key: &[u8], row: &Row) -> Result<()> {
    if row.has_body {
        let body = node.log.body(row).await.inspect_err(|_| node.board.suspect_the_log())?;
        let (stash, bytes) = codec::decode_front::<Stash>(&body).map_err(std::io::Error::from)?;
        node.files.impatient().deliver(&stash, bytes).await?;
    } else {
        tracing::error!(path = %row.note::<FilePath>()?, "this node's copy of a deferred append has rotted");
    }
    Ok(node.log.put([Record::removal(Space::Spool, key)]).await?)
}
