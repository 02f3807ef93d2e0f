//! Reading without a majority (G6).

use std::time::Duration;

use dunlin_gossip::{Call, Catalog, CatalogEntry, Contact, NodeId, Revision};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{
    Files, Snapshot, Summary,
    head::{Head, Synopsis},
};
use crate::{
    Error, FilePath, Result,
    register::{Home, Value},
    ring::contacts,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// Answered with the newest value that the node knows to be chosen: its entry in the catalog,
/// and the value itself if the node has that.
#[derive(Serialize, Deserialize)]
struct Recall(FilePath);

type Memory = (CatalogEntry, Option<Value>);

impl Call for Recall {
    const METHOD: &'static str = "file.recall";
    type Reply = Result<Option<Memory>>;
}

pub(super) fn serve(files: &Files, catalog: &Catalog, home: &Home) {
    let service = (catalog.clone(), home.clone());
    files.rpc.router.on(&service, async |(catalog, home): (Catalog, Home), Recall(path)| {
        let Some(entry) = catalog.get(vec![path.name()]).await?.pop() else { return Ok(None) };
        let value = home.recall(&entry).await;
        Ok(Some((entry, value)))
    });
}

/// What the nodes in reach remember of one path.
pub(super) struct Recollection {
    pub in_reach: Vec<NodeId>,
    /// Newest last.
    memories: Vec<Memory>,
}

impl Recollection {
    /// The newest revision that any knows of, and the file as it was then.
    pub fn newest(&self) -> Result<(Revision, Option<Summary>)> {
        let Some((entry, _)) = self.memories.last() else { return Ok(Default::default()) };
        Ok((entry.revision, Synopsis::decode(&entry.value)?.file))
    }
}

impl Files {
    pub(super) async fn recall(&self, path: &FilePath) -> Result<Recollection> {
        let (nodes, recall) = (contacts(self.view.ring().everyone()), Recall(path.clone()));
        let is_doubted = |node: &&Contact| self.rpc.peers.doubts(node.id);
        // Those that seem to be down are given time only if they are all there is.
        let short = if nodes.iter().all(|node| is_doubted(&node)) { 1 } else { 10 };
        let timeout = |node| if is_doubted(&node) { CALL_TIMEOUT / short } else { CALL_TIMEOUT };
        let replies =
            join_all(nodes.iter().map(|node| self.rpc.call(node, &recall, timeout(node))));
        let answers = nodes.iter().zip(replies.await);
        let (in_reach, memories): (Vec<_>, Vec<_>) =
            answers.filter_map(|(node, reply)| Some((node.id, reply.ok()?.ok()?))).unzip();
        if in_reach.is_empty() {
            return Err(Error::Unavailable("no node answers".into()));
        }
        let mut memories: Vec<_> = memories.into_iter().flatten().collect();
        memories.sort_by_key(|(entry, _)| entry.revision);
        Ok(Recollection { in_reach, memories })
    }

    /// The newest version that is known to have been chosen, and whose head is in reach.
    pub async fn stale_snapshot(&self, path: &FilePath) -> Result<Option<Snapshot>> {
        let memories = self.recall(path).await?.memories;
        for (entry, value) in memories.iter().rev() {
            match (Synopsis::decode(&entry.value)?.file, value) {
                (None, _) => return Ok(None),
                (_, Some(value)) => return Ok(Head::decode(&value.body)?.into_snapshot(path)),
                (_, None) => {}
            }
        }
        match memories.is_empty() {
            true => Ok(None),
            false => Err(Error::Unavailable("none of the nodes that answer has its head".into())),
        }
    }
}
