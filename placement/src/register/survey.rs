//! Finding every register in a range of paths, in one parallel round.
//!
//! Whatever was chosen is on a majority of its homes. So once a majority of every arc's homes
//! have said what they hold, no key is missing. Listings and ring changes both rest on this.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{Catalog, CatalogEntry, NodeId, Revision, seam::KeyRange};
use futures::{StreamExt, TryStreamExt, stream};

use super::{
    Key, Registers,
    canvass::{Canvass, Setback},
    home::{Gist, MAX_SURVEY_ROWS, Survey},
    proposer::{AGREEMENT_PATIENCE, CONTENTION_PATIENCE, agreed},
};
use crate::{
    Error, FilePath, Result, Ring, rare,
    ring::{HOMES, RegisterArc},
};

const SETTLED_AT_ONCE: usize = 64;
/// A hot file is no reason to abandon a change of the ring, which would only meet it again.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Findings {
    chosen: Vec<CatalogEntry>,
    undecided: Vec<Undecided>,
    /// The part of the range that was not reached.
    rest: Option<KeyRange>,
}

/// A register whose homes do not show a quorum on one ballot.
struct Undecided {
    name: Bytes,
    highest: Revision,
    is_moving: bool,
    /// Homes differ only in whether they have purged it yet.
    is_absent: bool,
}

impl Registers {
    async fn survey(&self, ring: &Ring, paths: KeyRange) -> Result<Findings, Setback> {
        let homes: Vec<_> = RegisterArc::all().map(|arc| ring.homes(arc)).collect();
        let nodes: Vec<_> = ring.everyone().cloned().collect();
        // Each node of a large swarm holds a small share of the keys.
        let limit = (MAX_SURVEY_ROWS * HOMES / nodes.len().max(HOMES)).max(16);
        let survey = Survey { epoch: ring.epoch, paths: paths.clone(), limit };
        let mut canvass = Canvass::begin(&self.rpc, &self.view, &nodes, survey);
        canvass.until(|answered| homes.iter().all(|homes| homes.is_met(answered))).await?;
        canvass.linger(AGREEMENT_PATIENCE, |_| false).await?;

        let cut_short = canvass.answers.values().filter_map(|rows| rows.get(limit - 1));
        let reached = cut_short.map(|(name, _)| KeyRange::successor(name)).min();
        let held: BTreeMap<NodeId, BTreeMap<Bytes, Gist>> = canvass
            .answers
            .into_iter()
            .map(|(node, rows)| (node, rows.into_iter().collect()))
            .collect();
        let mut names: BTreeSet<_> = held.values().flat_map(BTreeMap::keys).collect();
        names.retain(|name| reached.as_ref().is_none_or(|reached| *name < reached));

        let mut findings = Findings::default();
        for name in names {
            let homes = &homes[usize::from(RegisterArc::of(name).0)];
            match agreed(homes, &held, |rows| rows.get(name).map(|gist| gist.ballot)) {
                Some(witness) => {
                    findings.chosen.extend(held[&witness].get(name).map(|gist| CatalogEntry {
                        key: name.clone(),
                        revision: gist.revision,
                        value: gist.summary.clone(),
                    }))
                }
                None => {
                    let revisions = held.values().filter_map(|rows| Some(rows.get(name)?.revision));
                    let highest = revisions.max().unwrap_or_default();
                    findings.undecided.push(Undecided {
                        name: name.clone(),
                        highest,
                        is_moving: homes.is_moving(),
                        is_absent: held.values().filter_map(|rows| rows.get(name)).all(|gist| {
                            gist.is_tombstone() && gist.revision < ring.floor.revision()
                        }),
                    });
                }
            }
        }
        findings.rest = reached.map(|start| KeyRange { start, end: paths.end });
        Ok(findings)
    }

    /// Reads each register, which leaves its value on a quorum of its homes.
    async fn settle(
        &self,
        registers: Vec<Undecided>,
        patience: Duration,
    ) -> Result<Vec<CatalogEntry>> {
        let settle = |Undecided { name, .. }| async move {
            let key = Key::Head(FilePath::of_name(&name)?);
            Ok::<_, Error>(
                self.read_within(patience, &key)
                    .await?
                    .value
                    .map(|value| value.catalog_entry(&key)),
            )
        };
        let settled = stream::iter(registers).map(settle).buffer_unordered(SETTLED_AT_ONCE);
        Ok(settled.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    /// Everything that was chosen for the front of `paths` before this call, in order, and the
    /// rest of the range. `catalog` only saves rounds: an entry that no home has is not believed.
    pub async fn list(
        &self,
        catalog: &Catalog,
        paths: KeyRange,
    ) -> Result<(Vec<CatalogEntry>, Option<KeyRange>)> {
        let mut attempts = self.attempts();
        let Findings { mut chosen, mut undecided, rest } = loop {
            match self.survey(&self.view.ring(), paths.clone()).await {
                Ok(findings) => break findings,
                Err(setback) => attempts.after(setback).await?,
            }
        };
        undecided.retain(|register| !register.is_absent);
        // Homes differ after any of them has been down. If the catalog is as new as all of them,
        // there is nothing to find out.
        let known = catalog.get(undecided.iter().map(|register| register.name.clone()).collect());
        let mut known: BTreeMap<_, _> = known
            .await
            .unwrap_or_default()
            .into_iter()
            .map(|entry| (entry.key.clone(), entry))
            .collect();
        undecided.retain(|register| {
            let known =
                known.remove(&register.name).filter(|known| known.revision >= register.highest);
            known.map(|known| chosen.push(known)).is_none()
        });
        if !undecided.is_empty() {
            rare::LISTING_SETTLED.note();
        }
        let settled = self.settle(undecided, CONTENTION_PATIENCE).await?;
        catalog.merge(settled.clone()).await.ok();
        chosen.extend(settled);
        chosen.sort();
        Ok((chosen, rest))
    }

    /// Makes sure that the registers at the front of `paths` are on a majority of their new homes
    /// in the changing `ring`, and returns the rest of the range.
    ///
    /// They move by ordinary rounds. Copying acceptor state instead could make a value that was
    /// never chosen look chosen to a one-round read.
    pub async fn hand_over(&self, ring: &Ring, paths: KeyRange) -> Result<Option<KeyRange>> {
        let mut findings = self.survey(ring, paths).await.map_err(|setback| match setback {
            Setback::TooFew(error) => error,
            _ => Error::Unavailable("the ring has changed again".into()),
        })?;
        findings.undecided.retain(|register| register.is_moving);
        self.settle(findings.undecided, HAND_OVER_PATIENCE).await?;
        Ok(findings.rest)
    }
}
