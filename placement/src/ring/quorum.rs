use dunlin_gossip::NodeId;

use super::Member;

/// How many nodes an acknowledged write should be on (G1).
pub const COPIES: usize = 3;

/// The nodes that a round asks, and which of their answers are enough: a majority of each group.
/// There is one group, or during a ring change two: the old homes and the new.
#[derive(Debug, Clone)]
pub struct Quorum {
    pub nodes: Vec<Member>,
    groups: Vec<Vec<NodeId>>,
}

impl Quorum {
    pub fn of<'a>(groups: impl IntoIterator<Item = impl IntoIterator<Item = &'a Member>>) -> Self {
        let mut quorum = Self { nodes: Vec::new(), groups: Vec::new() };
        for group in groups {
            let mut ids = Vec::new();
            for member in group {
                ids.push(member.id());
                if !quorum.nodes.iter().any(|node| node.id() == member.id()) {
                    quorum.nodes.push(member.clone());
                }
            }
            quorum.groups.push(ids);
        }
        quorum
    }

    pub fn is_met(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        self.spare(counts).is_some()
    }

    /// How many of the nodes that count could be lost with the quorum still met.
    pub fn spare(&self, counts: impl Fn(NodeId) -> bool) -> Option<usize> {
        let spare = |group: &Vec<NodeId>| {
            group.iter().filter(|id| counts(**id)).count().checked_sub(group.len() / 2 + 1)
        };
        self.groups.iter().map(spare).min().flatten()
    }

    /// Whether a change in progress gives these registers other homes.
    pub fn is_moving(&self) -> bool {
        self.groups.iter().any(|group| group.len() != self.nodes.len())
    }
}

/// Whether copies on `holders` are all that G1 asks for: three, in two zones, as far as
/// `candidates` could ever give that.
pub fn is_well_spread<'a>(
    holders: impl IntoIterator<Item = &'a Member>,
    candidates: impl IntoIterator<Item = &'a Member>,
) -> bool {
    fn spread<'a>(nodes: impl IntoIterator<Item = &'a Member>) -> (usize, bool) {
        let zones: Vec<_> = nodes.into_iter().map(|node| &node.zone).collect();
        (zones.len().min(COPIES), zones.iter().any(|zone| *zone != zones[0]))
    }
    spread(holders) == spread(candidates)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::test_member;

    #[test]
    fn a_change_needs_a_majority_of_the_old_homes_and_of_the_new() {
        let nodes = [1, 2, 3, 4, 5].map(|id| test_member(id, "", 1));
        let quorum = Quorum::of([&nodes[..3], &nodes[2..]]);
        let met_by = |ids: &[u64]| quorum.is_met(|id| ids.contains(&id.0));
        assert!(quorum.is_moving() && met_by(&[2, 3, 4]));
        assert!(!met_by(&[1, 2, 3]) && !met_by(&[3, 4, 5]));
    }

    #[test]
    fn three_copies_in_one_zone_are_enough_only_when_there_is_no_other() {
        let nodes =
            [(1, "a"), (2, "a"), (3, "a"), (4, "b")].map(|(id, zone)| test_member(id, zone, 1));
        assert!(is_well_spread(&nodes[..3], &nodes[..3]) && is_well_spread(&nodes[1..], &nodes));
        assert!(!is_well_spread(&nodes[..3], &nodes) && !is_well_spread(&nodes[2..], &nodes));
    }
}
