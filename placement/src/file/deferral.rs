//! Appending without a majority (G6).
//!
//! The append waits in the spools of the nodes that answer, and each of them delivers it when it
//! can. The head keeps a receipt for it, so it joins the file once, even if the first attempt,
//! whose outcome was unknown, has landed too.

use std::time::Duration;

use bytes::Bytes;
use dunlin_gossip::{Call, NodeId, codec, seam::Lane};
use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{
    Attributes, Condition, Files, Name, Written,
    ledger::ReceiptId,
    operation::{Deferral, Parcel, Refused},
};
use crate::{Error, FilePath, MAX_PATH_BYTES, Result, path::UNDELIVERED_FOLDER, rare};

/// It waits in one record of the node log.
pub const MAX_DEFERRED_BYTES: usize = 16 << 20;
const STASH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Appended {
    Landed(Written),
    Deferred { copies: u8 },
}

/// Its bytes follow as bulk. It is answered once they are fsynced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stash {
    pub path: FilePath,
    id: ReceiptId,
    deferral: Deferral,
    name: Option<Name>,
    attributes: Attributes,
}

impl Call for Stash {
    const METHOD: &'static str = "spool.stash";
    type Reply = Result<()>;

    fn lane(&self) -> Lane {
        Lane::Bulk
    }
}

impl Stash {
    /// Sorts in the order of sending, as far as one client's clock can tell.
    pub fn key(&self) -> Vec<u8> {
        [&self.deferral.time.0.to_be_bytes()[..], &self.id.0].concat()
    }

    pub fn with_bytes(&self, bytes: &[u8]) -> Bytes {
        [&codec::encode(self), bytes].concat().into()
    }
}

impl Files {
    /// Appends now if a majority can be reached, and otherwise later.
    pub async fn append_or_defer(
        &self,
        path: &FilePath,
        bytes: Bytes,
        name: Option<Name>,
        attributes: Attributes,
    ) -> Result<Appended> {
        let (id, impatient) = (ReceiptId(self.rpc.env.random()), self.impatient());
        let attempt = async |parcel| {
            let payload = impatient.payload(path, &bytes, attributes).await?;
            impatient.append_parcel(path, payload, name, parcel).await
        };
        let setback = match attempt(Some(Parcel { id, deferral: None })).await {
            // Without a receipt, only an attempt that surely failed may be deferred.
            Ok(Err(Refused::TooManyNames)) => match attempt(None).await {
                Err(setback @ Error::Unavailable(_)) => setback,
                outcome => return Ok(Appended::Landed(outcome??)),
            },
            Err(setback @ (Error::Unavailable(_) | Error::Unknown(_))) => setback,
            outcome => return Ok(Appended::Landed(outcome??)),
        };

        let Ok(recalled) = self.recall(path).await else { return Err(setback) };
        let Ok((newest, known)) = recalled.newest() else { return Err(setback) };
        let deferral = Deferral {
            time: self.rpc.env.now(),
            seen: newest.max(self.view.ring().epoch.first_revision()),
            meant_for: known.map(|file| file.generation),
        };
        let stash = Stash { path: path.clone(), id, deferral, name, attributes };
        let wanted = known.map_or(attributes.copies, |file| file.copies).count();
        match self.stash(&stash, bytes, wanted, &recalled.in_reach).await {
            (0, false) => Err(setback),
            (0, true) => Err(Error::Unknown(setback.to_string())),
            (copies, _) => Ok(Appended::Deferred { copies: copies as u8 }),
        }
    }

    /// Returns how many nodes have it, and whether others may.
    async fn stash(
        &self,
        stash: &Stash,
        bytes: Bytes,
        wanted: usize,
        in_reach: &[NodeId],
    ) -> (usize, bool) {
        // Doubts are no guide here: a node that lacks a majority is doubted, and yet has a spool.
        let ranking = self.view.ring().rank_for(&stash.path.name());
        let (mut likely, mut unlikely): (Vec<_>, Vec<_>) =
            ranking.into_iter().partition(|node| in_reach.contains(&node.id));
        let (deadline, mut copies, mut is_in_doubt) = (self.deadline(), 0, false);
        while copies < wanted && Instant::now() < deadline {
            let untried =
                if likely.is_empty() && copies == 0 { &mut unlikely } else { &mut likely };
            if untried.is_empty() {
                break;
            }
            let nodes: Vec<_> = untried.drain(..untried.len().min(wanted - copies)).collect();
            let send = |node| self.rpc.transfer(node, stash, bytes.clone(), STASH_TIMEOUT);
            for reply in join_all(nodes.iter().map(send)).await {
                match reply {
                    Ok((Ok(()), _)) => copies += 1,
                    Ok((Err(_), _)) => is_in_doubt = true,
                    Err(error) => is_in_doubt |= error.may_have_run(),
                }
            }
        }
        (copies, is_in_doubt)
    }

    /// Once this has succeeded, the spool's copy is no longer needed.
    pub(crate) async fn deliver(&self, stash: &Stash, bytes: &[u8]) -> Result<()> {
        let Stash { path, id, deferral, name, attributes } = stash;
        let (payload, parcel) = (
            self.payload(path, bytes, *attributes).await?,
            Parcel { id: *id, deferral: Some(*deferral) },
        );
        let refused = match self.append_parcel(path, payload, *name, Some(parcel)).await? {
            Ok(_) => return Ok(()),
            Err(passing @ (Refused::Fenced | Refused::FewerCopies | Refused::TooOld)) => {
                return Err(passing.into());
            }
            Err(refused) => refused,
        };
        rare::DEFERRED_SET_ASIDE.note();
        let mut aside = format!("{UNDELIVERED_FOLDER}{}{path}", hex::encode(stash.key()));
        aside.truncate(aside.floor_char_boundary(MAX_PATH_BYTES));
        tracing::warn!(%path, cause = %Error::from(refused), aside, "a deferred append cannot join its file");
        let aside = aside.parse()?;
        let payload = self.payload(&aside, bytes, Attributes::default()).await?;
        match self.put(&aside, payload, Condition::IfAbsent).await {
            Ok(_) | Err(Error::Exists) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
