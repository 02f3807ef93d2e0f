//! Running scripts.

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use dunlin_query as query;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::Serialize;

use crate::{Error, ErrorKind, Peer, Result, error::Doing};

/// A script that the swarm is running. Dropping it cancels it.
#[must_use]
pub struct Job {
    peer: Peer,
    query: query::Query,
}

/// A script that has succeeded. Its rows can be fetched for as long as this lives.
pub struct Answer {
    _peer: Peer,
    answer: query::Answer,
    report: JobReport,
}

/// The rows of one query of a script.
pub struct Rowset<'a> {
    answer: &'a query::Answer,
    rowset: &'a query::Rowset,
}

/// Where a job ran, and what it read.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct JobReport {
    /// The id of the node that managed it.
    pub leader: String,
    /// Stored input that was read on the vertex's own node.
    pub bytes_local: u64,
    /// Stored input that was read from another node.
    pub bytes_remote: u64,
    /// Bytes of channels that crossed the network.
    pub bytes_shuffled: u64,
    /// Each after those that it reads.
    pub stages: Vec<StageReport>,
}

/// One stage of a [`JobReport`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct StageReport {
    /// What it does, such as `extract, aggregate`.
    pub name: String,
    /// The parts that ran in parallel.
    pub vertices: Vec<VertexReport>,
}

/// One vertex of a [`StageReport`].
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct VertexReport {
    /// The id of the node whose run counted.
    pub node: String,
    /// How often it was started.
    pub attempts: u32,
}

fn public<T>(outcome: Result<T, query::Error>) -> Result<T> {
    outcome.or_else(|error| match error {
        query::Error::Script(mistake) => Err(Error::new(ErrorKind::Script, mistake)),
        query::Error::Swarm(cause) => Err(cause).doing("run the script"),
        query::Error::Failed(cause) => Err(Error::new(ErrorKind::Other, cause)),
    })
}

impl Peer {
    /// Plans `script` on snapshots of its inputs, and starts it on the nodes that hold them.
    pub async fn run(&self, script: &str) -> Result<Job> {
        let query = public(query::Query::submit(&self.store, script).await)?;
        Ok(Job { peer: self.clone(), query })
    }
}

impl Job {
    /// Names the job in the nodes' logs.
    pub fn id(&self) -> String {
        self.query.id().to_string()
    }

    /// Waits until every row is computed, and every output has appeared.
    pub async fn wait(self) -> Result<Answer> {
        let answer = public(self.query.wait().await)?;
        Ok(Answer { _peer: self.peer, report: JobReport::of(&answer.report), answer })
    }

    /// Waits, and fetches all the rows of the script's last query.
    pub async fn collect(self) -> Result<Vec<RecordBatch>> {
        let answer = self.wait().await?;
        answer.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let last = answer.rowsets().pop().map(|rowset| rowset.batches());
        futures::stream::iter(last).flatten().try_collect().await
    }
}

impl Answer {
    /// The queries that were written to an output, and then the last.
    pub fn rowsets(&self) -> Vec<Rowset<'_>> {
        self.answer.rowsets.iter().map(|rowset| Rowset { answer: &self.answer, rowset }).collect()
    }

    /// What a user should be told, such as which lines were skipped.
    pub fn warnings(&self) -> &[String] {
        &self.answer.warnings
    }

    /// Where the job ran, and what it read.
    pub fn report(&self) -> &JobReport {
        &self.report
    }

    /// Like dropping the answer, but waits until the swarm has been told to free its rows.
    pub async fn release(self) {
        self.answer.release().await;
    }
}

impl<'a> Rowset<'a> {
    /// Its columns.
    pub fn schema(&self) -> SchemaRef {
        self.rowset.schema.clone()
    }

    /// The paths that it was written to.
    pub fn outputs(&self) -> Vec<String> {
        self.rowset.outputs.iter().map(ToString::to_string).collect()
    }

    /// Streams the rows from the node that computed them.
    pub fn batches(&self) -> BoxStream<'a, Result<RecordBatch>> {
        self.answer.rows(self.rowset).map(public).boxed()
    }
}

impl JobReport {
    fn of(report: &dunlin_dag::Report) -> Self {
        let vertex = |vertex: &dunlin_dag::VertexReport| VertexReport {
            node: vertex.node().to_string(),
            attempts: vertex.attempts,
        };
        let stage = |stage: &dunlin_dag::StageReport| StageReport {
            name: stage.name.clone(),
            vertices: stage.vertices.iter().map(vertex).collect(),
        };
        Self {
            leader: report.manager.to_string(),
            bytes_local: report.traffic.local,
            bytes_remote: report.traffic.remote,
            bytes_shuffled: report.traffic.shuffled,
            stages: report.stages.iter().map(stage).collect(),
        }
    }
}
