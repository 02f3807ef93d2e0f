//! Jobs without SQL: graphs of the programs that [`crate::Builder::program`] has registered.

use bytes::Bytes;
use dunlin_dag::{self as dag, text};
use dunlin_gossip::codec;
use dunlin_placement::{Error as Cause, FilePath, Store};

use super::{
    Job,
    vertex::{Code, program_name},
};
use crate::{Peer, Result, error::Doing};

const MAX_WIDTH: usize = 4096;

/// Stages, and the edges between them. `examples/word_count.rs` shows one at work.
#[derive(Debug, Clone)]
pub struct Graph {
    name: String,
    stages: Vec<Stage>,
    is_detached: bool,
}

/// A stage's place in its [`Graph`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StageId(usize);

/// Which of a stage's messages each vertex of the next one receives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Edge {
    /// Each gets those of one producer. The stage has as many vertices as that one.
    Pointwise,
    /// Each gets those of some keys, from every producer: see [`crate::Vertex::send_by_key`].
    Hash,
    /// Each gets all.
    Broadcast,
    /// The producers are dealt to the vertices in order, so that a single vertex gets all.
    Gather,
}

/// Vertices that run one program. There is one, unless something here says otherwise.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Stage {
    program: String,
    argument: Bytes,
    vertices: Option<usize>,
    file: Option<String>,
    inputs: Vec<(StageId, Edge)>,
    output: Option<String>,
    is_result: bool,
}

impl Stage {
    /// Of the program that is registered under that name.
    pub fn new(program: impl Into<String>) -> Self {
        Self { program: program.into(), ..Self::default() }
    }

    /// Is given to each vertex.
    pub fn argument(self, argument: impl Into<Bytes>) -> Self {
        Self { argument: argument.into(), ..self }
    }

    /// How many vertices it has, up to 4096.
    pub fn vertices(self, vertices: usize) -> Self {
        Self { vertices: Some(vertices), ..self }
    }

    /// Divides a stored file's lines among as many vertices as it takes, each on a node that holds
    /// its part.
    pub fn lines_of(self, path: impl Into<String>) -> Self {
        Self { file: Some(path.into()), ..self }
    }

    /// Adds an input. They are numbered from 0, in the order of these calls.
    pub fn input(mut self, stage: StageId, edge: Edge) -> Self {
        self.inputs.push((stage, edge));
        self
    }

    /// What its vertices write, in their order, becomes this file when the job has succeeded.
    pub fn output(self, path: impl Into<String>) -> Self {
        Self { output: Some(path.into()), ..self }
    }

    /// Keeps its messages for [`crate::Answer::messages`].
    pub fn result(self) -> Self {
        Self { is_result: true, ..self }
    }
}

