//! Keeping fragments running.
//!
//! Every node hears of tables through the catalog, and has a **warden** for each that is a stream, a
//! query or a followed dataframe. The wardens on the first three live nodes of its name are the
//! table's **managers**. One leads, under a term that it has got by replacing the table's charter,
//! and tells each node's **worker** which fragments to run. The others watch it, and take over.

mod charter;
mod manager;
mod protocol;
mod warden;
mod worker;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_gossip::Supervisor;
use dunlin_query::Facilities;
use ractor::{Actor, ActorProcessingErr, ActorRef};
use tokio_util::task::AbortOnDropHandle;

pub use self::{
    charter::Charter,
    worker::{Gauges, Worker},
};
use crate::{
    Client, bell::Heard, book::Library, folder, fragment::Site, intake::Keepers,
    scheduler::Scheduler, steward,
};

/// Of wardens and managers.
const TURN: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone)]
struct Crew {
    client: Client,
    heard: Arc<Heard>,
    keepers: Arc<Keepers>,
    worker: Arc<Worker>,
    known: Arc<steward::Known>,
}

/// What a node has for streams and their queries.
#[derive(Debug, Clone, Copy)]
pub struct Means {
    pub memory_bytes: usize,
    pub cores: f64,
    /// Bytes a second that its fragments read and write, if that is limited.
    pub bandwidth: Option<u64>,
}

type Task = AbortOnDropHandle<Option<()>>;

/// Lets this node keep streams, and run and manage fragments.
pub async fn serve(
    client: &Client,
    supervisor: &Supervisor,
    facilities: Facilities,
    means: Means,
) -> dunlin_placement::Result<Arc<Worker>> {
    let library = Library::new(client.store().clone(), means.memory_bytes);
    let keepers = Keepers::serve(client.catalog.clone(), library.clone());
    let (facilities, scheduler) = (facilities.into(), Scheduler::new(means.cores));
    let site = Site { client: client.clone(), library, facilities, scheduler };
    let crew = Crew {
        heard: Heard::serve(client.store()).await?,
        worker: Worker::serve(site, keepers.clone(), means.bandwidth),
        keepers,
        known: Arc::default(),
        client: client.clone(),
    };
    supervisor.keep("streams", crew.clone()).await?;
    Ok(crew.worker)
}

impl Actor for Crew {
    type Msg = ();
    /// The wardens by name, and the node's turn as steward.
    type State = (BTreeMap<String, Task>, Task);
    type Arguments = ();

    async fn pre_start(
        &self,
        myself: ActorRef<()>,
        (): (),
    ) -> Result<Self::State, ActorProcessingErr> {
        self.heard.stir_all();
        myself.send_after(LOOK_EVERY, || ());
        let store = self.client.store();
        let steward = store.rpc().env.spawn(steward::serve(store.clone(), self.known.clone()));
        Ok((BTreeMap::new(), AbortOnDropHandle::new(steward)))
    }

    async fn handle(
        &self,
        myself: ActorRef<()>,
        (): (),
        (wardens, _): &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let store = self.client.store();
        wardens.retain(|_, warden| !warden.is_finished());
        for name in self.heard.take_stirred(|name| !wardens.contains_key(name)) {
            let warden = store.rpc().env.spawn(self.clone().ward(name.clone()));
            wardens.insert(name, AbortOnDropHandle::new(warden));
        }
        self.worker.stop_forsaken();
        self.keepers.drop_idle(|table| {
            folder::log(table).is_ok_and(|log| {
                self.heard.file(&log).is_some() && store.files().is_first_home(&log)
            })
        });
        myself.send_after(if wardens.is_empty() { TURN } else { LOOK_EVERY }, || ());
        Ok(())
    }
}
