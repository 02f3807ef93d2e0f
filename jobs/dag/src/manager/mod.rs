//! The actors that see jobs through.
//!
//! A job's *group* is the first three live nodes in the ranking of its journal. Each runs a member
//! actor for it, which either leads or follows. Nobody appoints them: every node hears of open
//! journals through the catalog, and joins the groups that it finds itself in. That one rule starts
//! followers, replaces lost members, and adopts the jobs of a swarm that has been restarted.

mod follower;
mod leader;
mod liaison;
mod member;
pub mod protocol;
mod scribe;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{Contact, Mailbox, NodeId, Rpc, Supervisor, codec};
use dunlin_placement::{Error, Result, Store, Version};
use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use self::{
    member::{Event, Mandate, Member},
    protocol::{Ask, Lead, Led, Ping, Submit},
};
use crate::{
    JobId, Resources,
    journal::{self, Submission},
    schedule::Site,
    worker::protocol::{Load, Nudge},
};

pub const GROUP: usize = 3;
const LOOK_FOR_JOBS_EVERY: Duration = Duration::from_millis(250);
/// A node whose load has not been heard of for this long is taken to be idle.
const LOAD_FRESH_FOR: Duration = Duration::from_secs(1);

/// What the rest of a node may see of one member, without waiting for its actor.
#[derive(Default)]
struct Seat {
    mailbox: OnceCell<Mailbox<Event>>,
    /// While it leads: the version of its journal, if there is one.
    leads_at: Mutex<Option<Option<Version>>>,
}

/// What the members on one node share.
#[derive(Clone)]
pub struct Managers {
    store: Store,
    me: Contact,
    supervisor: Supervisor,
    seats: Arc<Mutex<BTreeMap<JobId, Arc<Seat>>>>,
    /// The jobs whose journals are open, as far as this node has heard.
    unfinished: Arc<Mutex<BTreeSet<JobId>>>,
    /// Turns to run a job, in the order of asking.
    turns: Arc<Semaphore>,
    /// Room for the jobs that are submitted here, whether they run or wait.
    room: Arc<Semaphore>,
    loads: Arc<Mutex<BTreeMap<NodeId, (Load, Instant)>>>,
    own_slots: usize,
}

impl Managers {
    pub async fn serve(
        store: &Store,
        supervisor: &Supervisor,
        resources: &Resources,
    ) -> Result<()> {
        let managers = Self {
            store: store.clone(),
            me: store.contact().ok_or(Error::Invalid("only a node manages jobs".into()))?,
            supervisor: supervisor.clone(),
            seats: Arc::default(),
            unfinished: Arc::default(),
            turns: Arc::new(Semaphore::new(resources.max_jobs)),
            room: Arc::new(Semaphore::new(resources.max_jobs + resources.max_queued)),
            loads: Arc::default(),
            own_slots: resources.slots,
        };
        managers.answer_calls();
        let unfinished = managers.unfinished.clone();
        let note = move |path, file: Option<_>| match JobId::of_path(&path) {
            Some(job) if file.as_ref().is_some_and(journal::is_open) => {
                _ = unfinished.lock().insert(job)
            }
            Some(job) => _ = unfinished.lock().remove(&job),
            None => {}
        };
        store.observe(journal::FOLDER, note).await?;
        store.rpc().env.spawn(managers.join_groups());
        Ok(())
    }

    fn answer_calls(&self) {
        let router = &self.rpc().router;
        router.on_transfer(self, async |managers: Self, Submit(job, term), submission: Bytes| {
            (managers.accept(job, term, &submission).await, Bytes::new())
        });
        router.on(self, async |managers: Self, Ping(job)| {
            let leads_at = managers.seats.lock().get(&job).and_then(|seat| *seat.leads_at.lock());
            leads_at.map(|version| Lead { version, is_stranded: managers.is_stranded(job) })
        });
        router.on(self, async |managers: Self, Led| {
            let seats = managers.seats.lock();
            seats
                .iter()
                .filter(|(_, seat)| seat.leads_at.lock().is_some())
                .map(|(job, _)| *job)
                .collect()
        });
        router.on_transfer(self, async |managers: Self, Ask(job, request), _| {
            ((), managers.tell(job, |reply| Event::Asked(request, reply)).await.unwrap_or_default())
        });
        router.on(self, async |managers: Self, Nudge(job, node)| {
            managers.tell(job, |noted| Event::Nudged(node, noted)).await;
        });
    }

