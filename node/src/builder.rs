//! Starting a peer: the real network, disk and index, put under the layers below.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use dunlin_dag::{Programs, Resources};
use dunlin_gossip::{
    Address, Env, NodeId, Router, Rpc, Secret, Supervisor, Transport,
    seam::{Disk, FolderDisk, Index, SledIndex},
};
use dunlin_placement::{Entry, Error as Cause, NodeConfig, Settings, Storage, Store};

use crate::{
    Peer, Result, Vertex,
    error::Doing,
    folder::{Card, NodeFolder},
    jobs,
    limits::Limits,
    peer::Running,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const DEFAULT_LISTEN: &str = "127.0.0.1:0";
const DEFAULT_ZONE: &str = "default";
const MAX_ZONE_BYTES: usize = 64;

/// Says what kind of [`Peer`] to start. Mistakes are reported by [`Builder::start`].
///
/// A node remembers its swarm, secret, addresses, zone and capacity, so a restart needs only
/// [`Builder::dir`].
#[derive(Default, Clone)]
#[must_use]
pub struct Builder {
    dir: Option<PathBuf>,
    founds: bool,
    seeds: Vec<String>,
    replaces: Option<String>,
    secret: Option<String>,
    listen: Option<String>,
    advertise: Option<String>,
    zone: Option<String>,
    capacity_bytes: Option<u64>,
    settings: Vec<(String, String)>,
    timeout: Option<Duration>,
    programs: Programs,
    #[cfg(feature = "query")]
    pub(crate) facilities: dunlin_query::Facilities,
}

impl Builder {
    /// The settings that belong to one node, and not to its swarm.
    pub const NODE_SETTINGS: &[&str] = &Limits::NAMES;

    /// Makes the peer a node, which keeps its share of the data in `dir`.
    pub fn dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { dir: Some(dir.into()), ..self }
    }

    /// Founds a new swarm, unless the folder belongs to one already. Its secret is the one
    /// given, or else a new one, and is written to the file `secret` in the folder.
    pub fn init(self) -> Self {
        Self { founds: true, ..self }
    }

    /// Enters the swarm through any of these nodes, each `HOST:PORT`. A folder that is a member already
    /// needs none of them to answer, and is refused if they are another swarm's.
    pub fn join(self, nodes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { seeds: nodes.into_iter().map(Into::into).collect(), ..self }
    }

    /// Joins in the place of the member with this id, which is removed. That is needed at the
    /// address of a member, since an empty folder there may be a disk that is not mounted.
    pub fn replace(self, id: impl Into<String>) -> Self {
        Self { replaces: Some(id.into()), ..self }
    }

    /// The swarm secret: the text of a node's `secret` file.
    pub fn secret(self, secret: impl Into<String>) -> Self {
        Self { secret: Some(secret.into()), ..self }
    }

    /// The `HOST:PORT` that a node binds. By default it takes a free port on loopback.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// The `HOST:PORT` at which others reach this node, if that is not where it listens.
    pub fn advertise(self, address: impl Into<String>) -> Self {
        Self { advertise: Some(address.into()), ..self }
    }

    /// Names the nodes that may fail together with this one. Copies are spread over zones.
    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: Some(zone.into()), ..self }
    }

    /// The most that this node stores, which also weighs its share. By default, its disk's size.
    pub fn capacity(self, bytes: u64) -> Self {
        Self { capacity_bytes: Some(bytes), ..self }
    }

    /// Lets this node run the vertices of [`crate::Stage`]s that name `name`. Register the same
    /// programs on every node.
    ///
    /// A vertex may be run more than once, and is dropped to cancel it. An error or a panic ends the
    /// job if it comes three times.
    pub fn program<F>(
        mut self,
        name: &str,
        program: impl Fn(Vertex) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        self.programs.insert(jobs::program_name(name), Arc::new(jobs::RustProgram(program)));
        self
    }

    /// Sets one of [`Builder::NODE_SETTINGS`] for this node, or a setting of the whole swarm.
    /// The swarm's are changed only at the node's first start. Later, use [`Peer::set`].
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.settings.push((key.into(), value.into()));
        self
    }

    /// Fails as [`Builder::start`] would after [`Builder::set`] with this key and value.
    pub fn check_setting(key: &str, value: &str) -> Result<()> {
        let checked = match Limits::NAMES.contains(&key) {
            true => Limits::of_this_machine().set(key, value),
            false => Settings::default().set(key, value),
        };
        checked.doing("use that setting")
    }

    /// How long each step of an operation waits for enough nodes. The default is 10 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout.min(MAX_TIMEOUT)), ..self }
    }

    /// Returns once the peer can be used. A node is a settled member by then.
    pub async fn start(self) -> Result<Peer> {
        match self.dir.clone() {
            Some(dir) => {
                let action = format!("start a node in {}", dir.display());
                Box::pin(self.start_node(dir)).await.doing(action)
            }
            None => self.start_client().await.doing("reach the swarm"),
        }
    }

    fn seeds(&self) -> Result<Vec<Address>, Cause> {
        self.seeds.iter().map(|seed| address(seed)).collect()
    }

    fn given_secret(&self) -> Result<Option<Secret>, Cause> {
        let parsed = self.secret.as_deref().map(str::parse::<Secret>).transpose();
        parsed.map_err(|error| Cause::Invalid(error.to_string()))
    }

    async fn start_client(self) -> Result<Peer, Cause> {
        let seeds = self.seeds()?;
        if self.founds || !self.settings.is_empty() {
            return Err(Cause::Invalid(
                "only a node takes `init` or settings: give a folder".into(),
            ));
        } else if seeds.is_empty() {
            return Err(Cause::Invalid("name a node to join, or a folder".into()));
        }
        let secret = self.given_secret()?.ok_or_else(no_secret)?;
        let env = Env::system();
        let transport = Arc::new(Transport::new(env.clone(), secret.clone())?);
        let running = Running::new(Rpc::new(env.clone(), Router::new(env), transport), secret);
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        Ok(Peer::new(Store::client(running.rpc.clone(), &seeds, timeout).await?, running))
    }

    async fn start_node(mut self, dir: PathBuf) -> Result<Peer, Cause> {
        let mut limits = Limits::of_this_machine();
        for (key, value) in self.settings.extract_if(.., |(key, _)| Limits::NAMES.contains(&&**key))
        {
            limits.set(&key, &value)?;
        }
        let entry = self.entry()?;
        if entry.is_none() && !NodeFolder::has_data(&dir) {
            return Err(Storage::belongs_nowhere());
        }

        let folder = NodeFolder::hold(&dir).await?;
        let env = Env::system();
        let secret = self.secret_of(&folder, &env)?;
        let transport = Arc::new(Transport::new(env.clone(), secret.clone())?);
        let rpc = Rpc::new(env.clone(), Router::new(env.clone()), transport.clone());
        let folder = Arc::new(folder);
        let supervisor = Supervisor::start(env.clone()).await?;
        let running =
            Running::new(rpc.clone(), secret.clone()).with(&supervisor, &folder, limits.clone());

        let remembered = folder.card()?.map(|card| card.listen.to_string());
        let listen = self.listen.clone().or(remembered);
        let listen = address(listen.as_deref().unwrap_or(DEFAULT_LISTEN))?;
        let bound = transport.listen(&listen, rpc.router.clone()).await;
        let bound =
            bound.map_err(|error| Cause::Failed(format!("cannot listen on {listen}: {error}")))?;

        let disk: Arc<dyn Disk> = Arc::new(FolderDisk::new(env.clone(), folder.path.clone()));
        let open_index = |name| {
            let folder = folder.path.join("index").join(name);
            env.offload(move || Arc::new(SledIndex::open(folder)) as Arc<dyn Index>)
        };
        let indexes = futures::join!(open_index("log"), open_index("catalog")).into();
        let replaces = self.replaces.as_deref().map(node_id).transpose()?;
        let storage = Storage::open(&rpc, &supervisor, disk.clone(), indexes, replaces).await?;
        let is_new = storage.member().is_none() && folder.card()?.is_none();
        let config = self.config(entry, &storage, &folder, &listen, bound)?;
        let store = Store::node(rpc.clone(), &supervisor, storage, config).await;
        let store = store.inspect_err(|cause| folder.note_ending(cause))?;

        #[cfg(feature = "query")]
        self.add_sql(&store, &folder, &limits)?;
        let resources = Resources {
            programs: std::mem::take(&mut self.programs),
            slots: limits.slots(),
            max_jobs: limits.max_jobs,
            max_queued: limits.max_queued,
            channel_memory_bytes: limits.channel_bytes(),
            disk,
        };
        dunlin_dag::serve(&store, &supervisor, resources).await?;
        folder.keep_secret(&secret)?;
        let id = rpc.router.id().map(|id| id.to_string()).unwrap_or_default();
        folder.keep_card(&Card { id, listen: listen.with_port(bound.port()), removed: false })?;
        // Behind, since a start must not wait for a majority.
        env.spawn(apply_settings(store.clone(), self.settings, is_new));
        #[cfg(feature = "query")]
        let running = running.over(self.facilities.folder.clone());
        let peer = Peer::new(store, running);
        #[cfg(feature = "query")]
        let peer = {
            dunlin_query::serve(&peer.tables.catalog, &supervisor).await?;
            let serving = dunlin_stream::serve(
                &peer.tables,
                &supervisor,
                self.facilities,
                dunlin_stream::Means {
                    memory_bytes: limits.streams_bytes(),
                    cores: limits.stream_cores,
                    bandwidth: limits.stream_bandwidth,
                },
            );
            Peer { fragments: Some(serving.await?), ..peer }
        };
        Ok(peer)
    }

    #[cfg(feature = "query")]
    fn add_sql(
        &mut self,
        store: &Store,
        folder: &NodeFolder,
        limits: &Limits,
    ) -> Result<(), Cause> {
        let facilities = dunlin_query::Facilities {
            vertex_memory_bytes: limits.vertices_bytes() / Resources::most_vertices(limits.slots()),
            scratch: folder.scratch()?,
            allows_programs: limits.allows_programs,
            allowed_folders: limits.allowed_folders.clone(),
            streams: Some(dunlin_stream::STREAMS),
            ..self.facilities.clone()
        };
        let sql = dunlin_query::SqlProgram::new(store, facilities);
        let sql = sql.map_err(|error| Cause::Failed(error.to_string()))?;
        self.programs.insert(dunlin_query::SqlProgram::NAME.into(), Arc::new(sql));
        Ok(())
    }

    fn entry(&self) -> Result<Option<Entry>, Cause> {
        let mut settings = Settings::default();
        self.settings.iter().try_for_each(|(key, value)| settings.set(key, value))?;
        match (self.founds, self.seeds()?) {
            (true, seeds) if seeds.is_empty() => Ok(Some(Entry::Found(settings))),
            (true, _) => Err(Cause::Invalid("a node founds a swarm or joins one, not both".into())),
            (false, seeds) => Ok((!seeds.is_empty()).then_some(Entry::Join(seeds))),
        }
    }

    fn secret_of(&self, folder: &NodeFolder, env: &Env) -> Result<Secret, Cause> {
        match (self.given_secret()?, folder.secret()?) {
            (Some(given), Some(kept)) if given != kept => Err(Cause::Failed(
                "the secret that was given differs from the one in the folder's `secret` file"
                    .into(),
            )),
            (_, Some(kept)) => Ok(kept),
            // A joiner keeps its secret only once the swarm has taken it.
            (given, None) if !self.founds => given.ok_or_else(no_secret),
            (given, None) => {
                let secret = given.unwrap_or_else(|| Secret::generate(env));
                folder.keep_secret(&secret)?;
                Ok(secret)
            }
        }
    }

    fn config(
        &self,
        entry: Option<Entry>,
        storage: &Storage,
        folder: &NodeFolder,
        listen: &Address,
        bound: SocketAddr,
    ) -> Result<NodeConfig, Cause> {
        let known = storage.member();
        let listen = listen.with_port(bound.port());
        let has_moved = folder.card()?.is_none_or(|card| card.listen != listen);
        let address = match (&self.advertise, known) {
            (Some(advertised), _) => address(advertised)?,
            (None, Some(known)) if !has_moved => {
                let address = known.contact.address.clone();
                if address != listen && !bound.ip().is_unspecified() {
                    tracing::warn!(%address, %listen, "it still advertises the address of an earlier start");
                }
                address
            }
            (None, _) if bound.ip().is_unspecified() => {
                return Err(Cause::Invalid(format!(
                    "others cannot dial {listen}: advertise the address that they should use"
                )));
            }
            (None, _) => listen,
        };
        let zone = self
            .zone
            .as_ref()
            .map(|zone| zone.trim().into())
            .or(known.map(|known| known.zone.clone()));
        let zone = zone.unwrap_or_else(|| DEFAULT_ZONE.into());
        if zone.len() > MAX_ZONE_BYTES {
            return Err(Cause::Invalid(format!("a zone's name is at most {MAX_ZONE_BYTES} bytes")));
        }
        let capacity_bytes = match self.capacity_bytes.or(known.map(|known| known.capacity_bytes)) {
            Some(bytes) => bytes,
            None => folder.capacity_bytes()?,
        };
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        Ok(NodeConfig { address, zone, capacity_bytes, entry, timeout })
    }
}

fn address(text: &str) -> Result<Address, Cause> {
    text.parse().map_err(Cause::Invalid)
}

pub(crate) fn node_id(text: &str) -> Result<NodeId, Cause> {
    text.parse().map_err(Cause::Invalid)
}

fn no_secret() -> Cause {
    Cause::Invalid(
        "the swarm secret is needed: it is the file `secret` in any node's folder".into(),
    )
}

/// Only a new node changes them: a restart would undo whatever has been set since.
async fn apply_settings(store: Store, changes: Vec<(String, String)>, is_new: bool) {
    let current = store.ring().settings.clone();
    let mut wanted = current.clone();
    changes.iter().for_each(|(key, value)| drop(wanted.set(key, value)));
    if wanted == current {
        return;
    }
    if !is_new {
        tracing::warn!(
            given = ?changes,
            "the swarm's settings differ, and a restart leaves them: use `dunlin settings set`"
        );
    } else if let Err(error) = store.set(&changes).await {
        tracing::warn!(%error, "the swarm's settings were not changed");
    }
}
