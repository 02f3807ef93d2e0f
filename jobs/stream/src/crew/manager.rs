//! One node's part in the managing of one table's fragments.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use dunlin_gossip::{CallError, Contact, NodeId, codec};
use dunlin_placement::{Attributes, Condition, Error as Cause, Touch};
use dunlin_query::Table;
use futures::future::join_all;
use tokio::time::Instant;

use super::{
    Charter, Crew,
    protocol::{Leads, Order, Term, Vouch},
};
use crate::{
    Result, folder, fragment,
    plan::{FragmentId, Origin, Plan},
};

const GROUP: usize = 3;
const CALL_TIMEOUT: Duration = Duration::from_millis(500);
/// A node that has failed gets no fragments until it has seemed well for so long.
const SHUNNED_FOR: Duration = Duration::from_secs(10);
/// A fragment that has failed for so long is tried on another node.
const MOVED_AFTER: Duration = Duration::from_millis(1500);

#[derive(Default)]
pub struct Manager {
    /// The newest that it has read or made.
    charter: Option<(Term, Charter)>,
    is_unwritten: bool,
    is_leading: bool,
    /// Calls in a row that each node has not answered.
    misses: BTreeMap<NodeId, usize>,
    shunned: BTreeMap<NodeId, Instant>,
    /// The nodes that have had fragments, until they have been told otherwise.
    ordered: BTreeSet<Contact>,
    read_to: BTreeMap<FragmentId, Vec<u64>>,
}

impl Manager {
    pub async fn turn(&mut self, crew: &Crew, table: &Table) -> Result<()> {
        let newest = crew.heard.file(&folder::charter(table)?).map(|it| Term(it.generation));
        if newest > self.charter.as_ref().map(|(term, _)| *term) {
            (self.charter, self.is_leading) = (None, false);
        }
        if !self.is_leading {
            self.watch_leader(crew, table).await?;
        }
        crew.worker.note_leading(table.id, self.is_leading);
        if self.is_leading { self.lead(crew, table).await } else { Ok(()) }
    }

    /// A node that is gone says so at once. One that is only silent may be busy, and gets a second call.
    fn note_miss(&mut self, node: NodeId, error: Option<CallError>) -> usize {
        let misses = self.misses.entry(node).or_default();
        *misses += if error.is_some_and(|it| it.may_have_run()) { 1 } else { 2 };
        *misses
    }

    async fn watch_leader(&mut self, crew: &Crew, table: &Table) -> Result<()> {
        let (store, files) = (crew.client.store(), crew.client.store().files().impatient());
        let (rpc, Some(me)) = (store.rpc(), store.contact()) else { return Ok(()) };
        let mut group =
            rpc.peers.live_first(store.ring().rank_for(table.file.path.as_str().as_bytes()));
        group.truncate(GROUP);
        let leader = self.charter.as_ref().map(|(_, it)| it.leader.clone());
        group
            .retain(|it| it.id == me.id || leader.as_ref().is_none_or(|leader| leader.id != it.id));
        let Some(place) = group.iter().position(|it| it.id == me.id) else { return Ok(()) };
        let misses = match &leader {
            Some(leader) => match rpc.call(leader, &Leads(table.id), CALL_TIMEOUT).await {
                Ok(true) => {
                    self.misses.remove(&leader.id);
                    0
                }
                answer => self.note_miss(leader.id, answer.err()),
            },
            None => self.note_miss(me.id, None),
        };
        // Those in front get the first try.
        if misses < 2 * (1 + place) && leader.is_some() {
            return Ok(());
        }
        // Two who cannot reach each other must not take the lead from each other for ever.
        let witness = async |other: &Contact| {
            let leader = leader.clone().filter(|_| other.id != me.id)?;
            rpc.call(other, &Vouch(leader, table.id), CALL_TIMEOUT).await.ok()
        };
        let (found, vouched) =
            futures::join!(Charter::read(&files, table), join_all(group.iter().map(witness)));
        let (known, found) = (self.charter.as_ref().map(|(term, _)| *term), found?);
        if found.as_ref().map(|(term, _)| *term) != known || vouched.contains(&Some(true)) {
            self.charter = found;
            self.misses.clear();
        } else if misses >= 2 * (1 + place) {
            let path = folder::charter(table)?;
            let charter = Charter::succeeding(found.map(|(_, it)| it), me);
            let payload = files
                .payload(&path, &[], Attributes::default())
                .await?
                .labelled(codec::encode(&charter), None)?;
            let condition =
                known.map_or(Condition::IfAbsent, |term| Condition::IfGeneration(term.0));
            let term = Term(files.put(&path, payload, condition).await?.generation);
            let doubted = store
                .ring()
                .members
                .iter()
                .map(|it| it.id())
                .filter(|it| rpc.peers.doubts(*it))
                .collect::<Vec<_>>();
            let shunned = doubted.into_iter().map(|it| (it, Instant::now())).collect();
            *self = Self {
                charter: Some((term, charter)),
                is_leading: true,
                shunned,
                ..Self::default()
            };
        }
        Ok(())
    }

