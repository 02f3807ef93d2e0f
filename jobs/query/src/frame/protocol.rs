//! What transactions ask of a dataframe's keeper. Any node answers, so they fail over by asking again.

use std::sync::Arc;

use bytes::Bytes;
use dunlin_gossip::{Call, seam::Lane};
use dunlin_placement::{Epoch, FilePath, Routed, Store};
use serde::{Deserialize, Serialize};

use super::{
    Key, Position,
    keeper::Keepers,
    recent::{Proposal, Refusal},
};
use crate::catalog::{ObjectId, Table};

/// A dataframe as its caller knows it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Subject {
    pub path: FilePath,
    pub id: ObjectId,
    pub columns: usize,
}

impl Subject {
    pub fn of(table: &Table) -> Self {
        Self { path: table.file.path.clone(), id: table.id, columns: table.schema.fields().len() }
    }
}

/// Where in the log a lookup reads.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Moment {
    /// After every commit that was acknowledged before the call.
    Now,
    /// Wherever the keeper has got to, which spares a round. The caller must have its reads validated.
    Lately,
    At(Position),
}

/// Names a right of way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClaimId(pub u64);

#[derive(Serialize, Deserialize)]
pub struct Lookup(pub Epoch, pub Subject, pub Moment, pub Vec<Key>);

/// The rows of the first keys: all, unless they are too large for one reply.
pub type Found = (Position, Vec<Option<Bytes>>);

#[derive(Serialize, Deserialize)]
pub struct Propose(pub Epoch, pub Subject, pub Option<ClaimId>, pub Arc<Proposal>);

/// Holds back other commits until the caller's, or for a moment. It only keeps a transaction that
/// reads much from losing for ever to small ones, and nothing's safety depends on it.
#[derive(Serialize, Deserialize)]
pub struct Claim(pub Epoch, pub Subject, pub ClaimId);

macro_rules! delegated {
    ($($call:ty: $method:literal -> $reply:ty;)*) => {$(
        impl Call for $call {
            const METHOD: &'static str = $method;
            type Reply = Routed<$reply>;

            fn lane(&self) -> Lane {
                Lane::Delegated
            }
        }
    )*};
}

delegated! {
    Lookup: "frame.lookup" -> Result<Found, Refusal>;
    Propose: "frame.propose" -> Result<Position, Refusal>;
    Claim: "frame.claim" -> ();
}

pub fn serve(store: &Store, keepers: &Arc<Keepers>) {
    let router = &store.rpc().router;
    router.on(keepers, async |all: Arc<Keepers>, Lookup(epoch, subject, moment, keys)| {
        all.files().routed(epoch, all.of(&subject.path).look_up(&subject, moment, &keys).await)
    });
    router.on(keepers, async |all: Arc<Keepers>, Propose(epoch, subject, claim, proposal)| {
        all.files().routed(epoch, all.of(&subject.path).propose(subject, claim, proposal).await)
    });
    router.on(keepers, async |all: Arc<Keepers>, Claim(epoch, subject, claim)| {
        all.of(&subject.path).claim(claim).await;
        all.files().routed(epoch, Ok(()))
    });
}
