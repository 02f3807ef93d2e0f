//! Where the parts of one node leave word for its chores, and the chores for its status.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use dunlin_gossip::{CatalogEntry, Env, Observer, Revision};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::Instant};

use super::{agenda::Agenda, pace::Pace, setbacks::Setbacks};
use crate::{Epoch, Error, ExtentId, FilePath, file::watch::Watchers, ring::Floor};

/// A write that has reached this node has mostly ended by then.
const LOOK_AFTER: Duration = Duration::from_secs(2);

/// What a node has still to do.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    /// Extents that lack copies. Of an extent's holders, only the first counts it.
    pub under_replicated: u64,
    /// The fewest copies that any of those has.
    pub fewest_copies: Option<u8>,
    /// Copies here that belong on another node.
    pub misplaced: u64,
    /// Deferred appends that wait here.
    pub deferred: u64,
}

#[derive(Default)]
pub struct Board {
    pub pace: Pace,
    pub watchers: Watchers,
    pub observers: Mutex<Vec<Observer>>,
    pub backlog: Mutex<Backlog>,
    pub(super) to_groom: Agenda,
    pub(super) to_collect: Agenda,
    pub(super) to_merge: Agenda,
    pub(super) setbacks: Setbacks,
    /// Extents here that their heads did not need: since when, and the first revision at which
    /// each was seen fenced. Until then it may be linked and dropped again between two looks.
    pub(super) unreferenced: Mutex<BTreeMap<ExtentId, (Instant, Option<Revision>)>>,
    pub(super) wanted_floor: Mutex<Option<Floor>>,
    /// The epoch in which this node last found itself with nothing to hand on.
    pub(super) drained_in: Mutex<Option<Epoch>>,
    pub(super) urged_at: Mutex<Option<Instant>>,
    pub(super) log_is_suspect: AtomicBool,
    has_joined: AtomicBool,
    process: std::sync::OnceLock<u64>,
    ending: watch::Sender<Option<Error>>,
}

impl Board {
    pub fn catalog_changed(&self, entry: &CatalogEntry) {
        self.watchers.wake(&entry.key);
        self.observers.lock().iter().for_each(|observer| observer(entry));
        if let Ok(path) = FilePath::of_name(&entry.key) {
            self.to_collect.note(path.clone(), LOOK_AFTER);
            self.to_groom.note(path, LOOK_AFTER);
        }
    }

    pub fn head_changed_here(&self, name: &[u8]) {
        FilePath::of_name(name).into_iter().for_each(|path| self.to_groom.note(path, LOOK_AFTER));
    }

    pub fn extent_arrived(&self, owner: FilePath) {
        self.to_collect.note(owner, LOOK_AFTER);
    }

    pub fn suspect_the_log(&self) {
        self.log_is_suspect.store(true, Ordering::Relaxed);
    }

    /// The floor that would let this node purge its tombstones, if it has any.
    pub(crate) fn wanted_floor(&self) -> Option<Floor> {
        *self.wanted_floor.lock()
    }

    pub fn is_drained_in(&self, epoch: Epoch) -> bool {
        *self.drained_in.lock() == Some(epoch)
    }

    /// Random, and the same until the node is started again.
    pub fn process(&self, env: &Env) -> u64 {
        *self.process.get_or_init(|| env.random())
    }

    pub fn note_joined(&self) {
        self.has_joined.store(true, Ordering::Relaxed);
    }

    pub fn has_joined(&self) -> bool {
        self.has_joined.load(Ordering::Relaxed)
    }

    /// Says why this node cannot go on as the member that it is.
    pub fn end(&self, cause: Error) {
        self.ending.send_replace(Some(cause));
    }

    pub async fn ended(&self) -> Option<Error> {
        self.ending.subscribe().wait_for(Option::is_some).await.ok()?.clone()
    }
}
