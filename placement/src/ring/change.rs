//! The ways from one epoch to the next. Each only builds a proposal: the members decide.

use super::{Epoch, Member, Ring};
use crate::{Error, Result, Settings};

/// Keeps a ring well inside one frame and one log record.
const MAX_MEMBERS: usize = 1000;

impl Ring {
    pub(crate) fn found(founder: Member, settings: Settings) -> Self {
        Self {
            founder: founder.id(),
            epoch: Epoch(1),
            members: vec![founder],
            next: None,
            settings,
        }
    }

    fn successor(&self) -> Self {
        Self { epoch: self.epoch.next(), ..self.clone() }
    }

    pub(crate) fn check_joiner(&self, joiner: &Member) -> Result<()> {
        check_joiner(&self.members, joiner)
    }

    /// Begins a change that admits those of `waiting` who may join, if there are any.
    /// Only a settled ring may begin one, so that a round never needs more than two majorities.
    pub(crate) fn admitting(&self, waiting: &[Member]) -> Option<Self> {
        let mut next = self.members.clone();
        for joiner in waiting {
            let is_new = next.iter().all(|member| member.id() != joiner.id());
            if is_new && check_joiner(&next, joiner).is_ok() {
                next.push(joiner.clone());
            }
        }
        let begins = self.next.is_none() && next.len() > self.members.len();
        begins.then(|| Self { next: Some(next), ..self.successor() })
    }

    /// Safe only once every register has been handed over in this epoch.
    pub(crate) fn settling(&self) -> Self {
        let members = self.next.clone().unwrap_or_else(|| self.members.clone());
        Self { members, next: None, ..self.successor() }
    }

    /// Always safe: whatever was written during the change is on a majority of its old homes.
    pub(crate) fn abandoning(&self) -> Self {
        Self { next: None, ..self.successor() }
    }

    pub(crate) fn with_settings(&self, settings: Settings) -> Self {
        Self { settings, ..self.successor() }
    }

    /// Takes a member's new address and capacity. Neither moves a register, so one epoch is enough.
    pub(crate) fn with_details_of(&self, changed: &Member) -> Self {
        let mut ring = self.successor();
        let entries = ring.members.iter_mut().chain(ring.next.iter_mut().flatten());
        for member in entries.filter(|member| member.id() == changed.id()) {
            member.contact = changed.contact.clone();
            member.capacity_bytes = changed.capacity_bytes;
        }
        ring
    }
}

fn check_joiner(members: &[Member], joiner: &Member) -> Result<()> {
    let address = &joiner.contact.address;
    match members.iter().find(|member| member.contact.address == *address) {
        Some(member) if member.id() != joiner.id() => Err(Error::Failed(format!(
            "{address} is the address of member {}, whose data is not in this folder\n  \
             if its disk is not mounted, mount it; to add a new node, give it another address",
            member.id()
        ))),
        None if address.is_loopback()
            && members.iter().all(|member| !member.contact.address.is_loopback()) =>
        {
            Err(Error::Invalid(format!(
                "the swarm's other nodes could not dial {address}: listen on an address that they can"
            )))
        }
        None if members.len() >= MAX_MEMBERS => {
            Err(Error::Failed(format!("the swarm has {MAX_MEMBERS} members, which is the limit")))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::test_member;

    fn node(id: u64) -> Member {
        test_member(id, "", 1)
    }

    #[test]
    fn waiting_joiners_enter_together_and_no_change_begins_inside_another() {
        let alone = Ring::found(node(1), Settings::default());
        let changing = alone.admitting(&[node(2), node(3), node(2), node(1)]).unwrap();
        assert_eq!(changing.joiners().cloned().collect::<Vec<_>>(), [node(2), node(3)]);
        assert_eq!(changing.admitting(&[node(4)]), None);
        assert_eq!(changing.settling().members, [node(1), node(2), node(3)]);
        assert_eq!(changing.abandoning(), Ring { epoch: Epoch(3), ..alone });
    }

    #[test]
    fn a_stranger_at_a_members_address_is_not_admitted() {
        let ring = Ring::found(node(1), Settings::default());
        let mut stranger = node(2);
        stranger.contact.address = node(1).contact.address;
        assert!(ring.check_joiner(&stranger).unwrap_err().to_string().contains("not mounted"));
        assert_eq!(ring.admitting(&[stranger]), None);
    }
}
