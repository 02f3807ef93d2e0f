//! The things that go wrong while clients work.

use dunlin_placement::Standing;

use crate::{DiskFaults, Swarm, sim::Weather};

const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;
const MAX_JOINS: usize = 4;

pub struct Nemesis<'a> {
    swarm: &'a Swarm,
    first_size: usize,
    /// One node only, since receipts are promised to outlive a minority of wrong clocks.
    wrong_clock: usize,
    /// The one node whose disk may rot or be lost. Two could take every copy of a write.
    pub bad_disk: Option<usize>,
    drained: usize,
    pub faults: usize,
}

impl<'a> Nemesis<'a> {
    pub fn new(swarm: &'a Swarm) -> Self {
        Self {
            swarm,
            first_size: swarm.size(),
            wrong_clock: swarm.dice.within(0..swarm.size()),
            bad_disk: (swarm.size() >= 3 && swarm.dice.chance(0.5))
                .then(|| swarm.dice.within(0..swarm.size())),
            drained: 0,
            faults: 0,
        }
    }

    /// Breaks or mends one thing. Faults pile up, often past what the swarm can work through.
    pub fn strike(&mut self) {
        let (swarm, dice) = (self.swarm, &self.swarm.dice);
        let node = dice.within(0..swarm.size());
        self.faults += 1;
        match dice.within(0..125) {
            0..10 => swarm.kill(node),
            10..20 => swarm.cut_power(node),
            20..26 => {
                swarm.cut_power(node);
                swarm.start(node);
            }
            26..31 => {
                (0..swarm.size()).for_each(|node| swarm.cut_power(node));
                swarm.start_all();
            }
            31..43 => self.partition(),
            43..55 => swarm.network.set_weather(Weather {
                loss: dice.pick(&[0.0, 0.01, 0.1]),
                repeats: dice.pick(&[0.0, 0.02, 0.2]),
                stalls: dice.pick(&[0.0, 0.005, 0.05]),
                jitter_ms: dice.pick(&[0, 5, 40]),
            }),
            55..63 if swarm.size() < self.first_size + MAX_JOINS => _ = swarm.add_node(),
            63..69 => swarm.disk(node).set_faults(DiskFaults {
                failed_writes: dice.pick(&[0.0, 0.1, 1.0]),
                garbled_reads: dice.pick(&[0.0, 0.3]),
                is_nearly_full: dice.chance(0.3),
            }),
            69..72 if self.first_size >= 3 => {
                swarm.skew_clock(self.wrong_clock, dice.pick(&[-YEAR_MS, YEAR_MS, 0]))
            }
            72..75 => self.change_a_setting(node),
            75..82 => self.drain(node),
            82..90 if let Some(node) = self.bad_disk => swarm.disk(node).rot_somewhere(),
            90..92 if let Some(node) = self.bad_disk.filter(|node| self.is_settled(*node)) => {
                swarm.wipe(node, Some(swarm.id(node)));
            }
            92..94 => swarm.lose_indexes(node),
            _ => {
                self.faults -= 1;
                match dice.within(0..3) {
                    0 => swarm.heal(),
                    1 => swarm.start_all(),
                    _ => self.relent(),
                }
            }
        }
    }

    /// Splits nodes and clients in two, cuts one direction only, or cuts links at random.
    fn partition(&self) {
        let (network, dice) = (&self.swarm.network, &self.swarm.dice);
        let sides: Vec<_> =
            self.swarm.addresses().into_iter().map(|peer| (peer, dice.chance(0.35))).collect();
        let shape = dice.within(0..3);
        network.heal();
        for (from, from_inside) in &sides {
            for (to, to_inside) in &sides {
                let is_cut = match shape {
                    0 => from_inside != to_inside,
                    1 => *from_inside && !to_inside,
                    _ => dice.chance(0.15),
                };
                if is_cut {
                    network.cut(from, to);
                }
            }
        }
    }

    fn is_settled(&self, node: usize) -> bool {
        self.swarm.peer(node).is_some_and(|peer| peer.store.ring().is_settled())
    }

    /// Asks a node to leave, as long as more have joined than have been asked that.
    fn drain(&mut self, node: usize) {
        let Some(peer) = self.swarm.peer(node) else { return };
        let staying =
            peer.store.ring().members.iter().filter(|m| m.standing == Standing::Full).count();
        if staying > self.first_size + self.drained && self.bad_disk != Some(node) {
            self.drained += 1;
            let (id, env) = (self.swarm.id(node), peer.store.rpc().env.clone());
            env.spawn(async move { peer.store.drain(id).await });
        }
    }

    /// Begins a new epoch under whatever is in flight.
    fn change_a_setting(&self, node: usize) {
        if let Some(peer) = self.swarm.peer(node) {
            let change = [("extent_size".into(), self.swarm.dice.pick(&["4KiB", "100KiB"]).into())];
            let env = peer.store.rpc().env.clone();
            env.spawn(async move { peer.store.set(&change).await });
        }
    }

    /// Ends every fault but the wrong clock.
    pub fn relent(&self) {
        self.swarm.heal();
        self.swarm.network.set_weather(Weather::default());
        (0..self.swarm.size())
            .for_each(|node| self.swarm.disk(node).set_faults(DiskFaults::default()));
        self.swarm.start_all();
    }
}
