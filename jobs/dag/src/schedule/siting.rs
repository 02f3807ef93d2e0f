//! Choosing the node for a vertex.

use std::collections::{BTreeMap, BTreeSet};

use dunlin_gossip::{Contact, NodeId};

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

/// The nodes for one round of decisions. Among equals the first wins.
pub struct Siting<'a> {
    pub sites: &'a [Site],
    /// This job's unended attempts.
    pub given: BTreeMap<NodeId, usize>,
    /// Nodes that have lost something of this job. They get more only if no other is left.
    pub shunned: &'a BTreeSet<NodeId>,
}

impl<'a> Siting<'a> {
    fn given(&self, site: &Site) -> usize {
        self.given.get(&site.contact.id).copied().unwrap_or(0)
    }

    /// One more than it can run, so that a slot never waits for the leader. The rest stay free to
    /// go elsewhere.
    fn has_room(&self, site: &Site) -> bool {
        self.given(site) <= site.load.slots
    }

    pub fn has_any_room(&self) -> bool {
        self.sites.iter().any(|site| site.is_up && self.has_room(site))
    }

    /// In hundredths of its slots.
    fn busyness(&self, site: &Site) -> usize {
        100 * self.given(site).max(site.load.demand) / site.load.slots.max(1)
    }

    /// `None` if the vertex had better wait. One with stored input waits for a node that holds it.
    /// Any other goes where most of its `sources` are, or to that zone, while a slot is free there.
    pub fn choose(
        &self,
        near: &[NodeId],
        sources: &mut dyn Iterator<Item = &Source>,
        avoided: &[NodeId],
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
            (
                standing,
                !self.has_room(site),
                if busyness < 100 { distance } else { (true, true, true) },
                busyness,
            )
        };
        let best = self.sites.iter().filter(|site| site.is_up).min_by_key(rank)?;
        self.has_room(best).then_some(&best.contact)
    }
}
