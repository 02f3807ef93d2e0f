//! The things that go wrong in a simulated swarm while its clients work.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use anyhow::Result;
use dunlin_placement::Standing;
use tokio::time::sleep;

use crate::{
    DiskFaults, Swarm, Weather,
    check::Limits,
    dice::Dice,
    history::{Lasting, Recorder},
};

const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;
const MAX_JOINS: usize = 4;
const MIN_FAULTS: usize = 5;
/// Long enough for leases to run out, and for tombstones to be purged.
const EXILE_MS: Range<usize> = 20_000..70_000;
/// At a quicker pace the clients would be done before an exile had any effect.
const EXILE_FROM_PACE_MS: usize = 600;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Blow {
    Kill,
    PowerCut,
    Reboot,
    RebootAll,
    Partition,
    Exile,
    Weather,
    Join,
    FailingDisk,
    Clock,
    NewEpoch,
    Drain,
    Rot,
    Wipe,
    LostIndexes,
    Mend,
}

/// Each with how often it comes, in a seed that has it at all.
const BLOWS: [(Blow, usize); 15] = [
    (Blow::Kill, 10),
    (Blow::PowerCut, 10),
    (Blow::Reboot, 6),
    (Blow::RebootAll, 5),
    (Blow::Partition, 12),
    (Blow::Exile, 5),
    (Blow::Weather, 12),
    (Blow::Join, 8),
    (Blow::FailingDisk, 6),
    (Blow::Clock, 3),
    (Blow::NewEpoch, 3),
    (Blow::Drain, 7),
    (Blow::Rot, 8),
    (Blow::Wipe, 2),
    (Blow::LostIndexes, 2),
];

pub struct Nemesis<'a> {
    swarm: &'a Swarm,
    recorder: &'a Recorder,
    seed: u64,
    only: Option<BTreeSet<usize>>,
    first_size: usize,
    /// One node only, since receipts are promised to outlive a minority of wrong clocks.
    wrong_clock: usize,
    /// The one node whose disk may rot or be lost. Two could take every copy of a write.
    pub bad_disk: Option<usize>,
    drained: usize,
    faults: usize,
    /// While faults pile up, each is taken to last until the next, and to have every node down.
    latest: Option<Lasting<'a>>,
    pub steps: Vec<(usize, String)>,
}

impl<'a> Nemesis<'a> {
    pub fn new(
        swarm: &'a Swarm,
        recorder: &'a Recorder,
        seed: u64,
        only: Option<BTreeSet<usize>>,
    ) -> Self {
        let (dice, first_size) = (Dice::of(seed, "victims"), swarm.size());
        let wrong_clock = dice.within(0..first_size);
        let bad_disk = (first_size >= 3 && dice.chance(0.5)).then(|| dice.within(0..first_size));
        let (drained, faults, latest, steps) = Default::default();
        Self {
            swarm,
            recorder,
            seed,
            only,
            first_size,
            wrong_clock,
            bad_disk,
            drained,
            faults,
            latest,
            steps,
        }
    }

    /// The dice of that step, unless the schedule ends before it.
    fn dice_for(&self, step: usize, is_over: bool) -> Option<Dice> {
        let has_more = match &self.only {
            Some(only) => only.last() >= Some(&step),
            None => self.faults < MIN_FAULTS,
        };
        (has_more || !is_over).then(|| Dice::of(self.seed, &format!("step {step}")))
    }

    fn skips(&self, step: usize) -> bool {
        self.only.as_ref().is_some_and(|only| !only.contains(&step))
    }

    fn note(&mut self, step: usize, detail: &str) {
        self.steps.push((step, format!("{}: {detail}", self.recorder.now())));
    }

    /// Takes down as many nodes as G5 allows, again and again.
    pub async fn take_a_few_down(&mut self, is_over: impl Fn() -> bool) -> Result<()> {
        let swarm = self.swarm;
        for step in 0.. {
            let Some(dice) = self.dice_for(step, is_over()) else { break };
            let mut nodes = dice.shuffled((0..swarm.size()).collect());
            nodes.truncate(1 + dice.within(0..Limits::tolerated(swarm.size())));
            let (kind, span) =
                (dice.pick(&["kill", "cut the power of", "isolate"]), dice.millis(100..7000));
            sleep(dice.millis(1..1500)).await;
            if self.skips(step) {
                sleep(span).await;
                continue;
            }
            let lasting = self.recorder.fault(kind, format!("{kind} nodes {nodes:?}"), &nodes);
            self.note(step, &format!("{} for {span:?}", lasting.fault.detail));
            self.faults += 1;
            match kind {
                "kill" => nodes.iter().for_each(|node| swarm.kill(*node)),
                "isolate" => swarm.isolate(&nodes),
                _ => nodes.iter().for_each(|node| swarm.cut_power(*node)),
            }
            sleep(span).await;
            self.relent();
            swarm.settle().await?;
        }
        Ok(())
    }

