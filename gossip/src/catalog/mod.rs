//! An ordered table on every node, merged by highest revision for each key.
//!
//! The node that learns of a change pushes it to all others, coalesced over a short interval.
//! A large swarm is cut into √n groups, and one node of each passes it on to the rest, so that
//! nobody sends to everyone. Whatever a push misses is found later by comparing digests with a
//! random peer, so a quiet swarm exchanges one digest a node every few seconds.
//!
//! An entry with an empty value is a tombstone. Those below the *floor* are dropped, so a node
//! that slept through one can spread the entry that it buried. The layer above must notice that,
//! and answer with a new tombstone.

mod digests;
mod mend;
mod table;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, SpawnErr};
use serde::{Deserialize, Serialize};

use self::table::Table;
use crate::{
    Call, Liveness, Mailbox, NodeId, Rpc, Supervisor,
    seam::{Index, KeyRange},
};

/// For each node that a push goes to, so that larger swarms coalesce more.
const PUSH_DELAY: Duration = Duration::from_millis(4);
/// Up to this many nodes are one group.
const SMALL_SWARM: usize = 16;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Entries in one message. With the longest keys it is still well under a frame.
const BATCH_ENTRIES: usize = 1024;

/// Orders the values that one key has held.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Revision(pub u64);

impl Revision {
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// For one key the greater entry wins, so merging commutes even if two share a revision.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CatalogEntry {
    pub key: Bytes,
    pub revision: Revision,
    pub value: Bytes,
}

impl CatalogEntry {
    pub fn is_tombstone(&self) -> bool {
        self.value.is_empty()
    }
}

/// Is told of each entry that is news to this node, once it can be read. It must not block.
pub type Observer = Arc<dyn Fn(&CatalogEntry) + Send + Sync>;

#[derive(Serialize, Deserialize)]
struct Push(Vec<CatalogEntry>);

impl Call for Push {
    const METHOD: &'static str = "catalog.push";
    type Reply = ();
}

/// A push that is to be passed on to the receiver's group.
#[derive(Serialize, Deserialize)]
struct Relay(Vec<CatalogEntry>);

impl Call for Relay {
    const METHOD: &'static str = "catalog.relay";
    type Reply = ();
}

#[derive(Clone)]
pub struct Catalog {
    rpc: Rpc,
    table: Arc<Table>,
    writer: Mailbox<Request>,
}

impl Catalog {
    pub async fn start(
        rpc: &Rpc,
        supervisor: &Supervisor,
        index: Arc<dyn Index>,
        observer: Observer,
    ) -> Result<Self, SpawnErr> {
        let table = Arc::new(Table::new(index));
        let writer = Writer { rpc: rpc.clone(), table: table.clone(), observer };
        let catalog =
            Self { rpc: rpc.clone(), table, writer: supervisor.keep("catalog", writer).await? };
        rpc.router.on(&catalog, async |catalog: Self, Push(entries)| {
            catalog.merge(entries).await.ok();
        });
        rpc.router.on(&catalog, async |catalog: Self, Relay(entries)| {
            catalog.writer.ask(|done| Request::Spread(entries, Reach::Group, done)).await.ok();
        });
        mend::start(&catalog);
        Ok(catalog)
    }

    /// Records `entry` and tells the other nodes, both shortly. Digests make up for a loss.
    pub async fn announce(&self, entry: CatalogEntry) {
        self.writer.ask(|done| Request::Spread(vec![entry], Reach::Swarm, done)).await.ok();
    }

    /// Records `entries` on this node. A scan that follows sees them, or something newer.
    pub async fn merge(&self, entries: Vec<CatalogEntry>) -> io::Result<()> {
        Ok(self.writer.ask(|done| Request::Merge(entries, done)).await?)
    }

    pub async fn scan(&self, range: KeyRange, limit: usize) -> io::Result<Vec<CatalogEntry>> {
        let table = self.table.clone();
        self.rpc.env.offload(move || table.scan(&range, limit)).await
    }

    /// Drops the tombstones below `floor`, and takes no more of them.
    pub async fn raise_floor(&self, floor: Revision) -> io::Result<()> {
        *self.table.floor.lock() = floor;
        let mut rest = KeyRange::default();
        loop {
            let mut entries = self.scan(rest.clone(), BATCH_ENTRIES).await?;
            let Some(last) = entries.last() else { return Ok(()) };
            rest.start = KeyRange::successor(&last.key);
            entries.retain(|entry| self.table.has_expired(entry));
            self.merge(entries).await?;
        }
    }

