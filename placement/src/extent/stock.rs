//! Which extents a node holds, in memory, so that comparing two nodes reads no disk.

use std::{collections::BTreeSet, ops::RangeInclusive};

use serde::{Deserialize, Serialize};

use super::{Copies, ExtentId};
use crate::ring::ExtentArc;

/// The extents of one arc and one number of copies, which all belong on the same nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Group(pub(super) [u8; 3]);

impl Group {
    pub fn arc(self) -> ExtentArc {
        ExtentArc(u16::from_be_bytes([self.0[0], self.0[1]]))
    }

    pub fn copies(self) -> Copies {
        Copies(self.0[2])
    }

    fn ids(self) -> RangeInclusive<ExtentId> {
        let id =
            |filler| ExtentId(std::array::from_fn(|at| self.0.get(at).copied().unwrap_or(filler)));
        id(0)..=id(u8::MAX)
    }
}

#[derive(Default)]
pub struct Stock {
    pub good: BTreeSet<ExtentId>,
    /// Known to be bad, and kept until they are mended: their other blocks may be the last.
    pub damaged: BTreeSet<ExtentId>,
    /// Groups that have gained an extent since repair last asked.
    pub grown: BTreeSet<Group>,
    /// Of the extents that are files.
    pub file_bytes: u64,
}

impl Stock {
    pub fn mark(&mut self, id: ExtentId, is_good: bool) {
        let (from, to) = match is_good {
            true => (&mut self.damaged, &mut self.good),
            false => (&mut self.good, &mut self.damaged),
        };
        from.remove(&id);
        if to.insert(id) && is_good {
            self.grown.insert(id.group());
        }
    }

    pub fn ids(&self) -> BTreeSet<ExtentId> {
        &self.good | &self.damaged
    }

    pub fn groups(&self) -> BTreeSet<Group> {
        let mut groups: Vec<_> = self.good.iter().map(|id| id.group()).collect();
        groups.dedup();
        groups.into_iter().collect()
    }

    pub fn ids_in(&self, group: Group) -> impl Iterator<Item = ExtentId> {
        self.good.range(group.ids()).copied()
    }

    /// Ids are random, so their XOR needs no hashing.
    pub fn digest(&self, group: Group) -> u64 {
        self.ids_in(group).fold(0, |digest, id| digest ^ u128::from_be_bytes(id.0) as u64)
    }
}
