//! Choosing the node for a vertex.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dunlin_gossip::{Contact, NodeId};

use super::progress::{Kept, Progress};
use crate::{task::Source, worker::protocol::Load};

/// A node that could run vertices.
#[derive(Debug, Clone)]
pub struct Site {
    pub contact: Contact,
    pub zone: String,
    pub is_up: bool,
    /// As last heard by any job that this node leads.
    pub load: Load,
}

/// A node's part in one job.
#[derive(Debug, Clone, Copy, Default)]
struct Part {
    running: usize,
    /// In hundredths of a vertex. One that waits counts equally for each node that holds its input.
    to_come: usize,
    served: Duration,
}

/// The nodes for one round of decisions. Among equals the first wins.
pub struct Siting<'a> {
    sites: &'a [Site],
    parts: BTreeMap<NodeId, Part>,
    /// Nodes that have lost something of this job. They get more only if no other is left.
    shunned: &'a BTreeSet<NodeId>,
}

impl<'a> Siting<'a> {
    pub fn new(sites: &'a [Site], shunned: &'a BTreeSet<NodeId>) -> Self {
        Self { sites, parts: BTreeMap::new(), shunned }
    }

    pub fn count_attempts(&mut self, vertex: &Progress) {
        for running in &vertex.running {
            self.parts.entry(running.node).or_default().running += 1;
        }
        for Kept { completion, .. } in &vertex.kept {
            self.parts.entry(completion.node.id).or_default().served += completion.elapsed;
        }
    }

    pub fn count_waiting(&mut self, near: &[NodeId]) {
        for node in near {
            self.parts.entry(*node).or_default().to_come += 100 / near.len();
        }
    }

    /// `near` is what [`Siting::count_waiting`] was told of the vertex, if anything.
    pub fn count_start(&mut self, node: NodeId, near: &[NodeId]) {
        self.parts.entry(node).or_default().running += 1;
        for node in near {
            self.parts.entry(*node).or_default().to_come -= 100 / near.len();
        }
    }

    fn part(&self, site: &Site) -> Part {
        self.parts.get(&site.contact.id).copied().unwrap_or_default()
    }

    /// One more than it can run, so that a slot never waits for the leader. The rest stay free to
    /// go elsewhere.
    fn has_room(&self, site: &Site) -> bool {
        self.part(site).running <= site.load.slots
    }

    pub fn has_any_room(&self) -> bool {
        self.sites.iter().any(|site| site.is_up && self.has_room(site))
    }

    /// In hundredths of its slots.
    fn busyness(&self, site: &Site) -> usize {
        100 * self.part(site).running.max(site.load.demand) / site.load.slots.max(1)
    }

    /// `None` if the vertex had better wait. One with stored input waits for a node that holds it.
    /// Any other goes where most of its `sources` are, or to that zone, while a slot is free there.
    /// Of nodes that suit it equally, it takes the one with least to do, and then with least done.
    pub fn choose(
        &self,
        near: &[NodeId],
        sources: &mut dyn Iterator<Item = &Source>,
        avoided: &[NodeId],
        unfit: &BTreeSet<NodeId>,
    ) -> Option<&'a Contact> {
        let mut held = BTreeMap::<NodeId, u64>::new();
        sources.for_each(|source| *held.entry(source.node.id).or_default() += source.bytes);
        let total: u64 = held.values().sum();
        let has_most = |is_within: &dyn Fn(&Site) -> bool| {
            let within = self.sites.iter().filter(|site| is_within(site));
            2 * within.filter_map(|site| held.get(&site.contact.id)).sum::<u64>() > total
        };
        let zone = self
            .sites
            .iter()
            .map(|site| &site.zone)
            .find(|zone| has_most(&|site| site.zone == **zone));
        let node = held.iter().find(|(_, bytes)| 2 * **bytes > total).map(|(node, _)| *node);

        let rank = |site: &&Site| {
            let (id, busyness) = (site.contact.id, self.busyness(site));
            let standing = (avoided.contains(&id), self.shunned.contains(&id), !near.contains(&id));
            let distance = (busyness >= 100, Some(id) != node, Some(&site.zone) != zone);
            let Part { to_come, served, .. } = self.part(site);
            (
                unfit.contains(&id),
                standing,
                !self.has_room(site),
                if busyness < 100 { distance } else { (true, true, true) },
                busyness + to_come / site.load.slots.max(1),
                served,
            )
        };
        let best = self.sites.iter().filter(|site| site.is_up).min_by_key(rank)?;
        self.has_room(best).then_some(&best.contact)
    }
}
