//! Putting the parts together, as a node or as a client.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use dunlin_gossip::{
    Address, Catalog, Contact, Membership, NodeId, Observer, Rpc, Supervisor, seam::KeyRange,
};

use crate::{
    Error, FilePath, Files, Member, Result, Ring, Settings, Storage, Summary,
    extent::{self, Shelf},
    file::head::Synopsis,
    log::{PAGE_ROWS, Space},
    register::Registers,
    ring::{Application, View, contacts, steward::Steward},
    status,
    upkeep::{Board, Node},
};

/// A node may be started before those that it is told to join.
const JOIN_SEED_PATIENCE: Duration = Duration::from_secs(30);
const CLIENT_SEED_PATIENCE: Duration = Duration::from_secs(2);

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
    files: Files,
    /// A client has none of these.
    node: Option<(Contact, Arc<Board>, Catalog)>,
}

impl Store {
    fn new(rpc: Rpc, view: View, timeout: Duration) -> Self {
        let registers = Registers::new(rpc.clone(), view.clone());
        Self {
            files: Files::new(rpc.clone(), view.clone(), registers, timeout),
            rpc,
            view,
            node: None,
        }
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
        let contact = Contact { id: storage.identity.id, address: config.address.clone() };
        let me = Member::new(contact, config.zone.clone(), config.capacity_bytes);
        let (board, log, disk) =
            (Arc::<Board>::default(), storage.log.clone(), storage.disk.clone());
        let observer = {
            let board = board.clone();
            Arc::new(move |entry: &_| board.catalog_changed(entry))
        };
        let (shelf, catalog) = futures::join!(
            Shelf::open(rpc.env.clone(), disk, log.clone(), board.clone(), me.capacity_bytes),
            Catalog::start(&rpc, supervisor, storage.catalog_index.clone(), observer),
        );
        let (shelf, catalog) = (shelf?, catalog?);
        let (view, replaces) = enter(&rpc, &storage, &me, &config, &shelf).await?;

        let store = Self {
            node: Some((me.contact.clone(), board.clone(), catalog.clone())),
            ..Self::new(rpc.clone(), view, config.timeout)
        };
        let (view, files) = (store.view.clone(), store.files.clone());
        Membership::start(&rpc, supervisor, me.contact.clone(), storage.identity.boots).await?;
        view.serve();
        extent::serve(&rpc, &view, &shelf);
        let home = files.registers.serve(log.clone(), board.clone());
        files.serve(&catalog, &home, &board, supervisor).await?;
        let born_at = storage.identity.born_at;
        let node =
            Node { id: me.id(), files, shelf, home, log, born_at, catalog, board: board.clone() };
        node.start_chores(supervisor).await?;

        let registers = store.files.registers.clone();
        let steward = Steward { rpc, view, registers, me, board: board.clone() };
        steward.start(supervisor).await?;
        status::serve(&node);
        steward.join(replaces).await?;
        board.note_joined();
        Ok(store)
    }

    /// Waits until this node can no longer be the member that it is, and returns why.
    pub async fn ended(&self) -> Error {
        match &self.node {
            Some((_, board, _)) if let Some(cause) = board.ended().await => cause,
            _ => std::future::pending().await,
        }
    }

    pub fn rpc(&self) -> &Rpc {
        &self.rpc
    }

    /// Where this node is reached.
    pub fn contact(&self) -> Option<Contact> {
        self.node.as_ref().map(|(contact, ..)| contact.clone())
    }

