//! Being told that a file has changed.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Call, CallError, Catalog, Contact, NodeId, Revision, seam::Lane};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, watch};

use super::{Files, Snapshot};
use crate::{FilePath, Result, upkeep::Board};

/// How long one node is waited on before the next is, in case that one has been cut off.
const TURN: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(200);
/// Under half of their lane, which reads and writes of heads need too.
const MAX_WATCHES_AT_A_NODE: usize = 64;
/// How often a follower beyond those reads the head instead.
const LOOK_EVERY: Duration = Duration::from_secs(1);

/// For the calls that one peer has waiting at each node.
pub(super) type WatchRoom = Arc<Mutex<BTreeMap<NodeId, Arc<Semaphore>>>>;

/// Answered with true once the node's catalog is past that revision, or false after a [`TURN`].
#[derive(Serialize, Deserialize)]
struct Watch(FilePath, Revision);

impl Call for Watch {
    const METHOD: &'static str = "file.watch";
    type Reply = bool;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

/// The calls that are being held, by path.
#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<Bytes, watch::Sender<()>>>);

impl Watchers {
    pub fn wake(&self, name: &Bytes) {
        self.0.lock().get(name).map(|watchers| watchers.send(()));
    }

    async fn wait(&self, catalog: &Catalog, name: Bytes, after: Revision) -> bool {
        let mut changes = self.0.lock().entry(name.clone()).or_default().subscribe();
        let is_past = async || {
            let entries = catalog.get(vec![name.clone()]).await.unwrap_or_default();
            entries.iter().any(|entry| entry.revision > after)
        };
        let news = async { while !is_past().await && changes.changed().await.is_ok() {} };
        let has_changed = tokio::time::timeout(TURN, news).await.is_ok();
        drop(changes);
        let mut watchers = self.0.lock();
        if watchers.get(&name).is_some_and(|watchers| watchers.is_closed()) {
            watchers.remove(&name);
        }
        has_changed
    }
}

pub(super) fn serve(files: &Files, catalog: &Catalog, board: &Arc<Board>) {
    let service = (catalog.clone(), board.clone());
    files.rpc.router.on(
        &service,
        async |(catalog, board): (Catalog, Arc<Board>), Watch(path, after)| {
            board.watchers.wait(&catalog, path.name(), after).await
        },
    );
}

impl Files {
    /// Waits for a while, and returns whether the head has gone past `seen`.
    async fn watch_at(
        &self,
        home: &Contact,
        path: &FilePath,
        seen: Revision,
    ) -> Result<bool, CallError> {
        let new = || Arc::new(Semaphore::new(MAX_WATCHES_AT_A_NODE));
        let room = self.watch_room.lock().entry(home.id).or_insert_with(new).clone();
        let Ok(_place) = tokio::time::timeout(LOOK_EVERY, room.acquire_owned()).await else {
            return Ok(self.sight(path).await.is_ok_and(|sight| sight.head.revision > seen));
        };
        self.rpc.call(home, &Watch(path.clone(), seen), 2 * TURN).await
    }

    /// Waits until a user has changed the file since `old`, and returns it when it next exists.
    pub async fn next_snapshot(&self, old: &Snapshot) -> Result<Snapshot> {
        let (path, mut seen) = (&old.path, old.revision);
        let mut turn = 0;
        loop {
            let homes = self.view.ring().home_contacts(&path.name());
            let homes = self.rpc.peers.live_first(homes);
            let home = &homes[turn % homes.len()];
            match self.watch_at(home, path, seen).await {
                Ok(true) => {
                    let head = self.sight(path).await?.head;
                    seen = head.revision;
                    match head.into_snapshot(path) {
                        Some(new) if new.summary.version != old.summary.version => return Ok(new),
                        _ => continue,
                    }
                }
                Ok(false) => turn += 1,
                Err(_) => {
                    futures::join!(tokio::time::sleep(RETRY), self.view.ask_for_news());
                    // That home is doubted now, and has gone to the back.
                    turn = if homes.iter().all(|it| self.rpc.peers.doubts(it.id)) {
                        turn + 1
                    } else {
                        0
                    };
                }
            }
        }
    }
}
