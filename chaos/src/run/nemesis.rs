//! The faults of a real run.
//!
//! *Outages* last seconds, and follow one another with little rest. *Upheavals* change a disk, a
//! clock or the membership, and go on beside them. Each of those ends with the outages held off
//! until the swarm is whole again, so that no two ever take copies of the same write.

use std::{cell::Cell, time::Duration};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{
    Fault, Plan, disks,
    network::{Conditions, End},
    nodes::{SCRUB_EVERY, VETERAN, name, names},
    swarm::{Swarm, eventually, summary},
};
use crate::{
    check::Limits,
    dice::Dice,
    history::{Lasting, Recorder},
};

/// Every so many outages, one outlasts a call's timeout, and the silence that the checker allows.
const LONG_EVERY: usize = 8;
const YEAR_HOURS: i64 = 365 * 24;

#[derive(Clone, Copy)]
enum Outage {
    Kill(Many),
    Pause(Many),
    FillDisk(Many),
    Slow(Many),
    Isolate,
    /// With whether the clients reach only the smaller.
    Halves(bool),
    Bridge,
    OneWay,
}

#[derive(Clone, Copy)]
enum Many {
    One,
    /// As many as G5 allows.
    Tolerated,
    Majority,
}

impl Fault {
    fn outages(self) -> &'static [Outage] {
        use {Many::*, Outage::*};
        match self {
            Self::Kill => &[Kill(One), Kill(One), Kill(Tolerated), Kill(Majority)],
            Self::Pause => &[Pause(One), Pause(One), Pause(Tolerated), Pause(Majority)],
            Self::Partition => &[Isolate, Halves(false), Halves(true), Bridge, OneWay],
            Self::Slow => &[Slow(One), Slow(Majority)],
            Self::DiskFull => &[FillDisk(One), FillDisk(Majority)],
            Self::Corrupt | Self::Wipe | Self::Clock | Self::Churn => &[],
        }
    }
}

pub struct Nemesis<'a> {
    swarm: &'a Swarm<'a>,
    recorder: &'a Recorder,
    plan: &'a Plan,
    ends: Instant,
    /// Held during an outage, and to keep the next one off.
    turn: Mutex<()>,
    /// The node of the upheaval, which outages leave alone.
    taken: Cell<Option<usize>>,
}

/// Deals the items in a new order each time round, so that none is long in coming.
fn dealt<T: Clone>(items: Vec<T>, dice: &Dice) -> impl Iterator<Item = T> {
    let rounds = std::iter::repeat_with(move || dice.shuffled(items.clone()));
    rounds.take_while(|round| !round.is_empty()).flatten()
}

impl<'a> Nemesis<'a> {
    pub fn new(swarm: &'a Swarm, recorder: &'a Recorder, plan: &'a Plan, ends: Instant) -> Self {
        Self { swarm, recorder, plan, ends, turn: Mutex::default(), taken: Cell::default() }
    }

    /// Returns whether the run still goes on.
    async fn wait(&self, span: Duration) -> bool {
        sleep_until(self.ends.min(Instant::now() + span)).await;
        Instant::now() < self.ends
    }

    pub async fn cause_outages(&self) -> Result<()> {
        let dice = Dice::of(self.plan.seed, "outages");
        let outages = self.plan.faults.iter().flat_map(|fault| fault.outages()).copied().collect();
        let mut recovery = Duration::ZERO;
        for (number, outage) in (1..).zip(dealt(outages, &dice)) {
            let (rest, own) = (dice.millis(600..1500), Dice::new(dice.seed()));
            let span = dice.millis(match outage {
                _ if number % LONG_EVERY == 0 => 11_000..13_000,
                // Long enough for clients to give up on a majority.
                Outage::Halves(true) => 5000..7000,
                _ => 1200..3000,
            });
            let goes_on = self.wait(recovery + rest).await;
            let _turn = self.turn.lock().await;
            if !goes_on || Instant::now() >= self.ends {
                break;
            }
            let down = self.outage(outage, span, &own).await?;
            recovery = Limits::GRACE * (down > Limits::tolerated(self.plan.nodes)).into();
        }
        Ok(())
    }

    /// The nodes that may be struck, in a random order.
    fn victims(&self, dice: &Dice, spares_the_veteran: bool) -> Vec<usize> {
        let mut nodes = self.swarm.nodes.in_use();
        nodes.retain(|node| {
            Some(*node) != self.taken.get() && !(spares_the_veteran && *node == VETERAN)
        });
        dice.shuffled(nodes)
    }