    /// Breaks and mends things, often far past what the swarm can work through. The seed leaves
    /// some kinds of fault out and favours others, since one kind can hide what another would find.
    pub async fn rage(&mut self, pace_ms: usize, is_over: impl Fn() -> bool) {
        let taste = Dice::of(self.seed, "blows");
        let favour = |(blow, weight)| match blow {
            Blow::Kill => (blow, weight),
            Blow::Exile if pace_ms < EXILE_FROM_PACE_MS => (blow, 0),
            _ => (blow, weight * taste.pick(&[0, 1, 1, 3])),
        };
        let mut blows = BLOWS.map(favour).to_vec();
        let total: usize = blows.iter().map(|(_, weight)| weight).sum();
        blows.push((Blow::Mend, total / taste.pick(&[2, 3])));
        let gap_ms = pace_ms * taste.pick(&[2, 4, 8, 16]);
        for step in 0.. {
            let Some(dice) = self.dice_for(step, is_over()) else { break };
            sleep(dice.millis(1..gap_ms)).await;
            let blow = dice.weighted(&blows);
            let hold = if blow == Blow::Exile { dice.millis(EXILE_MS) } else { Duration::ZERO };
            if let Some(detail) = (!self.skips(step)).then(|| self.strike(blow, &dice)).flatten() {
                self.note(step, &detail);
                if blow != Blow::Mend {
                    let loses_data = matches!(blow, Blow::Rot | Blow::Wipe);
                    self.pile_up(&format!("{blow:?}"), detail, loses_data);
                }
            }
            if !hold.is_zero() {
                sleep(hold).await;
                self.swarm.heal();
            }
        }
    }

    fn pile_up(&mut self, kind: &str, detail: String, loses_data: bool) {
        let mut lasting = self.recorder.fault(kind, detail, &Vec::from_iter(0..self.swarm.size()));
        lasting.fault.loses_data = loses_data;
        self.faults += 1;
        self.latest = Some(lasting);
    }

    /// Returns what it did, unless that blow cannot be struck now.
    fn strike(&mut self, blow: Blow, dice: &Dice) -> Option<String> {
        let (swarm, node) = (self.swarm, dice.within(0..self.swarm.size()));
        Some(match blow {
            Blow::Kill => {
                swarm.kill(node);
                format!("kill node {node}")
            }
            Blow::PowerCut => {
                swarm.cut_power(node);
                format!("cut the power of node {node}")
            }
            Blow::Reboot => {
                swarm.cut_power(node);
                swarm.start(node);
                format!("cut the power of node {node}, and start it")
            }
            Blow::RebootAll => {
                (0..swarm.size()).for_each(|node| swarm.cut_power(node));
                swarm.start_all();
                "cut all power, and start every node".into()
            }
            Blow::Partition => self.partition(dice),
            Blow::Exile => {
                self.relent();
                let mut exiles = vec![node];
                exiles.extend((swarm.size()..swarm.addresses().len()).filter(|_| dice.chance(0.3)));
                swarm.isolate(&exiles);
                format!("mend everything, and cut off peers {exiles:?} for long")
            }
            Blow::Weather => {
                let weather = Weather {
                    loss: dice.pick(&[0.0, 0.01, 0.1]),
                    repeats: dice.pick(&[0.0, 0.02, 0.2]),
                    stalls: dice.pick(&[0.0, 0.005, 0.05]),
                    jitter_ms: dice.pick(&[0, 5, 40]),
                };
                swarm.set_weather(weather);
                format!("{weather:?}")
            }
            Blow::Join if swarm.size() < self.first_size + MAX_JOINS => {
                format!("add node {}", swarm.add_node())
            }
            Blow::FailingDisk => {
                let faults = DiskFaults {
                    failed_writes: dice.pick(&[0.0, 0.1, 1.0]),
                    garbled_reads: dice.pick(&[0.0, 0.3]),
                    is_nearly_full: dice.chance(0.3),
                };
                swarm.set_disk_faults(node, faults);
                format!("give node {node} {faults:?}")
            }
            Blow::Clock if self.first_size >= 3 => {
                let years = dice.pick(&[-1, 1, 0]);
                swarm.skew_clock(self.wrong_clock, years * YEAR_MS);
                format!("set the clock of node {} off by {years} years", self.wrong_clock)
            }
            Blow::NewEpoch => {
                let store = swarm.peer(node)?.store;
                let change = [("extent_size".into(), dice.pick(&["4KiB", "100KiB"]).into())];
                store.rpc().env.clone().spawn(async move { store.set(&change).await });
                format!("change a setting through node {node}")
            }
            Blow::Drain => self.drain(node)?,
            Blow::Rot => {
                swarm.disk(self.bad_disk?).rot_somewhere();
                format!("flip a bit on the disk of node {}", self.bad_disk?)
            }
            Blow::Wipe if swarm.peer(self.bad_disk?)?.store.ring().is_settled() => {
                swarm.wipe(self.bad_disk?, Some(swarm.id(self.bad_disk?)));
                format!("wipe node {}", self.bad_disk?)
            }
            Blow::LostIndexes => {
                swarm.lose_indexes(node);
                format!("kill node {node}, and delete its indexes")
            }
            Blow::Mend => self.mend(dice).into(),
            Blow::Join | Blow::Clock | Blow::Wipe => return None,
        })
    }

