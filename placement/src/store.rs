//! Putting the parts together, as a node or as a client.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{
    Address, Catalog, Contact, Membership, NodeId, Rpc, Supervisor, codec,
    seam::{Disk, Index},
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    Error, Files, Member, Result, Ring, Settings,
    extent::Shelf,
    log::{Log, Record, Space},
    register::Registers,
    ring::{View, steward::Steward},
    status,
};

/// A node may be started before those that it is told to join.
const JOIN_SEED_PATIENCE: Duration = Duration::from_secs(30);
const CLIENT_SEED_PATIENCE: Duration = Duration::from_secs(2);
const IDENTITY_RECORD: &[u8] = b"identity";

/// It is kept in the log, beside the node's promises. Whatever loses those loses the identity
/// too, so a node can never come back under its old name with no memory.
#[derive(Serialize, Deserialize)]
struct Identity {
    id: NodeId,
    boots: u32,
}

/// A node's folder, opened and recovered.
pub struct Storage {
    disk: Arc<dyn Disk>,
    log: Log,
    catalog_index: Arc<dyn Index>,
    identity: Identity,
    ring: Option<Ring>,
}

impl Storage {
    pub async fn open(
        rpc: &Rpc,
        supervisor: &Supervisor,
        disk: Arc<dyn Disk>,
        [log_index, catalog_index]: [Arc<dyn Index>; 2],
    ) -> Result<Self> {
        let log = Log::open(rpc.env.clone(), supervisor, disk.clone(), log_index).await?;
        let identity = match log.get(Space::Node, IDENTITY_RECORD).await? {
            Some(Identity { id, boots }) => Identity { id, boots: boots + 1 },
            None => Identity { id: NodeId(rpc.env.random()), boots: 1 },
        };
        log.put(Record::new(Space::Node, IDENTITY_RECORD).body(codec::encode(&identity))).await?;
        rpc.router.identify(identity.id);
        Ok(Self { ring: View::stored(&log).await?, disk, log, catalog_index, identity })
    }

    pub fn belongs_nowhere() -> Error {
        Error::Invalid(
            "the folder holds no node\n  if its disk is not mounted, mount it; a new node needs \
             --join, or --init to found a swarm"
                .into(),
        )
    }

    /// This node as its swarm last knew it.
    pub fn member(&self) -> Option<&Member> {
        self.ring.as_ref()?.everyone().find(|member| member.id() == self.identity.id)
    }
}

/// How a node that is in no swarm yet enters one. A member ignores it.
#[derive(Debug, Clone)]
pub enum Entry {
    Found(Settings),
    Join(Vec<Address>),
}

#[derive(Debug, Clone)]
pub struct NodeConfig {
    /// Where other nodes reach this one.
    pub address: Address,
    pub zone: String,
    pub capacity_bytes: u64,
    pub entry: Option<Entry>,
    pub timeout: Duration,
}

/// One peer's handle on the swarm's storage.
#[derive(Clone)]
pub struct Store {
    pub(crate) rpc: Rpc,
    pub(crate) view: View,
    registers: Registers,
    files: Files,
    /// A client has none.
    address: Option<Address>,
    timeout: Duration,
}

impl Store {
    fn new(rpc: Rpc, view: View, timeout: Duration) -> Self {
        let registers = Registers::new(rpc.clone(), view.clone());
        let files = Files::new(rpc.clone(), view.clone(), registers.clone(), timeout);
        Self { rpc, view, registers, files, address: None, timeout }
    }

    /// A peer that stores nothing.
    pub async fn client(rpc: Rpc, seeds: &[Address], timeout: Duration) -> Result<Self> {
        let ring =
            status::discover(&rpc, seeds, timeout.min(CLIENT_SEED_PATIENCE), timeout).await?;
        Ok(Self::new(rpc.clone(), View::new(rpc, None, ring).await?, timeout))
    }

    /// Starts serving, and returns once this node is a member. A restart needs no other node.
    pub async fn node(
        rpc: Rpc,
        supervisor: &Supervisor,
        storage: Storage,
        config: NodeConfig,
    ) -> Result<Self> {
        let contact = Contact { id: storage.identity.id, address: config.address };
        let me = Member { contact, zone: config.zone, capacity_bytes: config.capacity_bytes };
        if let Some(known) = storage.member().filter(|known| known.zone != me.zone) {
            return Err(Error::Invalid(format!(
                "this node joined in zone `{}`, and cannot change it",
                known.zone
            )));
        }
        let Storage { disk, log, catalog_index, identity, ring } = storage;
        let ring = match (ring, config.entry) {
            (Some(ring), _) => Arc::new(ring),
            (None, Some(Entry::Found(settings))) => Arc::new(Ring::found(me.clone(), settings)),
            (None, Some(Entry::Join(seeds))) => {
                let ring =
                    status::discover(&rpc, &seeds, JOIN_SEED_PATIENCE, config.timeout).await?;
                ring.check_joiner(&me).map(|()| ring)?
            }
            (None, None) => return Err(Storage::belongs_nowhere()),
        };

        let mut store = Self::new(
            rpc.clone(),
            View::new(rpc.clone(), Some(log.clone()), ring).await?,
            config.timeout,
        );
        store.address = Some(me.contact.address.clone());
        let shelf = Shelf::open(rpc.env.clone(), disk, log.clone(), me.capacity_bytes).await?;
        let catalog = Catalog::start(&rpc, supervisor, catalog_index).await?;
        Membership::start(&rpc, supervisor, me.contact.clone(), identity.boots).await?;
        store.view.serve();
        store.registers.serve(log);
        shelf.serve(&rpc);
        store.files.serve(&catalog, supervisor).await?;

        let steward = Steward {
            rpc: rpc.clone(),
            view: store.view.clone(),
            registers: store.registers.clone(),
            me,
        };
        steward.start(supervisor).await?;
        status::serve(&rpc, &store.view, shelf);
        steward.join().await?;
        Ok(store)
    }

    pub fn rpc(&self) -> &Rpc {
        &self.rpc
    }

    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    /// The newest ring that this peer has heard of.
    pub fn ring(&self) -> Arc<Ring> {
        self.view.ring()
    }

    /// Changes settings for the whole swarm, all or none, and returns them as they then are.
    pub async fn set(&self, changes: &[(String, String)]) -> Result<Settings> {
        let deadline = Instant::now() + self.timeout;
        let mut attempt = 0;
        loop {
            let ring = self.ring();
            let mut settings = ring.settings.clone();
            changes.iter().try_for_each(|(key, value)| settings.set(key, value))?;
            // A new epoch would make a join in progress hand everything over again.
            let decided = match ring.next {
                None => self.registers.decide(&ring, ring.with_settings(settings.clone())).await,
                Some(_) => {
                    Err(Error::Unavailable("a node is joining, and settings wait for that".into()))
                }
            };
            match decided {
                Ok(ring) if ring.settings == settings => return Ok(settings),
                Ok(_) if Instant::now() < deadline => {}
                Ok(_) => return Err(Error::Unavailable("the ring kept changing".into())),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => {
                    self.rpc.env.back_off(attempt).await;
                    self.view.ask_for_news().await;
                }
            }
            attempt += 1;
        }
    }
}
