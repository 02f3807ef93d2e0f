//! From the nodes' reports to advice. First a fragment is moved, if that helps. What does not fit even
//! then is shed.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use dunlin_gossip::NodeId;
use dunlin_placement::Planning;
use dunlin_query::{Table, stream::ObjectId};

use super::{
    Advise, Report,
    family::{Member, family},
    scene::{Placed, Scene},
    track::{Round, Track},
};
use crate::{
    fragment::Advice,
    plan::FragmentId,
    policy::pressure::{self, LATE},
};

/// Rounds in which a fragment is not heard of.
const FORGOTTEN_AFTER: usize = 10;

#[derive(Default)]
pub struct Steward {
    round: Round,
    tracks: BTreeMap<(ObjectId, FragmentId), Track>,
    /// The nodes that have been late, for as long as they are asked for too much.
    pressed: BTreeSet<NodeId>,
    mending_shares: BTreeMap<ObjectId, f64>,
    sampling: BTreeMap<ObjectId, f64>,
}

impl Steward {
    fn note(&mut self, reports: &[(NodeId, Report)]) {
        self.round.0 += 1;
        for (node, report) in reports {
            for &(table, fragment, sample) in &report.samples {
                let track =
                    self.tracks.entry((table, fragment)).or_insert_with(|| Track::new(*node));
                track.note(self.round, *node, sample);
            }
        }
        self.tracks.retain(|_, it| self.round.0 < it.heard.0 + FORGOTTEN_AFTER);
    }

    pub fn counsel(
        &mut self,
        planning: Planning,
        tables: &[Arc<Table>],
        reports: Vec<(NodeId, Report)>,
    ) -> BTreeMap<NodeId, Advise> {
        self.note(&reports);
        let members = family(tables);
        let mut scene = Scene::new(self.round, &members, &reports, &mut self.tracks);
        let mut shedding = vec![None; members.len()];
        if planning != Planning::Off {
            scene.make_a_move(planning == Planning::ByMeans);
            shedding = scene.shedding(&mut self.pressed);
        }
        let mending_share = |(number, member): (usize, &Member)| {
            let is_late = |it: &Placed| {
                member.heirs.contains(&it.member)
                    && members[it.member].priority == member.priority
                    && it.lateness > LATE
            };
            let is_calm = shedding[number].is_none() && !scene.fragments.iter().any(is_late);
            let share = self.mending_shares.get(&member.id).copied().unwrap_or(0.0);
            (member.id, pressure::next_mending_share(share, is_calm))
        };
        self.mending_shares = members.iter().enumerate().map(mending_share).collect();
        let sampling = |it: &Arc<Table>| {
            Some((
                it.id,
                scene.sampling_rate(it, self.sampling.get(&it.id).copied().unwrap_or(1.0))?,
            ))
        };
        self.sampling = tables.iter().filter_map(sampling).collect();

        let mut all = BTreeMap::<_, Advise>::new();
        for Placed { id, member, node, track, .. } in &scene.fragments {
            let (shedding, member) = (shedding[*member].clone(), &members[*member]);
            let moved = track.moved.clone().filter(|_| reports[*node].0 != track.node);
            let advice = Advice {
                priority: Some(member.priority).filter(|it| *it > member.query.priority),
                shedding,
                mending_share: self.mending_shares[&member.id],
                move_to: moved.map(|(_, node, reason)| (node, reason)),
            };
            all.entry(track.node).or_default().fragments.push((member.id, *id, advice));
        }
        for (node, _) in reports.iter().filter(|_| !self.sampling.is_empty()) {
            all.entry(*node).or_default().sampling = self.sampling.clone().into_iter().collect();
        }
        all
    }
}