    pub async fn tidy(&self, is_quiet: bool) -> io::Result<()> {
        let table = self.table.clone();
        self.rpc.env.offload(move || table.tidy(is_quiet)).await
    }

    /// The entries for those of `keys` that have one.
    pub async fn get(&self, keys: Vec<Bytes>) -> io::Result<Vec<CatalogEntry>> {
        let table = self.table.clone();
        let get = move || keys.iter().filter_map(|key| table.get(key).transpose()).collect();
        self.rpc.env.offload(get).await
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Group,
    Swarm,
}

enum Request {
    Spread(Vec<CatalogEntry>, Reach, RpcReplyPort<()>),
    Merge(Vec<CatalogEntry>, RpcReplyPort<()>),
    Push,
}

/// The table's only writer. If a write fails it crashes, and its restart recounts the digests.
#[derive(Clone)]
struct Writer {
    rpc: Rpc,
    table: Arc<Table>,
    observer: Observer,
}

/// The newest entry for each key that was announced since the last push.
type Outbox = BTreeMap<Bytes, (CatalogEntry, Reach)>;

impl Writer {
    async fn merge(&self, entries: Vec<CatalogEntry>) -> io::Result<()> {
        let table = self.table.clone();
        self.rpc.env.offload(move || table.merge(entries)).await?.iter().for_each(&*self.observer);
        Ok(())
    }

    /// How many nodes there are, and in how many groups. A node's group follows from its id.
    fn sizes(&self) -> (usize, usize) {
        let nodes = self.rpc.peers.roster().len() + 1;
        (nodes, if nodes <= SMALL_SWARM { 1 } else { nodes.isqrt() })
    }

    async fn push(&self, outbox: &mut Outbox) -> io::Result<()> {
        let own = outbox.values().filter(|(_, reach)| *reach == Reach::Swarm);
        let own: Vec<_> = own.map(|(entry, _)| entry.clone()).collect();
        let entries: Vec<_> =
            std::mem::take(outbox).into_values().map(|(entry, _)| entry).collect();
        let (peers, (_, groups)) = (&self.rpc.peers, self.sizes());
        let group_of = |node: NodeId| node.0 % groups as u64;
        let (mine, mut told) = (self.rpc.router.id().map(group_of), BTreeSet::new());
        for node in peers.roster().iter().filter(|_| !entries.is_empty()) {
            let group = group_of(node.id);
            if Some(group) == mine && peers.liveness(node.id) != Liveness::Down {
                self.rpc.notify(node.clone(), Push(entries.clone()), CALL_TIMEOUT);
            } else if Some(group) != mine
                && !own.is_empty()
                && !told.contains(&group)
                && !peers.doubts(node.id)
            {
                told.insert(group);
                self.rpc.notify(node.clone(), Relay(own.clone()), CALL_TIMEOUT);
            }
        }
        self.merge(entries).await
    }
}

impl Actor for Writer {
    type Msg = Request;
    type State = Outbox;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Request>, (): ()) -> Result<Outbox, ActorProcessingErr> {
        let table = self.table.clone();
        self.rpc.env.offload(move || table.load()).await?;
        Ok(Outbox::new())
    }

    async fn handle(
        &self,
        myself: ActorRef<Request>,
        request: Request,
        outbox: &mut Outbox,
    ) -> Result<(), ActorProcessingErr> {
        match request {
            Request::Spread(entries, reach, done) => {
                done.send(()).ok();
                for entry in entries {
                    if outbox.is_empty() {
                        let (nodes, groups) = self.sizes();
                        myself.send_after(PUSH_DELAY * (nodes / groups) as u32, || Request::Push);
                    }
                    if outbox.get(&entry.key).is_none_or(|(waiting, _)| *waiting < entry) {
                        outbox.insert(entry.key.clone(), (entry, reach));
                    }
                    if outbox.len() >= BATCH_ENTRIES {
                        self.push(outbox).await?;
                    }
                }
            }
            Request::Merge(entries, done) => {
                self.merge(entries).await?;
                done.send(()).ok();
            }
            Request::Push => self.push(outbox).await?,
        }
        Ok(())
    }
}
