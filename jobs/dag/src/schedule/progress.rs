//! What is known of one vertex.

use std::time::Duration;

use dunlin_gossip::NodeId;

use crate::{
    VertexReport, VertexState,
    task::{Completion, Digest, Ticket},
};

/// Reruns and duplicates each leave one. Forgetting one can only cost a rerun.
const MAX_COMPLETIONS: usize = 8;

pub struct Kept {
    pub completion: Completion,
    /// Whether its node is known to have its channels still.
    pub is_held: bool,
}

pub struct Running {
    pub ticket: Ticket,
    pub node: NodeId,
    pub elapsed: Duration,
}

#[derive(Default)]
pub struct Progress {
    /// In the order in which they were heard of.
    pub kept: Vec<Kept>,
    pub running: Vec<Running>,
    pub tries: u32,
    pub failed_on: Vec<NodeId>,
    /// The nodes that have told it that they lack its program.
    pub refused_by: Vec<NodeId>,
    pub losses: u32,
    /// In ticks.
    pub rests_until: u64,
    pub has_given_up: bool,
}

impl Progress {
    /// Returns whether it was news.
    pub fn keep(&mut self, completion: Completion, is_held: bool) -> bool {
        self.tries = self.tries.max(completion.ticket.tries);
        let attempt = completion.ticket.attempt;
        if let Some(known) =
            self.kept.iter_mut().find(|kept| kept.completion.ticket.attempt == attempt)
        {
            known.is_held |= is_held;
            return false;
        }
        self.kept.drain(..(self.kept.len() + 1).saturating_sub(MAX_COMPLETIONS));
        self.kept.push(Kept { completion, is_held });
        true
    }

    fn with(&self, basis: Digest) -> impl Iterator<Item = &Kept> {
        self.kept.iter().filter(move |kept| kept.completion.ticket.basis == basis)
    }

    /// The completion that counts: the first, or one that wrote the same and can still be read.
    pub fn chosen(&self, basis: Digest) -> Option<&Kept> {
        let first = self.with(basis).next()?;
        let same = |kept: &&Kept| kept.is_held && kept.completion.digest == first.completion.digest;
        self.with(basis).find(same).or(Some(first))
    }

    /// Whether its channels, if it has any, could be read now.
    pub fn is_readable(&self, basis: Digest) -> bool {
        self.chosen(basis).is_some_and(|kept| kept.is_held || kept.completion.sizes.is_empty())
    }

    /// Gives up what was lost for something else that a rerun has written, if one has.
    pub fn prefer_held(&mut self, basis: Digest) -> bool {
        let has_other = self.with(basis).any(|kept| kept.is_held);
        self.kept
            .retain(|kept| !has_other || kept.is_held || kept.completion.ticket.basis != basis);
        has_other
    }

    pub fn report(&self, basis: Option<Digest>) -> VertexReport {
        let done = basis.and_then(|basis| self.chosen(basis)).map(|kept| &kept.completion);
        let (state, node) = match (self.running.first(), done) {
            _ if self.has_given_up => (VertexState::Failed, self.failed_on.last().copied()),
            (Some(running), _) => (VertexState::Running, Some(running.node)),
            (None, Some(done)) => (VertexState::Done, Some(done.node.id)),
            (None, None) => (VertexState::Waiting, None),
        };
        let note = done.map(|done| done.product.note.clone()).unwrap_or_default();
        VertexReport { state, node, attempts: self.tries, note }
    }
}
