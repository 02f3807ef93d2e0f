//! Running vertices on this node, and keeping their channels for as long as their job lives.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc};

use bytes::Bytes;
use dunlin_gossip::{Call, codec, seam::Lane};
use dunlin_placement::{Error, Store};
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Context, Failure, JobId, LEASE, POLL, Programs, Resources,
    channel::{ChannelSpace, Channels, Fetch},
    graph::Attempt,
    schedule::{Ending, Task},
};

const MAX_JOBS: usize = 4096;

/// An encoded [`Task`] follows as bulk. Sending it twice starts it once.
#[derive(Serialize, Deserialize)]
pub struct Start;

impl Call for Start {
    const METHOD: &'static str = "vertex.start";
    type Reply = Result<(), String>;
}

/// Answered with `None` if the attempt is still waiting or running after a while.
#[derive(Serialize, Deserialize)]
pub struct AwaitEnding(pub JobId, pub Attempt);

impl Call for AwaitEnding {
    const METHOD: &'static str = "vertex.await";
    type Reply = Option<Ending>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

/// Whether a job still wants what a node holds for it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lease {
    Renew,
    Release,
}

#[derive(Serialize, Deserialize)]
pub struct WorkerLease(pub JobId, pub Lease);

impl Call for WorkerLease {
    const METHOD: &'static str = "vertex.lease";
    type Reply = ();
}

struct Run {
    ending: watch::Receiver<Option<Ending>>,
    channels: Arc<Channels>,
    _task: AbortOnDropHandle<Option<()>>,
}

/// Dropping it cancels the job's vertices here, and frees their channels.
struct Holdings {
    last_heard: Instant,
    runs: BTreeMap<Attempt, Run>,
}

#[derive(Clone)]
pub struct Worker {
    store: Store,
    programs: Arc<Programs>,
    slots: Arc<Semaphore>,
    space: ChannelSpace,
    jobs: Arc<Mutex<BTreeMap<JobId, Holdings>>>,
}

impl Worker {
    pub async fn serve(store: &Store, resources: Resources) -> std::io::Result<()> {
        let rpc = store.rpc();
        let worker = Self {
            store: store.clone(),
            programs: Arc::new(resources.programs),
            slots: Arc::new(Semaphore::new(resources.slots)),
            space: ChannelSpace::open(
                rpc.env.clone(),
                resources.disk,
                resources.channel_memory_bytes,
            )
            .await?,
            jobs: Arc::default(),
        };
        rpc.router.on_transfer(&worker, async |worker: Self, Start, task: Bytes| {
            (worker.start(&task), Bytes::new())
        });
        rpc.router.on(&worker, async |worker: Self, AwaitEnding(job, attempt)| {
            worker.await_ending(job, attempt).await
        });
        rpc.router.on_transfer(&worker, async |worker: Self, fetch: Fetch, _| {
            match worker.fetch(fetch).await {
                Ok((chunks, bytes)) => (Ok(chunks), bytes),
                Err(cause) => (Err(cause), Bytes::new()),
            }
        });
        rpc.router.on(&worker, async |worker: Self, WorkerLease(job, lease)| {
            let mut jobs = worker.jobs.lock();
            match lease {
                Lease::Renew => {
                    jobs.get_mut(&job).into_iter().for_each(|held| held.last_heard = Instant::now())
                }
                Lease::Release => drop(jobs.remove(&job)),
            }
        });
        rpc.env.spawn(async move {
            loop {
                tokio::time::sleep(LEASE / 4).await;
                worker.jobs.lock().retain(|_, held| held.last_heard.elapsed() < LEASE);
            }
        });
        Ok(())
    }

    fn start(&self, task: &[u8]) -> Result<(), String> {
        let task: Task =
            codec::decode(task).map_err(|error| format!("the task cannot be read: {error}"))?;
        let mut jobs = self.jobs.lock();
        if jobs.len() >= MAX_JOBS && !jobs.contains_key(&task.job) {
            return Err(format!("it already works for {MAX_JOBS} jobs"));
        }
        let held = jobs
            .entry(task.job)
            .or_insert_with(|| Holdings { last_heard: Instant::now(), runs: BTreeMap::new() });
        held.runs.entry(task.attempt).or_insert_with(|| {
            let channels = Arc::new(self.space.channels());
            let (ended, ending) = watch::channel(None);
            let run = self
                .run(task, channels.clone())
                .map(move |ending| drop(ended.send_replace(Some(ending))));
            Run { ending, channels, _task: AbortOnDropHandle::new(self.store.rpc().env.spawn(run)) }
        });
        Ok(())
    }

    fn run(&self, task: Task, channels: Arc<Channels>) -> impl Future<Output = Ending> + use<> {
        let program = self.programs.get(task.program.as_str()).cloned();
        let program = program
            .ok_or_else(|| Error::Failed(format!("a node has no program `{}`", task.program)));
        let (slots, context) =
            (self.slots.clone(), Arc::new(Context::new(self.store.clone(), task, channels)));
        async move {
            let _slot = slots.acquire().await;
            let outcome = async {
                let run =
                    AssertUnwindSafe(program.as_ref().map_err(Clone::clone)?.run(context.clone()));
                run.catch_unwind()
                    .await
                    .unwrap_or_else(|_| Err(Failure::program("a vertex panicked")))
            };
            context.ending(outcome.await)
        }
    }

    fn with_run<T>(
        &self,
        job: JobId,
        attempt: Attempt,
        look: impl FnOnce(&Run) -> T,
    ) -> Result<T, String> {
        let mut jobs = self.jobs.lock();
        let run = jobs.get_mut(&job).and_then(|held| {
            held.last_heard = Instant::now();
            held.runs.get(&attempt)
        });
        run.map(look).ok_or_else(|| "the node has restarted, or the job has expired".into())
    }

    async fn await_ending(&self, job: JobId, attempt: Attempt) -> Option<Ending> {
        let mut ending = match self.with_run(job, attempt, |run| run.ending.clone()) {
            Ok(ending) => ending,
            Err(cause) => return Some(Ending::NodeLost(cause)),
        };
        tokio::time::timeout(POLL, ending.wait_for(Option::is_some)).await.ok()?.ok()?.clone()
    }

    async fn fetch(
        &self,
        Fetch { job, attempt, partition, chunk }: Fetch,
    ) -> Result<(usize, Bytes), String> {
        let channels = self.with_run(job, attempt, |run| run.channels.clone())?;
        channels.chunk(partition, chunk).await.map_err(|error| error.to_string())
    }
}
