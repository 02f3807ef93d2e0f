//! A job as its submitter sees it.

use bytes::Bytes;
use dunlin_gossip::{Contact, MAX_BULK_BYTES, Rpc, codec};
use dunlin_placement::{Error, Store};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    CALL_TIMEOUT, Failure, Graph, JobId, LEASE, Report, StageId, channel,
    manager::{AwaitVerdict, JobLease, Standing, Submit, Verdict},
    worker::Lease,
};

const MAX_MANAGERS: usize = 5;

/// The job lives while this does: dropping it cancels the job and frees its channels.
pub struct Job {
    store: Store,
    id: JobId,
    graph: Bytes,
    has_outputs: bool,
    /// The nodes to try next, best last.
    candidates: Vec<Contact>,
    manager: Option<(Contact, AbortOnDropHandle<Option<()>>)>,
    /// Why earlier candidates were given up.
    setbacks: String,
    /// Whether any manager has been handed the job, and so may have published its outputs.
    may_have_run: bool,
}

impl Job {
    /// Hands `graph` to a manager.
    pub async fn submit(store: &Store, graph: &Graph) -> Result<Self, Failure> {
        graph.validate().map_err(Error::Invalid)?;
        let id = JobId(store.rpc().env.random());
        let mut candidates =
            store.rpc().peers.live_first(store.ring().rank_for(&id.0.to_le_bytes()));
        candidates.truncate(MAX_MANAGERS);
        candidates.reverse();
        let mut job = Self {
            store: store.clone(),
            id,
            graph: codec::encode(graph),
            has_outputs: graph.stages.iter().any(|stage| stage.output.is_some()),
            candidates,
            manager: None,
            setbacks: String::new(),
            may_have_run: false,
        };
        if job.graph.len() > MAX_BULK_BYTES {
            let cause = format!(
                "the job's plan takes {} bytes, and the limit is {MAX_BULK_BYTES}",
                job.graph.len()
            );
            return Err(Failure::program(cause));
        }
        job.find_manager().await?;
        Ok(job)
    }

    pub fn id(&self) -> JobId {
        self.id
    }

    fn rpc(&self) -> &Rpc {
        self.store.rpc()
    }

    async fn find_manager(&mut self) -> Result<Contact, Error> {
        self.manager = None;
        while let Some(node) = self.candidates.pop() {
            let reply = self
                .rpc()
                .transfer(&node, &Submit(self.id), self.graph.clone(), CALL_TIMEOUT)
                .await;
            match reply {
                Ok((Ok(()), _)) => {
                    let renewing =
                        self.rpc().env.spawn(renew(self.rpc().clone(), node.clone(), self.id));
                    self.manager = Some((node.clone(), AbortOnDropHandle::new(renewing)));
                    self.may_have_run = true;
                    return Ok(node);
                }
                Ok((Err(refusal), _)) => self.setbacks += &format!("\n  {node}: {refusal}"),
                Err(error) => {
                    self.may_have_run |= error.may_have_run();
                    self.setbacks += &format!("\n  {node}: {error}");
                }
            }
        }
        let cause = format!("no node could see the job through{}", self.setbacks);
        Err(if self.may_have_run && self.has_outputs {
            Error::Unknown(cause)
        } else {
            Error::Unavailable(cause)
        })
    }

    /// Waits until the job has ended and its outputs are published.
    pub async fn wait(&mut self) -> Result<Report, Failure> {
        loop {
            let manager = match &self.manager {
                Some((manager, _)) => manager.clone(),
                None => self.find_manager().await?,
            };
            let cause = match self
                .rpc()
                .transfer(&manager, &AwaitVerdict(self.id), Bytes::new(), CALL_TIMEOUT)
                .await
            {
                Ok((Standing::Running, _)) => continue,
                Ok((Standing::Ended, verdict)) => return self.read_verdict(&verdict),
                Ok((Standing::Unknown, _)) => "it has restarted".into(),
                Err(error) => error.to_string(),
            };
            tracing::warn!(job = %self.id, %manager, cause, "the manager is lost; running the job again");
            self.setbacks += &format!("\n  {manager}: {cause}");
            self.manager = None;
        }
    }

    fn read_verdict(&self, verdict: &[u8]) -> Verdict {
        match codec::decode(verdict).map_err(Failure::program)? {
            // This manager changed nothing, but one that was given up may have.
            Err(Failure::Swarm(Error::Unavailable(cause)))
                if self.has_outputs && !self.setbacks.is_empty() =>
            {
                Err(Error::Unknown(cause).into())
            }
            verdict => verdict,
        }
    }

    /// What the first vertex of a result stage wrote to its first partition, cut anywhere.
    pub fn result(
        &self,
        report: &Report,
        stage: StageId,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        match report.stages.get(stage.0).and_then(|stage| stage.vertices.first()) {
            Some(vertex) => channel::read(self.rpc(), self.id, &vertex.producer, 0).boxed(),
            None => stream::empty().boxed(),
        }
    }

    /// Like dropping the job, but waits until its manager has been told.
    pub async fn release(mut self) {
        if let Some((manager, _)) = self.manager.take() {
            self.rpc().call(&manager, &JobLease(self.id, Lease::Release), CALL_TIMEOUT).await.ok();
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some((manager, _)) = self.manager.take() {
            self.rpc().notify(manager, JobLease(self.id, Lease::Release), CALL_TIMEOUT);
        }
    }
}

async fn renew(rpc: Rpc, manager: Contact, job: JobId) {
    loop {
        tokio::time::sleep(LEASE / 6).await;
        rpc.notify(manager.clone(), JobLease(job, Lease::Renew), CALL_TIMEOUT);
    }
}
