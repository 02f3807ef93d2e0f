//! The changes of the ring that an operator asks for.

use dunlin_gossip::NodeId;
use tokio::time::Instant;

use super::{Epoch, Ring, Standing, contacts};
use crate::{Error, Result, Settings, Store};

/// A forced epoch must be above any that the lost nodes decided and nobody else heard of.
const FORCED_LEAP: u64 = 1000;

fn check_leaver(ring: &Ring, id: NodeId) -> Result<()> {
    if ring.member(id).is_none() {
        Err(Error::Invalid(format!("{id} is not a member; `dunlin status` shows who is")))
    } else if ring.members.iter().all(|member| member.id() == id || !member.takes_extents()) {
        Err(Error::Failed(format!("{id} is the only node that is not leaving")))
    } else {
        Ok(())
    }
}

impl Store {
    /// Proposes what `next` makes of the ring, until `is_done` holds of a decided one.
    async fn change_ring(
        &self,
        next: impl Fn(&Ring) -> Result<Ring>,
        is_done: impl Fn(&Ring) -> bool,
    ) -> Result<()> {
        let deadline = self.files().deadline();
        for attempt in 0.. {
            let ring = self.ring();
            let proposal = next(&ring)?;
            // A new epoch would make a change in progress hand everything over again.
            let decided = match ring.next {
                None => self.files().registers.decide(&ring, proposal).await,
                Some(_) => Err(Error::Unavailable(
                    "a node is joining or leaving, and this waits for that".into(),
                )),
            };
            match decided {
                Ok(ring) if is_done(&ring) => break,
                Ok(_) if Instant::now() < deadline => {}
                Ok(_) => return Err(Error::Unavailable("the ring kept changing".into())),
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => {
                    _ = futures::join!(self.rpc.env.back_off(attempt), self.view.ask_for_news())
                }
            }
            if attempt > 0 && self.ring().epoch > ring.epoch && is_done(&self.ring()) {
                break;
            }
        }
        Ok(())
    }

    /// Changes settings for the whole swarm, all or none, and returns them as they then are.
    pub async fn set(&self, changes: &[(String, String)]) -> Result<Settings> {
        let changed = |ring: &Ring| {
            let mut settings = ring.settings.clone();
            changes.iter().try_for_each(|(key, value)| settings.set(key, value)).map(|()| settings)
        };
        let is_done = |ring: &Ring| changed(ring).as_ref() == Ok(&ring.settings);
        self.change_ring(|ring| Ok(ring.with_settings(changed(ring)?)), is_done).await?;
        Ok(self.ring().settings.clone())
    }

    async fn demote(&self, id: NodeId, standing: Standing) -> Result<()> {
        if self.ring().member(id).is_none() {
            self.ask_for_news().await;
        }
        let next = |ring: &Ring| check_leaver(ring, id).map(|()| ring.demoting(id, standing, true));
        self.change_ring(next, |ring| {
            ring.member(id).is_none_or(|member| member.standing >= standing)
        })
        .await
    }

    /// Has a node hand on its extents, and then leave. That goes on after this has returned.
    pub async fn drain(&self, id: NodeId) -> Result<()> {
        self.demote(id, Standing::Leaving).await
    }

    /// Has a node removed without waiting for its extents. Any that only it holds are lost.
    pub async fn dismiss(&self, id: NodeId) -> Result<()> {
        self.demote(id, Standing::Gone).await
    }

    /// Like [`Store::dismiss`], even if that leaves no majority. Then the swarm goes on with what
    /// the remaining nodes know, which may lack acknowledged writes.
    pub async fn write_off(&self, id: NodeId) -> Result<()> {
        let status = self.status().await?;
        let is_up =
            |id| status.nodes.iter().any(|node| node.member.id() == id && node.bytes.is_some());
        let ring = self.ring();
        check_leaver(&ring, id)?;
        let can_decide = ring.electors().is_met(is_up);
        if can_decide && ring.has_every_majority(is_up) {
            return self.dismiss(id).await;
        } else if is_up(id) {
            return Err(Error::Failed(format!(
                "{id} is up, and the swarm has no majority to remove it with"
            )));
        }
        let mut next = ring.writing_off(id);
        if can_decide {
            let decided = self.files().registers.decide(&ring, next).await?;
            let is_done =
                decided.member(id).is_none_or(|member| member.standing == Standing::WrittenOff);
            return is_done
                .then_some(())
                .ok_or(Error::Unavailable("the ring changed meanwhile".into()));
        }
        // Random, so that of two operators at work one wins.
        next.epoch = Epoch(next.epoch.0 + FORCED_LEAP + self.rpc.env.random::<u64>() % FORCED_LEAP);
        self.view.adopt(next.into()).await?;
        match self
            .view
            .tell(&contacts(ring.members.iter().filter(|member| is_up(member.id()))))
            .await
        {
            true => Ok(()),
            false => Err(Error::Unknown("not every remaining node has confirmed it".into())),
        }
    }

    /// Lets collection go on after a forced removal, now that the losses have been named.
    pub(crate) async fn end_wait_for_fsck(&self) -> Result<()> {
        self.change_ring(|ring| Ok(ring.after_fsck()), |ring| !ring.awaits_fsck).await
    }
}
