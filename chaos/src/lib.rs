//! Breaking a swarm on purpose, and checking what it then says.
//!
//! The simulator runs the shipped actors of every node in one thread, on a seeded network, disk
//! and clock. Time jumps to the next timer, so a simulated minute takes a fraction of a second,
//! and one seed always gives one history. [`simulate`] runs a scenario on it. A program that embeds
//! Dunlin can put its own code through one, by way of [`Peer::library`]:
//!
//! ```
//! async fn record(peer: &dunlin::Peer, event: &str) -> dunlin::Result<()> {
//!     peer.files().append("/events", format!("{event}\n")).await.map(drop)
//! }
//!
//! dunlin_chaos::simulate(5, async |swarm| {
//!     record(&swarm.library, "paid").await?;
//!     let holder = swarm.holder_of("/events").await?;
//!     swarm.cut_power(holder);
//!     record(&swarm.library, "shipped").await?;
//!     swarm.start(holder);
//!     swarm.come_to_rest().await?;
//!     assert_eq!(swarm.via(holder).read("/events").await?, b"paid\nshipped\n");
//!     Ok(())
//! });
//! ```
//!
//! [`run_seed`] makes a story up instead, and [`run::run`] plays one out on real processes. Both
//! have the same clients work under faults, and leave a [`History`](history::History). [`check()`]
//! judges that against the guarantees, and a [`Report`] shows it.

mod check;
mod dice;
pub mod history;
mod report;
pub mod run;
mod seed;
mod sim;
#[cfg(feature = "query")]
pub mod sql;
mod workload;

pub use check::{Guarantee, Replica, Violation, check};
pub use report::Report;
pub use seed::{Options, Run, Shuffles, rare_paths, run_seed, shrink, sweep};
pub use sim::{
    DiskFaults, Moment, Peer, Setup, Swarm, Traffic, Weather, in_simulated_time, simulate,
    simulate_with,
};
pub use workload::Workload;
