//! Faults that broke other systems, and some of Dunlin's own, each as a short story.

#![allow(clippy::unwrap_used)]

mod durability;
mod gossip;
mod jobs;
mod joins;
mod listing;
mod seeds;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
