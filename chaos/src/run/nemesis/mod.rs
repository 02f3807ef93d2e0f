//! The faults of a real run.
//!
//! *Outages* last seconds, and follow one another with little rest. *Upheavals* change a disk, a
//! clock or the membership, and go on beside them. Each of those ends with the outages held off
//! until the swarm is whole again, so that no two ever take copies of the same write.

mod outages;
mod partition;
mod upheavals;

use std::{cell::Cell, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{Plan, nodes::VETERAN, swarm::Swarm};
use crate::{dice::Dice, history::Recorder};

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

    /// The nodes that may be struck, in a random order.
    fn victims(&self, dice: &Dice, spares_the_veteran: bool) -> Vec<usize> {
        let mut nodes = self.swarm.nodes.in_use();
        nodes.retain(|node| {
            Some(*node) != self.taken.get() && !(spares_the_veteran && *node == VETERAN)
        });
        dice.shuffled(nodes)
    }
}
