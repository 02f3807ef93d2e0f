//! Dividing a stage's input among its vertices, once the input's real sizes and places are known.

use std::{collections::BTreeMap, ops::Range};

use serde::Serialize;

use super::Site;
use crate::{Edge, Input, Reach, Stage, task::Completion};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Layout {
    /// So many vertices, each as its edges say.
    Plain(usize),
    /// The partitions that each vertex reads of hash edges.
    Partitions(Vec<Range<usize>>),
    /// The producers that each vertex reads of a nearby edge.
    Producers(Vec<Vec<usize>>),
}

impl Layout {
    /// `inputs` are the completions of each of the stage's inputs.
    pub fn of(stage: &Stage, inputs: &[Vec<&Completion>], sites: &[Site]) -> Self {
        let width = stage.vertices.len();
        let with_edge = |is_it: fn(Edge) -> bool| {
            stage.inputs.iter().zip(inputs).filter(move |(input, _)| is_it(input.edge))
        };
        if let Some((input, producers)) = with_edge(|edge| matches!(edge, Edge::Nearby(_))).next() {
            return Self::Producers(by_place(
                producers,
                input.edge == Edge::Nearby(Reach::Zone),
                sites,
                width,
            ));
        }
        let Some(target) = stage.merges_up_to else { return Self::Plain(width) };
        if let Some(producers) =
            with_edge(|edge| edge == Edge::Pointwise).map(|(_, all)| all.len()).max()
        {
            return Self::Plain(producers.min(width));
        }
        let mut sizes = vec![0; width];
        for producer in with_edge(|edge| edge == Edge::Hash).flat_map(|(_, producers)| producers) {
            sizes.iter_mut().zip(&producer.sizes).for_each(|(sum, size)| *sum += size);
        }
        let fair = sizes.iter().sum::<u64>() / (2 * sites.len().max(1) as u64);
        Self::Partitions(merged(&sizes, fair.clamp(target / 16, target)))
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Plain(width) => *width,
            Self::Partitions(ranges) => ranges.len(),
            Self::Producers(groups) => groups.len(),
        }
    }

    /// The producers that `vertex` reads of an input that has so many, and which of their partitions.
    pub fn reads(
        &self,
        input: &Input,
        vertex: usize,
        producers: usize,
    ) -> (Vec<usize>, Range<usize>) {
        let everything = 0..usize::MAX;
        let Some(own) = vertex.checked_sub(input.first) else { return (Vec::new(), everything) };
        let run = |length: usize| (own * length..producers.min((own + 1) * length)).collect();
        match (input.edge, self) {
            (Edge::Hash, Self::Partitions(ranges)) => {
                ((0..producers).collect(), ranges[vertex].clone())
            }
            (Edge::Hash, _) => ((0..producers).collect(), own..own + 1),
            (Edge::Broadcast, _) => ((0..producers).collect(), everything),
            (Edge::Pointwise, _) => (run(1), everything),
            (Edge::Nearby(_), Self::Producers(groups)) => (groups[vertex].clone(), everything),
            (Edge::Gather | Edge::Nearby(_), _) => {
                (run(producers.div_ceil(self.width() - input.first)), everything)
            }
        }
    }
}

/// Neighbours go together while they fit in `target`. An empty one never starts a range.
fn merged(sizes: &[u64], target: u64) -> Vec<Range<usize>> {
    let (mut ranges, mut bytes) = (Vec::<Range<usize>>::new(), 0);
    for (partition, &size) in sizes.iter().enumerate() {
        match ranges.last_mut().filter(|_| size == 0 || bytes == 0 || bytes + size <= target) {
            Some(last) => (last.end, bytes) = (partition + 1, bytes + size),
            None => {
                ranges.push(partition..partition + 1);
                bytes = size;
            }
        }
    }
    ranges
}

fn by_place(
    producers: &[&Completion],
    by_zone: bool,
    sites: &[Site],
    most: usize,
) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (number, Completion { node, .. }) in producers.iter().enumerate() {
        let zone =
            sites.iter().find(|site| by_zone && site.contact.id == node.id).map(|site| &site.zone);
        groups.entry(zone.ok_or(node.id)).or_default().push(number);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    // The swarm has grown since the job was planned.
    for (number, extra) in groups.split_off(most.min(groups.len())).into_iter().enumerate() {
        groups[number % most].extend(extra);
    }
    groups
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn merged_ranges_cover_every_partition_once_and_only_a_single_one_passes_the_target(
            sizes in vec(prop_oneof![Just(0), 0..300_u64], 1..40),
        ) {
            let ranges = merged(&sizes, 100);
            prop_assert!(ranges.iter().cloned().flatten().eq(0..sizes.len()));
            for part in ranges.into_iter().map(|range| &sizes[range]) {
                prop_assert!(part.iter().sum::<u64>() <= 100 || part.iter().filter(|size| **size > 0).count() == 1);
            }
        }
    }
}
