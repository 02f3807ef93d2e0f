//! The actor that sees one job through: it carries out what its `Schedule` decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use dunlin_gossip::{Call, Contact, Mailbox, Rpc, Supervisor, codec, seam::Lane};
use dunlin_placement::{Error, Store};
use parking_lot::Mutex;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OnceCell, watch},
    time::Instant,
};

use crate::{
    CALL_TIMEOUT, Failure, Graph, JobId, LEASE, Output, POLL, Report,
    graph::{Attempt, VertexId},
    schedule::{Ending, Outputs, Schedule, Task},
    worker::{AwaitEnding, Lease, Start, WorkerLease},
};

const MAX_JOBS: usize = 1024;

pub type Verdict = Result<Report, Failure>;

/// An encoded [`Graph`] follows as bulk. Sending it twice starts it once.
#[derive(Serialize, Deserialize)]
pub struct Submit(pub JobId);

impl Call for Submit {
    const METHOD: &'static str = "job.submit";
    type Reply = Result<(), Error>;
}

#[derive(Serialize, Deserialize)]
pub struct AwaitVerdict(pub JobId);

#[derive(Serialize, Deserialize)]
pub enum Standing {
    Running,
    /// An encoded [`Verdict`] follows as bulk.
    Ended,
    Unknown,
}

impl Call for AwaitVerdict {
    const METHOD: &'static str = "job.await";
    type Reply = Standing;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

/// The manager passes it on to the job's workers.
#[derive(Serialize, Deserialize)]
pub struct JobLease(pub JobId, pub Lease);

impl Call for JobLease {
    const METHOD: &'static str = "job.lease";
    type Reply = ();
}

#[derive(Clone)]
struct Handle {
    mailbox: Arc<OnceCell<Mailbox<Event>>>,
    verdict: watch::Receiver<Option<Bytes>>,
}

/// The jobs that this node manages.
#[derive(Clone)]
pub struct Managers {
    store: Store,
    supervisor: Supervisor,
    jobs: Arc<Mutex<BTreeMap<JobId, Handle>>>,
}

impl Managers {
    pub fn serve(store: &Store, supervisor: &Supervisor) {
        let managers =
            Self { store: store.clone(), supervisor: supervisor.clone(), jobs: Arc::default() };
        let router = &store.rpc().router;
        router.on_transfer(&managers, async |managers: Self, Submit(job), graph: Bytes| {
            (managers.accept(job, &graph).await, Bytes::new())
        });
        router.on_transfer(&managers, async |managers: Self, AwaitVerdict(job), _| {
            let Some(Handle { mut verdict, .. }) = managers.handle(job) else {
                return (Standing::Unknown, Bytes::new());
            };
            match tokio::time::timeout(POLL, verdict.wait_for(Option::is_some)).await {
                Ok(Ok(verdict)) => (Standing::Ended, verdict.clone().unwrap_or_default()),
                Ok(Err(_)) => (Standing::Unknown, Bytes::new()),
                Err(_) => (Standing::Running, Bytes::new()),
            }
        });
        router.on(&managers, async |managers: Self, JobLease(job, lease)| {
            if let Some(mailbox) =
                managers.handle(job).and_then(|handle| handle.mailbox.get().cloned())
            {
                mailbox.ask(|done| Event::Lease(lease, done)).await.ok();
            }
        });
    }

    fn handle(&self, job: JobId) -> Option<Handle> {
        self.jobs.lock().get(&job).cloned()
    }

    async fn accept(&self, job: JobId, graph: &[u8]) -> Result<(), Error> {
        let graph: Graph = codec::decode(graph)
            .map_err(|error| Error::Invalid(format!("the job cannot be read: {error}")))?;
        graph.validate().map_err(Error::Invalid)?;
        let (verdict, watched) = watch::channel(None);
        let handle = Handle { mailbox: Arc::default(), verdict: watched };
        {
            let mut jobs = self.jobs.lock();
            if jobs.contains_key(&job) {
                return Ok(());
            } else if jobs.len() >= MAX_JOBS {
                return Err(Error::Unavailable(format!("it already manages {MAX_JOBS} jobs")));
            }
            jobs.insert(job, handle.clone());
        }
        let schedule = Schedule::new(job, graph, Attempt(self.store.rpc().env.random()));
        let state = Run {
            schedule: Some(schedule),
            verdict,
            workers: BTreeSet::new(),
            last_heard: Instant::now(),
        };
        let mailbox = self
            .supervisor
            .run_once("manager", Manager { job, managers: self.clone() }, state)
            .await?;
        handle.mailbox.set(mailbox).ok();
        Ok(())
    }
}

enum Event {
    Begin,
    /// At most one for each task that was started, which bounds the mailbox.
    Ended(VertexId, Attempt, Box<Ending>),
    Lease(Lease, RpcReplyPort<()>),
    CheckLease,
}

struct Manager {
    job: JobId,
    managers: Managers,
}

struct Run {
    /// `None` once there is nothing left to decide.
    schedule: Option<Schedule>,
    verdict: watch::Sender<Option<Bytes>>,
    workers: BTreeSet<Contact>,
    last_heard: Instant,
}

/// However the actor ends, even by a panic, its job is no longer this node's.
impl Drop for Manager {
    fn drop(&mut self) {
        self.managers.jobs.lock().remove(&self.job);
    }
}

impl Manager {
    fn rpc(&self) -> &Rpc {
        self.managers.store.rpc()
    }