    /// Shows `observer` each file under `prefix` that this node has heard of, and from then on
    /// each change that it hears of, a removal as `None`. It may be late, and must not block.
    pub async fn observe(
        &self,
        prefix: &'static str,
        observer: impl Fn(FilePath, Option<Summary>) + Send + Sync + 'static,
    ) -> Result<()> {
        let Some((_, board, catalog)) = &self.node else { return Ok(()) };
        let observer: Observer = Arc::new(move |entry| {
            if entry.key.starts_with(prefix.as_bytes())
                && let (Ok(path), Ok(head)) =
                    (FilePath::of_name(&entry.key), Synopsis::decode(&entry.value))
            {
                observer(path, head.file);
            }
        });
        board.observers.lock().push(observer.clone());
        let mut rest = KeyRange::with_prefix(prefix.as_bytes());
        loop {
            let entries = catalog.scan(rest.clone(), PAGE_ROWS).await?;
            let Some(last) = entries.last() else { return Ok(()) };
            rest.start = KeyRange::successor(&last.key);
            entries.iter().for_each(&*observer);
        }
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    /// An idle client hears of no new member unless it asks.
    pub async fn ask_for_news(&self) {
        self.view.ask_for_news().await;
    }

    /// The newest ring that this peer has heard of.
    pub fn ring(&self) -> Arc<Ring> {
        self.view.ring()
    }
}

/// Finds the swarm that a node belongs to or is to join, and the member that it would replace.
async fn enter(
    rpc: &Rpc,
    storage: &Storage,
    me: &Member,
    config: &NodeConfig,
    shelf: &Shelf,
) -> Result<(View, Option<NodeId>)> {
    let view = async |ring| View::new(rpc.clone(), Some(storage.log.clone()), Arc::new(ring)).await;
    if let Some((ring, known)) =
        storage.ring.as_ref().and_then(|ring| Some((ring, ring.member(me.id())?)))
    {
        if known.zone != me.zone {
            return Err(Error::Invalid(format!(
                "this node joined in zone `{}`, and cannot change it\n  \
                 remove it with `dunlin nodes remove {id}`, and then start it with --replace {id}",
                known.zone,
                id = me.id()
            )));
        } else if known.contact != me.contact {
            ring.check_address(me)?;
            status::refuse_twin(rpc, &known.contact, &shelf.board).await?;
        }
        if let Some(Entry::Join(seeds)) = &config.entry {
            status::refuse_other_swarm(rpc, ring, seeds).await?;
        }
        return Ok((view(ring.clone()).await?, None));
    }

    let mut seeds = match &config.entry {
        Some(Entry::Join(seeds)) => seeds.clone(),
        _ => Vec::new(),
    };
    let known = storage.ring.iter().flat_map(|ring| contacts(&ring.members));
    seeds.extend(known.map(|node| node.address).filter(|address| *address != me.contact.address));
    let is_blank = storage.identity.succeeds.is_none()
        && storage.ring.is_none()
        && shelf.stock().good.is_empty();
    match (&config.entry, &storage.ring) {
        (_, Some(ring)) if ring.has_removed(me.id()) => return Err(Error::removed(me.id())),
        _ if !seeds.is_empty() => {}
        (Some(Entry::Found(settings)), _) if is_blank => {
            tracing::info!("founding a new swarm");
            return Ok((view(Ring::found(me.clone(), settings.clone())).await?, None));
        }
        _ if is_blank => return Err(Storage::belongs_nowhere()),
        // A new swarm would take its extents for garbage.
        _ => {
            return Err(Error::Failed(
                "the folder has data, and has lost track of its swarm: pass --join".into(),
            ));
        }
    }
    tracing::info!(?seeds, "looking for the swarm");
    let ring = status::discover(rpc, &seeds, JOIN_SEED_PATIENCE, config.timeout).await?;

    let at_my_address =
        ring.members.iter().find(|m| m.contact.address == me.contact.address && m.id() != me.id());
    let former =
        storage.identity.succeeds.and_then(|former| at_my_address.map(Member::id).or(former));
    let replaces = former.or(storage.replaces);
    ring.check(&Application { member: me.clone(), replaces, replaced_is_up: false })?;
    warn_of_an_odd_zone(&ring, &me.zone);
    if storage.ring.is_none() && ring.member(me.id()).is_none() {
        // Any registers here are another identity's.
        storage.log.remove_all(Space::Accepted).await?;
    }
    // Through the stored ring, so that it sees whether it has been admitted anew since.
    let view = view(storage.ring.clone().unwrap_or_else(|| Ring::clone(&ring))).await?;
    view.adopt(ring).await?;
    Ok((view, replaces))
}

/// A zone is for good, so one that looks like a slip is worth a word.
fn warn_of_an_odd_zone(ring: &Ring, zone: &str) {
    let zones = BTreeSet::from_iter(ring.members.iter().map(|member| member.zone.as_str()));
    let is_odd = zones.len() >= 3 || zones.iter().any(|it| it.eq_ignore_ascii_case(zone));
    if is_odd && !zones.contains(zone) {
        tracing::warn!(zone, others = ?zones, "this node begins a new zone");
    }
}
