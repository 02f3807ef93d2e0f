//! A leader's decisions, as a pure state machine: news of attempts in, orders out.
//!
//! It keeps facts, and works out the rest. A stage's *basis* is a digest of what its input stages
//! wrote. A completion counts only if it has its stage's present basis, so attempts that read two
//! different runs of one vertex are never mixed into an answer that no single run would give. A
//! vertex runs if no completion of it counts, or if its channels are lost and still to be read.

mod decide;
mod layout;
mod progress;
mod siting;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, ops::Range, sync::Arc, time::Duration};

use dunlin_gossip::NodeId;
use dunlin_placement::{Error, Payload};
use serde::{Deserialize, Serialize};

pub use self::siting::Site;
use self::{
    layout::Layout,
    progress::{Progress, Running},
};
use crate::{
    Cost, Failure, Graph, NamedFile, StageId, StageReport,
    graph::VertexId,
    rare,
    task::{Attempt, Completion, Digest, Setback, Source, Ticket},
};

/// How often a vertex may fail for a cause that might pass, or be particular to its node.
const MAX_FAILURES: usize = 3;
/// How often it may be lost with a node, or wait in vain for one. It rests longer each time, so
/// that is some seconds for a query, and minutes for a job that must end.
const MAX_LOSSES: u32 = 10;
const MAX_LOSSES_IF_DURABLE: u32 = 50;
const LOSSES_WITHOUT_REST: u32 = 2;
const FORGIVE_EVERY_TICKS: u64 = 60;

/// How a stage is to read its input, which is complete.
struct Footing {
    inputs: Digest,
    layout: Layout,
    basis: Digest,
}

struct StageState {
    vertices: Vec<Progress>,
    footing: Option<Footing>,
    /// Of what its vertices wrote, if all have a completion that counts.
    digest: Option<Digest>,
    has_changed: bool,
    /// The nodes that lack its program.
    unfit: BTreeSet<NodeId>,
}

impl StageState {
    /// The vertices in use and their basis, if its input is complete.
    fn in_use(&self) -> Option<(&[Progress], Digest)> {
        self.footing
            .as_ref()
            .map(|footing| (&self.vertices[..footing.layout.width()], footing.basis))
    }

    fn completions(&self) -> Option<Vec<&Completion>> {
        let (vertices, basis) = self.in_use()?;
        vertices.iter().map(|vertex| Some(&vertex.chosen(basis)?.completion)).collect()
    }

    /// `None` if any of them is lost.
    fn sources(&self, producers: Vec<usize>, partitions: &Range<usize>) -> Option<Vec<Source>> {
        let ((vertices, basis), mut sources) = (self.in_use()?, Vec::new());
        for producer in producers {
            let kept = vertices.get(producer)?.chosen(basis)?;
            let Completion { node, ticket, sizes, .. } = &kept.completion;
            let bytes = sizes.iter().take(partitions.end).skip(partitions.start).sum();
            if bytes > 0 {
                let (node, partitions) = (kept.is_held.then(|| node.clone())?, partitions.clone());
                sources.push(Source { producer, node, attempt: ticket.attempt, partitions, bytes });
            }
        }
        Some(sources)
    }
}

/// Where the results of a job can be read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Results {
    /// The same whenever they are the same.
    pub digest: Digest,
    pub stages: Vec<Vec<Source>>,
}

pub struct Schedule {
    graph: Arc<Graph>,
    stages: Vec<StageState>,
    next_attempt: Attempt,
    shunned: BTreeSet<NodeId>,
    ticks: u64,
}

impl Schedule {
    pub fn new(graph: Arc<Graph>, first_attempt: Attempt) -> Self {
        let stage = |stage: &crate::Stage| StageState {
            vertices: stage.vertices.iter().map(|_| Progress::default()).collect(),
            footing: None,
            digest: None,
            has_changed: true,
            unfit: BTreeSet::new(),
        };
        let stages = graph.stages.iter().map(stage).collect();
        Self { graph, stages, next_attempt: first_attempt, shunned: BTreeSet::new(), ticks: 0 }
    }

    fn vertex(&mut self, id: VertexId) -> Option<&mut Progress> {
        let stage = self.stages.get_mut(id.stage.0)?;
        stage.has_changed = true;
        stage.vertices.get_mut(id.number)
    }

    /// `is_held` if its worker tells of it, and not the journal. Returns whether it was news.
    pub fn completed(&mut self, completion: Completion, is_held: bool) -> bool {
        let Ticket { vertex, attempt, .. } = completion.ticket;
        self.vertex(vertex).is_some_and(|vertex| {
            vertex.running.retain(|running| running.ticket.attempt != attempt);
            vertex.keep(completion, is_held)
        })
    }

    /// Takes note of an unended attempt, which an earlier leader may have started.
    pub fn note_running(&mut self, node: NodeId, ticket: Ticket, elapsed: Duration) {
        if let Some(vertex) = self.vertex(ticket.vertex) {
            vertex.running.retain(|running| running.ticket.attempt != ticket.attempt);
            vertex.running.push(Running { ticket, node, elapsed });
            vertex.tries = vertex.tries.max(ticket.tries);
        }
    }