    /// A pure function of the ring and the charter while all is well, so a new leader leaves fragments where they are.
    fn place(&mut self, crew: &Crew, table: &Table) -> Result<BTreeMap<FragmentId, Contact>> {
        let store = crew.client.store();
        for (_, since) in
            self.shunned.iter_mut().filter(|(node, _)| store.rpc().peers.doubts(**node))
        {
            *since = Instant::now();
        }
        self.shunned.retain(|_, since| since.elapsed() < SHUNNED_FOR);
        let nodes = store.ring().rank_for(table.file.path.as_str().as_bytes());
        let named = table.query().map_or(&[][..], |it| &it.nodes);
        let allowed =
            Vec::from_iter(nodes.iter().filter(|it| named.is_empty() || named.contains(&it.id)));
        let place = |(number, fragment): (usize, FragmentId)| {
            let home = self.charter.as_ref().and_then(|(_, it)| {
                // To name more nodes moves nothing.
                it.homes.get(&fragment).or(it.nodes.get(&fragment).filter(|it| named.contains(it)))
            });
            let in_turn = (allowed.iter().filter(|it| Some(&it.id) == home))
                .chain(allowed.iter().cycle().skip(number).take(allowed.len()))
                .copied()
                .chain(nodes.iter().cycle().skip(number).take(nodes.len()));
            let badness = |it: &&Contact| {
                self.shunned.get(&it.id).map(|since| (store.rpc().peers.doubts(it.id), *since))
            };
            Some((fragment, in_turn.min_by_key(badness)?.clone()))
        };
        Ok(fragment::fragments(table)?.into_iter().enumerate().filter_map(place).collect())
    }

    /// For each fragment whose readers have all told how far they are.
    fn trim_points(&self, table: &Table) -> Result<BTreeMap<FragmentId, u64>> {
        let Some(query) = table.query() else { return Ok(BTreeMap::new()) };
        let (plan, mut points) = (Plan::of(query)?, BTreeMap::new());
        for reader in plan.fragments(query.edition) {
            for (number, (_, origin, part)) in plan.inputs(reader.stage).enumerate() {
                let Origin::Stage(stage) = *origin else { continue };
                let offset =
                    self.read_to.get(&reader).and_then(|it| it.get(number)).copied().unwrap_or(0);
                let point = points.entry(FragmentId { stage, part, ..reader }).or_insert(offset);
                *point = offset.min(*point);
            }
        }
        Ok(points)
    }

    async fn lead(&mut self, crew: &Crew, table: &Table) -> Result<()> {
        let (store, Some((term, written))) = (crew.client.store(), self.charter.clone()) else {
            return Ok(());
        };
        let (nodes, points) = (self.place(crew, table)?, self.trim_points(table)?);
        self.read_to.retain(|fragment, _| nodes.contains_key(fragment));
        let told: BTreeSet<_> =
            nodes.values().cloned().chain(std::mem::take(&mut self.ordered)).collect();
        let order = async |node: Contact| {
            let own = nodes.iter().filter(|(_, it)| **it == node);
            let fragments: Vec<_> =
                own.map(|(it, _)| (*it, points.get(it).copied().unwrap_or(0))).collect();
            let defined =
                if table.query().is_some() { table.file.labelled } else { Default::default() };
            let order =
                Order { name: table.name.clone(), table: table.id, term, defined, fragments };
            // One that is only told to stop may be gone, and is not waited for.
            if order.fragments.is_empty() {
                store.rpc().notify(node, order, CALL_TIMEOUT);
                return None;
            }
            Some((store.rpc().call(&node, &order, CALL_TIMEOUT).await, node))
        };
        let mut charter = Charter {
            nodes: nodes.iter().map(|(it, node)| (*it, node.id)).collect(),
            ..written.clone()
        };
        for (reply, node) in join_all(told.into_iter().map(order)).await.into_iter().flatten() {
            let has_failed = match reply {
                Ok(None) => {
                    self.is_leading = false;
                    return Ok(());
                }
                Ok(Some(accounts)) => {
                    self.misses.remove(&node.id);
                    let has_failed = accounts
                        .iter()
                        .flat_map(|it| &it.failure)
                        .any(|(_, span)| *span > MOVED_AFTER);
                    for account in accounts {
                        charter.note(&account);
                        self.read_to.insert(account.fragment, account.read_to);
                    }
                    has_failed
                }
                Err(error) => self.note_miss(node.id, Some(error)) >= 2,
            };
            self.shunned.extend(has_failed.then(|| (node.id, Instant::now())));
            self.ordered.insert(node);
        }
        charter.tidy();
        // A fragment that has moved does not repeat its decisions, so they are kept until written.
        self.is_unwritten |= charter != written;
        if self.is_unwritten {
            let (files, path, label) =
                (store.files().impatient(), folder::charter(table)?, codec::encode(&charter));
            self.charter = Some((term, charter));
            match files
                .relabel(&path, label, Condition::IfGeneration(term.0), Touch::KeepTime)
                .await
            {
                Ok(_) => self.is_unwritten = false,
                Err(Cause::WrongVersion { .. } | Cause::NotFound) => self.is_leading = false,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}
