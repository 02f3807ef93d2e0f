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
//!     let events = swarm.via(holder).library.files().read("/events").await?;
//!     assert_eq!(events, "paid\nshipped\n");
//!     Ok(())
//! });
//! ```
//!
//! The interface is what this page lists. The hidden rest serves the `dunlin-chaos` command and
//! Dunlin's own tests, and may change in any release. There, `seed` makes a story up for the
//! simulator, and `run` plays one out on real processes. Both have the clients of `workload` work
//! under faults, and leave a `history`. `check` judges that against the guarantees, and `report`
//! shows it.

mod check;
mod dice;
#[doc(hidden)]
pub mod history;
mod report;
#[doc(hidden)]
pub mod run;
mod seed;
mod sim;
#[cfg(feature = "query")]
#[doc(hidden)]
pub mod sql;
mod workload;

pub use self::{
    check::{Guarantee, Violation},
    sim::{DiskFaults, Peer, Setup, Swarm, Weather, simulate, simulate_with},
};
#[doc(hidden)]
pub use self::{
    check::{Replica, check},
    report::Report,
    seed::{Options, Run, Shuffles, rare_paths, run_seed, shrink, sweep},
    sim::{Moment, Traffic, in_simulated_time},
    workload::Workload,
};
