//! Running a graph of vertices on the nodes that hold their data, after Dryad, with no process
//! whose death ends the job.
//!
//! A job is a [`Graph`] of stages. Each stage is a set of vertices that run one [`Program`]. A
//! vertex reads stored files and the *channels* of earlier stages, and writes channels of its own,
//! which stay on its node. A vertex starts only when its inputs are complete, so any vertex can
//! be run again.
//!
//! Three ideas make that outlive any node (G8):
//!
//! 1. **A completion proves itself.** It carries a digest of what its vertex read and of what it
//!    wrote, so any set of completions, heard in any order, tells a `Schedule` what is left to do.
//! 2. **The journal is a file.** The job's leader appends to it on condition of its version. A
//!    follower takes over by appending a new term, after which the old leader's appends fail and
//!    workers refuse its orders.
//! 3. **Outputs appear by one commit record**, which fixes the identity of each write. Whoever
//!    leads then makes those writes, and a head takes each at most once.
//!
//! This crate knows no SQL: programs, their code and their messages are opaque bytes.

mod channel;
mod client;
mod graph;
mod journal;
mod manager;
mod program;
pub mod rare;
mod report;
mod schedule;
mod task;
pub mod text;
pub mod threads;
mod worker;

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Supervisor, seam::Disk};
use dunlin_placement::Store;

pub use crate::{
    client::{Job, cancel, inspect, list},
    graph::{Edge, Graph, Input, JobId, Output, Reach, Stage, StageId, Vertex},
    program::{Context, Failure, NamedFile, Pick, Product, Program, Programs},
    report::{Cost, Report, StageReport, State, VertexReport, VertexState},
};

/// A node drops what it holds for a job, and a leader for its submitter, after this much silence.
const LEASE: Duration = Duration::from_secs(30);

/// What a node gives to jobs.
#[derive(Clone)]
pub struct Resources {
    pub programs: Programs,
    /// Vertices that run at once. See [`Resources::most_vertices`].
    pub slots: usize,
    /// Jobs that it leads at once.
    pub max_jobs: usize,
    /// Jobs that wait for those. More are refused.
    pub max_queued: usize,
    /// Channel bytes that are kept in memory. The rest go to `disk`.
    pub channel_memory_bytes: usize,
    pub disk: Arc<dyn Disk>,
}

impl Resources {
    /// `slots`, and the spare ones that only a job's first vertices may use.
    pub fn most_vertices(slots: usize) -> usize {
        slots + slots.div_ceil(4)
    }
}

/// Lets this node run vertices and manage jobs.
pub async fn serve(
    store: &Store,
    supervisor: &Supervisor,
    resources: Resources,
) -> dunlin_placement::Result<()> {
    worker::Worker::serve(store, &resources).await?;
    manager::Managers::serve(store, supervisor, &resources).await
}
