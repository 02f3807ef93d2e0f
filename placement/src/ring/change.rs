//! The ways from one epoch to the next. Each only builds a proposal: the members decide.

use dunlin_gossip::NodeId;
use serde::{Deserialize, Serialize};

use super::{Epoch, Floor, HOMES, Member, RegisterArc, Ring, Standing, ranking};
use crate::{Error, Result, Settings};

/// Keeps a ring well inside one frame and one log record.
const MAX_MEMBERS: usize = 1000;

/// A node that wants to join, and the member that it is to take the place of.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Application {
    pub member: Member,
    pub replaces: Option<NodeId>,
    /// A replaced member that still answers is drained. One that does not is dropped at once.
    pub replaced_is_up: bool,
}

impl Ring {
    pub(crate) fn found(founder: Member, settings: Settings) -> Self {
        Self {
            founder: founder.id(),
            epoch: Epoch(1),
            members: vec![founder],
            next: None,
            settings,
            floor: Floor::default(),
            barred: Vec::new(),
            awaits_fsck: false,
        }
    }

    fn successor(&self) -> Self {
        Self { epoch: self.epoch.next(), ..self.clone() }
    }

    fn entries_of(&mut self, id: NodeId) -> impl Iterator<Item = &mut Member> {
        let entries = self.members.iter_mut().chain(self.next.iter_mut().flatten());
        entries.filter(move |member| member.id() == id)
    }

    /// A standing only ever falls. `for_good` bars the node from joining again.
    fn demote(&mut self, id: NodeId, standing: Standing, for_good: bool) {
        self.entries_of(id).for_each(|member| member.standing = member.standing.max(standing));
        if for_good && !self.barred.contains(&id) {
            self.barred.drain(..(self.barred.len() + 1).saturating_sub(MAX_MEMBERS));
            self.barred.push(id);
        }
    }

    fn members_above(&self, standing: Standing) -> Vec<Member> {
        self.members.iter().filter(|member| member.standing < standing).cloned().collect()
    }

    pub(crate) fn check(&self, application: &Application) -> Result<()> {
        let Application { member: joiner, replaces, .. } = application;
        let address = &joiner.contact.address;
        let staying =
            |member: &&Member| member.standing < Standing::Gone && Some(member.id()) != *replaces;
        let mut others = self.everyone().filter(staying).filter(|other| other.id() != joiner.id());
        if let Some(other) = others.find(|other| other.contact.address == *address) {
            Err(Error::Failed(format!(
                "{address} is the address of member {id}, whose data is not in this folder\n  \
                 if its disk is not mounted, mount it; if its data is lost, pass --replace {id}",
                id = other.id()
            )))
        } else if self.barred.contains(&joiner.id()) {
            Err(Error::removed(joiner.id()))
        } else if self.everyone().count() >= MAX_MEMBERS {
            Err(Error::Failed(format!("the swarm has {MAX_MEMBERS} members, which is the limit")))
        } else {
            self.check_address(joiner)
        }
    }

    /// Of a joiner, or of a member that has moved.
    pub(crate) fn check_address(&self, node: &Member) -> Result<()> {
        let address = &node.contact.address;
        let is_alone = self.members.iter().all(|member| member.id() == node.id());
        let is_local = self.members.iter().any(|member| member.contact.address.is_loopback());
        if address.is_loopback() && !is_local && !is_alone {
            let advice = "listen on an address that they can";
            return Err(Error::Invalid(format!(
                "the other nodes could not dial {address}: {advice}"
            )));
        }
        Ok(())
    }

    /// Begins a change that admits those of `waiting` who may join and removes those who are gone,
    /// if there are any. Only one change runs at a time, so no round needs more than two majorities.
    pub(crate) fn changing(&self, waiting: &[Application]) -> Option<Self> {
        let mut ring = Self { next: Some(Vec::new()), ..self.successor() };
        for application @ Application { member, replaces, replaced_is_up } in waiting {
            if ring.everyone().all(|m| m.id() != member.id()) && ring.check(application).is_ok() {
                ring.next.as_mut()?.push(Member { since: ring.epoch, ..member.clone() });
                let standing = if *replaced_is_up { Standing::Leaving } else { Standing::Gone };
                replaces.iter().for_each(|old| ring.demote(*old, standing, true));
            }
        }
        let next = [ring.members_above(Standing::Gone), ring.next.take()?].concat();
        let begins = self.next.is_none() && next != ring.members && !next.is_empty();
        begins.then_some(Self { next: Some(next), ..ring })
    }

    /// Safe only once every register has been handed over in this epoch.
    pub(crate) fn settling(&self) -> Self {
        let members = self.next.clone().unwrap_or_else(|| self.members.clone());
        Self { members, next: None, ..self.successor() }
    }

    /// Always safe: whatever was written during the change is on a majority of its old homes.
    /// Those may be none if members are written off, so their removal goes on.
    pub(crate) fn abandoning(&self) -> Self {
        let left = self.members_above(Standing::WrittenOff);
        Self { next: (left != self.members).then_some(left), ..self.successor() }
    }

    /// Moves no register: [`Ring::changing`] does, for those who are gone.
    pub(crate) fn demoting(&self, id: NodeId, standing: Standing, for_good: bool) -> Self {
        let mut ring = self.successor();
        ring.demote(id, standing, for_good);
        ring
    }

