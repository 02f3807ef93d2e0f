//! Bringing each extent to the nodes that it belongs on, and taking it off the others.
//!
//! Its holders do that, so nothing needs to know what a lost node held. The same work restores
//! copies, hands stand-ins' copies home, rebalances after a join and drains a node that leaves.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dunlin_gossip::{Call, Contact, NodeId};
use futures::{StreamExt, future::join_all, stream};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Chore, Node, TURN_EVERY,
    census::{Census, Comparison, Finding},
    collect,
};
use crate::{
    ExtentId, Member, Result,
    extent::{Depth, Group, Holding, Pull, SMALL_EXTENT_BYTES, ShelfError},
    rare,
};

const GROUPS_COMPARED_AT_ONCE: usize = 2048;
const GROUPS_REPAIRED_AT_ONCE: usize = 32;
const SMALL_PULLS_AT_ONCE: usize = 32;
const PULL_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
/// How long a node that was full is passed over.
const FULL_FOR: Duration = Duration::from_secs(20);
const URGED_FOR: Duration = Duration::from_secs(60);
/// In case something has been missed that no event would bring up again.
const COMPARE_ALL_EVERY: Duration = Duration::from_secs(3600);

/// Has the node repair everything now, without waiting for `repair_after`.
#[derive(Serialize, Deserialize)]
pub struct Urge;

impl Call for Urge {
    const METHOD: &'static str = "repair.urge";
    type Reply = ();
}

pub fn serve(node: &Node) {
    node.files.rpc.router.on(node, async |node: Node, Urge| {
        *node.board.urged_at.lock() = Some(Instant::now());
    });
}

/// What one group still needs.
#[derive(Clone, Copy)]
struct Need {
    fewest_copies: usize,
    under_replicated: u64,
    misplaced: u64,
    due: Instant,
    attempts: u32,
}

#[derive(Default)]
pub struct Repair {
    /// What decides where extents belong, and when all were last compared under it.
    basis: Option<(Vec<Member>, BTreeSet<NodeId>, Instant)>,
    silent: BTreeSet<NodeId>,
    full_since: BTreeMap<NodeId, Instant>,
    /// Groups that grew during the last turn. Their writers get one more to place the other copies.
    grown: BTreeSet<Group>,
    /// Groups that belong on a silent or a full node.
    unconfirmed: BTreeSet<Group>,
    /// When to compare those again, even if no node has come back.
    confirm_at: Option<Instant>,
    needs: BTreeMap<Group, Need>,
}

impl Chore for Repair {
    const NAME: &'static str = "repair";

    async fn turn(&mut self, node: &Node) -> Result<()> {
        let census = self.census(node);
        if census.ring.member(node.id).is_none() {
            return Ok(());
        }
        let groups = self.groups_to_compare(node, &census);
        for some in groups.chunks(GROUPS_COMPARED_AT_ONCE) {
            let mut different = Vec::new();
            for (group, comparison) in census.compare(node, some).await {
                match comparison {
                    Comparison::Different => different.push(group),
                    _ => _ = self.needs.remove(&group),
                }
                if comparison == Comparison::Unconfirmed
                    || census.stands_in_for_the_full(node.id, group)
                {
                    self.unconfirmed.insert(group);
                }
            }
            self.note(node, &different, &census.examine(node, &different).await, 0);
        }
        self.report(node, &census);
        mend_damaged(node, &census).await;

        let (began, mut due) = (Instant::now(), Vec::new());
        due.extend(
            self.needs
                .iter()
                .filter(|(_, need)| need.due <= began)
                .map(|(group, need)| (*group, *need)),
        );
        due.sort_by_key(|(_, need)| need.fewest_copies);
        for some in due.chunks(GROUPS_REPAIRED_AT_ONCE) {
            let groups: Vec<_> = some.iter().map(|(group, _)| *group).collect();
            self.repair(node, &groups).await;
            let (census, attempts) = (self.census(node), some[0].1.attempts + 1);
            self.note(node, &groups, &census.examine(node, &groups).await, attempts);
            self.unconfirmed
                .extend(groups.iter().filter(|it| census.stands_in_for_the_full(node.id, **it)));
            self.report(node, &census);
            // The swarm may have changed, and something more urgent come up.
            if began.elapsed() > 2 * TURN_EVERY {
                break;
            }
        }
        Ok(())
    }
}