    /// An error ends the job.
    pub fn undone(
        &mut self,
        node: NodeId,
        ticket: Ticket,
        setback: Setback,
    ) -> Result<(), Failure> {
        let must_end = self.graph.is_durable();
        let Some(vertex) = self.vertex(ticket.vertex) else { return Ok(()) };
        let is_it = |running: &mut Running| running.ticket.attempt == ticket.attempt;
        if vertex.running.extract_if(.., is_it).count() == 0 {
            return Ok(());
        }
        match setback {
            Setback::Stopped => Ok(()),
            // It is sent back to such a node only if no other is left.
            Setback::Unfit(cause) if vertex.refused_by.contains(&node) => {
                vertex.failed_on.push(node);
                vertex.has_given_up = true;
                Err(Error::Failed(cause).into())
            }
            Setback::Unfit(_) => {
                vertex.refused_by.push(node);
                self.stages[ticket.vertex.stage.0].unfit.insert(node);
                Ok(())
            }
            Setback::InputLost(holder, cause) => {
                rare::INPUT_LOST.note();
                // Either of the two may be the one that is cut off.
                self.shunned.insert(node);
                self.lose_channels(holder);
                self.count_loss(ticket.vertex, &cause)
            }
            Setback::Failed(Failure::Swarm(Error::Unavailable(cause))) if must_end => {
                self.shunned.insert(node);
                self.count_loss(ticket.vertex, &cause)
            }
            Setback::Failed(failure) => {
                vertex.failed_on.push(node);
                vertex.has_given_up = matches!(failure, Failure::Certain { .. })
                    || vertex.failed_on.len() >= MAX_FAILURES;
                if vertex.has_given_up { Err(failure) } else { Ok(()) }
            }
        }
    }

    /// Whatever `node` ran or held is taken to be gone, until it says otherwise.
    pub fn lose(&mut self, node: NodeId, cause: &str) -> Result<(), Failure> {
        self.lose_channels(node);
        let mut lost = Vec::new();
        for vertex in self.stages.iter_mut().flat_map(|stage| &mut stage.vertices) {
            lost.extend(vertex.running.extract_if(.., |running| running.node == node));
        }
        lost.into_iter().try_for_each(|running| self.count_loss(running.ticket.vertex, cause))
    }

    pub fn lose_channels(&mut self, node: NodeId) {
        let vertices = self.stages.iter_mut().flat_map(|stage| &mut stage.vertices);
        for kept in vertices.flat_map(|vertex| &mut vertex.kept) {
            if kept.completion.node.id == node && std::mem::take(&mut kept.is_held) {
                self.shunned.insert(node);
            }
        }
    }

    /// Time passes.
    pub fn tick(&mut self) {
        self.ticks += 1;
        if self.ticks.is_multiple_of(FORGIVE_EVERY_TICKS) {
            self.shunned.clear();
        }
    }

    fn count_loss(&mut self, id: VertexId, cause: &str) -> Result<(), Failure> {
        let (stage, vertex) =
            (&self.graph.stages[id.stage.0].name, &mut self.stages[id.stage.0].vertices[id.number]);
        vertex.losses += 1;
        vertex.rests_until =
            self.ticks + u64::from(vertex.losses.saturating_sub(LOSSES_WITHOUT_REST));
        let most = if self.graph.is_durable() { MAX_LOSSES_IF_DURABLE } else { MAX_LOSSES };
        vertex.has_given_up = vertex.losses >= most;
        match vertex.has_given_up {
            true => Err(Error::Unavailable(format!(
                "a vertex of `{stage}` was lost {most} times\n  last: {cause}"
            ))
            .into()),
            false => Ok(()),
        }
    }

    /// This and the next two are as of the last decision.
    pub fn is_complete(&self) -> bool {
        self.stages.iter().all(|stage| stage.digest.is_some())
    }

    /// The parts of each output, if the job is complete.
    pub fn outputs(&self) -> Option<Vec<Vec<Payload>>> {
        let parts = |stages: &[StageId]| {
            let completions = stages.iter().map(|stage| self.stages[stage.0].completions());
            let completions = completions.collect::<Option<Vec<_>>>()?.concat();
            Some(completions.into_iter().filter_map(|done| done.product.output.clone()).collect())
        };
        self.is_complete()
            .then(|| self.graph.outputs.iter().map(|output| parts(&output.parts)).collect())?
    }

    /// The files that its vertices have named.
    pub fn named_files(&self) -> Vec<NamedFile> {
        let stages = self.graph.naming.iter().filter_map(|it| self.stages[it.0].completions());
        stages.flatten().flat_map(|done| done.product.files.clone()).collect()
    }

    pub fn results_digest(&self) -> Digest {
        Digest::of(
            &self.graph.results.iter().map(|stage| self.stages[stage.0].digest).collect::<Vec<_>>(),
        )
    }

    /// `None` until the job is complete, and while any of them is lost.
    pub fn results(&self) -> Option<Results> {
        let whole = |stage: &StageId| {
            let stage = &self.stages[stage.0];
            stage.sources((0..stage.in_use()?.0.len()).collect(), &(0..usize::MAX))
        };
        let stages = self
            .is_complete()
            .then(|| self.graph.results.iter().map(whole).collect::<Option<_>>())??;
        Some(Results { digest: self.results_digest(), stages })
    }

    pub fn report(&self, with_vertices: bool) -> Vec<StageReport> {
        let report = |(stage, state): (&crate::Stage, &StageState)| {
            let (vertices, basis) = state
                .in_use()
                .map_or((&state.vertices[..], None), |(vertices, basis)| (vertices, Some(basis)));
            let (mut cost, mut done) = (Cost::default(), 0);
            for kept in vertices.iter().filter_map(|vertex| vertex.chosen(basis?)) {
                cost += kept.completion.cost;
                done += 1;
            }
            let shown =
                vertices.iter().filter(|_| with_vertices).map(|vertex| vertex.report(basis));
            StageReport {
                name: stage.name.clone(),
                inputs: stage.inputs.iter().map(|input| input.stage).collect(),
                done,
                width: vertices.len(),
                cost,
                vertices: shown.collect(),
            }
        };
        self.graph.stages.iter().zip(&self.stages).map(report).collect()
    }
}