impl Graph {
    /// `name` is shown in the list of jobs.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), stages: Vec::new(), is_detached: false }
    }

    /// Adds a stage after those that it reads.
    pub fn add(&mut self, stage: Stage) -> StageId {
        self.stages.push(stage);
        StageId(self.stages.len() - 1)
    }

    /// Has [`Peer::run_graph`] return once the job is accepted. It then ends, whatever becomes of
    /// the peer, and has no results but its outputs.
    pub fn detach(&mut self) {
        self.is_detached = true;
    }

    fn results(&self) -> Vec<StageId> {
        (0..self.stages.len())
            .filter(|stage| self.stages[*stage].is_result && !self.is_detached)
            .map(StageId)
            .collect()
    }

    async fn resolve(&self, store: &Store) -> Result<dag::Graph, Cause> {
        let results = self.results().iter().map(|stage| dag::StageId(stage.0)).collect();
        let mut graph = dag::Graph {
            title: self.name.clone(),
            results,
            is_detached: self.is_detached,
            ..Default::default()
        };
        for stage in &self.stages {
            let vertices = stage.place(store, &mut graph).await?;
            let inputs = stage
                .inputs
                .iter()
                .map(|(input, edge)| dag::Input::new(dag::StageId(input.0), edge.inner()));
            let (name, program) = (stage.program.clone(), program_name(&stage.program));
            let added = graph.add(dag::Stage {
                name,
                program,
                inputs: inputs.collect(),
                vertices,
                ..Default::default()
            });
            if let Some(path) = stage.output.as_deref().map(FilePath::writable).transpose()? {
                if graph.outputs.iter().any(|output| output.path == path) {
                    return Err(Cause::Invalid(format!("two stages write {path}")));
                }
                let (intent, _) = store.files().intend(&path).await?;
                graph.outputs.push(dag::Output::new(path, intent, vec![added]));
            }
        }
        for (position, stage) in self.stages.iter().enumerate() {
            let consumers = self.stages.iter().zip(&graph.stages);
            let by_hash = consumers
                .filter(|(consumer, _)| consumer.inputs.contains(&(StageId(position), Edge::Hash)));
            let mut widths: Vec<_> = by_hash.map(|(_, consumer)| consumer.vertices.len()).collect();
            widths.dedup();
            if widths.len() > 1 {
                return Err(Cause::Invalid(format!(
                    "the stages that read `{}` by hash differ in width",
                    stage.program
                )));
            }
            let code =
                Code { argument: stage.argument.clone(), partitions: widths.pop().unwrap_or(1) };
            graph.stages[position].code = codec::encode(&code);
        }
        Ok(graph)
    }
}

impl Edge {
    fn inner(self) -> dag::Edge {
        match self {
            Self::Pointwise => dag::Edge::Pointwise,
            Self::Hash => dag::Edge::Hash,
            Self::Broadcast => dag::Edge::Broadcast,
            Self::Gather => dag::Edge::Gather,
        }
    }
}

impl Stage {
    /// Its vertices, each with its splits of the stage's file, which is pinned in `graph`.
    async fn place(
        &self,
        store: &Store,
        graph: &mut dag::Graph,
    ) -> Result<Vec<dag::Vertex>, Cause> {
        let invalid = |mistake: &str| Cause::Invalid(format!("stage `{}` {mistake}", self.program));
        let mut widths: Vec<_> = self.vertices.into_iter().collect();
        for (input, _) in self.inputs.iter().filter(|(_, edge)| *edge == Edge::Pointwise) {
            widths.push(
                graph
                    .stages
                    .get(input.0)
                    .ok_or_else(|| invalid("reads a stage of another graph"))?
                    .vertices
                    .len(),
            );
        }
        widths.dedup();
        let shares = match (&self.file, &widths[..]) {
            (None, []) => vec![text::Share::default()],
            (None, &[width @ 1..=MAX_WIDTH]) => vec![text::Share::default(); width],
            (None, _) => return Err(invalid("needs one number of vertices, from 1 to 4096")),
            (Some(_), [_, ..]) => {
                return Err(invalid("reads a file, which decides how many vertices it has"));
            }
            (Some(path), []) => {
                let file = store.files().snapshot(&path.parse()?).await?;
                let file = file.ok_or_else(|| Cause::Failed(format!("no such file: {path}")))?;
                graph.pins.push(file.pin());
                let share_bytes =
                    text::share_bytes(file.summary.size - file.summary.start, &store.ring());
                text::shares(&store.files().locate(&file).await?, share_bytes)
            }
        };
        let vertex = |text::Share { holders, splits }| dag::Vertex {
            near: holders,
            argument: codec::encode(&splits),
        };
        Ok(shares.into_iter().map(vertex).collect())
    }
}

impl Peer {
    /// Starts `graph` on snapshots of the files that it reads.
    pub async fn run_graph(&self, graph: &Graph) -> Result<Job> {
        self.check_running()?;
        let (store, id) = (&self.store, dag::JobId(self.store.rpc().env.random()));
        let job = async { dag::Job::submit(store, id, graph.resolve(store).await?).await };
        let job = job.await.doing(format_args!("run `{}`", graph.name))?;
        Ok(Job { results: graph.results(), ..Job::new(self, job) })
    }
}
