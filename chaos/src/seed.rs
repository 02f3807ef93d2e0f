//! One seed's story: work under faults, a power cut on every node, and then the reckoning.

use std::{
    cell::Cell,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use anyhow::Context;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    Guarantee, Setup, Swarm, Violation, check,
    faults::Nemesis,
    history::{Content, Request},
    jobs,
    sim::{Dice, in_simulated_time},
    workload::{LOG, Workload},
};

const CLIENTS: usize = 3;
/// Callers that use a node's own handle, and so die with it.
const EMBEDDED_CALLERS: usize = 3;
const CALLS: usize = 250;

#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Options {
    /// How many nodes the swarm starts with. By default the seed decides.
    pub nodes: Option<usize>,
    /// Whether clients run jobs, and not operations on files.
    pub runs_jobs: bool,
    /// See [`Setup::disks_ignore_syncs`].
    pub disks_ignore_syncs: bool,
}

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Run {
    pub seed: u64,
    /// A hash of every message and its time. One seed always gives the same.
    pub trace: [u8; 32],
    /// Writes that were acknowledged.
    pub writes: usize,
    pub faults: usize,
    pub violation: Option<Violation>,
}

/// Runs `seeds` on every core, and returns them in order.
pub fn sweep(seeds: Range<u64>, options: Options) -> Vec<Run> {
    let (seeds, runs) = (Mutex::new(seeds), Mutex::new(Vec::new()));
    let next = || seeds.lock().next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let run = run_seed(seed, options);
                    runs.lock().push(run);
                }
            });
        }
    });
    let mut runs = runs.into_inner();
    runs.sort_by_key(|run| run.seed);
    runs
}

pub fn run_seed(seed: u64, options: Options) -> Run {
    let dice = Dice::new(!seed);
    let mut setup = Setup::new(options.nodes.unwrap_or(dice.pick(&[1, 2, 3, 3, 4, 5, 5, 5, 5, 7])));
    setup.zones = dice.within(1..4);
    setup.settings.extent_bytes = dice.pick(&[4 << 10, 100 << 10]);
    let seconds = |choices: &[u64]| Duration::from_secs(dice.pick(choices));
    setup.settings.gc_after = seconds(&[1, 1, 20]);
    setup.settings.repair_after = seconds(&[1, 10]);
    setup.settings.evict_after = seconds(&[5, 3000]);
    setup.settings.scrub_every = seconds(&[20]);
    setup.disks_ignore_syncs = options.disks_ignore_syncs;

    let mut run = Run { seed, ..Run::default() };
    let story = AssertUnwindSafe(|| match options.runs_jobs {
        true => in_simulated_time(seed, jobs::story(setup, &mut run)),
        false => in_simulated_time(seed, story(setup, &mut run)),
    });
    let stall = match catch_unwind(story) {
        Ok(outcome) => outcome.err().map(|error| format!("{error:#}")),
        Err(_) => Some("a task panicked, or the simulation is stuck".into()),
    };
    run.violation =
        run.violation.or(stall.map(|detail| Violation::new(Guarantee::Progress, detail)));
    run
}

async fn story(setup: Setup, run: &mut Run) -> anyhow::Result<()> {
    let swarm = Swarm::found(run.seed, setup).await?;
    let mut nemesis = Nemesis::new(&swarm);
    let workload = Workload::new(&swarm, nemesis.bad_disk);
    let outcome = async {
        work_under_faults(&swarm, &workload, &mut nemesis).await?;
        anyhow::ensure!(workload.violations.borrow().is_empty(), "a guarantee is broken already");
        reckon(&swarm, &workload, &nemesis).await
    };
    let outcome = outcome.await;

    let seen_at_once = workload.violations.take();
    let events = workload.into_events(outcome.as_deref().ok());
    run.trace = swarm.network.trace().into();
    run.faults = nemesis.faults;
    run.writes = events
        .iter()
        .filter(|event| matches!(event.answer, crate::history::Answer::Written { .. }))
        .count();
    // The gravest, so that leftover garbage cannot hide a lost write.
    let violations = seen_at_once.into_iter().chain(check::check(&events).err());
    run.violation = violations.min_by_key(|violation| violation.guarantee);
    outcome.map(drop)
}

async fn work_under_faults(
    swarm: &Swarm,
    workload: &Workload<'_>,
    nemesis: &mut Nemesis<'_>,
) -> anyhow::Result<()> {
    let dice = &swarm.dice;
    let mut callers = vec![None; EMBEDDED_CALLERS];
    for _ in 0..CLIENTS {
        callers.push(Some(swarm.new_client().await?));
    }
    let (calls_left, pause_ms) = (Cell::new(CALLS), dice.pick(&[2, 40, 300, 1500, 4000]));
    let calling = callers.iter().map(async |client| {
        while calls_left.get() > 0 {
            sleep(dice.millis(1..pause_ms)).await;
            if let Some(peer) = client.clone().or_else(|| swarm.peer(dice.within(0..swarm.size())))
            {
                calls_left.set(calls_left.get().saturating_sub(1));
                workload.step(&peer).await;
            }
        }
    });
    let gap_ms = (20 + pause_ms.min(600)) * dice.pick(&[2, 4, 8]);
    let striking = async {
        loop {
            sleep(dice.millis(1..gap_ms)).await;
            nemesis.strike();
        }
    };
    tokio::select! {
        _ = join_all(calling) => Ok(()),
        never = striking => never,
    }
}

/// After a last power cut, the swarm must mend itself. Then everything must read, list and take a
/// write, through any node.
/// Returns the log's contents.
async fn reckon(
    swarm: &Swarm,
    workload: &Workload<'_>,
    nemesis: &Nemesis<'_>,
) -> anyhow::Result<Vec<u8>> {
    (0..swarm.size()).for_each(|node| swarm.cut_power(node));
    nemesis.relent();
    swarm.settle().await?;
    // Long enough for every stalled message to land.
    sleep(Duration::from_secs(10)).await;
    if let Err(unrest) = swarm.come_to_rest().await {
        workload.violate(unrest.guarantee, unrest.detail);
    }

    let members = swarm.members();
    for (number, path) in workload.paths().iter().enumerate() {
        let node = members[number % members.len()];
        workload
            .read(&swarm.via(node), path)
            .await
            .with_context(|| format!("node {node} cannot read {path}"))?;
    }
    for node in members {
        let bytes = swarm.noise(20);
        let append = Request::Append(Content::of(&bytes), None);
        workload
            .write(&swarm.via(node), &LOG.parse()?, append, &bytes)
            .await
            .context("cannot append")?;
    }
    let client = swarm.new_client().await?;
    workload.list(&client).await.context("cannot list")?;
    let log = client.read(LOG).await.context("cannot read the log")?;
    workload.check_availability(&log);
    Ok(log)
}
