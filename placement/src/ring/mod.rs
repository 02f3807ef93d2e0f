//! Who belongs to the swarm, and what each member is home to.
//!
//! A [`Ring`] is one numbered epoch. A join or a removal takes two: in the first, registers need a
//! majority of their old homes and of their new ones, while the old members hand every key over;
//! the second settles the change, or abandons it if a newcomer was lost. Extents follow by repair.

mod change;
mod operator;
mod quorum;
mod ranking;
pub(crate) mod steward;
mod view;

use std::fmt;

use dunlin_gossip::{Contact, NodeId, Revision};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    change::Application,
    quorum::{Quorum, is_well_spread},
    ranking::{ExtentArc, RegisterArc},
    view::{Tell, View},
};
use crate::{Generation, Settings, Version};

/// How many nodes keep a register: enough for a majority to outlive any two.
pub(crate) const HOMES: usize = 5;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

impl Epoch {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// Every head that is written in this epoch, or a later one, gets a revision above this.
    /// So revisions keep rising even for a path whose tombstone has been purged.
    pub(crate) fn first_revision(self) -> Revision {
        Revision(self.0 << 32)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    Full,
    /// It takes no more extents, and is removed when it has handed its own on.
    Leaving,
    /// It is being removed.
    Gone,
    /// The same, and majorities no longer wait for it: what only it knew is lost.
    WrittenOff,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub contact: Contact,
    pub zone: String,
    /// Its share of extents is in proportion to this.
    pub capacity_bytes: u64,
    pub standing: Standing,
    /// The epoch that admitted it.
    pub(crate) since: Epoch,
}

impl Member {
    pub(crate) fn new(contact: Contact, zone: String, capacity_bytes: u64) -> Self {
        Self { contact, zone, capacity_bytes, standing: Standing::Full, since: Epoch(1) }
    }

    pub(crate) fn takes_extents(&self) -> bool {
        self.standing == Standing::Full
    }

    pub fn id(&self) -> NodeId {
        self.contact.id
    }
}

/// What a path with no head inherits from all the tombstones that may have been purged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Floor {
    /// They were all last written before this epoch.
    pub epoch: Epoch,
    pub generation: Generation,
    pub version: Version,
}

impl Floor {
    pub fn revision(self) -> Revision {
        self.epoch.first_revision()
    }

    pub fn max(self, other: Self) -> Self {
        Self {
            epoch: self.epoch.max(other.epoch),
            generation: self.generation.max(other.generation),
            version: self.version.max(other.version),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ring {
    /// Tells this swarm from another with the same secret. The founder has no other role.
    pub(crate) founder: NodeId,
    pub epoch: Epoch,
    pub members: Vec<Member>,
    /// The members that there will be if the change in progress settles.
    pub next: Option<Vec<Member>>,
    pub settings: Settings,
    pub(crate) floor: Floor,
    /// Nodes that were removed or replaced on purpose, and may not return. Newest last.
    pub(crate) barred: Vec<NodeId>,
    /// Heads may have been lost to a forced removal, and nothing is deleted until fsck has run.
    pub awaits_fsck: bool,
}

impl Ring {
    pub fn member(&self, id: NodeId) -> Option<&Member> {
        self.members.iter().find(|member| member.id() == id)
    }

    pub fn joiners(&self) -> impl Iterator<Item = &Member> {
        self.next.iter().flatten().filter(|member| self.member(member.id()).is_none())
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().chain(self.joiners())
    }

    /// For each arc of registers, its homes in order of rank.
    pub fn homes_by_arc(&self) -> Vec<Vec<NodeId>> {
        let homes = |arc| ranking::for_register(&self.members, arc).into_iter().take(HOMES);
        RegisterArc::all().map(|arc| homes(arc).map(Member::id).collect()).collect()
    }

    /// Whether no node is joining or leaving.
    pub fn is_settled(&self) -> bool {
        self.next.is_none() && self.members.iter().all(Member::takes_extents)
    }

    pub(crate) fn has_removed(&self, id: NodeId) -> bool {
        self.barred.contains(&id) && self.member(id).is_none()
    }

    /// The members in the order that work named `key` should try them.
    pub fn rank_for(&self, key: &[u8]) -> Vec<Contact> {
        contacts(ranking::for_register(&self.members, RegisterArc::of(key)))
    }

    /// The homes of `key` before any change in progress, in order of rank.
    pub(crate) fn home_contacts(&self, key: &[u8]) -> Vec<Contact> {
        let mut homes = self.rank_for(key);
        homes.truncate(HOMES);
        homes
    }

    /// The order in which an extent's copies are placed, and looked for.
    /// A joiner holds none until it has settled, since its join may yet be abandoned.
    /// Those that are leaving come last, and are only read from.
    pub(crate) fn holders(&self, arc: ExtentArc) -> Vec<&Member> {
        let mut ranked =
            ranking::for_extent(self.members.iter().filter(|m| m.takes_extents()), arc);
        ranked.extend(self.members.iter().filter(|member| !member.takes_extents()));
        ranked
    }

    pub(crate) fn homes(&self, arc: RegisterArc) -> Quorum {
        let lists = [Some(&self.members), self.next.as_ref()].into_iter().flatten();
        Quorum::of(lists.map(|list| ranking::for_register(list, arc).into_iter().take(HOMES)))
    }

    /// Those who decide the next epoch.
    pub(crate) fn electors(&self) -> Quorum {
        Quorum::of([&self.members])
    }
}

pub(crate) fn contacts<'a>(members: impl IntoIterator<Item = &'a Member>) -> Vec<Contact> {
    members.into_iter().map(|member| member.contact.clone()).collect()
}

#[cfg(test)]
pub(crate) fn test_member(id: u64, zone: &str, capacity_bytes: u64) -> Member {
    let address = format!("node{id}:7400").parse().unwrap();
    Member::new(Contact { id: NodeId(id), address }, zone.into(), capacity_bytes)
}