    /// Starts what can start, and publishes if nothing is left.
    fn advance(&self, myself: &ActorRef<Event>, run: &mut Run) {
        let (Some(schedule), Some(me)) = (&mut run.schedule, self.rpc().router.id()) else {
            return;
        };
        let mut live = self.managers.store.ring().rank_for(&self.job.0.to_le_bytes());
        live.retain(|node| !self.rpc().peers.doubts(node.id));
        for (node, task) in schedule.start(&live) {
            run.workers.insert(node.clone());
            let (rpc, myself) = (self.rpc().clone(), myself.clone());
            self.rpc().env.spawn(async move {
                let ending =
                    attend(&rpc, &node, &task, &myself).await.unwrap_or_else(Ending::NodeLost);
                myself.send_message(Event::Ended(task.vertex, task.attempt, Box::new(ending))).ok();
            });
        }
        if let Some((report, outputs)) = schedule.finished(me) {
            run.schedule = None;
            let (store, verdict) = (self.managers.store.clone(), run.verdict.clone());
            self.rpc().env.spawn(async move {
                let published: Verdict = publish(&store, outputs).await.map(|()| report);
                verdict.send_replace(Some(codec::encode(&published)));
            });
        }
    }

    fn pass_on(&self, lease: Lease, run: &Run) {
        for node in &run.workers {
            self.rpc().notify(node.clone(), WorkerLease(self.job, lease), CALL_TIMEOUT);
        }
    }
}

/// Starts `task` on `node`, and waits for it as long as the manager lives.
async fn attend(
    rpc: &Rpc,
    node: &Contact,
    task: &Task,
    manager: &ActorRef<Event>,
) -> Result<Ending, String> {
    let started = rpc.transfer(node, &Start, codec::encode(task), CALL_TIMEOUT).await;
    started.map_err(|error| error.to_string())?.0?;
    while manager.get_status() < ractor::ActorStatus::Stopping {
        let ending = rpc.call(node, &AwaitEnding(task.job, task.attempt), CALL_TIMEOUT).await;
        if let Some(ending) = ending.map_err(|error| error.to_string())? {
            return Ok(ending);
        }
    }
    Err("the job has ended".into())
}

/// Each file appears by one change of its head, under an identity that the submitter fixed.
async fn publish(store: &Store, outputs: Outputs) -> Result<(), Failure> {
    for (number, (Output { path, intent }, payload)) in outputs.into_iter().enumerate() {
        let payload = payload.ok_or_else(|| Failure::program(format!("no vertex wrote {path}")))?;
        store
            .files()
            .put_as((intent, dunlin_placement::Condition::Always), &path, payload)
            .await
            .flatten()
            .map_err(|error| match error {
                Error::Unavailable(cause) if number > 0 => Error::Failed(format!(
                    "the outputs before {path} were published, and it was not: {cause}"
                )),
                error => error,
            })?;
    }
    Ok(())
}

impl Actor for Manager {
    type Msg = Event;
    type State = Run;
    type Arguments = Run;

    async fn pre_start(
        &self,
        myself: ActorRef<Event>,
        run: Run,
    ) -> Result<Run, ActorProcessingErr> {
        myself.send_message(Event::Begin)?;
        myself.send_message(Event::CheckLease)?;
        Ok(run)
    }

    async fn handle(
        &self,
        myself: ActorRef<Event>,
        event: Event,
        run: &mut Run,
    ) -> Result<(), ActorProcessingErr> {
        match event {
            Event::Begin => self.advance(&myself, run),
            Event::Ended(vertex, attempt, ending) => {
                match run.schedule.as_mut().map(|schedule| schedule.ended(vertex, attempt, *ending))
                {
                    Some(Err(failure)) => {
                        run.schedule = None;
                        run.verdict.send_replace(Some(codec::encode(&Verdict::Err(failure))));
                        self.pass_on(Lease::Release, run);
                    }
                    _ => self.advance(&myself, run),
                }
            }
            Event::Lease(lease, done) => {
                run.last_heard = Instant::now();
                self.pass_on(lease, run);
                if lease == Lease::Release {
                    myself.stop(None);
                }
                done.send(()).ok();
            }
            // Workers are left to their own leases: the submitter may have given the job to another.
            Event::CheckLease if run.last_heard.elapsed() > LEASE => myself.stop(None),
            Event::CheckLease => drop(myself.send_after(LEASE / 4, || Event::CheckLease)),
        }
        Ok(())
    }
}
