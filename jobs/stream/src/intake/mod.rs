//! Getting events into a stream.
//!
//! A pusher parses and encodes them. The stream's **keeper**, on the first live home of its book,
//! looks each id up, so that the log has the old row beside the new, and commits many pushes at once.
//! Any node will act as keeper if it is asked.
//!
//! A pusher may be an edge **proxy**, which leaves out what its keeper's `sieve` says no query needs.

mod events;
mod keeper;
mod ledger;
mod protocol;
mod proxy;
mod pusher;
mod sieve;
mod sources;

pub use self::{
    events::Events,
    keeper::Keepers,
    ledger::Ledger,
    pusher::{Pushed, Pusher},
};