    pub(crate) fn writing_off(&self, id: NodeId) -> Self {
        let mut ring = self.clone();
        ring.demote(id, Standing::WrittenOff, true);
        let has_lost_a_majority = |arc| {
            let homes = ranking::for_register(&ring.members, arc);
            let homes = &homes[..homes.len().min(HOMES)];
            2 * homes.iter().filter(|home| home.standing == Standing::WrittenOff).count()
                > homes.len()
        };
        Self {
            awaits_fsck: ring.awaits_fsck || RegisterArc::all().any(has_lost_a_majority),
            ..ring.abandoning()
        }
    }

    pub(crate) fn after_fsck(&self) -> Self {
        Self { awaits_fsck: false, ..self.successor() }
    }

    /// Lets tombstones from before this epoch be purged, as far as `wanted` covers them.
    pub(crate) fn raising_floor(&self, wanted: Floor) -> Self {
        Self { floor: self.floor.max(Floor { epoch: self.epoch, ..wanted }), ..self.successor() }
    }

    /// Whether the swarm may vote `id` out, when those that are not `up` stay down.
    pub(crate) fn may_evict(&self, id: NodeId, up: impl Fn(NodeId) -> bool) -> bool {
        let Some(member) = self.member(id) else { return false };
        let zone: Vec<_> = self.members.iter().filter(|other| other.zone == member.zone).collect();
        let is_zone_outage =
            zone.len() > 1 && 2 * zone.iter().filter(|m| !up(m.id())).count() > zone.len();
        self.members.iter().filter(|other| other.takes_extents() && other.id() != id).count()
            >= HOMES
            && !is_zone_outage
            && self.has_every_majority(up)
    }

    pub(crate) fn has_every_majority(&self, up: impl Fn(NodeId) -> bool) -> bool {
        RegisterArc::all().all(|arc| self.homes(arc).is_met(&up))
    }

    pub(crate) fn with_settings(&self, settings: Settings) -> Self {
        Self { settings, ..self.successor() }
    }

    /// Takes a member's new address and capacity. Neither moves a register, so one epoch is enough.
    pub(crate) fn with_details_of(&self, changed: &Member) -> Self {
        let mut ring = self.successor();
        for member in ring.entries_of(changed.id()) {
            member.contact = changed.contact.clone();
            member.capacity_bytes = changed.capacity_bytes;
        }
        ring
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ring::test_member;

    fn node(id: u64) -> Application {
        Application { member: test_member(id, "", 1), replaces: None, replaced_is_up: false }
    }

    fn ids<'a>(members: impl IntoIterator<Item = &'a Member>) -> Vec<u64> {
        members.into_iter().map(|member| member.id().0).collect()
    }

    fn swarm(zones: &str) -> Ring {
        let member = |(zone, id): (char, u64)| test_member(id, &zone.to_string(), 1);
        let members = zones.chars().zip(1..).map(member).collect();
        Ring { members, ..Ring::found(node(1).member, Settings::default()) }
    }

    #[test]
    fn waiting_joiners_enter_together_and_no_change_begins_inside_another() {
        let alone = swarm("a");
        let changing = alone.changing(&[node(2), node(3), node(2), node(1)]).unwrap();
        assert_eq!(ids(changing.joiners()), [2, 3]);
        assert_eq!(changing.changing(&[node(4)]), None);
        assert_eq!(ids(&changing.settling().members), [1, 2, 3]);
        assert_eq!(changing.abandoning(), Ring { epoch: Epoch(3), ..alone });
    }

    #[test]
    fn a_member_moves_to_loopback_only_if_no_other_would_lose_it() {
        let mut moved = node(1).member;
        moved.contact.address = "127.0.0.1:7400".parse().unwrap();
        assert!(swarm("ab").check_address(&moved).is_err());
        assert_eq!(swarm("a").check_address(&moved), Ok(()));
    }

    #[test]
    fn a_stranger_at_a_members_address_is_admitted_only_as_its_replacement() {
        let (ring, mut stranger) = (swarm("aaa"), node(4));
        stranger.member.contact.address = node(1).member.contact.address;
        assert!(ring.check(&stranger).unwrap_err().to_string().contains("not mounted"));
        assert_eq!(ring.changing(&[stranger.clone()]), None);

        stranger.replaces = Some(NodeId(1));
        let ring = ring.changing(&[stranger]).unwrap().settling();
        assert_eq!(ids(&ring.members), [2, 3, 4]);
        assert!(ring.has_removed(NodeId(1)));
    }

    #[test]
    fn nobody_is_evicted_below_five_members_in_a_zone_outage_or_without_every_majority() {
        let evicts =
            |zones, down: &[u64]| swarm(zones).may_evict(NodeId(1), |id| !down.contains(&id.0));
        assert!(evicts("aabbcc", &[1]) && evicts("abcdef", &[1, 2]));
        assert!(!evicts("aaaaa", &[1]) && !evicts("aabbcc", &[1, 2]));
        assert!(!evicts("aaaaaaaa", &[1, 2, 3]));
    }

    #[test]
    fn writing_off_a_majority_leaves_the_rest_in_charge_and_waits_for_fsck() {
        let two_lost = swarm("aaaaa").writing_off(NodeId(1)).writing_off(NodeId(2));
        assert!(!two_lost.awaits_fsck && !two_lost.has_every_majority(|id| id.0 > 3));
        let three_lost = two_lost.writing_off(NodeId(3));
        assert!(three_lost.awaits_fsck && three_lost.has_every_majority(|id| id.0 > 3));
        assert_eq!(ids(&three_lost.abandoning().settling().members), [4, 5]);
    }
}