impl Repair {
    fn census(&mut self, node: &Node) -> Census {
        let (ring, peers) = (node.files.view.ring(), &node.files.rpc.peers);
        let is_urged = node.board.urged_at.lock().is_some_and(|time| time.elapsed() < URGED_FOR);
        let patience = if is_urged { Duration::ZERO } else { ring.settings.repair_after };
        let others = || ring.members.iter().map(Member::id).filter(|id| *id != node.id);
        self.full_since.retain(|_, since| since.elapsed() < FULL_FOR);
        Census {
            absent: others().filter(|id| peers.has_been_down_for(*id, patience)).collect(),
            silent: others().filter(|id| peers.doubts(*id)).collect(),
            full: self.full_since.keys().copied().collect(),
            ring,
        }
    }

    fn groups_to_compare(&mut self, node: &Node, census: &Census) -> Vec<Group> {
        let (mut stock, now) = (node.shelf.stock(), Instant::now());
        let mut groups = std::mem::replace(&mut self.grown, std::mem::take(&mut stock.grown));
        let still_holds = self.basis.as_ref().is_some_and(|(members, absent, since)| {
            (members, absent) == (&census.ring.members, &census.absent)
                && since.elapsed() < COMPARE_ALL_EVERY
        });
        if !still_holds {
            self.basis = Some((census.ring.members.clone(), census.absent.clone(), now));
            groups = stock.groups();
        }
        let has_returned = self.silent.difference(&census.silent).next().is_some();
        self.silent.clone_from(&census.silent);
        if has_returned {
            self.needs.values_mut().for_each(|need| need.due = now);
        }
        if has_returned || self.confirm_at.is_none_or(|due| due <= now) {
            groups.append(&mut self.unconfirmed);
            self.confirm_at = Some(now + MAX_RETRY_DELAY);
        }
        groups.into_iter().collect()
    }

    /// Replaces what is known of `groups` by `findings`.
    fn note(&mut self, node: &Node, groups: &[Group], findings: &[Finding], attempts: u32) {
        groups.iter().for_each(|group| _ = self.needs.remove(group));
        let delay =
            if attempts == 0 { Duration::ZERO } else { TURN_EVERY * (1 << (attempts - 1).min(5)) };
        let due = Instant::now() + delay.min(MAX_RETRY_DELAY);
        let unreferenced = node.board.unreferenced.lock();
        for finding in findings {
            let nothing = Need {
                fewest_copies: usize::MAX,
                under_replicated: 0,
                misplaced: 0,
                due,
                attempts,
            };
            let need = self.needs.entry(finding.id.group()).or_insert(nothing);
            if unreferenced.contains_key(&finding.id) {
                continue;
            } else if finding.is_under_replicated {
                need.fewest_copies = need.fewest_copies.min(finding.holders.len());
                need.under_replicated += u64::from(finding.holders.first() == Some(&node.id));
            }
            need.misplaced += u64::from(finding.is_misplaced);
        }
    }

    fn report(&self, node: &Node, census: &Census) {
        let is_empty = node.shelf.stock().good.is_empty();
        let mut backlog = node.board.backlog.lock();
        backlog.under_replicated = self.needs.values().map(|need| need.under_replicated).sum();
        backlog.misplaced = self.needs.values().map(|need| need.misplaced).sum();
        let fewest = self.needs.values().map(|need| need.fewest_copies).min();
        backlog.fewest_copies = fewest.and_then(|copies| copies.try_into().ok());
        *node.board.drained_in.lock() =
            (is_empty && backlog.deferred == 0).then_some(census.ring.epoch);
    }