    /// Splits nodes and clients in two, cuts one direction only, or cuts links at random.
    fn partition(&self, dice: &Dice) -> String {
        let (network, shape) = (&self.swarm.network, dice.within(0..3));
        let (inside, outside): (Vec<_>, Vec<_>) =
            self.swarm.addresses().into_iter().partition(|_| dice.chance(0.35));
        network.heal();
        for from in inside.iter().chain(&outside) {
            for to in inside.iter().chain(&outside) {
                let is_cut = match shape {
                    0 => inside.contains(from) != inside.contains(to),
                    1 => inside.contains(from) && !inside.contains(to),
                    _ => dice.chance(0.15),
                };
                if is_cut {
                    network.cut(from, to);
                }
            }
        }
        let names = Vec::from_iter(inside.iter().map(|address| address.as_str())).join(" ");
        match shape {
            0 => format!("cut off [{names}]"),
            1 => format!("let nobody else hear [{names}]"),
            _ => "cut links at random".into(),
        }
    }

    /// Asks a node to leave, as long as more have joined than have been asked that.
    fn drain(&mut self, node: usize) -> Option<String> {
        let (store, is_sound) = (self.swarm.peer(node)?.store, self.bad_disk != Some(node));
        let staying = store.ring().members.iter().filter(|m| m.standing == Standing::Full).count();
        (is_sound && staying > self.first_size + self.drained).then(|| {
            self.drained += 1;
            let id = self.swarm.id(node);
            store.rpc().env.clone().spawn(async move { store.drain(id).await });
            format!("drain node {node}")
        })
    }

    fn mend(&self, dice: &Dice) -> &'static str {
        match dice.within(0..3) {
            0 => {
                self.swarm.heal();
                "heal the network"
            }
            1 => {
                self.swarm.start_all();
                "start every node"
            }
            _ => {
                self.relent();
                "mend everything"
            }
        }
    }

    /// Ends every fault but the wrong clock.
    fn relent(&self) {
        let swarm = self.swarm;
        swarm.heal();
        swarm.set_weather(Weather::default());
        (0..swarm.size()).for_each(|node| swarm.set_disk_faults(node, DiskFaults::default()));
        swarm.start_all();
    }

    pub async fn cut_all_power_and_relent(&mut self) -> Result<()> {
        self.pile_up("RebootAll", "cut all power, and mend everything".into(), false);
        (0..self.swarm.size()).for_each(|node| self.swarm.cut_power(node));
        self.relent();
        self.swarm.settle().await?;
        // Copies that were lost, and stalled messages, still take their time.
        sleep(Duration::from_secs(5)).await;
        self.latest = None;
        Ok(())
    }
}
