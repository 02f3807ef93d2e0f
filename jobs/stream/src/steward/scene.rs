//! One round's statistics, put as the questions that the policies answer.

use std::collections::{BTreeMap, BTreeSet};

use dunlin_gossip::NodeId;
use dunlin_query::{Table, stream::ObjectId};

use super::{
    Report,
    family::Member,
    track::{Round, Track},
};
use crate::{
    plan::FragmentId,
    policy::{
        balance::{self, Move, Tenant},
        pressure::{self, LATE},
        shedding::{self, Flow, Limit},
    },
};

/// Rounds until a fragment's load is known.
const KNOWN_AFTER: usize = 4;
/// Rounds in which a move is under way, and after which its fragment may move again.
const MOVE_TAKES: usize = 6;
const RESTS_FOR: usize = 60;
/// The rest works off what has piled up.
const USABLE_BANDWIDTH: f64 = 0.98;
/// Some events always get through, or what they cost would not be known.
const LEAST_KEPT: f64 = 0.02;
const WORTH_SHEDDING: f64 = 0.99;

pub struct Scene<'a> {
    round: Round,
    members: &'a [Member<'a>],
    nodes: &'a [(NodeId, Report)],
    pub fragments: Vec<Placed<'a>>,
    /// By member, as measured: the share of its own input that it takes in, and of the original events.
    kept: Vec<f64>,
    reaches: Vec<f64>,
    flows: Vec<Flow>,
}

pub struct Placed<'a> {
    pub id: FragmentId,
    pub member: usize,
    /// Where it is, or is going.
    pub node: usize,
    pub lateness: f64,
    pub track: &'a mut Track,
}

