//! The ways to cut a few nodes off from the others.

use std::collections::BTreeSet;

use crate::run::{network::End, nodes::names};

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    OneNode,
    /// The clients reach both.
    Halves,
    /// The clients reach only the smaller.
    HalvesWithClients,
    /// The first of the others reaches both halves.
    Bridge,
    /// One node hears everyone, and nobody hears it.
    OneWay,
}

impl Shape {
    pub const ALL: [Self; 5] =
        [Self::OneNode, Self::Halves, Self::HalvesWithClients, Self::Bridge, Self::OneWay];

    pub fn smaller_side(self, nodes: usize) -> usize {
        if matches!(self, Self::OneNode | Self::OneWay) { 1 } else { (nodes - 1) / 2 }
    }

    /// Its kind, and this one of that kind.
    pub fn describe(self, few: &[usize], others: &[usize]) -> (&'static str, String) {
        let (few, bridge) = (names(few), names(&others[..1]));
        match self {
            Self::OneNode => ("one node", format!("cut off {few}")),
            Self::Halves => ("halves", format!("cut {few} off from the other nodes")),
            Self::HalvesWithClients => {
                ("halves, with the clients", format!("cut off {few} and the clients"))
            }
            Self::Bridge => ("bridge", format!("cut {few} off from all other nodes but {bridge}")),
            Self::OneWay => ("one-way", format!("let nobody hear {few}")),
        }
    }

    pub fn cuts(self, few: &[usize], others: &[usize]) -> BTreeSet<(End, End)> {
        let [mut near, mut far] =
            [few, others].map(|side| Vec::from_iter(side.iter().copied().map(End::Node)));
        match self {
            Self::OneNode | Self::OneWay => far.push(End::Clients),
            Self::HalvesWithClients => near.push(End::Clients),
            Self::Bridge => _ = far.remove(0),
            Self::Halves => {}
        }
        let outward = near.iter().flat_map(|from| far.iter().map(|to| (*from, *to)));
        let inward = outward.clone().map(|(from, to)| (to, from));
        outward.chain(inward.filter(|_| self != Self::OneWay)).collect()
    }
}
