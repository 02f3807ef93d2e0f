//! Running vertices on this node, and keeping what they leave for as long as their job lives.

pub mod protocol;
mod slots;

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Contact, Rpc, Vigil, codec};
use dunlin_placement::Store;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::{sync::RwLock, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use self::{
    protocol::{Dismiss, Heard, Load, Nudge, Order, Refusal, Roll},
    slots::Slots,
};
use crate::{
    Context, Cost, Failure, JobId, LEASE, Programs, Resources,
    channel::{ChannelSpace, Channels, Fetch},
    rare,
    task::{Attempt, Completion, Ending, Setback, Task, Term, Ticket},
};

const MAX_JOBS: usize = 16_384;
/// With the longest notes and outputs, a roll still fits in a reply.
const ENDINGS_IN_A_ROLL: usize = 64;
const NUDGE_TIMEOUT: Duration = Duration::from_secs(1);

struct Run {
    ticket: Ticket,
    began: Option<Instant>,
    _task: AbortOnDropHandle<Option<()>>,
}

/// Dropping it cancels the job's vertices here, and frees their channels.
struct Stay {
    id: u64,
    term: Term,
    leader: Contact,
    silence: Vigil,
    unended: BTreeMap<Attempt, Run>,
    /// With the channels of those that completed.
    ended: BTreeMap<Attempt, Option<Arc<RwLock<Channels>>>>,
    endings: Vec<Ending>,
}

#[derive(Clone)]
pub struct Worker {
    store: Store,
    programs: Arc<Programs>,
    slots: Slots,
    space: ChannelSpace,
    stays: Arc<Mutex<BTreeMap<JobId, Stay>>>,
}

impl Worker {
    pub async fn serve(store: &Store, resources: &Resources) -> std::io::Result<()> {
        let Rpc { env, router, .. } = store.rpc();
        let space =
            ChannelSpace::open(env.clone(), resources.disk.clone(), resources.channel_memory_bytes);
        let worker = Self {
            store: store.clone(),
            programs: Arc::new(resources.programs.clone()),
            slots: Slots::new(resources.slots),
            space: space.await?,
            stays: Arc::default(),
        };
        router.on_transfer(&worker, async |worker: Self, order: Order, tasks: Bytes| match worker
            .obey(order, &tasks)
        {
            Ok(roll) => (Ok(()), codec::encode(&roll)),
            Err(refusal) => (Err(refusal), Bytes::new()),
        });
        router.on_transfer(&worker, async |worker: Self, fetch: Fetch, _| {
            match worker.fetch(fetch).await {
                Ok(bytes) => (Ok(()), bytes),
                Err(cause) => (Err(cause), Bytes::new()),
            }
        });
        router.on(&worker, async |worker: Self, Dismiss(job, term)| {
            worker.end_stays(|id, stay| id == job && stay.term <= term);
        });
        env.spawn(async move {
            loop {
                tokio::time::sleep(LEASE / 4).await;
                worker.end_stays(|_, stay| stay.silence.has_outlasted(LEASE));
            }
        });
        Ok(())
    }

    fn end_stays(&self, is_over: impl Fn(JobId, &mut Stay) -> bool) {
        let mut stays = self.stays.lock();
        stays
            .extract_if(.., |job, stay| is_over(*job, stay))
            .for_each(|(job, _)| self.slots.forget(job));
    }

    fn obey(&self, order: Order, tasks: &[u8]) -> Result<Roll, Refusal> {
        let unreadable = |error| Refusal::Failed(format!("its tasks cannot be read: {error}"));
        let tasks: Vec<Task> = codec::decode(tasks).map_err(unreadable)?;
        let (term, env, mut stays) = (order.term(), &self.store.rpc().env, self.stays.lock());
        if stays.len() >= MAX_JOBS && !stays.contains_key(&order.job) {
            return Err(Refusal::Failed(format!("it already works for {MAX_JOBS} jobs")));
        }
        let stay = stays.entry(order.job).or_insert_with(|| Stay {
            id: env.random(),
            term,
            leader: order.leader.clone(),
            silence: Vigil::begin(),
            unended: BTreeMap::new(),
            ended: BTreeMap::new(),
            endings: Vec::new(),
        });
        if term < stay.term {
            rare::OLD_LEADER_REFUSED.note();
            return Err(Refusal::Superseded(stay.term));
        }
        (stay.term, stay.leader, stay.silence) = (term, order.leader, Vigil::begin());

        for task in tasks {
            let ticket = task.ticket;
            if !stay.ended.contains_key(&ticket.attempt) {
                stay.unended.entry(ticket.attempt).or_insert_with(|| {
                    let task = env.spawn(self.run(order.job, task));
                    Run { ticket, began: None, _task: AbortOnDropHandle::new(task) }
                });
            }
        }
        for attempt in order.stop {
            if let Some(Run { ticket, .. }) = stay.unended.remove(&attempt) {
                stay.ended.insert(attempt, None);
                stay.endings.push(Ending::Undone(ticket, Setback::Stopped));
            }
        }
        Ok(self.roll(stay, order.heard))
    }

    fn roll(&self, stay: &Stay, heard: Option<Heard>) -> Roll {
        let told = heard.filter(|heard| heard.stay == stay.id).map_or(0, |heard| heard.endings);
        let endings: Vec<_> =
            stay.endings.iter().skip(told).take(ENDINGS_IN_A_ROLL).cloned().collect();
        let progress =
            |run: &Run| (run.ticket, run.began.map(|time| time.elapsed()).unwrap_or_default());
        Roll {
            heard: Heard { stay: stay.id, endings: told + endings.len() },
            has_more: told + endings.len() < stay.endings.len(),
            endings,
            unended: stay.unended.values().map(progress).collect(),
            load: Load { slots: self.slots.count, demand: self.slots.demand() },
        }
    }

    fn run(&self, job: JobId, task: Task) -> impl Future<Output = ()> + use<> {
        let (worker, slot, ticket) = (self.clone(), self.slots.take(job), task.ticket);
        async move {
            let Ok(slot) = slot.await else { return };
            if let Some(run) = worker
                .stays
                .lock()
                .get_mut(&job)
                .and_then(|stay| stay.unended.get_mut(&ticket.attempt))
            {
                run.began = Some(Instant::now());
            }
            let channels = Arc::new(RwLock::new(worker.space.channels()));
            let outcome = worker.attempt(job, task, &channels).await;
            drop(slot);
            let (ending, channels) = match outcome {
                Ok(completion) => (Ending::Done(completion.into()), Some(channels)),
                Err(setback) => (Ending::Undone(ticket, setback), None),
            };
            let rpc = worker.store.rpc();
            if let (Some(stay), Some(me)) = (worker.stays.lock().get_mut(&job), rpc.router.id())
                && stay.unended.remove(&ticket.attempt).is_some()
            {
                stay.ended.insert(ticket.attempt, channels);
                stay.endings.push(ending);
                rpc.notify(stay.leader.clone(), Nudge(job, me), NUDGE_TIMEOUT);
            }
        }
    }

    async fn attempt(
        &self,
        job: JobId,
        task: Task,
        channels: &Arc<RwLock<Channels>>,
    ) -> Result<Completion, Setback> {
        let (began, ticket) = (Instant::now(), task.ticket);
        let node = self.store.contact().ok_or_else(|| Setback::Unfit("it is no node".into()))?;
        let program = self.programs.get(&task.program);
        let program = program
            .ok_or_else(|| Setback::Unfit(format!("{node} has no program `{}`", task.program)))?;

        let context = Arc::new(Context::new(self.store.clone(), job, task, channels.clone()));
        let outcome = AssertUnwindSafe(program.run(context.clone())).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            Err(Failure::Crashed(format!("a vertex panicked: {text}")))
        });
        let (product, cost) = context.finish(outcome).await?;
        let channels = channels.read().await;
        let (digest, sizes) = (channels.digest(), channels.sizes());
        let cost = Cost { bytes_written: sizes.iter().sum(), ..cost };
        Ok(Completion { ticket, node, digest, sizes, product, cost, elapsed: began.elapsed() })
    }

    async fn fetch(
        &self,
        Fetch { job, attempt, partitions, bytes }: Fetch,
    ) -> Result<Bytes, String> {
        let channels = self.stays.lock().get_mut(&job).and_then(|stay| {
            stay.silence = Vigil::begin();
            stay.ended.get(&attempt)?.clone()
        });
        let channels = channels.ok_or("it has restarted, or the job has ended")?;
        channels.read().await.read(partitions, bytes).await.map_err(|error| error.to_string())
    }
}