impl<'a> Scene<'a> {
    pub fn new(
        round: Round,
        members: &'a [Member<'a>],
        nodes: &'a [(NodeId, Report)],
        tracks: &'a mut BTreeMap<(ObjectId, FragmentId), Track>,
    ) -> Self {
        let place = |(&(table, id), track): (&(ObjectId, FragmentId), &'a mut Track)| {
            let member =
                members.iter().position(|it| it.id == table && it.query.edition == id.edition)?;
            let going = track.moved.as_ref().filter(|it| round.0 < it.0.0 + MOVE_TAKES);
            let node = nodes.iter().position(|it| it.0 == going.map_or(track.node, |it| it.1))?;
            let lateness = track.waited().div_duration_f64(members[member].query.max_delay);
            Some(Placed { id, member, node, lateness, track })
        };
        let (fragments, (kept, reaches, flows)) =
            (tracks.iter_mut().filter_map(place).collect(), Default::default());
        let mut scene = Self { round, members, nodes, fragments, kept, reaches, flows };
        for (number, Member { query, inputs, .. }) in members.iter().enumerate() {
            let own =
                || scene.fragments.iter().filter(|it| it.member == number).map(|it| &it.track);
            let offered = Vec::from_iter(own().map(|it| it.rate(|it| it.offered as f64)));
            let done: f64 = own().map(|it| it.rate(|it| it.done as f64)).sum();
            let kept = (done + 1e-3) / (offered.iter().sum::<f64>() + 1e-3);
            let flow = Flow { worth: 0.0, may_shed: query.may_shed, inputs: inputs.clone() };
            let (supply, rate) =
                (flow.supply(&scene.reaches), offered.into_iter().fold(0.0, f64::max));
            scene.kept.push(kept);
            scene.reaches.push((supply * kept).max(LEAST_KEPT));
            scene.flows.push(Flow { worth: f64::from(query.priority.0) * rate / supply, ..flow });
        }
        scene.fragments.iter_mut().for_each(|it| it.track.extend_pattern(scene.reaches[it.member]));
        scene
    }

    pub fn make_a_move(&mut self, by_means: bool) -> Option<()> {
        let rounds = self.fragments.iter().map(|it| it.track.rounds()).max()?;
        let tenant = |Placed { member, node, track, .. }: &Placed| {
            let is_free = track.rounds() >= KNOWN_AFTER
                && track.moved.as_ref().is_none_or(|it| self.round.0 >= it.0.0 + RESTS_FOR);
            let allowed = &self.members[*member].query.nodes;
            let is_open = |it: &usize| {
                is_free && (allowed.is_empty() || allowed.contains(&self.nodes[*it].0))
            };
            let may_go_to = (0..self.nodes.len()).filter(is_open).collect();
            Tenant { node: *node, loads: track.pattern(rounds, by_means), may_go_to }
        };
        let cores = Vec::from_iter(self.nodes.iter().map(|it| it.1.cores));
        let Move { tenant, to, peaks, correlations: [left, joined] } =
            balance::best_move(&cores, &Vec::from_iter(self.fragments.iter().map(tenant)))?;
        let (moving, [crowded, other]) = (&mut self.fragments[tenant], peaks.map(|it| 100.0 * it));
        let (from, goal) = (self.nodes[moving.node].0, self.nodes[to].0);
        let reason = format!(
            "moves from {from} to {goal}, since their loads peak at {crowded:.0}% and {other:.0}%, and its own correlates with the rest by {left:.1} and {joined:.1}"
        );
        (moving.node, moving.track.moved) = (to, Some((self.round, goal, reason)));
        Some(())
    }

    /// The fragments of a node for which queries are shed. Nothing is for one of a lower priority that
    /// does not shed itself: that waits instead.
    fn counted_on(&self, node: usize) -> impl Iterator<Item = &Placed<'a>> {
        let here = self.fragments.iter().filter(move |it| it.node == node);
        let relieves = |it: &&Member| {
            it.query.may_shed && here.clone().any(|own| it.heirs.contains(&own.member))
        };
        let top = self.members.iter().filter(relieves).map(|it| it.priority).max();
        here.filter(move |it| {
            let Member { query, priority, .. } = self.members[it.member];
            query.may_shed || Some(priority) >= top
        })
    }

    fn cores_of(&self, node: usize, usable: f64) -> Limit {
        let load = |it: &Placed| {
            (Some(it.member), it.track.rate(|it| it.spent.as_secs_f64()) / self.reaches[it.member])
        };
        Limit {
            capacity: usable * self.nodes[node].1.cores,
            loads: self.counted_on(node).map(load).collect(),
        }
    }

    fn link_of(&self, node: usize) -> Option<Limit> {
        let mut limit = Limit {
            capacity: USABLE_BANDWIDTH * self.nodes[node].1.bandwidth? as f64,
            loads: Vec::new(),
        };
        for Placed { member, track, .. } in self.counted_on(node) {
            let (flow, own) = (&self.flows[*member], self.reaches[*member]);
            let read = track.rate(|it| it.read_bytes as f64);
            limit.loads.push((Some(*member), track.rate(|it| it.written_bytes as f64) / own));
            if track.is_head() {
                // It reads what it sheds too, so only those before it can spare it that.
                let each = read / flow.supply(&self.reaches) / flow.inputs.len() as f64;
                limit.loads.extend(flow.inputs.iter().map(|input| (*input, each)));
            } else {
                limit.loads.push((Some(*member), read / own));
            }
        }
        Some(limit)
    }

    /// Those that do not hold, each with how a user is told of it.
    fn limits(&self, pressed: &mut BTreeSet<NodeId>) -> (Vec<Limit>, Vec<String>) {
        let (before, mut all) = (std::mem::take(pressed), Vec::new());
        for (number, (node, _)) in self.nodes.iter().enumerate() {
            let is_late = self.fragments.iter().any(|it| it.node == number && it.lateness > LATE);
            let lateness = self.counted_on(number).map(|it| it.lateness).fold(0.0, f64::max);
            let usable = pressure::usable(lateness);
            let cores = (is_late || before.contains(node)).then(|| self.cores_of(number, usable));
            for (limit, usable, name) in [
                (cores, usable, "stream_cores"),
                (self.link_of(number), USABLE_BANDWIDTH, "stream_bandwidth"),
            ] {
                let Some(limit) = limit.filter(|it| it.demand() > 1.0) else { continue };
                let demand = 100.0 * usable * limit.demand();
                all.push((limit, format!("{node} is asked for {demand:.0}% of its {name}")));
                pressed.insert(*node);
            }
        }
        all.into_iter().unzip()
    }

    /// By member, the share to keep and why.
    pub fn shedding(&self, pressed: &mut BTreeSet<NodeId>) -> Vec<Option<(f64, String)>> {
        let (limits, causes) = self.limits(pressed);
        let is_needed = !limits.is_empty() && self.flows.iter().any(|it| it.may_shed);
        let reaches = is_needed.then(|| shedding::plan(&self.flows, &limits)).flatten();
        let reaches = reaches.unwrap_or_else(|| vec![1.0; self.flows.len()]);
        let each = |(number, member): (usize, &Member)| {
            let kept = (reaches[number] + 1e-6) / (self.flows[number].supply(&reaches) + 1e-6);
            let bears = |it: &Limit| {
                it.loads.iter().any(|it| it.0.is_some_and(|it| member.heirs.contains(&it)))
            };
            let causes =
                limits.iter().zip(&causes).filter(|it| kept < WORTH_SHEDDING && bears(it.0));
            let mut causes = Vec::from_iter(causes.map(|it| it.1.clone()).take(3));
            // Only its heads can shed for its later stages.
            let later =
                self.fragments.iter().filter(|it| it.member == number && !it.track.is_head());
            let affordable = pressure::affordable(later.map(|it| it.lateness).fold(0.0, f64::max));
            causes.extend((affordable < 1.0).then(|| "a later stage is late".into()));
            let is_shed = member.query.may_shed && !causes.is_empty();
            is_shed.then(|| ((kept * affordable).clamp(LEAST_KEPT, 1.0), causes.join(", and ")))
        };
        self.members.iter().enumerate().map(each).collect()
    }

    /// For a stream that allows sampling, and whose readers all allow shedding.
    pub fn sampling_rate(&self, table: &Table, rate: f64) -> Option<f64> {
        let reads = |(it, _): &(&Member, _)| it.query.inputs.iter().any(|it| it.1 == table.id);
        let readers = self.members.iter().zip(&self.kept).filter(reads);
        let kept: Option<Vec<_>> =
            readers.map(|(it, kept)| it.query.may_shed.then_some(*kept)).collect();
        let most = kept?.into_iter().reduce(f64::max)?;
        Some(pressure::next_sampling_rate(rate, table.stream()?.min_sample, most))
            .filter(|it| *it < 1.0)
    }
}
