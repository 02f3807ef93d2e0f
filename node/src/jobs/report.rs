//! How a job is doing, or how it ended.

use std::time::SystemTime;

use dunlin_dag::{self as dag, State, VertexState};
use serde::Serialize;

use crate::files::rfc3339;

/// Of a job, or of one of its vertices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum JobState {
    /// It waits for its turn, or for its input.
    Queued,
    /// It is under way.
    Running,
    /// It has its result.
    Succeeded,
    /// It has ended with an error.
    Failed,
    /// It was stopped.
    Cancelled,
}

/// Where a job runs, and what it has read. Nodes are named by their ids.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct JobReport {
    /// What [`crate::Jobs`] knows it by.
    pub id: String,
    /// The first words of its script, or the name of its graph.
    pub title: String,
    /// The access key that it was submitted with, if any.
    pub owner: Option<String>,
    /// How it is doing.
    pub state: JobState,
    /// Why it failed.
    pub error: Option<String>,
    /// The node that leads it, or led it last.
    pub leader: String,
    /// The leader, and the nodes that would take over.
    pub managers: Vec<String>,
    /// By its submitter's clock.
    #[serde(serialize_with = "rfc3339")]
    pub submitted: SystemTime,
    /// How long it took, once it has ended.
    pub seconds: Option<f64>,
    /// Stored input that was read on the vertex's own node.
    pub bytes_local: u64,
    /// Stored input that was read from another node.
    pub bytes_remote: u64,
    /// Bytes of channels that crossed the network.
    pub bytes_shuffled: u64,
    /// Bytes of results that its submitter has fetched, known once it has let them go.
    pub bytes_returned: u64,
    /// Each after those that it reads.
    pub stages: Vec<StageReport>,
}

/// One stage of a [`JobReport`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct StageReport {
    /// What it does, such as `extract, aggregate`.
    pub name: String,
    /// The positions of the stages that it reads.
    pub inputs: Vec<usize>,
    /// How many of its vertices have succeeded.
    pub done: usize,
    /// How many it has. That may fall when its input turns out small.
    pub width: usize,
    /// Rows, or messages, that those have written.
    pub rows: u64,
    /// Bytes of their channels.
    pub bytes: u64,
    /// Their processor time.
    pub cpu_seconds: f64,
    /// The parts that run in parallel.
    pub vertices: Vec<VertexReport>,
}

/// One vertex of a [`StageReport`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct VertexReport {
    /// Where it runs, or where the run that counts did.
    pub node: Option<String>,
    /// How it is doing.
    pub state: JobState,
    /// How often it was started.
    pub attempts: u32,
}

impl JobReport {
    pub(super) fn of(report: &dag::Report) -> Self {
        let vertex = |vertex: &dag::VertexReport| VertexReport {
            node: vertex.node.map(|node| node.to_string()),
            state: match vertex.state {
                VertexState::Done => JobState::Succeeded,
                VertexState::Failed => JobState::Failed,
                _ if report.state.has_ended() => JobState::Cancelled,
                VertexState::Waiting => JobState::Queued,
                VertexState::Running => JobState::Running,
            },
            attempts: vertex.attempts,
        };
        let stage = |stage: &dag::StageReport| StageReport {
            name: stage.name.clone(),
            inputs: stage.inputs.iter().map(|input| input.0).collect(),
            done: stage.done,
            width: stage.width,
            rows: stage.cost.rows,
            bytes: stage.cost.bytes_written,
            cpu_seconds: stage.cost.cpu.as_secs_f64(),
            vertices: stage.vertices.iter().map(vertex).collect(),
        };
        let (state, error) = match &report.state {
            State::Queued => (JobState::Queued, None),
            State::Running => (JobState::Running, None),
            State::Succeeded => (JobState::Succeeded, None),
            State::Failed(failure) => (JobState::Failed, Some(failure.to_string())),
            State::Cancelled => (JobState::Cancelled, None),
        };
        let cost = report.cost();
        Self {
            id: report.id.to_string(),
            title: report.title.clone(),
            owner: report.owner.clone(),
            state,
            error,
            leader: report.leader.to_string(),
            managers: report.managers.iter().map(ToString::to_string).collect(),
            submitted: report.submitted.into(),
            seconds: report.ended.map(|ended| report.submitted.until(ended).as_secs_f64()),
            bytes_local: cost.bytes_local,
            bytes_remote: cost.bytes_remote,
            bytes_shuffled: cost.bytes_shuffled,
            bytes_returned: report.bytes_returned,
            stages: report.stages.iter().map(stage).collect(),
        }
    }
}
