use std::fmt;

use bytes::Bytes;
use dunlin_gossip::NodeId;
use dunlin_placement::{FilePath, Intent};
use serde::{Deserialize, Serialize};

const MAX_VERTICES: usize = 100_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId(pub u64);

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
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

/// One run of one vertex. Unique within a job, even across its managers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Attempt(pub u64);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Graph {
    /// Every stage comes after those that it reads.
    pub stages: Vec<Stage>,
    /// The stages whose channels the submitter may read when the job has ended.
    pub results: Vec<StageId>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub program: String,
    /// Given to every vertex.
    pub code: Bytes,
    pub inputs: Vec<StageId>,
    pub vertices: Vec<Vertex>,
    pub output: Option<Output>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Vertex {
    /// The nodes that hold its stored input. It runs on one of them if any is alive.
    pub near: Vec<NodeId>,
    pub argument: Bytes,
}

/// The file that a stage's one vertex writes. It appears when the whole job has succeeded.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Output {
    pub path: FilePath,
    pub intent: Intent,
}

impl Graph {
    pub fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        StageId(self.stages.len() - 1)
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        let vertices: usize = self.stages.iter().map(|stage| stage.vertices.len()).sum();
        if vertices > MAX_VERTICES {
            return Err(format!(
                "the job has {vertices} vertices, and the limit is {MAX_VERTICES}"
            ));
        } else if self.results.iter().any(|result| result.0 >= self.stages.len()) {
            return Err("a result of the job is no stage of it".into());
        }
        for (position, Stage { name, inputs, vertices, output, .. }) in
            self.stages.iter().enumerate()
        {
            if inputs.iter().any(|input| input.0 >= position) {
                return Err(format!("stage `{name}` reads a stage that does not come before it"));
            } else if output.is_some() && vertices.len() != 1 {
                return Err(format!("stage `{name}` writes a file, so it must have one vertex"));
            }
        }
        Ok(())
    }

    pub(crate) fn consumers(&self, producer: StageId) -> impl Iterator<Item = StageId> {
        let stages = self.stages.iter().enumerate();
        stages
            .filter(move |(_, stage)| stage.inputs.contains(&producer))
            .map(|(position, _)| StageId(position))
    }
}
