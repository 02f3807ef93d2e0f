//! Finding whoever can speak for a job: its leader, or else its file.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Contact, Vigil};
use dunlin_placement::{Error, Result, Store};
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::time::sleep;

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
    /// Whether this peer can hand the job over again.
    pub is_submitter: bool,
}

impl Seeker {
    pub fn new(store: &Store, job: JobId) -> Self {
        Self { store: store.clone(), job, leader: Arc::default(), is_submitter: false }
    }

    /// `None` if no node leads the job, and it has no file.
    pub async fn ask(&self, request: Request) -> Result<Option<Bulletin>> {
        let (mut vigil, files) = (Vigil::begin(), self.store.files());
        let (mut has_searched, mut has_left) = (false, false);
        loop {
            let known = self.leader.lock().clone();
            if let Some(leader) = &known
                && let Some(bulletin) = Ask(self.job, request).of(leader, self.store.rpc()).await
            {
                has_left = self.had_better_leave(&bulletin).await;
                if !has_left {
                    return Ok(Some(bulletin));
                }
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
                _ if vigil.has_outlasted(PATIENCE) => {
                    return Err(Error::Unavailable("no node that answers leads it".into()));
                }
                _ if has_searched => sleep(LOOK_EVERY).await,
                _ => {}
            }
            let found = self.search(has_left).await;
            let mut leader = self.leader.lock();
            // Another task may have handed it over meanwhile.
            if *leader == known {
                *leader = found;
            }
            has_searched = true;
        }
    }

    /// A leader on the smaller side of a partition counts as lost, if another can follow it (G8).
    async fn had_better_leave(&self, bulletin: &Bulletin) -> bool {
        bulletin.is_stranded
            && !bulletin.report.state.has_ended()
            && (bulletin.is_accepted || self.is_submitter)
            && !self.able_nodes().await.is_empty()
    }

    pub async fn able_nodes(&self) -> Vec<Contact> {
        self.store.files().able_homes(self.job.path().as_str()).await
    }

    /// A stranded leader is the last choice, and none for whoever has just left one.
    async fn search(&self, has_left: bool) -> Option<Contact> {
        let ping = |node: Contact| async move {
            (self.store.rpc().call(&node, &Ping(self.job), PING_TIMEOUT).await, node)
        };
        let mut pings: FuturesUnordered<_> = self.ranking().into_iter().map(ping).collect();
        let mut stranded = None;
        while let Some((reply, node)) = pings.next().await {
            match reply {
                Ok(Some(lead)) if lead.is_stranded => stranded = Some(node),
                Ok(Some(_)) => return Some(node),
                Ok(None) | Err(_) => {}
            }
        }
        stranded.filter(|_| !has_left)
    }

    pub fn ranking(&self) -> Vec<Contact> {
        self.store
            .rpc()
            .peers
            .live_first(self.store.ring().rank_for(self.job.path().as_str().as_bytes()))
    }
}
