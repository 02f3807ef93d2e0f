//! Submitting a job, waiting for it and reading its results, whoever leads it meanwhile.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{CallError, MAX_BULK_BYTES, codec};
use dunlin_placement::{Error, Result, Store};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Seeker;
use crate::{
    Failure, Graph, JobId, LEASE, Report, State, channel,
    journal::Submission,
    manager::{
        GROUP,
        protocol::{Ask, Bulletin, Milestone, Request, Submit},
    },
    rare,
    schedule::Results,
    task::Digest,
};

const SUBMIT_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a job is handed over again, whose leader was lost before it had a journal.
const MAX_SUBMISSIONS: u64 = 8;
const MAX_RESUMPTIONS: usize = 8;
const FETCHES_AHEAD: usize = 4;

/// Dropping it frees the job's results. That ends a job that has neither outputs nor is detached.
pub struct Job {
    shared: Arc<Shared>,
    /// Tells the leader that the results are still wanted.
    renewing: Option<AbortOnDropHandle<Option<()>>>,
}

struct Shared {
    seeker: Seeker,
    /// The encoded submission, if this peer made it, and how often it has been sent.
    submission: Option<(Bytes, AtomicU64)>,
    is_durable: bool,
    results: Mutex<Option<Results>>,
    /// Of the results, once a byte of them has been handed out.
    handed_out: Mutex<Option<Digest>>,
    bytes_returned: AtomicU64,
}

impl Job {
    /// Hands `graph` to the first node of its group that takes it. For a detached job, it also waits
    /// until that is accepted.
    pub async fn submit(store: &Store, id: JobId, graph: Graph) -> Result<Self> {
        graph.validate().map_err(Error::Invalid)?;
        let (is_durable, is_detached, env) =
            (graph.is_durable(), graph.is_detached, &store.rpc().env);
        let submission = codec::encode(&Submission { graph: graph.into(), time: env.now() });
        if submission.len() > MAX_BULK_BYTES {
            let size = submission.len();
            return Err(Error::Invalid(format!(
                "the job's plan takes {size} bytes, and the limit is {MAX_BULK_BYTES}"
            )));
        }
        let seeker = Seeker { is_submitter: true, ..Seeker::new(store, id) };
        let mut job = Self::new(seeker.clone(), Some((submission, 0.into())), is_durable);
        job.shared.hand_over().await?;
        let renewing = async move {
            loop {
                tokio::time::sleep(LEASE / 6).await;
                seeker.ask(Request::Await(Milestone::Accepted)).await.ok();
            }
        };
        match is_detached {
            true => job.accepted().await?,
            false => job.renewing = Some(AbortOnDropHandle::new(env.spawn(renewing))),
        }
        Ok(job)
    }

    /// A job that someone else has submitted.
    pub fn watch(store: &Store, id: JobId) -> Self {
        Self::new(Seeker::new(store, id), None, false)
    }

    fn new(seeker: Seeker, submission: Option<(Bytes, AtomicU64)>, is_durable: bool) -> Self {
        let (results, handed_out, bytes_returned) = Default::default();
        Self {
            shared: Shared { seeker, submission, is_durable, results, handed_out, bytes_returned }
                .into(),
            renewing: None,
        }
    }

    pub fn id(&self) -> JobId {
        self.shared.seeker.job
    }

    /// Whether this peer has submitted it. Nobody else can read its results.
    pub fn is_own(&self) -> bool {
        self.shared.submission.is_some()
    }

    /// Returns once the job's first record is chosen. From then on G8 holds for it.
    pub async fn accepted(&self) -> Result<()> {
        while !self.shared.ask(Request::Await(Milestone::Accepted)).await?.is_accepted {}
        Ok(())
    }

    /// Waits until the job has ended and its outputs are published. Meanwhile `progress` is shown
    /// a report twice a second.
    pub async fn wait(&self, mut progress: impl FnMut(&Report)) -> Result<Report, Failure> {
        loop {
            let Bulletin { report, results, .. } =
                self.shared.ask(Request::Await(Milestone::Ended)).await?;
            match report.state {
                State::Queued | State::Running => progress(&report),
                State::Failed(failure) => return Err(failure),
                State::Cancelled => return Err(Failure::Cancelled),
                State::Succeeded => {
                    *self.shared.results.lock() = results.and_then(Result::ok);
                    return Ok(report);
                }
            }
        }
    }

    /// The messages of the job's result with that number, by vertex and then by partition. If a
    /// node is lost it goes on where it was, provided that a rerun gives the very same (G4).
    pub fn result(&self, number: usize) -> BoxStream<'static, Result<Bytes>> {
        let reading =
            Reading { job: self.shared.clone(), number, skip: 0, messages: None, resumptions: 0 };
        stream::try_unfold(reading, |mut reading| async {
            Ok(reading.next().await?.map(|message| (message, reading)))
        })
        .boxed()
    }

    /// Like dropping it, but waits until the leader has been told.
    pub async fn release(mut self) {
        if let Some(releasing) = self.releasing() {
            releasing.await;
        }
    }

    fn releasing(&mut self) -> Option<impl Future<Output = ()> + use<>> {
        drop(self.renewing.take()?);
        let Shared { seeker, bytes_returned, .. } = &*self.shared;
        let (rpc, leader) = (seeker.store.rpc().clone(), seeker.leader.lock().clone()?);
        let release = Ask(seeker.job, Request::Release(bytes_returned.load(Ordering::Relaxed)));
        Some(async move { drop(release.of(&leader, &rpc).await) })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.releasing().map(|releasing| self.shared.seeker.store.rpc().env.spawn(releasing));
    }
}

