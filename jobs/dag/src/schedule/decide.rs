//! From what is known to what must run: forwards through the stages, then backwards.

use std::time::Duration;

use dunlin_gossip::{Contact, NodeId};

use super::{
    Footing, Schedule, Site,
    layout::Layout,
    progress::{Progress, Running},
    siting::Siting,
};
use crate::{
    Edge, StageId,
    graph::VertexId,
    rare,
    task::{Attempt, Digest, Task, Ticket},
};

/// A vertex straggles when it has run this long, and that many times as long as is usual in its stage.
const STRAGGLES_AFTER: Duration = Duration::from_secs(2);
const STRAGGLES_BY: u32 = 3;

#[derive(Debug, Default)]
pub struct Decision {
    pub start: Vec<(Contact, Task)>,
    pub stop: Vec<(NodeId, Attempt)>,
}

impl Schedule {
    /// `sites` are all the swarm's nodes. Attempts start only on those that are up.
    pub fn decide(&mut self, sites: &[Site]) -> Decision {
        let due = loop {
            self.find_footings(sites);
            if let Some(due) = self.find_due() {
                break due;
            }
        };
        let mut decision = Decision { stop: self.take_useless(&due), ..Decision::default() };
        let shunned = self.shunned.clone();
        let mut siting = Siting::new(sites, &shunned);
        for ((stage, state), due) in self.graph.stages.iter().zip(&self.stages).zip(&due) {
            state.vertices.iter().for_each(|vertex| siting.count_attempts(vertex));
            for &number in due.iter().filter(|it| state.vertices[**it].running.is_empty()) {
                siting.count_waiting(&stage.vertices[number].near);
            }
        }
        let usual: Vec<_> =
            (0..due.len()).map(|stage| self.usual_time(stage, due[stage].len())).collect();

        // Duplicates get only the room that is left.
        for copies in [0, 1] {
            for (stage, numbers) in due.iter().enumerate() {
                for &number in numbers {
                    let vertex = &self.stages[stage].vertices[number];
                    if vertex.running.len() != copies
                        || vertex.rests_until > self.ticks
                        || (copies > 0 && !straggles(vertex, usual[stage]))
                    {
                        continue;
                    } else if !siting.has_any_room() {
                        return decision;
                    }
                    decision.start.extend(
                        self.start(VertexId { stage: StageId(stage), number }, &mut siting),
                    );
                }
            }
        }
        decision
    }

    fn find_footings(&mut self, sites: &[Site]) {
        for (position, stage) in self.graph.stages.iter().enumerate() {
            let (earlier, [state, ..]) = self.stages.split_at_mut(position) else { continue };
            let inputs = || stage.inputs.iter().map(|input| &earlier[input.stage.0]);
            let digest = inputs()
                .map(|input| input.digest)
                .collect::<Option<Vec<_>>>()
                .map(|all| Digest::of(&all));
            if state.footing.as_ref().map(|footing| footing.inputs) != digest {
                let completions: Vec<_> =
                    inputs().filter_map(|input| input.completions()).collect();
                state.has_changed = true;
                state.footing = digest.map(|inputs| {
                    let layout = Layout::of(stage, &completions, sites);
                    Footing { inputs, basis: Digest::of(&(inputs, &layout)), layout }
                });
            }
            if std::mem::take(&mut state.has_changed) {
                let digests = state
                    .completions()
                    .map(|all| all.iter().map(|done| done.digest).collect::<Vec<_>>());
                state.digest = digests.map(|digests| Digest::of(&digests));
            }
        }
    }

