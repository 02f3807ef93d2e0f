//! Machines, the processes on them, and what can be done to both.

mod probes;

use std::{
    cell::{OnceCell, RefCell},
    ops::Deref,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use dunlin_dag::{Programs, Resources};
use dunlin_gossip::{
    Address, Env, NodeId, Router, Rpc, Supervisor,
    seam::{Clock, Index, Timestamp},
};
use dunlin_placement::{Entry, Error, NodeConfig, Settings, Storage, Store};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::{
    DiskFaults, Peer, Weather,
    disk::SimDisk,
    index::SimIndex,
    network::{Endpoint, SimNetwork},
};
use crate::dice::Dice;

const TIMEOUT: Duration = Duration::from_secs(10);
/// When simulated time begins: some day in 2027.
const DAWN: Timestamp = Timestamp(1_800_000_000_000);

/// The swarm that a scenario begins with.
#[derive(Clone)]
#[non_exhaustive]
pub struct Setup {
    /// They are numbered from 0.
    pub nodes: usize,
    /// Node `n` is in zone `n % zones`.
    pub zones: usize,
    /// Its type is internal. Programs use [`Setup::set`].
    #[doc(hidden)]
    pub settings: Settings,
    #[doc(hidden)]
    pub programs: Programs,
    /// How many jobs a node leads at once. As many more may wait.
    #[doc(hidden)]
    pub max_jobs: usize,
    /// Makes every file's fsync do nothing, to show that the simulator would notice.
    #[doc(hidden)]
    pub disks_ignore_syncs: bool,
}

impl Setup {
    /// So many nodes in one zone, with the default settings of a real swarm.
    pub fn new(nodes: usize) -> Self {
        Self {
            nodes,
            zones: 1,
            settings: Settings::default(),
            programs: Programs::new(),
            max_jobs: 8,
            disks_ignore_syncs: false,
        }
    }

    /// Changes a setting of the whole swarm, by the name and text that `dunlin settings set` takes.
    ///
    /// ```
    /// use dunlin_chaos::{Setup, simulate_with};
    ///
    /// assert!(Setup::new(3).set("gc_after", "soon").is_err());
    /// simulate_with(&Setup::new(3).set("gc_after", "5s")?, async |swarm| {
    ///     swarm.library.files().put("/a", "old").await?;
    ///     swarm.library.files().put("/a", "new").await?;
    ///     Ok(swarm.come_to_rest().await?)
    /// });
    /// # anyhow::Ok(())
    /// ```
    pub fn set(mut self, name: &str, value: &str) -> anyhow::Result<Self> {
        self.settings.set(name, value)?;
        Ok(self)
    }
}

struct SimClock {
    began: Instant,
    skew_ms: Mutex<i64>,
}

impl Clock for SimClock {
    fn now(&self) -> Timestamp {
        Timestamp(DAWN.plus(self.began.elapsed()).0.saturating_add_signed(*self.skew_ms.lock()))
    }
}

/// Dropping it is SIGKILL.
struct Process {
    rpc: Rpc,
    endpoint: Arc<Endpoint>,
    supervisor: Arc<Mutex<Option<Supervisor>>>,
    /// Set when the node has started, or failed to.
    started: Arc<Mutex<Option<dunlin_placement::Result<Peer>>>>,
}

impl Drop for Process {
    fn drop(&mut self) {
        self.endpoint.unplug();
        self.rpc.env.cancel_tasks();
        self.rpc.router.close();
        self.supervisor.lock().iter().for_each(Supervisor::kill);
    }
}

struct Machine {
    disk: SimDisk,
    /// That of the log, and that of the catalog.
    indexes: [Arc<SimIndex>; 2],
    clock: Arc<SimClock>,
    process: Option<Process>,
    id: Option<NodeId>,
    /// The member whose disk this machine has lost.
    replaces: Option<NodeId>,
}

/// A simulated swarm. Its nodes are numbered from 0, and it dereferences to a client of them.
pub struct Swarm {
    pub(crate) dice: Dice,
    pub(crate) network: SimNetwork,
    setup: Setup,
    began: Instant,
    machines: RefCell<Vec<Machine>>,
    clients: RefCell<Vec<Process>>,
    client: OnceCell<Peer>,
}

impl Deref for Swarm {
    type Target = Peer;

    fn deref(&self) -> &Peer {
        self.client.get().expect("a swarm is handed out only with its client")
    }
}

fn address(name: &str, number: usize) -> Address {
    format!("{name}{number}:7400").parse().expect("it has a host and a port")
}

impl Swarm {
    #[doc(hidden)]
    pub async fn found(seed: u64, setup: Setup) -> anyhow::Result<Self> {
        ensure!(setup.nodes > 0 && setup.zones > 0, "a swarm needs at least one node and one zone");
        let dice = Dice::new(seed);
        let swarm = Self {
            network: SimNetwork::new(dice.clone()),
            dice,
            setup,
            began: Instant::now(),
            machines: RefCell::default(),
            clients: RefCell::default(),
            client: OnceCell::new(),
        };
        for _ in 0..swarm.setup.nodes {
            swarm.add_node();
        }
        swarm.settle().await?;
        swarm.client.set(swarm.new_client().await?).ok();
        Ok(swarm)
    }

    /// How many machines there are, whether up, down or still joining.
    pub fn size(&self) -> usize {
        self.machines.borrow().len()
    }

    fn clock(&self) -> Arc<SimClock> {
        Arc::new(SimClock { began: self.began, skew_ms: Mutex::new(0) })
    }

    fn process(&self, address: Address, clock: Arc<SimClock>) -> Process {
        let env = Env::simulated(self.dice.seed(), clock);
        let router = Router::new(env.clone());
        let endpoint = self.network.plug_in(address, router.clone());
        let rpc = Rpc::new(env, router, endpoint.clone());
        Process { rpc, endpoint, supervisor: Arc::default(), started: Arc::default() }
    }

    fn seeds(&self) -> Vec<Address> {
        (0..self.size()).map(|node| address("node", node)).collect()
    }

    /// Starts a client in a process of its own.
    pub async fn new_client(&self) -> anyhow::Result<Peer> {
        let process = self.process(address("client", self.clients.borrow().len()), self.clock());
        let (rpc, endpoint) = (process.rpc.clone(), process.endpoint.clone());
        self.clients.borrow_mut().push(process);
        Ok(Peer::new(Store::client(rpc, &self.seeds(), TIMEOUT).await?, endpoint))
    }

    /// Starts a node on a new machine, and returns its number while it is still joining.
    pub fn add_node(&self) -> usize {
        let disk = SimDisk::new(self.dice.clone(), self.setup.disks_ignore_syncs);
        let machine = Machine {
            disk,
            indexes: Default::default(),
            clock: self.clock(),
            process: None,
            id: None,
            replaces: None,
        };
        self.machines.borrow_mut().push(machine);
        self.start(self.size() - 1);
        self.size() - 1
    }

    /// Starts the node unless it runs already. One whose start failed is tried again.
    pub fn start(&self, node: usize) {
        if self.failure(node).is_some() {
            self.kill(node);
        }
        let entry = match node {
            0 if self.client.get().is_none() || self.size() == 1 => {
                Entry::Found(self.setup.settings.clone())
            }
            _ => Entry::Join(self.seeds()),
        };
        let machine = &mut self.machines.borrow_mut()[node];
        if machine.process.is_some() {
            return;
        }
        let (address, zone) = (address("node", node), format!("zone{}", node % self.setup.zones));
        let process = self.process(address.clone(), machine.clock.clone());
        let config = NodeConfig {
            address,
            zone,
            capacity_bytes: 1 << 40,
            entry: Some(entry),
            timeout: TIMEOUT,
        };
        let (disk, indexes) =
            (machine.disk.mount(), machine.indexes.clone().map(|index| index as Arc<dyn Index>));
        let resources = Resources {
            programs: self.setup.programs.clone(),
            slots: 2,
            max_jobs: self.setup.max_jobs,
            max_queued: self.setup.max_jobs,
            channel_memory_bytes: 1024,
            disk: disk.clone(),
        };

        let (rpc, supervised, started) =
            (process.rpc.clone(), process.supervisor.clone(), process.started.clone());
        let (replaces, endpoint) = (machine.replaces, process.endpoint.clone());
        let boot = async move {
            let supervisor = Supervisor::start(rpc.env.clone()).await?;
            *supervised.lock() = Some(supervisor.clone());
            let storage = Storage::open(&rpc, &supervisor, disk, indexes, replaces).await?;
            let store = Store::node(rpc, &supervisor, storage, config).await?;
            dunlin_dag::serve(&store, &supervisor, resources).await?;
            Ok(Peer::new(store, endpoint))
        };
        process.rpc.env.spawn(async move {
            let outcome = boot.await;
            *started.lock() = Some(outcome.clone());
            if let Ok(peer) = outcome {
                let ending = peer.store.ended().await;
                *started.lock() = Some(Err(ending));
            }
        });
        machine.process = Some(process);
    }

    /// SIGKILL: the page cache lives on.
    pub fn kill(&self, node: usize) {
        self.crash(node, false);
    }

    /// Drops whatever the node had not synced.
    pub fn cut_power(&self, node: usize) {
        self.crash(node, true);
    }

    fn crash(&self, node: usize, loses_power: bool) {
        let machine = &mut self.machines.borrow_mut()[node];
        machine.id =
            machine.process.take().and_then(|process| process.rpc.router.id()).or(machine.id);
        machine.disk.unmount();
        if loses_power {
            machine.disk.cut_power();
        }
        machine.indexes = machine
            .indexes
            .each_ref()
            .map(|index| Arc::new(index.after_crash(&self.dice, loses_power)));
    }

    /// They last until they are set again, or the node is killed.
    pub fn set_disk_faults(&self, node: usize, faults: DiskFaults) {
        self.disk(node).set_faults(faults);
    }

    /// The nodes that are up, and members.
    pub fn members(&self) -> Vec<usize> {
        (0..self.size()).filter(|node| self.peer(*node).is_some()).collect()
    }

    /// Starts every node that is down.
    pub fn start_all(&self) {
        (0..self.size()).for_each(|node| self.start(node));
    }

    /// Waits until every node that was started is a member or has been removed, and all know the
    /// same settled ring. One that fails to start is started again, as an init system would.
    pub async fn settle(&self) -> anyhow::Result<()> {
        let mut last_failure = None;
        for tick in 0..6000 {
            let mut rings = Vec::new();
            for node in
                (0..self.size()).filter(|node| self.machines.borrow()[*node].process.is_some())
            {
                match self.failure(node) {
                    Some(Error::Removed(_)) => self.kill(node),
                    Some(error) if tick % 20 == 0 => {
                        last_failure = Some(format!("; node {node} did not start: {error}"));
                        self.start(node);
                        rings.push(None);
                    }
                    _ => rings.push(
                        self.peer(node)
                            .map(|peer| peer.store.ring())
                            .filter(|ring| ring.member(self.id(node)).is_some()),
                    ),
                }
            }
            if rings.iter().all(|ring| {
                ring.as_ref().is_some_and(|ring| ring.is_settled()) && *ring == rings[0]
            }) {
                return Ok(());
            }
            sleep(Duration::from_millis(50)).await;
        }
        let rings: Vec<_> =
            self.members().into_iter().map(|node| self.via(node).store.ring()).collect();
        let newest = rings.iter().max_by_key(|ring| ring.epoch);
        bail!("the swarm did not settle{}\n{newest:?}", last_failure.unwrap_or_default())
    }

    /// The node as a peer, if it is up and a member.
    pub fn peer(&self, node: usize) -> Option<Peer> {
        self.machines.borrow()[node].process.as_ref()?.started.lock().clone()?.ok()
    }

    /// The node as a peer.
    ///
    /// # Panics
    /// If the node is not up.
    pub fn via(&self, node: usize) -> Peer {
        self.peer(node).unwrap_or_else(|| panic!("node {node} is not up"))
    }

    pub(crate) fn disk(&self, node: usize) -> SimDisk {
        self.machines.borrow()[node].disk.clone()
    }

    /// A node that holds the first bytes of the file.
    pub async fn holder_of(&self, path: &str) -> anyhow::Result<usize> {
        let pieces = self.files().locate(&self.snapshot(path).await?).await?;
        let holder = pieces.first().and_then(|piece| piece.holders.first());
        Ok(self.node_with(*holder.with_context(|| format!("no node holds any of {path}"))?))
    }

    /// Sets the node's wall clock so far ahead of the true time, or behind it.
    pub fn skew_clock(&self, node: usize, milliseconds: i64) {
        *self.machines.borrow()[node].clock.skew_ms.lock() = milliseconds;
    }

    /// Every node and client, nodes first.
    pub(crate) fn addresses(&self) -> Vec<Address> {
        let clients = (0..self.clients.borrow().len()).map(|client| address("client", client));
        self.seeds().into_iter().chain(clients).collect()
    }

    /// Cuts `nodes` off from all other nodes and clients, but not from any that are added later.
    pub fn isolate(&self, nodes: &[usize]) {
        let addresses = self.addresses();
        for (_, outside) in
            addresses.iter().enumerate().filter(|(number, _)| !nodes.contains(number))
        {
            for inside in nodes.iter().map(|node| &addresses[*node]) {
                self.network.cut(inside, outside);
                self.network.cut(outside, inside);
            }
        }
    }

    /// Ends a client as SIGKILL would.
    pub fn kill_client(&self, client: &Peer) {
        client.endpoint.unplug();
        client.store.rpc().env.cancel_tasks();
    }

    /// Ends every [`Swarm::isolate`].
    pub fn heal(&self) {
        self.network.heal();
    }

    /// It holds on every link, until it is set again.
    pub fn set_weather(&self, weather: Weather) {
        self.network.set_weather(weather);
    }

    /// Lets simulated time pass.
    pub async fn wait(&self, time: Duration) {
        sleep(time).await;
    }
}
