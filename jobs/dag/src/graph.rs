//! What a job is to compute. It is fixed at submission, and is the first record of the journal.

use std::{fmt, str::FromStr, time::Duration};

use bytes::Bytes;
use dunlin_gossip::NodeId;
use dunlin_placement::{Condition, FilePath, Intent, Pin};
use serde::{Deserialize, Serialize};

const MAX_VERTICES: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for JobId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let id = u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16);
        id.map(Self)
            .ok_or_else(|| format!("`{text}` is not a job's id; `dunlin jobs ls` shows them"))
    }
}

/// A stage's position in its graph.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StageId(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VertexId {
    pub stage: StageId,
    pub number: usize,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Graph {
    /// A line by which people know the job.
    pub title: String,
    /// The access key that it was submitted with, if any.
    pub owner: Option<String>,
    /// Every stage comes after those that it reads.
    pub stages: Vec<Stage>,
    /// The stages whose channels the submitter may read when the job has succeeded.
    pub results: Vec<StageId>,
    pub outputs: Vec<Output>,
    /// The stages whose vertices name files of their own, which appear with the outputs.
    pub naming: Vec<StageId>,
    /// Files that are nothing but a label. They are written after the outputs, on no condition.
    pub remarks: Vec<(FilePath, Bytes)>,
    /// The stored files that it reads.
    pub pins: Vec<Pin>,
    /// Nobody waits for it, so it has no results.
    pub is_detached: bool,
    /// The submitter's own, handed back with every report.
    pub memo: Bytes,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub program: String,
    /// Given to every vertex.
    pub code: Bytes,
    pub inputs: Vec<Input>,
    pub vertices: Vec<Vertex>,
    /// Lets fewer vertices run when the input turns out small: each then takes neighbouring
    /// partitions of its hash edges, up to about this many bytes, and fewer if nodes would be idle.
    pub merges_up_to: Option<u64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Vertex {
    /// The nodes that hold its stored input. It runs on one of them if any is alive.
    pub near: Vec<NodeId>,
    pub argument: Bytes,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Input {
    pub stage: StageId,
    pub edge: Edge,
    /// The consumer that counts as vertex 0 of the edge. Those before it read nothing.
    pub first: usize,
}

/// Which of a stage's channels each vertex of the next one reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edge {
    /// Vertex `n` reads producer `n`.
    Pointwise,
    /// Vertex `n` reads partition `n` of every producer.
    Hash,
    /// Every vertex reads everything.
    Broadcast,
    /// The producers are dealt to the vertices, in runs of equal length.
    Gather,
    /// Each vertex reads the producers that happened to run close together.
    Nearby(Reach),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reach {
    Node,
    Zone,
}

/// A file that appears, in one step, when the whole job has succeeded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Output {
    pub path: FilePath,
    /// Its extents are stored under this.
    pub intent: Intent,
    pub ttl: Option<Duration>,
    pub label: Bytes,
    /// Without one, it replaces whatever is there at the commit.
    pub condition: Option<Condition>,
    /// Its bytes are what the vertices of these stages upload, in order.
    pub parts: Vec<StageId>,
}

impl Output {
    pub fn new(path: FilePath, intent: Intent, parts: Vec<StageId>) -> Self {
        Self { path, intent, ttl: None, label: Bytes::new(), condition: None, parts }
    }
}

impl Input {
    pub fn new(stage: StageId, edge: Edge) -> Self {
        Self { stage, edge, first: 0 }
    }
}

impl Graph {
    pub fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        StageId(self.stages.len() - 1)
    }

    /// Whether it must end even if its submitter dies. Any other job exists only for its results.
    pub(crate) fn is_durable(&self) -> bool {
        self.is_detached || !self.outputs.is_empty() || !self.naming.is_empty()
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let vertices: usize = self.stages.iter().map(|stage| stage.vertices.len()).sum();
        let parts = self.outputs.iter().flat_map(|output| &output.parts);
        let mut named = parts.chain(&self.results).chain(&self.naming);
        if vertices > MAX_VERTICES {
            return Err(format!(
                "the job has {vertices} vertices, and the limit is {MAX_VERTICES}"
            ));
        } else if named.any(|stage| stage.0 >= self.stages.len()) {
            return Err("a result or an output of the job is no stage of it".into());
        }
        for (position, Stage { name, inputs, vertices, .. }) in self.stages.iter().enumerate() {
            if inputs.iter().any(|input| input.stage.0 >= position) {
                return Err(format!("stage `{name}` reads a stage that does not come before it"));
            } else if inputs.iter().filter(|input| matches!(input.edge, Edge::Nearby(_))).count()
                > 1
            {
                return Err(format!(
                    "stage `{name}` has two inputs that would each decide where it runs"
                ));
            } else if vertices.is_empty() {
                return Err(format!("stage `{name}` has no vertices"));
            }
        }
        Ok(())
    }
}
