//! Finding whoever can speak for a job: its leader, or else its file.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::Contact;
use dunlin_placement::{Error, Result, Store};
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    JobId, journal,
    manager::protocol::{Ask, Bulletin, Ping, Request},
};

const PING_TIMEOUT: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// How long an accepted job may be without a leader that this peer can reach.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Seeker {
    pub store: Store,
    pub job: JobId,
    /// Who last led.
    pub leader: Arc<Mutex<Option<Contact>>>,
}

impl Seeker {
    pub fn new(store: &Store, job: JobId) -> Self {
        Self { store: store.clone(), job, leader: Arc::default() }
    }

    /// `None` if no node leads the job, and it has no file.
    pub async fn ask(&self, request: Request) -> Result<Option<Bulletin>> {
        let (began, files) = (Instant::now(), self.store.files());
        let mut has_searched = false;
        loop {
            let known = self.leader.lock().clone();
            if let Some(leader) = known
                && let Some(bulletin) = Ask(self.job, request).of(&leader, self.store.rpc()).await
                && !self.had_better_leave(&bulletin).await
            {
                return Ok(Some(bulletin));
            }
            match files.snapshot(&self.job.path()).await? {
                Some(file) if !journal::is_open(&file.summary) => {
                    let report = journal::read_report(files, &file).await?;
                    let results = Some(Err(Error::Failed("its rows are no longer kept".into())));
                    return Ok(Some(Bulletin {
                        report,
                        is_accepted: true,
                        is_stranded: false,
                        results,
                    }));
                }
                // Only now: its leader may have written the report, and gone, since the last look.
                None if has_searched && self.leader.lock().is_none() => return Ok(None),
                _ if began.elapsed() > PATIENCE => {
                    return Err(Error::Unavailable("no node that answers leads it".into()));
                }
                _ if has_searched => sleep(LOOK_EVERY).await,
                _ => {}
            }
            let found = self.search().await;
            (*self.leader.lock(), has_searched) = (found, true);
        }
    }

    /// A leader on the smaller side of a partition counts as lost, though it answers (G8).
    async fn had_better_leave(&self, bulletin: &Bulletin) -> bool {
        bulletin.is_stranded
            && !bulletin.report.state.has_ended()
            && self.able_node().await.is_some()
    }

    pub async fn able_node(&self) -> Option<Contact> {
        self.store.files().able_home(self.job.path().as_str()).await
    }

    async fn search(&self) -> Option<Contact> {
        let ping = |node: Contact| async move {
            let reply = self.store.rpc().call(&node, &Ping(self.job), PING_TIMEOUT).await;
            reply.ok().flatten().map(|_| node)
        };
        let pings: FuturesUnordered<_> = self.ranking().into_iter().map(ping).collect();
        pings.filter_map(std::future::ready).next().await
    }

    pub fn ranking(&self) -> Vec<Contact> {
        self.store
            .rpc()
            .peers
            .live_first(self.store.ring().rank_for(self.job.path().as_str().as_bytes()))
    }
}