    async fn repair(&mut self, node: &Node, groups: &[Group]) {
        let census = self.census(node);
        let Some(me) = census.ring.member(node.id) else { return };
        let mut findings = census.examine(node, groups).await;
        findings.sort_by_key(|finding| finding.holders.len());
        let mut tagged = Vec::new();
        for finding in findings.iter().filter(|finding| !finding.lacking.is_empty()) {
            tagged
                .extend(node.shelf.tag(finding.id).await.ok().flatten().map(|tag| (finding, tag)));
        }
        // Garbage would go to and fro between the nodes that have collected it and those that have
        // not. A node that is leaving does not stay to collect its own.
        if me.takes_extents() {
            collect::look_at(node, tagged.iter().map(|(_, tag)| tag.path.clone()).collect()).await;
            let unreferenced = node.board.unreferenced.lock();
            tagged.retain(|(finding, _)| !unreferenced.contains_key(&finding.id));
        }

        let (mut small, mut large) = (Vec::new(), Vec::new());
        for (finding, tag) in tagged {
            let pulls = if tag.stored_bytes > SMALL_EXTENT_BYTES { &mut large } else { &mut small };
            let pull = || Pull {
                id: finding.id,
                stored_bytes: tag.stored_bytes,
                from: me.contact.clone(),
            };
            pulls.extend(finding.lacking.iter().map(|to| (to.clone(), pull())));
        }
        for (pulls, at_once) in [(small, SMALL_PULLS_AT_ONCE), (large, 1)] {
            let mut replies = stream::iter(pulls)
                .map(|(to, pull)| request(node, to, pull))
                .buffer_unordered(at_once);
            while let Some((to, reply)) = replies.next().await {
                if reply == Err(ShelfError::Full) {
                    self.full_since.insert(to, Instant::now());
                }
            }
        }
        let misplaced = findings.iter().filter(|finding| finding.is_misplaced);
        drop_surplus(node, &census, misplaced.map(|finding| finding.id).collect()).await;
    }
}

async fn request(node: &Node, to: Contact, pull: Pull) -> (NodeId, Result<(), ShelfError>) {
    let rpc = &node.files.rpc;
    if rpc.peers.doubts(to.id) {
        return (to.id, Err(ShelfError::Failed("it does not answer".into())));
    }
    let reply = rpc.call(&to, &pull, PULL_TIMEOUT).await;
    (to.id, reply.unwrap_or_else(|error| Err(ShelfError::Failed(error.to_string()))))
}

/// Fetches this node's bad copies anew, a few each turn.
async fn mend_damaged(node: &Node, census: &Census) {
    let Some(me) = census.ring.member(node.id) else { return };
    let ids: Vec<_> = {
        let (stock, from) = (node.shelf.stock(), ExtentId(node.files.rpc.env.random()));
        // From a random place, so that those that cannot be mended do not hold up the rest.
        stock.damaged.range(from..).chain(stock.damaged.range(..from)).take(256).copied().collect()
    };
    for (id, found) in node.files.extents.locate(ids, Depth::Listed).await {
        let source = node.files.rpc.env.pick(&found.holders).and_then(|id| census.ring.member(*id));
        if let (Some(source), Ok(Some(tag))) = (source, node.shelf.tag(id).await) {
            let pull = Pull { id, stored_bytes: tag.stored_bytes, from: source.contact.clone() };
            request(node, me.contact.clone(), pull).await.1.ok();
        }
    }
}

/// G7: a copy is dropped only when enough nodes that rank higher have verified theirs, in the same
/// settled epoch. Each of those drops its own only on the word of nodes that rank higher still.
async fn drop_surplus(node: &Node, census: &Census, ids: Vec<ExtentId>) {
    let ring = &census.ring;
    let mut questions = BTreeMap::<&Contact, Vec<ExtentId>>::new();
    for id in ids.into_iter().filter(|_| ring.next.is_none()) {
        let higher =
            ring.holders(id.group().arc()).into_iter().take_while(|other| other.id() != node.id);
        for other in
            higher.filter(|other| other.takes_extents() && !census.silent.contains(&other.id()))
        {
            questions.entry(&other.contact).or_default().push(id);
        }
    }
    let asking =
        questions.iter().map(|(other, ids)| node.files.extents.ask(other, ids, Depth::Verified));
    let (answers, mut vouched) =
        (join_all(asking.collect::<Vec<_>>()).await, BTreeMap::<_, Vec<_>>::new());
    for ((other, ids), answers) in questions.iter().zip(answers) {
        for (id, _) in
            ids.iter().zip(answers).filter(|(_, answer)| *answer == (ring.epoch, Holding::Good))
        {
            vouched.entry(*id).or_default().push(other.id);
        }
    }
    vouched.retain(|id, holders| census.suffice(id.group(), holders));
    let (_held, current) = node.files.view.hold().await;
    if current.epoch == ring.epoch && !vouched.is_empty() {
        rare::SURPLUS_DROPPED.note();
        join_all(vouched.into_keys().map(|id| node.shelf.discard(id)).collect::<Vec<_>>()).await;
    }
}
