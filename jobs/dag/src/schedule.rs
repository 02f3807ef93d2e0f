//! A manager's decisions, as a pure state machine: endings in, tasks out.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId};
use dunlin_placement::{Error, Payload};
use serde::{Deserialize, Serialize};

use crate::{
    Failure, Graph, JobId, Output, Product, Report, StageId, StageReport, Traffic, VertexReport,
    channel::Producer,
    graph::{Attempt, VertexId},
};

/// Vertices of one job that a node is given at once. The rest wait here, free to go elsewhere.
const MAX_GIVEN_TO_A_NODE: usize = 16;
/// How often a vertex may fail for a cause that might pass, or be particular to its node.
const MAX_FAILURES: u32 = 3;
const MAX_ATTEMPTS: u32 = 20;

/// The files to publish, each with what its vertex wrote.
pub type Outputs = Vec<(Output, Option<Payload>)>;

/// All that a worker needs to run one attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub job: JobId,
    pub vertex: VertexId,
    pub attempt: Attempt,
    pub program: String,
    pub code: Bytes,
    pub argument: Bytes,
    pub inputs: BTreeMap<StageId, Vec<Producer>>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Completion {
    pub product: Product,
    pub digest: [u8; 32],
    pub traffic: Traffic,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Ending {
    Done(Completion),
    Failed(Failure),
    InputLost(VertexId, Attempt),
    NodeLost(String),
}

#[derive(Default)]
enum State {
    #[default]
    Waiting,
    Running(Producer),
    Done(Producer, Completion),
}

#[derive(Default)]
struct Progress {
    state: State,
    attempts: u32,
    failed_on: Vec<NodeId>,
    /// Of its last completion, which consumers may have read.
    digest: Option<[u8; 32]>,
}

impl Progress {
    fn done(&self) -> Option<(&Producer, &Completion)> {
        match &self.state {
            State::Done(producer, completion) => Some((producer, completion)),
            _ => None,
        }
    }
}

pub struct Schedule {
    job: JobId,
    graph: Graph,
    stages: Vec<Vec<Progress>>,
    next_attempt: Attempt,
    /// Nodes that lost something of this job. They get more only if no other is left.
    shunned: BTreeSet<NodeId>,
}

impl Schedule {
    pub fn new(job: JobId, graph: Graph, first_attempt: Attempt) -> Self {
        let waiting =
            |stage: &crate::Stage| stage.vertices.iter().map(|_| Progress::default()).collect();
        let stages = graph.stages.iter().map(waiting).collect();
        Self { job, graph, stages, next_attempt: first_attempt, shunned: BTreeSet::new() }
    }

    /// Places every vertex that can start now on one of `live`.
    pub fn start(&mut self, live: &[Contact]) -> Vec<(Contact, Task)> {
        let mut load = BTreeMap::<NodeId, usize>::new();
        for progress in self.stages.iter().flatten() {
            if let State::Running(producer) = &progress.state {
                *load.entry(producer.node.id).or_default() += 1;
            }
        }
        let mut tasks = Vec::new();
        for (position, stage) in self.graph.stages.iter().enumerate() {
            if !self.stages[position]
                .iter()
                .any(|progress| matches!(progress.state, State::Waiting))
            {
                continue;
            }
            let inputs = stage.inputs.iter().map(|input| Some((*input, self.producers(*input)?)));
            let Some(inputs) = inputs.collect::<Option<BTreeMap<_, _>>>() else { continue };

            for (number, (vertex, progress)) in
                stage.vertices.iter().zip(&mut self.stages[position]).enumerate()
            {
                if !matches!(progress.state, State::Waiting) {
                    continue;
                }
                let load_of = |node: &Contact| load.get(&node.id).copied().unwrap_or(0);
                let best = live.iter().min_by_key(|node| {
                    let has_let_down =
                        self.shunned.contains(&node.id) || progress.failed_on.contains(&node.id);
                    (has_let_down, !vertex.near.contains(&node.id), load_of(node))
                });
                let Some(node) = best.filter(|node| load_of(node) < MAX_GIVEN_TO_A_NODE) else {
                    continue;
                };

                let attempt = self.next_attempt;
                self.next_attempt = Attempt(attempt.0.wrapping_add(1));
                *load.entry(node.id).or_default() += 1;
                progress.attempts += 1;
                progress.state = State::Running(Producer { node: node.clone(), attempt });
                let task = Task {
                    job: self.job,
                    vertex: VertexId { stage: StageId(position), number },
                    attempt,
                    program: stage.program.clone(),
                    code: stage.code.clone(),
                    argument: vertex.argument.clone(),
                    inputs: inputs.clone(),
                };
                tasks.push((node.clone(), task));
            }
        }
        tasks
    }

    /// Takes note of how an attempt ended. An error ends the job.
    pub fn ended(
        &mut self,
        vertex: VertexId,
        attempt: Attempt,
        ending: Ending,
    ) -> Result<(), Failure> {
        let progress = &mut self.stages[vertex.stage.0][vertex.number];
        let producer = match &progress.state {
            State::Running(producer) if producer.attempt == attempt => producer.clone(),
            _ => return Ok(()),
        };
        progress.state = State::Waiting;
        let is_last_attempt = progress.attempts >= MAX_ATTEMPTS;
        let cause = match ending {
            Ending::Done(completion) => {
                let has_changed = progress
                    .digest
                    .replace(completion.digest)
                    .is_some_and(|old| old != completion.digest);
                progress.state = State::Done(producer, completion);
                if has_changed {
                    self.restart_consumers(vertex.stage);
                }
                return Ok(());
            }
            Ending::Failed(failure) => {
                progress.failed_on.push(producer.node.id);
                let may_pass = matches!(failure, Failure::Swarm(_))
                    && progress.failed_on.len() < MAX_FAILURES as usize;
                return if may_pass { Ok(()) } else { Err(failure) };
            }
            Ending::NodeLost(cause) => {
                self.lose(producer.node.id);
                format!("{}: {cause}", producer.node)
            }
            Ending::InputLost(input, attempt) => {
                let lost = self
                    .stages
                    .get(input.stage.0)
                    .and_then(|stage| stage.get(input.number)?.done());
                if let Some((producer, _)) =
                    lost.filter(|(producer, _)| producer.attempt == attempt)
                {
                    self.lose(producer.node.id);
                }
                "its input could not be read".into()
            }
        };
        if is_last_attempt {
            let stage = &self.graph.stages[vertex.stage.0].name;
            return Err(Error::Unavailable(format!(
                "a vertex of `{stage}` was lost {MAX_ATTEMPTS} times\n  last: {cause}"
            ))
            .into());
        }
        Ok(())
    }

    /// Runs again whatever is done on `node` and still has to be read.
    fn lose(&mut self, node: NodeId) {
        self.shunned.insert(node);
        // Last stage first, since a vertex that runs again needs its own inputs again.
        for stage in (0..self.stages.len()).rev().map(StageId) {
            let is_needed = self.graph.results.contains(&stage)
                || self.graph.consumers(stage).any(|consumer| !self.is_done(consumer));
            for progress in self.stages[stage.0].iter_mut().filter(|_| is_needed) {
                if progress.done().is_some_and(|(producer, _)| producer.node.id == node) {
                    progress.state = State::Waiting;
                }
            }
        }
    }

    /// A rerun wrote something else than before. Consumers of the old and of the new must not be
    /// mixed: together they could give an answer that no single run would.
    fn restart_consumers(&mut self, stage: StageId) {
        for consumer in self.graph.consumers(stage) {
            self.stages[consumer.0].iter_mut().for_each(|progress| progress.state = State::Waiting);
        }
    }

    fn is_done(&self, stage: StageId) -> bool {
        self.stages[stage.0].iter().all(|progress| progress.done().is_some())
    }

    fn producers(&self, stage: StageId) -> Option<Vec<Producer>> {
        self.stages[stage.0].iter().map(|progress| Some(progress.done()?.0.clone())).collect()
    }

    /// Once every vertex is done: the report, and the files to publish.
    pub fn finished(&self, manager: NodeId) -> Option<(Report, Outputs)> {
        if !(0..self.stages.len()).all(|stage| self.is_done(StageId(stage))) {
            return None;
        }
        let (mut stages, mut outputs) = (Vec::new(), Vec::new());
        for (stage, vertices) in self.graph.stages.iter().zip(&self.stages) {
            let mut report = StageReport { name: stage.name.clone(), vertices: Vec::new() };
            for progress in vertices {
                let (producer, Completion { product, .. }) = progress.done()?;
                outputs.extend(stage.output.clone().map(|output| (output, product.output.clone())));
                let note = product.note.clone();
                report.vertices.push(VertexReport {
                    producer: producer.clone(),
                    attempts: progress.attempts,
                    note,
                });
            }
            stages.push(report);
        }
        let completions = self.stages.iter().flatten().filter_map(Progress::done);
        let traffic = completions.map(|(_, completion)| completion.traffic).sum();
        Some((Report { manager, traffic, stages }, outputs))
    }
}

#[cfg(test)]
#[path = "schedule_tests.rs"]
mod tests;
