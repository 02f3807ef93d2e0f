//! Who is there, and what everyone knows.
//!
//! This is Dunlin's lowest layer. It gives the layers above four things:
//!
//! - **Calls.** A [`Call`] is a typed request with a deadline, sent by [`Rpc`] and answered by a
//!   [`Router`]. A failure says whether the request may have been carried out, since "nothing
//!   was changed" and "unknown" are different answers for a user.
//! - **Liveness.** [`Membership`] runs SWIM and writes its opinion into [`Peers`]. That opinion
//!   only steers requests: it moves no data and changes no quorum, so it is allowed to be wrong.
//! - **The catalog.** An ordered table of opaque entries on every node, merged by highest
//!   revision, spread by push and mended by digests. See [`Catalog`].
//! - **Seams.** The network, the disk, the index, the clock, randomness and threads are reached
//!   only through [`seam`] and [`Env`]. The simulator swaps them and runs everything else as
//!   shipped, so one seed replays one history.
//!
//! Nothing here knows what a file or a job is.

mod catalog;
pub mod codec;
mod contact;
mod env;
mod format;
mod hedge;
mod membership;
mod peers;
mod rare;
mod router;
mod rpc;
pub mod seam;
mod supervisor;
mod transport;
mod vigil;

pub use catalog::{Catalog, CatalogEntry, Observer, Revision};
pub use contact::{Address, Contact, NodeId};
pub use env::Env;
pub use format::{Disagreement, Format, Formats};
pub use hedge::{first_success, first_success_until};
pub use membership::Membership;
pub use peers::{Liveness, Peers};
pub use rare::Rare;
pub use router::{Refusal, Router};
pub use rpc::{Call, CallError, Rpc};
pub use supervisor::{ActorGone, Mailbox, Supervisor};
pub use transport::{MAX_BULK_BYTES, MAX_FRAME_BYTES, Secret, SecretTooShort, Transport};
pub use vigil::Vigil;