    fn rpc(&self) -> &Rpc {
        self.store.rpc()
    }

    async fn tell<R: Send + 'static>(
        &self,
        job: JobId,
        event: impl FnOnce(ractor::RpcReplyPort<R>) -> Event,
    ) -> Option<R> {
        let seat = self.seats.lock().get(&job).cloned()?;
        // Its first vertices may end before the call that spawned it has returned.
        let mailbox = seat.mailbox.get_or_try_init(async || Err(())).await.ok()?;
        mailbox.ask(event).await.ok()
    }

    async fn accept(&self, job: JobId, term: u64, submission: &[u8]) -> Result<()> {
        let submission: Submission = codec::decode(submission)
            .map_err(|error| Error::Invalid(format!("the job cannot be read: {error}")))?;
        submission.graph.validate().map_err(Error::Invalid)?;
        if self.seats.lock().contains_key(&job) {
            return Ok(());
        }
        let room = self.room.clone().try_acquire_owned().map_err(|_| {
            Error::Unavailable("its queue of jobs is full; wait, or raise `max_queued`".into())
        })?;
        self.seat(job, Some((Mandate::first(self, job, term, submission), room))).await
    }

    /// Starts this node's member for `job`, unless it has one. Without a mandate it follows.
    async fn seat(&self, job: JobId, first: Option<(Mandate, OwnedSemaphorePermit)>) -> Result<()> {
        let seat = Arc::<Seat>::default();
        if !Arc::ptr_eq(self.seats.lock().entry(job).or_insert(seat.clone()), &seat) {
            return Ok(());
        }
        let (mandate, room) = first.unzip();
        let member = Member { job, managers: self.clone(), seat: seat.clone(), _room: room };
        seat.mailbox
            .get_or_try_init(|| self.supervisor.run_once("manager", member, mandate))
            .await?;
        Ok(())
    }

    async fn join_groups(self) {
        loop {
            let unfinished = self.unfinished.lock().clone();
            for job in unfinished {
                if !self.seats.lock().contains_key(&job) && self.group(job).contains(&self.me.id) {
                    self.seat(job, None).await.ok();
                }
            }
            tokio::time::sleep(LOOK_FOR_JOBS_EVERY).await;
        }
    }

    fn is_up(&self, node: NodeId) -> bool {
        node == self.me.id || !self.rpc().peers.doubts(node)
    }

    fn is_stranded(&self, job: JobId) -> bool {
        !self.store.files().is_able(job.path().as_str())
    }

    /// As this node sees it. Others may see another, and the journal settles who leads.
    fn group(&self, job: JobId) -> Vec<NodeId> {
        let ranked = self.store.ring().rank_for(job.path().as_str().as_bytes());
        ranked
            .into_iter()
            .map(|node| node.id)
            .filter(|node| self.is_up(*node))
            .take(GROUP)
            .collect()
    }

    /// Every member, this node first.
    fn sites(&self) -> Vec<Site> {
        let (ring, mut loads) = (self.store.ring(), self.loads.lock());
        loads.retain(|node, _| ring.member(*node).is_some());
        let site = |member: &dunlin_placement::Member| Site {
            contact: member.contact.clone(),
            zone: member.zone.clone(),
            is_up: self.is_up(member.id()),
            load: match loads.get(&member.id()) {
                Some((load, heard)) if heard.elapsed() < LOAD_FRESH_FOR => *load,
                known => {
                    Load { slots: known.map_or(self.own_slots, |(load, _)| load.slots), demand: 0 }
                }
            },
        };
        let mut sites: Vec<_> = ring.members.iter().map(site).collect();
        let mine = sites.iter().position(|site| site.contact.id == self.me.id);
        sites.rotate_left(mine.unwrap_or(0));
        sites
    }
}
