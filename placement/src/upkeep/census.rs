//! Finding out which of a node's extents are not where they belong.
//!
//! Nodes compare one digest for each group of extents, from memory, and list only the groups that
//! differ. So the cost follows what has changed, and no head or manifest is read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use dunlin_gossip::{Contact, NodeId};
use futures::future::join_all;

use super::Node;
use crate::{
    ExtentId, Member, Ring,
    extent::{Compare, Depth, Group},
    ring::is_well_spread,
};

const COMPARE_TIMEOUT: Duration = Duration::from_secs(5);

/// The swarm as this node sees it for one turn.
#[derive(Clone)]
pub struct Census {
    pub ring: Arc<Ring>,
    /// Down for so long that others take their place.
    pub absent: BTreeSet<NodeId>,
    /// They do not answer, and may be back in a moment.
    pub silent: BTreeSet<NodeId>,
    /// They have lately refused a copy for lack of room.
    pub full: BTreeSet<NodeId>,
}

/// How a group compares with the same group on the nodes that it belongs on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Comparison {
    Same,
    /// The same on all that answer.
    Unconfirmed,
    Different,
}

/// One extent of this node's that needs something done.
pub struct Finding {
    pub id: ExtentId,
    pub holders: Vec<NodeId>,
    /// Nodes that answer, and should have a copy.
    pub lacking: Vec<Contact>,
    pub is_under_replicated: bool,
    pub is_misplaced: bool,
}

impl Census {
    /// The nodes that an extent of `group` belongs on, given those that have it.
    fn wanted(&self, group: Group, holders: &[NodeId]) -> Vec<&Member> {
        let mut able = self.ring.holders(group.arc());
        able.retain(|node| {
            let has_room = !self.full.contains(&node.id()) || holders.contains(&node.id());
            node.takes_extents() && has_room && !self.absent.contains(&node.id())
        });
        let others = able.split_off(group.copies().count().min(able.len()));
        if able.len() > 1
            && able.iter().all(|node| node.zone == able[0].zone)
            && let Some(elsewhere) = others.into_iter().find(|other| other.zone != able[0].zone)
        {
            able.pop();
            able.push(elsewhere);
        }
        able
    }

    /// Whether `group` would not belong on `node` if those that are full had room.
    pub fn stands_in_for_the_full(&self, node: NodeId, group: Group) -> bool {
        let full = Vec::from_iter(self.full.iter().copied());
        !full.is_empty() && self.wanted(group, &full).iter().all(|member| member.id() != node)
    }

    /// Whether `holders` are all that G1 asks for.
    pub fn suffice(&self, group: Group, holders: &[NodeId]) -> bool {
        let candidates = || self.ring.members.iter().filter(|node| node.takes_extents());
        let holders = self.ring.members.iter().filter(|node| holders.contains(&node.id()));
        is_well_spread(group.copies(), holders, candidates())
    }

    pub async fn compare(&self, node: &Node, groups: &[Group]) -> BTreeMap<Group, Comparison> {
        let (mut verdicts, mut questions) = (BTreeMap::new(), BTreeMap::<&Contact, Vec<_>>::new());
        for &group in groups {
            let (wanted, digest) = (self.wanted(group, &[]), node.shelf.stock().digest(group));
            let mut verdict = Comparison::Same;
            if wanted.iter().all(|member| member.id() != node.id) {
                verdict = Comparison::Different;
            }
            for other in wanted.into_iter().filter(|member| member.id() != node.id) {
                match self.silent.contains(&other.id()) {
                    true => verdict = verdict.max(Comparison::Unconfirmed),
                    false => questions.entry(&other.contact).or_default().push((group, digest)),
                }
            }
            verdicts.insert(group, verdict);
        }
        let ask = async |(other, groups): (&&Contact, &Vec<(Group, u64)>)| {
            node.files
                .rpc
                .call(other, &Compare(groups.clone()), COMPARE_TIMEOUT)
                .await
                .unwrap_or_default()
        };
        let answers = join_all(questions.iter().map(ask).collect::<Vec<_>>()).await;
        for (groups, answers) in questions.values().zip(answers) {
            for (number, (group, _)) in groups.iter().enumerate() {
                let answer = match answers.get(number) {
                    Some(true) => Comparison::Same,
                    Some(false) => Comparison::Different,
                    None => Comparison::Unconfirmed,
                };
                verdicts.entry(*group).and_modify(|verdict| *verdict = answer.max(*verdict));
            }
        }
        verdicts
    }

    /// The extents of `groups` that lack a copy, or are here and belong elsewhere.
    pub async fn examine(&self, node: &Node, groups: &[Group]) -> Vec<Finding> {
        let ids: Vec<_> = {
            let stock = node.shelf.stock();
            groups.iter().flat_map(|group| stock.ids_in(*group)).collect()
        };
        let found = node.files.extents.locate(ids, Depth::Listed).await;
        let judge = |(id, mut holders): (ExtentId, Vec<NodeId>)| {
            if !holders.contains(&node.id) {
                holders.push(node.id);
            }
            let wanted = self.wanted(id.group(), &holders);
            let is_misplaced = wanted.iter().all(|member| member.id() != node.id);
            let lacking: Vec<_> =
                wanted.iter().filter(|member| !holders.contains(&member.id())).collect();
            (is_misplaced || !lacking.is_empty()).then(|| Finding {
                id,
                is_misplaced,
                is_under_replicated: !self.suffice(id.group(), &holders),
                lacking: lacking
                    .iter()
                    .filter(|m| !self.silent.contains(&m.id()))
                    .map(|m| m.contact.clone())
                    .collect(),
                holders,
            })
        };
        found.into_iter().map(|(id, found)| (id, found.holders)).filter_map(judge).collect()
    }
}
