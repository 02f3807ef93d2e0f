//! A job while it runs, and when it has succeeded.

use bytes::Bytes;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{JobReport, StageId, error_of};
use crate::{Error, ErrorKind, Peer, Result};

/// A script or a graph that the swarm is running.
///
/// A job that has outputs, or is detached, goes on when this is dropped: see
/// [`crate::Jobs::cancel`]. Any other ends then.
pub struct Job {
    pub(super) peer: Peer,
    /// `None` for a script that has left nothing to compute.
    pub(super) job: Option<dunlin_dag::Job>,
    /// Of a graph, the stages that are its results.
    pub(super) results: Vec<StageId>,
    #[cfg(feature = "query")]
    pub(super) inputs: dunlin_query::Inputs,
}

/// A job that has succeeded. Its results can be fetched for as long as this lives.
pub struct Answer {
    pub(super) job: Job,
    pub(super) report: Option<JobReport>,
    #[cfg(feature = "query")]
    pub(super) script: (dunlin_query::Tables, Option<dunlin_dag::Report>),
}

impl Job {
    pub(super) fn new(peer: &Peer, job: impl Into<Option<dunlin_dag::Job>>) -> Self {
        Self {
            peer: peer.clone(),
            job: job.into(),
            results: Vec::new(),
            #[cfg(feature = "query")]
            inputs: Default::default(),
        }
    }

    /// What [`crate::Jobs`] knows it by. A script that is not detached has none if it has ended
    /// already, as one has that only looks rows up by key or changes them.
    pub fn id(&self) -> Option<String> {
        self.job.as_ref().map(|job| job.id().to_string())
    }

    /// Waits until every result is computed, and every output has appeared, whichever nodes die.
    pub async fn wait(self) -> Result<Answer> {
        self.wait_with(|_| {}).await
    }

    /// Meanwhile `progress` is shown a report twice a second, without its vertices.
    pub async fn wait_with(self, mut progress: impl FnMut(JobReport)) -> Result<Answer> {
        let mut report = None;
        if let Some(job) = &self.job {
            let wait = job.wait(|report| progress(JobReport::of(report)));
            match self.peer.while_running(wait).await? {
                Ok(last) => report = Some(last),
                Err(failure) => {
                    #[cfg(feature = "query")]
                    let failure = self.inputs.explain(failure).await;
                    return Err(error_of(job.id(), failure));
                }
            }
        }
        Ok(Answer {
            report: report.as_ref().map(JobReport::of),
            #[cfg(feature = "query")]
            script: (
                super::script::public(
                    dunlin_query::Tables::of(self.job.as_ref().zip(report.as_ref()), &self.inputs)
                        .await,
                )?,
                report,
            ),
            job: self,
        })
    }
}

impl Answer {
    /// Where the job ran, and what it read. `None` if it has no [id](Job::id).
    pub fn report(&self) -> Option<&JobReport> {
        self.report.as_ref()
    }

    /// What the vertices of a [`crate::Stage::result`] have sent, in their order.
    pub fn messages(&self, stage: StageId) -> BoxStream<'_, Result<Bytes>> {
        let Job { job, results, .. } = &self.job;
        match job.as_ref().zip(results.iter().position(|result| *result == stage)) {
            Some((job, number)) => {
                job.result(number).map_err(|cause| error_of(job.id(), cause.into())).boxed()
            }
            None => stream::iter([Err(Error::new(
                ErrorKind::Invalid,
                "that stage is not one of the job's results",
            ))])
            .boxed(),
        }
    }

    /// Like dropping the answer, but waits until the swarm has been told to free its results.
    pub async fn release(self) {
        if let Some(job) = self.job.job {
            job.release().await;
        }
    }
}
