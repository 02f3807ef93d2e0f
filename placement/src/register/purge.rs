//! Whether a tombstone has done its work.

use bytes::Bytes;

use super::{Ballot, Registers, canvass::Canvass, home::Glance};
use crate::{Error, Result, Ring, ring::RegisterArc};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Laggard {
    /// No member has anything older, and none can be given it: those ballots' epochs are over.
    /// So nothing is left that the tombstone could be needed to outbid (G7).
    None,
    /// A former home still has an older value. It will drop that by itself.
    FormerHome,
    Home,
}

impl Registers {
    /// Asks every member of the settled `ring`, since any may once have been a home.
    pub async fn laggards(
        &self,
        ring: &Ring,
        tombstones: &[(Bytes, Ballot)],
    ) -> Result<Vec<Laggard>> {
        let names = tombstones.iter().map(|(name, _)| name.clone()).collect();
        let glance = Glance { epoch: ring.epoch, names };
        let mut canvass = Canvass::begin(&self.rpc, &self.view, &ring.members, glance);
        let everyone =
            canvass.until(|answered| ring.members.iter().all(|m| answered(m.id()))).await;
        everyone.map_err(|_| Error::Unavailable("a purge needs every member".into()))?;

        let judge = |(number, (name, ballot)): (usize, &(Bytes, Ballot))| {
            let homes = ring.homes(RegisterArc::of(name));
            let laggards = canvass.answers.iter().filter(|(_, held)| {
                held.get(number).is_none_or(|held| held.is_some_and(|held| held < *ballot))
            });
            let kind = |(id, _): (&_, _)| match homes.nodes.iter().any(|home| home.id() == *id) {
                true => Laggard::Home,
                false => Laggard::FormerHome,
            };
            laggards.map(kind).max().unwrap_or(Laggard::None)
        };
        Ok(tombstones.iter().enumerate().map(judge).collect())
    }
}
