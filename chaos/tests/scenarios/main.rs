//! Faults that broke other systems, and some of Dunlin's own, each as a short story.

#![allow(clippy::unwrap_used)]

mod availability;
mod bugs;
mod collection;
#[cfg(feature = "query")]
mod dataframes;
mod durability;
mod gossip;
mod jobs;
mod joins;
mod listing;
#[cfg(feature = "query")]
mod model;
#[cfg(feature = "query")]
mod overload;
mod removal;
mod repair;
mod rest;
#[cfg(feature = "query")]
mod revisions;
mod seeds;
#[cfg(feature = "query")]
mod sql;
#[cfg(feature = "query")]
mod streams;

use std::time::Duration;

use dunlin_chaos::Setup;

const SECOND: Duration = Duration::from_secs(1);

/// A swarm that repairs, scrubs and collects within seconds.
fn brisk(nodes: usize) -> Setup {
    let mut setup = Setup::new(nodes);
    let settings = &mut setup.settings;
    (settings.gc_after, settings.repair_after, settings.scrub_every) =
        (SECOND, 30 * SECOND, 20 * SECOND);
    settings.extent_bytes = 100_000;
    setup
}