impl Shared {
    async fn hand_over(&self) -> Result<()> {
        let (submission, sent) = self.submission.as_ref().ok_or(Error::NotFound)?;
        let (term, mut causes) = (sent.fetch_add(1, Ordering::Relaxed) + 1, String::new());
        let mut ranking = self.seeker.ranking();
        if term > 1 {
            rare::SUBMITTED_AGAIN.note();
            let able = self.seeker.able_nodes().await;
            ranking.sort_by_key(|node| !able.contains(node));
        }
        let (submit, mut may_have_run) = (Submit(self.seeker.job, term), term > 1);
        let group = ranking.into_iter().take(GROUP).filter(|_| term <= MAX_SUBMISSIONS);
        let (mut untried, began) = (VecDeque::from_iter(group), Instant::now());
        while let Some(node) = untried.pop_front() {
            match self
                .seeker
                .store
                .rpc()
                .transfer(&node, &submit, submission.clone(), SUBMIT_TIMEOUT)
                .await
            {
                Ok((Ok(()), _)) => {
                    *self.seeker.leader.lock() = Some(node);
                    return Ok(());
                }
                Ok((Err(refusal), _)) => causes += &format!("\n  {node}: {refusal}"),
                Err(error) => {
                    may_have_run |= error.may_have_run();
                    causes += &format!("\n  {node}: {error}");
                    // The first to be silent may be back by the time that the others have failed.
                    let is_first = (SUBMIT_TIMEOUT..2 * SUBMIT_TIMEOUT).contains(&began.elapsed());
                    untried.extend((is_first && error == CallError::timed_out()).then_some(node));
                }
            }
        }
        let refused = Error::Unavailable(format!("no node could see the job through{causes}"));
        Err(if may_have_run { self.in_doubt(refused) } else { refused })
    }

    /// Losing sight of a durable job does not end it.
    fn in_doubt(&self, error: Error) -> Error {
        match error {
            Error::Unavailable(cause) if self.is_durable => Error::Unknown(cause),
            error => error,
        }
    }

    async fn ask(&self, request: Request) -> Result<Bulletin> {
        loop {
            match self.seeker.ask(request).await.map_err(|error| self.in_doubt(error))? {
                Some(bulletin) => return Ok(bulletin),
                None => self.hand_over().await?,
            }
        }
    }

    async fn locate_results(&self, mut request: Request) -> Result<Results> {
        loop {
            if let Some(results) = self.ask(request).await?.results.transpose()? {
                return Ok(self.results.lock().insert(results).clone());
            }
            request = Request::Await(Milestone::Results);
        }
    }
}

/// One pass over one result.
struct Reading {
    job: Arc<Shared>,
    number: usize,
    /// How many messages have been handed out.
    skip: usize,
    /// With the digest of the results that they are from.
    messages: Option<(Digest, BoxStream<'static, Result<Bytes, channel::Lost>>)>,
    resumptions: usize,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            let (digest, messages) = match &mut self.messages {
                Some(open) => open,
                None => {
                    let known = self.job.results.lock().clone();
                    let results = match known {
                        Some(results) => results,
                        None => self.job.locate_results(Request::Await(Milestone::Results)).await?,
                    };
                    let opened = self.open(results);
                    self.messages.insert(opened)
                }
            };
            match messages.try_next().await {
                Ok(_) if *self.job.handed_out.lock().get_or_insert(*digest) != *digest => {
                    let cause =
                        "rows were lost with a node while they were read, and a rerun gave others";
                    return Err(Error::Failed(cause.into()));
                }
                Ok(message) => {
                    let bytes = message.as_ref().map_or(0, Bytes::len) as u64;
                    self.job.bytes_returned.fetch_add(bytes, Ordering::Relaxed);
                    self.skip += 1;
                    return Ok(message);
                }
                Err((node, _)) if self.resumptions < MAX_RESUMPTIONS => {
                    (self.messages, self.resumptions) = (None, self.resumptions + 1);
                    self.job.locate_results(Request::Replace(node)).await?;
                }
                Err((_, cause)) => {
                    return Err(self.job.in_doubt(Error::Unavailable(format!(
                        "its rows cannot be read: {cause}"
                    ))));
                }
            }
        }
    }

    fn open(
        &self,
        Results { digest, stages }: Results,
    ) -> (Digest, BoxStream<'static, Result<Bytes, channel::Lost>>) {
        let (Seeker { store, job, .. }, mut skip) = (&self.job.seeker, self.skip);
        let sources = stages.into_iter().nth(self.number).unwrap_or_default();
        let is_old = move |_: &_| {
            std::future::ready(Ok(skip.checked_sub(1).inspect(|left| skip = *left).is_some()))
        };
        let messages =
            channel::messages(store.rpc(), *job, sources, FETCHES_AHEAD).try_skip_while(is_old);
        (digest, messages.map_ok(|(message, _)| message).boxed())
    }
}
