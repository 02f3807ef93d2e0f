//! A job while it runs, and when it has succeeded.

use bytes::Bytes;
use dunlin_placement::Error as Cause;
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::{JobReport, StageId, error_of};
use crate::{Peer, Result};

/// A script or a graph that the swarm is running.
///
/// A job that has outputs, or is detached, goes on when this is dropped: see
/// [`crate::Jobs::cancel`]. Any other ends then.
pub struct Job {
    #[cfg_attr(not(feature = "query"), expect(dead_code, reason = "it keeps the peer alive"))]
    pub(super) peer: Peer,
    pub(super) job: dunlin_dag::Job,
    /// Of a graph, the stages that are its results.
    pub(super) results: Vec<StageId>,
    #[cfg(feature = "query")]
    pub(super) inputs: dunlin_query::Inputs,
}

/// A job that has succeeded. Its results can be fetched for as long as this lives.
pub struct Answer {
    pub(super) job: Job,
    pub(super) report: JobReport,
    #[cfg(feature = "query")]
    pub(super) script: (dunlin_query::Tables, dunlin_dag::Report),
}

impl Job {
    pub(super) fn new(peer: &Peer, job: dunlin_dag::Job) -> Self {
        Self {
            peer: peer.clone(),
            job,
            results: Vec::new(),
            #[cfg(feature = "query")]
            inputs: Default::default(),
        }
    }

    /// What [`crate::Jobs`] knows it by.
    pub fn id(&self) -> String {
        self.job.id().to_string()
    }

    /// Waits until every result is computed, and every output has appeared, whichever nodes die.
    pub async fn wait(self) -> Result<Answer> {
        self.wait_with(|_| {}).await
    }

    /// Meanwhile `progress` is shown a report twice a second, without its vertices.
    pub async fn wait_with(self, mut progress: impl FnMut(JobReport)) -> Result<Answer> {
        match self.job.wait(|report| progress(JobReport::of(report))).await {
            Ok(report) => Ok(Answer {
                report: JobReport::of(&report),
                #[cfg(feature = "query")]
                script: (
                    super::script::public(
                        dunlin_query::Tables::of(&self.job, &report, &self.inputs).await,
                    )?,
                    report,
                ),
                job: self,
            }),
            Err(failure) => {
                #[cfg(feature = "query")]
                let failure = self.inputs.explain(failure).await;
                Err(error_of(self.job.id(), failure))
            }
        }
    }
}

impl Answer {
    /// Where the job ran, and what it read.
    pub fn report(&self) -> &JobReport {
        &self.report
    }

    /// What the vertices of a [`crate::Stage::result`] have sent, in their order.
    pub fn messages(&self, stage: StageId) -> BoxStream<'_, Result<Bytes>> {
        let Job { job, results, .. } = &self.job;
        let messages = match results.iter().position(|result| *result == stage) {
            Some(number) => job.result(number),
            None => {
                stream::iter([Err(Cause::Invalid("that stage is not one of its results".into()))])
                    .boxed()
            }
        };
        messages.map_err(|cause| error_of(job.id(), cause.into())).boxed()
    }

    /// Like dropping the answer, but waits until the swarm has been told to free its results.
    pub async fn release(self) {
        self.job.job.release().await;
    }
}
