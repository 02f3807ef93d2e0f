//! Who belongs to the swarm, and what each member is home to.
//!
//! A [`Ring`] is one numbered epoch. A join takes two: in the first, registers need a majority of
//! their old homes and of their new ones, while the old members hand every key over; the second
//! settles the change, or abandons it if a newcomer was lost.

mod change;
mod quorum;
mod ranking;
pub(crate) mod steward;
mod view;

use std::fmt;

use dunlin_gossip::{Contact, NodeId};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    quorum::{COPIES, Quorum, is_well_spread},
    ranking::{ExtentArc, RegisterArc},
    view::{Tell, View},
};
use crate::Settings;

/// How many nodes keep a register: enough for a majority to outlive any two.
pub(crate) const HOMES: usize = 5;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

impl Epoch {
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub contact: Contact,
    pub zone: String,
    /// Its share of extents is in proportion to this.
    pub capacity_bytes: u64,
}

impl Member {
    pub fn id(&self) -> NodeId {
        self.contact.id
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

    /// The members in the order that work named `key` should try them.
    pub fn rank_for(&self, key: &[u8]) -> Vec<Contact> {
        contacts(ranking::for_register(&self.members, RegisterArc::of(key)))
    }

    /// The order in which an extent's copies are placed, and looked for.
    /// A joiner holds none until it has settled, since its join may yet be abandoned.
    pub(crate) fn holders(&self, arc: ExtentArc) -> Vec<&Member> {
        ranking::for_extent(&self.members, arc)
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
    Member { contact: Contact { id: NodeId(id), address }, zone: zone.into(), capacity_bytes }
}
