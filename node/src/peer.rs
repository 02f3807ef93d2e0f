use std::{collections::BTreeMap, sync::Arc};

use dunlin_gossip::{Rpc, Secret, Supervisor};
use dunlin_placement::{Grant, Settings, Store};

use crate::{
    Builder, Consistency, Error, ErrorKind, Files, Result, Status, builder::node_id, error::Doing,
    folder::NodeFolder, limits::Limits,
};

/// A node or a client of a swarm. Clones are the same peer, which stops when the last is dropped.
#[derive(Clone)]
pub struct Peer {
    pub(crate) store: Store,
    pub(crate) running: Arc<Running>,
    /// Everything, except in the clones by which gateways act for an access key.
    pub(crate) grant: Arc<Grant>,
    #[cfg(feature = "query")]
    pub(crate) tables: dunlin_stream::Client,
    /// Of a node.
    #[cfg(feature = "query")]
    pub(crate) fragments: Option<Arc<dunlin_stream::Worker>>,
}

/// What a peer has started, from the first moment: dropping it ends all of that.
pub(crate) struct Running {
    pub rpc: Rpc,
    pub secret: Secret,
    /// Of a node.
    pub limits: Option<Limits>,
    node: std::sync::Mutex<Option<(Supervisor, Arc<NodeFolder>)>>,
    /// Where its scripts' files are, if not in the swarm.
    #[cfg(feature = "query")]
    pub inputs: Option<std::path::PathBuf>,
}

impl Running {
    pub fn new(rpc: Rpc, secret: Secret) -> Self {
        Self {
            rpc,
            secret,
            limits: None,
            node: None.into(),
            #[cfg(feature = "query")]
            inputs: None,
        }
    }

    #[cfg(feature = "query")]
    pub fn over(mut self, inputs: Option<std::path::PathBuf>) -> Self {
        self.inputs = inputs;
        self
    }

    pub fn with(
        mut self,
        supervisor: &Supervisor,
        folder: &Arc<NodeFolder>,
        limits: Limits,
    ) -> Self {
        self.limits = Some(limits);
        self.node = Some((supervisor.clone(), folder.clone())).into();
        self
    }

    /// Stops serving at once. The folder is let go only when nothing can write to it any more.
    fn halt(&self) -> impl Future<Output = ()> + use<> {
        let node = self.node.lock().ok().and_then(|mut node| node.take());
        let env = self.rpc.env.clone();
        env.cancel_tasks();
        self.rpc.router.close();
        async move {
            if let Some((supervisor, _)) = &node {
                supervisor.kill_and_wait().await;
            }
            env.tasks_ended().await;
            drop(node);
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.rpc.env.runtime().spawn(self.halt());
    }
}

impl Peer {
    /// Begins the description of a peer.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(store: Store, running: Running) -> Self {
        Self {
            #[cfg(feature = "query")]
            tables: dunlin_stream::Client::new(store.clone()),
            #[cfg(feature = "query")]
            fragments: None,
            store,
            running: Arc::new(running),
            grant: Arc::default(),
        }
    }

    /// For `dunlin-chaos`, whose nodes and clients run on a simulated network.
    #[doc(hidden)]
    pub fn simulated(store: Store) -> Self {
        let running = Running::new(store.rpc().clone(), Secret::generate(&store.rpc().env));
        Self::new(store, running)
    }

    pub(crate) fn check_running(&self) -> Result<()> {
        if self.running.rpc.env.is_stopped() { Err(stopped()) } else { Ok(()) }
    }

    /// For a wait that has no timeout.
    pub(crate) async fn while_running<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.running.rpc.env.stopped() => Err(stopped()),
            value = wait => Ok(value),
        }
    }

    /// The swarm's files.
    pub fn files(&self) -> Files {
        let inner = self.store.files().clone();
        Files { peer: self.clone(), inner, consistency: Consistency::Strict }
    }

    /// This node's id. A client has none.
    pub fn id(&self) -> Option<String> {
        self.store.rpc().router.id().map(|id| id.to_string())
    }

    /// The `HOST:PORT` at which others can join through this node. A client has none.
    pub fn address(&self) -> Option<String> {
        self.store.contact().map(|contact| contact.address.to_string())
    }

    /// The swarm secret, which others need to join.
    pub fn secret(&self) -> &str {
        self.running.secret.reveal()
    }

    /// Asks every node how it is. This needs no majority.
    pub async fn status(&self) -> Result<Status> {
        self.check_running()?;
        self.store.status().await.map(Status::of).doing("get the swarm's status")
    }

    /// The swarm-wide settings as this peer last heard them, in text as people type it.
    pub fn settings(&self) -> BTreeMap<String, String> {
        as_text(&self.store.ring().settings)
    }

    /// Changes swarm-wide settings, all or none, and returns them as they then are.
    pub async fn set(
        &self,
        changes: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<BTreeMap<String, String>> {
        self.check_running()?;
        let changes: Vec<_> = changes.into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        Ok(as_text(&self.store.set(&changes).await.doing("change the settings")?))
    }

    /// Has a node hand its data on, and then leave the swarm. This returns at once, and
    /// [`Peer::status`] shows the progress. A node that is down leaves when it is back.
    pub async fn drain_node(&self, id: &str) -> Result<()> {
        self.check_running()?;
        async { self.store.drain(node_id(id)?).await }.await.doing(format_args!("remove node {id}"))
    }

    /// Removes a node without waiting for its data: whatever only it holds is lost, which
    /// [`crate::FsckOptions::without`] tells beforehand. This needs a majority.
    pub async fn dismiss_node(&self, id: &str) -> Result<()> {
        self.check_running()?;
        async { self.store.dismiss(node_id(id)?).await }
            .await
            .doing(format_args!("remove node {id}"))
    }

    /// Like [`Peer::dismiss_node`], even without a majority. The swarm then goes on with what the
    /// remaining nodes know, which may lack acknowledged writes. The node must never run again.
    pub async fn write_off_node(&self, id: &str) -> Result<()> {
        self.check_running()?;
        async { self.store.write_off(node_id(id)?).await }
            .await
            .doing(format_args!("remove node {id}"))
    }

    /// Waits until this node can no longer be the member that it is, and returns why. Stop it then.
    /// After [`crate::ErrorKind::Damaged`] start it again, and it rejoins as a new member.
    pub async fn ended(&self) -> Error {
        let Ok(cause) = self.while_running(self.store.ended()).await else { return stopped() };
        if let Ok(node) = self.running.node.lock() {
            node.iter().for_each(|(_, folder)| folder.note_ending(&cause));
        }
        Error::of(cause, "go on")
    }

    /// Stops the peer, and returns when its port and its folder are free. Whatever it has
    /// acknowledged is on disk already, so this is no safer than being killed. Calls on its clones
    /// and handles then fail with [`ErrorKind::Stopped`].
    pub async fn stop(self) {
        self.running.halt().await;
    }
}

impl std::fmt::Debug for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Peer").field("id", &self.id()).finish_non_exhaustive()
    }
}

fn stopped() -> Error {
    Error::new(ErrorKind::Stopped, "the peer has been stopped")
}

fn as_text(settings: &Settings) -> BTreeMap<String, String> {
    settings.pairs().into_iter().map(|(key, value)| (key.into(), value)).collect()
}
