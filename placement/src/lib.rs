//! Where bytes live.
//!
//! Three ideas carry this crate:
//!
//! 1. An **extent** is immutable and verifies itself, so any one copy is enough to read it.
//! 2. A **register** is a small value that a majority of its home nodes agree on, by CASPaxos,
//!    without a leader.
//! 3. A **file** is one register, its *head*, that points to extents.
//!
//! A write stores extents first and then changes the head, so it appears in one step or not at
//! all. A read fetches the head and then any copy of each extent.
//!
//! The **ring** says which nodes are a register's homes and which should hold an extent. It
//! changes by numbered epochs, each agreed on like a register. On each node, the **log** makes
//! register state and small extents durable, many to one fsync.
//!
//! **Upkeep** is what nodes do unasked: repair, scrub, collection, compaction and expiry.
//!
//! [`Store`] assembles all that into a node or a client, and [`Files`] is what callers use.
//! Nothing here knows about jobs or file formats.

mod audit;
#[cfg(test)]
mod decoder_tests;
mod error;
mod extent;
mod file;
mod grant;
mod log;
mod path;
pub mod rare;
mod register;
mod ring;
mod settings;
mod status;
mod storage;
mod store;
mod upkeep;

pub use audit::{Audit, Fault, Problem};
pub use error::{Error, Result};
pub use extent::{Affinity, Copies, Depth, ExtentId, Source};
pub use file::{
    Appended, Attributes, Condition, Cut, Files, Fingerprint, Generation, Intent, Listed, Listing,
    MAX_DEFERRED_BYTES, Name, Part, Payload, Piece, Pin, Placed, Routed, Snapshot, Summary, Touch,
    Upload, Version, Written,
};
pub use grant::Grant;
pub use path::{FilePath, MAX_PATH_BYTES};
pub use ring::{Epoch, Member, Ring, Standing};
pub use settings::{Planning, Settings};
pub use status::{NodeState, NodeStatus, Outlook, Status, Work};
pub use storage::Storage;
pub use store::{Entry, NodeConfig, Store};
pub use upkeep::Backlog;