    /// The vertices of each stage that must run. `None` if it has changed which completions count.
    fn find_due(&mut self) -> Option<Vec<Vec<usize>>> {
        let mut is_wanted: Vec<_> =
            self.stages.iter().map(|stage| vec![false; stage.vertices.len()]).collect();
        self.graph.results.iter().for_each(|stage| is_wanted[stage.0].fill(true));
        let mut due = vec![Vec::new(); self.stages.len()];
        for (position, stage) in self.graph.stages.iter().enumerate().rev() {
            let (earlier, [state, ..]) = self.stages.split_at_mut(position) else { continue };
            let Some(Footing { layout, basis, .. }) = &state.footing else { continue };
            for (number, vertex) in state.vertices.iter_mut().enumerate().take(layout.width()) {
                let is_lost = is_wanted[position][number] && !vertex.is_readable(*basis);
                if is_lost && vertex.prefer_held(*basis) {
                    rare::RERUN_DIFFERED.note();
                    state.has_changed = true;
                } else if is_lost || vertex.chosen(*basis).is_none() {
                    due[position].push(number);
                }
            }
            if state.has_changed {
                return None;
            }
            for input in &stage.inputs {
                let producers =
                    earlier[input.stage.0].in_use().map_or(0, |(vertices, _)| vertices.len());
                // Over these edges the last consumer reads every producer that any other does.
                let enough =
                    if matches!(input.edge, Edge::Hash | Edge::Broadcast) { 1 } else { usize::MAX };
                for &consumer in due[position].iter().rev().take(enough) {
                    for producer in layout.reads(input, consumer, producers).0 {
                        is_wanted[input.stage.0][producer] = true;
                    }
                }
            }
        }
        Some(due)
    }

    /// Attempts that have been overtaken, or whose input has changed under them.
    fn take_useless(&mut self, due: &[Vec<usize>]) -> Vec<(NodeId, Attempt)> {
        let mut useless = Vec::new();
        for (state, due) in self.stages.iter_mut().zip(due) {
            let Some(Footing { basis, .. }) = state.footing else { continue };
            for (number, vertex) in state.vertices.iter_mut().enumerate() {
                let is_useless = |running: &mut Running| {
                    running.ticket.basis != basis || due.binary_search(&number).is_err()
                };
                useless.extend(
                    vertex
                        .running
                        .extract_if(.., is_useless)
                        .map(|run| (run.node, run.ticket.attempt)),
                );
            }
        }
        useless
    }

    /// The median time of a stage's vertices, once at least half are done.
    fn usual_time(&self, stage: usize, due: usize) -> Option<Duration> {
        let (vertices, basis) =
            self.stages[stage].in_use().filter(|(all, _)| (1..=all.len() / 2).contains(&due))?;
        let mut times: Vec<_> = vertices
            .iter()
            .filter_map(|vertex| Some(vertex.chosen(basis)?.completion.elapsed))
            .collect();
        let middle = times.len() / 2;
        Some(*times.select_nth_unstable(middle).1)
    }

    fn start(&mut self, id: VertexId, siting: &mut Siting) -> Option<(Contact, Task)> {
        let (stage, state) = (&self.graph.stages[id.stage.0], &self.stages[id.stage.0]);
        let (footing, vertex, progress) =
            (state.footing.as_ref()?, &stage.vertices[id.number], &state.vertices[id.number]);
        let mut inputs = Vec::new();
        for input in &stage.inputs {
            let producing = &self.stages[input.stage.0];
            let (producers, partitions) =
                footing.layout.reads(input, id.number, producing.in_use()?.0.len());
            inputs.push(producing.sources(producers, &partitions)?);
        }
        let busy = progress.running.first().map(|running| running.node);
        let avoided: Vec<_> = progress.failed_on.iter().copied().chain(busy).collect();
        let node =
            siting.choose(&vertex.near, &mut inputs.iter().flatten(), &avoided, &state.unfit);
        let node = node.filter(|node| Some(node.id) != busy)?.clone();

        if busy.is_some() {
            rare::STRAGGLER_DUPLICATED.note();
        }
        let ticket = Ticket {
            vertex: id,
            attempt: self.next_attempt,
            basis: footing.basis,
            tries: progress.tries + 1,
        };
        let output = self.graph.outputs.iter().find(|output| output.parts.contains(&id.stage));
        let task = Task {
            ticket,
            program: stage.program.clone(),
            code: stage.code.clone(),
            argument: vertex.argument.clone(),
            inputs,
            output: output.map(|output| (output.path.clone(), output.intent)),
        };
        self.next_attempt = Attempt(ticket.attempt.0.wrapping_add(1));
        siting.count_start(node.id, if busy.is_some() { &[] } else { &vertex.near });
        self.note_running(node.id, ticket, Duration::ZERO);
        Some((node, task))
    }
}

fn straggles(vertex: &Progress, usual: Option<Duration>) -> bool {
    let limit = usual.map(|usual| STRAGGLES_AFTER.max(usual * STRAGGLES_BY));
    limit.is_some_and(|limit| vertex.running.iter().all(|running| running.elapsed > limit))
}
