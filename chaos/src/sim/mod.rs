//! The seams' simulated side, and a swarm built on them.

mod disk;
mod index;
mod network;
mod peer;
mod rest;
mod swarm;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use self::{
    disk::DiskFaults,
    network::{Moment, Traffic, Weather},
    peer::Peer,
    swarm::{Setup, Swarm},
};

/// Seeds that a written scenario is run on. They vary ids, placement and timing.
const SCENARIO_SEEDS: u64 = 3;

/// Runs `scenario` on a fresh swarm of `nodes`, once for each of a few seeds.
///
/// # Panics
/// If the scenario fails, or takes an hour of simulated time. Set `DUNLIN_SEED` to the seed that is
/// printed, to run only that one.
pub fn simulate(nodes: usize, scenario: impl AsyncFn(&Swarm) -> anyhow::Result<()>) {
    simulate_with(&Setup::new(nodes), scenario);
}

/// Like [`simulate`], with zones or settings.
pub fn simulate_with(setup: &Setup, scenario: impl AsyncFn(&Swarm) -> anyhow::Result<()>) {
    let chosen = std::env::var("DUNLIN_SEED").ok().and_then(|seed| seed.parse().ok());
    for seed in chosen.map_or(0..SCENARIO_SEEDS, |seed| seed..seed + 1) {
        let run = || {
            in_simulated_time(seed, async {
                let swarm = Swarm::found(seed, setup.clone()).await?;
                scenario(&swarm).await
            })
        };
        match catch_unwind(AssertUnwindSafe(run)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => panic!("{error:?}\nreplay with DUNLIN_SEED={seed}"),
            Err(panic) => {
                eprintln!("replay with DUNLIN_SEED={seed}");
                resume_unwind(panic);
            }
        }
    }
}

/// Runs `world` on one thread, with a paused clock and seeded scheduling. A panic in any task
/// ends the run, and so does an hour of simulated time.
pub fn in_simulated_time<T>(seed: u64, world: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    #[cfg(tokio_unstable)]
    builder
        .rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()))
        .unhandled_panic(tokio::runtime::UnhandledPanic::ShutdownRuntime);
    #[cfg(not(tokio_unstable))]
    eprintln!("warning: built without `--cfg tokio_unstable`, so seed {seed} may not replay");

    let runtime = builder.build().expect("a runtime without I/O needs nothing that can fail");
    let bounded = async { tokio::time::timeout(std::time::Duration::from_secs(3600), world).await };
    runtime.block_on(bounded).expect("the simulation is stuck")
}