    /// Returns how many nodes it took down.
    async fn outage(&self, outage: Outage, span: Duration, dice: &Dice) -> Result<usize> {
        let (nodes, size) = (self.swarm.nodes, self.plan.nodes);
        let mut struck = self.victims(dice, matches!(outage, Outage::Kill(_)));
        let (verb, many) = match outage {
            Outage::Kill(many) => ("kill", many),
            Outage::Pause(many) => ("pause", many),
            Outage::FillDisk(many) => ("fill the disk of", many),
            Outage::Slow(many) => ("slow the links of", many),
            _ => return self.partition(outage, struck, span).await,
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
        match outage {
            Outage::Kill(_) => {
                nodes.kill(&struck).await;
                self.wait(span).await;
                each(&|node| nodes.start(node))?;
            }
            Outage::Pause(_) => {
                signal(Signal::STOP);
                self.wait(span).await;
                signal(Signal::CONT);
            }
            Outage::FillDisk(_) => {
                each(&|node| nodes.fill_disk(node, true))?;
                self.wait(span).await;
                each(&|node| nodes.fill_disk(node, false))?;
            }
            _ => {
                let slow = struck.iter().copied().map(End::Node).collect();
                let (delay, loss_percent) = (dice.millis(20..150), dice.pick(&[2, 5, 15]));
                self.under(Conditions { slow, delay, loss_percent, ..Conditions::default() }, span)
                    .await?;
            }
        }
        self.swarm.await_answers(&struck).await.map(|()| struck.len())
    }

    async fn under(&self, conditions: Conditions, span: Duration) -> Result<()> {
        self.swarm.nodes.network.set(conditions).await?;
        self.wait(span).await;
        self.swarm.nodes.network.set(Conditions::default()).await
    }

    async fn partition(
        &self,
        outage: Outage,
        mut nodes: Vec<usize>,
        span: Duration,
    ) -> Result<usize> {
        nodes.extend(
            self.swarm.nodes.slots().filter(|slot| !nodes.contains(slot)).collect::<Vec<_>>(),
        );
        let is_one = matches!(outage, Outage::Isolate | Outage::OneWay);
        let (few, mut others) = nodes.split_at(if is_one { 1 } else { (self.plan.nodes - 1) / 2 });
        let (mut down, cut_off) = (few, names(few));
        let [mut near, mut far] =
            [few, others].map(|side| Vec::from_iter(side.iter().copied().map(End::Node)));
        let (kind, detail) = match outage {
            Outage::Halves(true) => {
                (down, _) = (others, near.push(End::Clients));
                (
                    "partition: halves, with the clients",
                    format!("cut off {cut_off} and the clients"),
                )
            }
            Outage::Halves(false) => {
                ("partition: halves", format!("cut {cut_off} off from the other nodes"))
            }
            Outage::Bridge => {
                let bridge =
                    name(*others.split_off_first().context("there is no node for a bridge")?);
                far.remove(0);
                (
                    "partition: bridge",
                    format!("cut {cut_off} off from all other nodes but {bridge}"),
                )
            }
            Outage::OneWay => ("partition: one-way", format!("let nobody hear {cut_off}")),
            _ => ("partition: one node", format!("cut off {cut_off}")),
        };
        far.extend(is_one.then_some(End::Clients));
        let outward = near.iter().flat_map(|from| far.iter().map(|to| (*from, *to)));
        let inward = outward.clone().map(|(from, to)| (to, from));
        let cuts = outward.chain(inward.filter(|_| !matches!(outage, Outage::OneWay))).collect();
        let _lasting = self.recorder.fault(kind, detail, down);
        self.under(Conditions { cuts, ..Conditions::default() }, span).await?;
        self.swarm.await_answers(few).await.map(|()| down.len())
    }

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
                _ => self.spoil_a_disk(fault, span, &own).await?,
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
    async fn see_through(
        &self,
        lasting: Lasting<'_>,
        span: Duration,
        is_over: impl AsyncFn() -> Result<()>,
    ) -> Result<()> {
        self.wait(span).await;
        let _turn = self.turn.lock().await;
        eventually(&format!("nothing came of `{}`", lasting.fault.detail), is_over).await?;
        self.swarm.await_health().await?;
        self.taken.set(None);
        self.swarm.excused.take();
        Ok(())
    }

    async fn spoil_a_disk(&self, fault: Fault, span: Duration, dice: &Dice) -> Result<()> {
        let (nodes, is_wipe) = (self.swarm.nodes, fault == Fault::Wipe);
        let begin = async |node, id| {
            if is_wipe {
                return nodes.wipe(node, id).await.map(|()| format!("wipe {}", name(node)));
            }
            let mut parts = Vec::new();
            for part in
                ["extents", "extents", "log", "index"].into_iter().filter(|_| dice.chance(0.7))
            {
                parts.extend(disks::flip_a_bit(&nodes.dir(node), part, dice)?.then_some(part));
            }
            Ok(format!("flip bits in {parts:?} of {}", name(node)))
        };
        let mut lasting =
            self.take(if is_wipe { "wipe a node" } else { "corrupt a disk" }, dice, begin).await?;
        lasting.fault.loses_data = true;
        self.see_through(lasting, if is_wipe { span } else { SCRUB_EVERY + span / 2 }, async || {
            Ok(())
        })
        .await
    }

    /// A node joins, and then another leaves.
    async fn churn(&self, span: Duration, dice: &Dice) -> Result<()> {
        let (nodes, peer) = (self.swarm.nodes, &self.swarm.peer);
        let joiner =
            nodes.slots().find(|slot| !nodes.in_use().contains(slot)).context("no slot is free")?;
        let joining = self.upheaval("add a node", format!("add {}", name(joiner)), &[joiner]);
        self.taken.set(Some(joiner));
        nodes.start(joiner)?;
        self.see_through(joining, span, async || Ok(())).await?;

        let begin = async |node, id: String| {
            let drain = async || Ok(peer.drain_node(&id).await?);
            eventually("a node could not be told to leave", drain)
                .await
                .map(|()| format!("drain {}", name(node)))
        };
        let leaving = self.take("remove a node", dice, begin).await?;
        let has_left = async || {
            ensure!(nodes.in_use().len() == self.plan.nodes, "{}", summary(&peer.status().await?));
            Ok(())
        };
        self.see_through(leaving, span, has_left).await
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
