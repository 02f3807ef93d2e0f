//! Breaking a swarm on purpose, and checking what it then says.
//!
//! The simulator runs the shipped actors of every node in one thread, on a seeded network, disk
//! and clock. Time jumps to the next timer, so a simulated minute takes a fraction of a second,
//! and one seed always gives one history.
//!
//! There are two ways in. [`simulate`] runs a scenario that someone wrote, on a calm network.
//! [`run_seed`] makes one up: clients work while nodes crash, lose power, join and are cut off,
//! and then the history of what they were told is checked against the guarantees.

mod check;
mod faults;
mod history;
mod jobs;
mod seed;
mod sim;
#[cfg(feature = "query")]
pub mod sql;
mod workload;

pub use check::{Guarantee, Violation};
pub use jobs::Shuffles;
pub use seed::{Options, Run, run_seed, sweep};
pub use sim::{DiskFaults, Moment, Peer, Setup, Swarm, simulate, simulate_with};
