//! Scripts, graphs of Rust programs, and the jobs that both become.

#[cfg(feature = "query")]
mod code;
mod graph;
mod job;
mod report;
#[cfg(feature = "query")]
mod script;
mod vertex;

use dunlin_dag::{Failure, JobId, Report};
use dunlin_placement::Error as Cause;

#[cfg(feature = "query")]
pub(crate) use self::script::public;
#[cfg(feature = "query")]
pub use self::script::{Rowset, Script};
pub(crate) use self::vertex::{RustProgram, program_name};
pub use self::{
    graph::{Edge, Graph, Stage, StageId},
    job::{Answer, Job},
    report::{JobReport, JobState, StageReport, VertexReport},
    vertex::Vertex,
};
use crate::{Error, ErrorKind, Peer, Result, error::Doing};

/// The swarm's jobs, whoever has submitted them. From [`Peer::jobs`].
#[derive(Debug, Clone)]
pub struct Jobs(Peer);

impl Peer {
    /// The swarm's jobs.
    pub fn jobs(&self) -> Jobs {
        Jobs(self.clone())
    }
}

impl Jobs {
    /// The jobs that have not ended and those that ended last, up to `limit` in all, newest first.
    pub async fn list(&self, limit: usize) -> Result<Vec<JobReport>> {
        self.0.check_running()?;
        let reports =
            dunlin_dag::list(&self.0.store, limit, &self.0.grant).await.doing("list the jobs")?;
        Ok(reports.iter().map(JobReport::of).collect())
    }

    /// How a job is doing, or how it ended. That is kept for `job_retention`.
    pub async fn report(&self, id: &str) -> Result<JobReport> {
        self.0.check_running()?;
        let id = job_id(id)?;
        let is_seen = |report: &Report| self.0.grant.oversees(report.owner.as_deref());
        let report = dunlin_dag::inspect(&self.0.store, id).await;
        let report = report.and_then(|report| Some(report).filter(is_seen).ok_or(Cause::NotFound));
        report.map(|report| JobReport::of(&report)).map_err(|cause| error_of(id, cause.into()))
    }

    /// A job to wait for. Of a script's rows, those of a detached job's last query can be read.
    pub fn watch(&self, id: &str) -> Result<Job> {
        Ok(Job::new(&self.0, dunlin_dag::Job::watch(&self.0.store, job_id(id)?)))
    }

    /// Returns once the job has ended. It is too late for one that has begun to publish its outputs.
    pub async fn cancel(&self, id: &str) -> Result<JobReport> {
        self.0.check_running()?;
        if !self.0.grant.oversees(None) {
            self.report(id).await?;
        }
        let id = job_id(id)?;
        let report = dunlin_dag::cancel(&self.0.store, id).await;
        report.map(|report| JobReport::of(&report)).map_err(|cause| error_of(id, cause.into()))
    }
}

fn job_id(text: &str) -> Result<JobId> {
    text.parse().map_err(|message| Error::new(ErrorKind::Invalid, message))
}

fn error_of(id: JobId, failure: Failure) -> Error {
    match failure {
        Failure::Swarm(Cause::NotFound) => Error::new(
            ErrorKind::NotFound,
            format!("there is no job {id}, or its record has expired"),
        ),
        Failure::Swarm(Cause::Unknown(cause)) => Error::new(
            ErrorKind::Unknown,
            format!(
                "cannot tell how job {id} ends: {cause}\n  it may yet publish its outputs; see `dunlin jobs wait {id}`"
            ),
        ),
        Failure::Swarm(cause) => Error::of(cause, format_args!("go on with job {id}")),
        Failure::Conflict(message) => Error::new(ErrorKind::ConditionFailed, message),
        Failure::Cancelled => Error::new(ErrorKind::Cancelled, format!("job {id} was cancelled")),
        Failure::Certain { message, .. } | Failure::Crashed(message) => {
            Error::new(ErrorKind::Other, message)
        }
    }
}
