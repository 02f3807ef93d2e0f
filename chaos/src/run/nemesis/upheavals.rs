//! Faults that change a disk, a clock or the membership.

use std::time::Duration;

use anyhow::{Context, Result};

use super::{Nemesis, dealt};
use crate::{
    dice::Dice,
    history::Lasting,
    run::{
        Fault, disks,
        nodes::{SCRUB_EVERY, VETERAN, name},
        swarm::eventually,
    },
};

const YEAR_HOURS: i64 = 365 * 24;

impl<'a> Nemesis<'a> {
    pub async fn cause_upheavals(&self) -> Result<()> {
        let dice = Dice::of(self.plan.seed, "upheavals");
        let faults = self.plan.faults.iter().copied().filter(|fault| fault.outages().is_empty());
        for fault in dealt(faults.collect(), &dice) {
            let (rest, span, own) =
                (dice.millis(1000..4000), dice.millis(3000..8000), Dice::new(dice.seed()));
            if !self.wait(rest).await {
                break;
            }
            match fault {
                Fault::Clock => self.skew_a_clock(span, &own).await?,
                Fault::Churn => self.churn(span, &own).await?,
                Fault::Wipe => self.wipe(span, &own).await?,
                _ => self.corrupt(span, &own).await?,
            }
        }
        Ok(())
    }

    fn upheaval(&self, kind: &str, detail: String, nodes: &[usize]) -> Lasting<'a> {
        let mut lasting = self.recorder.fault(kind, detail, nodes);
        lasting.fault.is_background = true;
        lasting
    }

    async fn skew_a_clock(&self, span: Duration, dice: &Dice) -> Result<()> {
        let clock = self.swarm.nodes.clock.as_ref().context("no clock can be set")?;
        let hours = dice.pick(&[-YEAR_HOURS, -1, 1, YEAR_HOURS]);
        let detail = format!("set the clock of {} off by {hours} h", name(VETERAN));
        let _lasting = self.upheaval("set a clock wrong", detail, &[]);
        clock.set_off_by(hours)?;
        self.wait(span).await;
        Ok(clock.set_off_by(0)?)
    }

    /// Between two outages, picks a node for an upheaval, and begins that with `begin`.
    async fn take(
        &self,
        kind: &str,
        dice: &Dice,
        begin: impl AsyncFnOnce(usize, String) -> Result<String>,
    ) -> Result<Lasting<'a>> {
        let _turn = self.turn.lock().await;
        let node = *self.victims(dice, true).first().context("no node is left to strike")?;
        let id = eventually("a node did not come back", async || self.swarm.member(node).await)
            .await?
            .id;
        self.taken.set(Some(node));
        self.swarm.excused.borrow_mut().insert(node);
        let mut lasting = self.upheaval(kind, String::new(), &[node]);
        lasting.fault.detail = begin(node, id).await?;
        Ok(lasting)
    }

    /// Lets outages interfere for `span`, and then gives the swarm the peace to get over it all.
    async fn see_through(&self, lasting: Lasting<'_>, span: Duration) -> Result<()> {
        self.wait(span).await;
        let _turn = self.turn.lock().await;
        self.swarm
            .await_health()
            .await
            .with_context(|| format!("after `{}`", lasting.fault.detail))?;
        self.taken.set(None);
        self.swarm.excused.take();
        Ok(())
    }

    async fn wipe(&self, span: Duration, dice: &Dice) -> Result<()> {
        let wipe = async |node, id| {
            self.swarm.nodes.wipe(node, id).await.map(|()| format!("wipe {}", name(node)))
        };
        let mut lasting = self.take("wipe a node", dice, wipe).await?;
        lasting.fault.loses_data = true;
        self.see_through(lasting, span).await
    }

    async fn corrupt(&self, span: Duration, dice: &Dice) -> Result<()> {
        let flip = async |node, _| {
            let (folder, mut flipped) = (self.swarm.nodes.dir(node), Vec::new());
            let parts = dice.shuffled(vec!["extents", "extents", "log", "index"]);
            for part in parts.into_iter().take(dice.within(2..5)) {
                flipped.extend(disks::flip_a_bit(&folder, part, dice)?.then_some(part));
            }
            Ok(format!("flip bits in {flipped:?} of {}", name(node)))
        };
        let mut lasting = self.take("corrupt a disk", dice, flip).await?;
        lasting.fault.loses_data = true;
        self.see_through(lasting, SCRUB_EVERY + span / 2).await
    }

    /// A node joins, and then another leaves.
    async fn churn(&self, span: Duration, dice: &Dice) -> Result<()> {
        let (nodes, peer) = (self.swarm.nodes, &self.swarm.peer);
        let joiner =
            nodes.slots().find(|slot| !nodes.in_use().contains(slot)).context("no slot is free")?;
        let joining = self.upheaval("add a node", format!("add {}", name(joiner)), &[joiner]);
        self.taken.set(Some(joiner));
        nodes.start(joiner)?;
        self.see_through(joining, span).await?;

        let begin = async |node, id: String| {
            let drain = async || Ok(peer.drain_node(&id).await?);
            eventually("a node could not be told to leave", drain)
                .await
                .map(|()| format!("drain {}", name(node)))
        };
        let leaving = self.take("remove a node", dice, begin).await?;
        self.see_through(leaving, span).await
    }
}
