//! Simulated runs that a seed makes up, and sweeps of them.

mod jobs;
mod nemesis;
mod shrink;
mod shuffles;
mod story;

use std::{
    collections::BTreeSet,
    ops::ControlFlow,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

use dunlin_gossip::Rare;
use parking_lot::Mutex;

use self::story::Story;
pub use self::{shrink::shrink, shuffles::Shuffles};
use crate::{
    Violation, check,
    history::{Heading, History, Recorder},
    sim::in_simulated_time,
};

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Options {
    /// How many nodes the swarm starts with. By default the seed decides.
    pub nodes: Option<usize>,
    /// Whether every seed runs jobs, and not one in four.
    pub runs_jobs: bool,
    /// How many calls the clients make under the faults, if not the usual number.
    pub calls: Option<usize>,
    /// Skips the other steps of the seed's schedule of faults.
    pub only: Option<BTreeSet<usize>>,
    /// See [`crate::Setup::disks_ignore_syncs`].
    pub disks_ignore_syncs: bool,
}

impl Options {
    pub fn command(&self, seed: u64) -> String {
        let listed =
            |steps: &BTreeSet<usize>| Vec::from_iter(steps.iter().map(usize::to_string)).join(",");
        let flags = [
            self.nodes.map(|nodes| format!(" --nodes {nodes}")),
            self.runs_jobs.then(|| " --jobs".into()),
            self.calls.map(|calls| format!(" --calls {calls}")),
            self.only.as_ref().map(|steps| format!(" --only={}", listed(steps))),
        ];
        format!("dunlin-chaos sim --seed {seed}") + &String::from_iter(flags.into_iter().flatten())
    }
}

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Run {
    pub seed: u64,
    /// A hash of every message and its time. One seed always gives the same.
    pub trace: [u8; 32],
    pub history: History,
    /// The steps of its schedule that were carried out, faults and mends, each with what it did.
    pub steps: Vec<(usize, String)>,
    pub reached: BTreeSet<Rare>,
    /// The gravest, so that leftover garbage cannot hide a lost write.
    pub violation: Option<Violation>,
}

/// Every path in the shipped code that is marked as rare.
pub fn rare_paths() -> impl Iterator<Item = Rare> {
    dunlin_placement::rare::ALL.iter().chain(dunlin_dag::rare::ALL).copied()
}

/// Runs `seeds` on every core, and shows each run to `each`, in order, until that breaks off.
pub fn sweep(
    seeds: Range<u64>,
    options: &Options,
    each: impl FnMut(Run) -> ControlFlow<()> + Send,
) {
    // The seed that is to be shown next, and those after it that have ended early.
    let showing = Mutex::new((Some(seeds.start), Vec::<Run>::new(), each));
    let seeds = Mutex::new(seeds);
    let next = || seeds.lock().next().filter(|_| showing.lock().0.is_some());
    let work = || {
        while let Some(seed) = next() {
            let run = run_seed(seed, options);
            let (due, early, each) = &mut *showing.lock();
            early.push(run);
            while let Some(position) = early.iter().position(|run| Some(run.seed) == *due) {
                let goes_on = each(early.swap_remove(position)).is_continue();
                *due = due.filter(|_| goes_on).map(|seed| seed + 1);
            }
        }
    };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
}

pub fn run_seed(seed: u64, options: &Options) -> Run {
    let story = Story::new(seed, options);
    let heading =
        Heading { command: options.command(seed), nodes: story.nodes(), ..Heading::default() };
    let (recorder, mut run) = (Recorder::new(heading), Run { seed, ..Run::default() });
    Rare::take_noted();
    let telling = AssertUnwindSafe(|| in_simulated_time(seed, story.tell(&recorder, &mut run)));
    let mishap = match catch_unwind(telling) {
        Ok(outcome) => outcome.err().map(|error| format!("{error:#}")),
        Err(_) => Some("a task panicked, or the simulation is stuck".into()),
    };
    recorder.history().mishaps.extend(mishap);
    let history = recorder.finish();
    Run {
        violation: check(&history).into_iter().next(),
        reached: Rare::take_noted(),
        history,
        ..run
    }
}
