//! Files: a head in a register, and the extents that it points to.
//!
//! Every change is an [`operation::Operation`], sent to the first live home of the path. That
//! node's batcher applies whatever has queued for the path in one round. Any other node may do
//! the same, so a client fails over by simply sending again: the head keeps a receipt for each
//! operation, and a second send gets the receipt instead of a second effect (G3).

mod batch;
mod batcher;
mod client;
pub(crate) mod deferral;
pub(crate) mod head;
mod label;
mod lease;
pub(crate) mod ledger;
mod listing;
pub(crate) mod manifest;
pub(crate) mod operation;
mod pages;
mod route;
mod rules;
mod snapshot;
mod stale;
mod upload;
pub(crate) mod watch;

pub use self::{
    client::{Files, Intent},
    deferral::{Appended, MAX_DEFERRED_BYTES},
    head::{Generation, Summary, Version},
    label::Fingerprint,
    lease::Pin,
    listing::{Listed, Listing},
    manifest::Piece,
    operation::{Attributes, Condition, Name, Payload, Touch, Written},
    route::Routed,
    snapshot::{Part, Placed, Snapshot},
    upload::{Cut, Upload},
};
