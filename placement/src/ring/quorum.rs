use dunlin_gossip::NodeId;

use super::{Member, Standing};
use crate::Copies;

/// The nodes that a round asks, and which of their answers are enough: a majority of each group.
/// There is one group, or during a ring change two: the old homes and the new.
#[derive(Debug, Clone)]
pub struct Quorum {
    pub nodes: Vec<Member>,
    /// Each with the number of answers that it needs.
    groups: Vec<(Vec<NodeId>, usize)>,
}

impl Quorum {
    pub fn of<'a>(groups: impl IntoIterator<Item = impl IntoIterator<Item = &'a Member>>) -> Self {
        let mut quorum = Self { nodes: Vec::new(), groups: Vec::new() };
        for group in groups {
            let (group, mut ids): (Vec<_>, _) = (group.into_iter().collect(), Vec::new());
            let majority = group.len() / 2 + 1;
            for member in group.into_iter().filter(|m| m.standing != Standing::WrittenOff) {
                ids.push(member.id());
                if !quorum.nodes.iter().any(|node| node.id() == member.id()) {
                    quorum.nodes.push(member.clone());
                }
            }
            // Where a majority has been written off, all who are left must answer.
            quorum.groups.push((ids.clone(), majority.min(ids.len())));
        }
        quorum
    }

    pub fn is_met(&self, counts: impl Fn(NodeId) -> bool) -> bool {
        self.spare(counts).is_some()
    }

    /// How many of the nodes that count could be lost with the quorum still met.
    pub fn spare(&self, counts: impl Fn(NodeId) -> bool) -> Option<usize> {
        let spare = |(group, needed): &(Vec<NodeId>, usize)| {
            group.iter().filter(|id| counts(**id)).count().checked_sub(*needed)
        };
        self.groups.iter().map(spare).min().flatten()
    }

    /// Whether a change in progress gives these registers other homes.
    pub fn is_moving(&self) -> bool {
        self.groups.iter().any(|(group, _)| group.len() != self.nodes.len())
    }
}

/// Whether copies on `holders` are all that G1 asks for: enough, in two zones, as far as
/// `candidates` could ever give that.
pub fn is_well_spread<'a>(
    copies: Copies,
    holders: impl IntoIterator<Item = &'a Member>,
    candidates: impl IntoIterator<Item = &'a Member>,
) -> bool {
    let spread = |nodes: Vec<&Member>| {
        let has_two_zones = copies.count() > 1 && nodes.iter().any(|n| n.zone != nodes[0].zone);
        (nodes.len().min(copies.count()), has_two_zones)
    };
    let (held, possible) =
        (spread(holders.into_iter().collect()), spread(candidates.into_iter().collect()));
    held.0 >= possible.0 && held.1 >= possible.1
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
        let is_well_spread =
            |holders: &[Member], all: &[Member]| is_well_spread(Copies::default(), holders, all);
        assert!(is_well_spread(&nodes[..3], &nodes[..3]) && is_well_spread(&nodes[1..], &nodes));
        assert!(!is_well_spread(&nodes[..3], &nodes) && !is_well_spread(&nodes[2..], &nodes));
    }
}
