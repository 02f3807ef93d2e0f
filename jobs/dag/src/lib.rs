//! Running a graph of vertices on the nodes that hold their data, after Dryad.
//!
//! A job is a [`Graph`] of stages. Each stage is a set of vertices that run one [`Program`]. A
//! vertex reads stored files and the *channels* of earlier stages, and writes channels of its own,
//! which stay on its node. A vertex starts only when its inputs are complete, so any vertex can
//! be run again, and that is the whole of recovery.
//!
//! There is no scheduler service. Each job has a manager actor, on the first live node of the
//! job id's arc, which places vertices and publishes outputs. Its decisions are made by a pure
//! state machine, `Schedule`. If the manager's node dies, the submitter starts the job again on
//! the next; an output's identity is fixed at submission, so it still appears once.
//!
//! This crate knows no SQL: programs, their code and their channels are opaque bytes.

mod channel;
mod graph;
mod job;
mod manager;
mod program;
mod report;
mod schedule;
mod worker;

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Supervisor, seam::Disk};
use dunlin_placement::Store;

pub use crate::{
    graph::{Graph, JobId, Output, Stage, StageId, Vertex},
    job::Job,
    program::{Context, Failure, Product, Program, Programs},
    report::{Report, StageReport, Traffic, VertexReport},
};

/// A node drops whatever it holds for a job that it has not heard of for this long.
const LEASE: Duration = Duration::from_secs(30);
/// How long a call that waits for something to end is held before it is answered "not yet".
const POLL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What a node gives to jobs.
#[derive(Clone)]
pub struct Resources {
    pub programs: Programs,
    /// Vertices that run at once.
    pub slots: usize,
    /// Channel bytes that are kept in memory. The rest go to `disk`.
    pub channel_memory_bytes: usize,
    pub disk: Arc<dyn Disk>,
}

/// Lets this node run vertices and manage jobs.
pub async fn serve(
    store: &Store,
    supervisor: &Supervisor,
    resources: Resources,
) -> std::io::Result<()> {
    worker::Worker::serve(store, resources).await?;
    manager::Managers::serve(store, supervisor);
    Ok(())
}
