//! Faults of a few seconds, which leave nothing behind.

use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tokio::time::Instant;

use super::{Nemesis, dealt, partition::Shape};
use crate::{
    check::Limits,
    dice::Dice,
    run::{
        Fault,
        network::{Conditions, End},
        nodes::names,
    },
};

/// Every so many outages, one outlasts a call's timeout, and the silence that the checker allows.
const LONG_EVERY: usize = 8;

#[derive(Clone, Copy)]
pub enum Outage {
    Of(Many, Blow),
    Partition(Shape),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Blow {
    Kill,
    Pause,
    FillDisk,
    Slow,
}

#[derive(Clone, Copy)]
pub enum Many {
    One,
    /// As many as G5 allows.
    Tolerated,
    Majority,
}

impl Fault {
    pub(super) fn outages(self) -> Vec<Outage> {
        use Many::{Majority, One, Tolerated};
        let of = |blow, sizes: &[Many]| sizes.iter().map(|many| Outage::Of(*many, blow)).collect();
        match self {
            Self::Kill => of(Blow::Kill, &[One, One, Tolerated, Majority]),
            Self::Pause => of(Blow::Pause, &[One, One, Tolerated, Majority]),
            Self::Slow => of(Blow::Slow, &[One, Majority]),
            Self::DiskFull => of(Blow::FillDisk, &[One, Majority]),
            Self::Partition => Shape::ALL.map(Outage::Partition).into(),
            Self::Corrupt | Self::Wipe | Self::Clock | Self::Churn => Vec::new(),
        }
    }
}

impl Nemesis<'_> {
    pub async fn cause_outages(&self) -> Result<()> {
        let dice = Dice::of(self.plan.seed, "outages");
        let outages = self.plan.faults.iter().flat_map(|fault| fault.outages()).collect();
        let mut recovery = Duration::ZERO;
        for (number, outage) in (1..).zip(dealt(outages, &dice)) {
            let (rest, own) = (dice.millis(600..1500), Dice::new(dice.seed()));
            let span = dice.millis(match outage {
                _ if number % LONG_EVERY == 0 => 11_000..13_000,
                // Long enough for clients to give up on a majority.
                Outage::Partition(Shape::HalvesWithClients) => 5000..7000,
                _ => 1200..3000,
            });
            let goes_on = self.wait(recovery + rest).await;
            let _turn = self.turn.lock().await;
            if !goes_on || Instant::now() >= self.ends {
                break;
            }
            let down = match outage {
                Outage::Of(many, blow) => self.strike(many, blow, span, &own).await?,
                Outage::Partition(shape) => self.partition(shape, span, &own).await?,
            };
            recovery = Limits::GRACE * (down > Limits::tolerated(self.plan.nodes)).into();
        }
        Ok(())
    }

    /// Returns how many nodes it took down.
    async fn strike(&self, many: Many, blow: Blow, span: Duration, dice: &Dice) -> Result<usize> {
        let (nodes, size) = (self.swarm.nodes, self.plan.nodes);
        let mut struck = self.victims(dice, blow == Blow::Kill);
        let verb = match blow {
            Blow::Kill => "kill",
            Blow::Pause => "pause",
            Blow::FillDisk => "fill the disk of",
            Blow::Slow => "slow the links of",
        };
        struck.truncate(match many {
            Many::One => 1,
            Many::Tolerated => Limits::tolerated(size),
            Many::Majority => size / 2 + 1,
        });
        struck.sort();
        let kind = format!("{verb} {} of {size}", struck.len());
        let _lasting = self.recorder.fault(&kind, format!("{verb} {}", names(&struck)), &struck);
        let each = |act: &dyn Fn(usize) -> Result<()>| struck.iter().copied().try_for_each(act);
        let signal = |signal| struck.iter().for_each(|node| nodes.signal(*node, signal));
        match blow {
            Blow::Kill => {
                nodes.kill(&struck).await;
                self.wait(span).await;
                each(&|node| nodes.start(node))?;
            }
            Blow::Pause => {
                signal(Signal::STOP);
                self.wait(span).await;
                signal(Signal::CONT);
            }
            Blow::FillDisk => {
                each(&|node| nodes.fill_disk(node, true))?;
                self.wait(span).await;
                each(&|node| nodes.fill_disk(node, false))?;
            }
            Blow::Slow => {
                let slow = struck.iter().copied().map(End::Node).collect();
                let (delay, loss_percent) = (dice.millis(20..150), dice.pick(&[2, 5, 15]));
                self.under(Conditions { slow, delay, loss_percent, ..Conditions::default() }, span)
                    .await?;
            }
        }
        self.swarm.await_answers(&struck).await.map(|()| struck.len())
    }

    /// Returns how many nodes count as down meanwhile.
    async fn partition(&self, shape: Shape, span: Duration, dice: &Dice) -> Result<usize> {
        let mut nodes = self.victims(dice, false);
        nodes.extend(Vec::from_iter(self.swarm.nodes.slots().filter(|it| !nodes.contains(it))));
        let (few, others) = nodes.split_at(shape.smaller_side(self.plan.nodes));
        let down = if shape == Shape::HalvesWithClients { others } else { few };
        let (kind, detail) = shape.describe(few, others);
        let _lasting = self.recorder.fault(&format!("partition: {kind}"), detail, down);
        self.under(Conditions { cuts: shape.cuts(few, others), ..Conditions::default() }, span)
            .await?;
        self.swarm.await_answers(few).await.map(|()| down.len())
    }

    async fn under(&self, conditions: Conditions, span: Duration) -> Result<()> {
        self.swarm.nodes.network.set(conditions).await?;
        self.wait(span).await;
        self.swarm.nodes.network.set(Conditions::default()).await
    }

    /// The nearest thing to a power cut that a process can be given.
    pub async fn kill_all(&self) -> Result<()> {
        let (nodes, all) = (self.swarm.nodes, self.swarm.nodes.in_use());
        let _lasting = self.recorder.fault("kill all", "kill every node".into(), &all);
        nodes.kill(&all).await;
        all.iter().try_for_each(|node| nodes.start(*node))?;
        self.swarm.await_answers(&all).await
    }
}
