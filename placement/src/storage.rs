//! A node's folder, and the identity that lives in it.

use std::sync::Arc;

use dunlin_gossip::{
    NodeId, Rpc, Supervisor,
    seam::{Disk, Index},
};
use serde::{Deserialize, Serialize};

use crate::{
    Error, Member, Result, Ring,
    log::{Log, Position, Record, Space},
    rare,
    ring::View,
};

const IDENTITY_RECORD: &[u8] = b"identity";

/// It is kept in the log, beside the node's promises, and ends if any of those may be lost.
/// So a node can never come back under its old name with less than it knew.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: NodeId,
    pub boots: u32,
    /// Records that are lost before this place were an earlier identity's.
    pub born_at: Position,
    /// Whether the folder was another member's before, and whose if that is known.
    pub succeeds: Option<Option<NodeId>>,
}

/// A node's folder, opened and recovered.
pub struct Storage {
    pub(crate) disk: Arc<dyn Disk>,
    pub(crate) log: Log,
    pub(crate) catalog_index: Arc<dyn Index>,
    pub(crate) identity: Identity,
    pub(crate) ring: Option<Ring>,
    /// The member that an operator says this node takes the place of.
    pub(crate) replaces: Option<NodeId>,
}

impl Storage {
    pub async fn open(
        rpc: &Rpc,
        supervisor: &Supervisor,
        disk: Arc<dyn Disk>,
        [log_index, catalog_index]: [Arc<dyn Index>; 2],
        replaces: Option<NodeId>,
    ) -> Result<Self> {
        let log = Log::open(rpc.env.clone(), supervisor, disk.clone(), log_index).await?;
        let mut ring = View::stored(&log).await?;
        let kept = log.find(Space::Node, IDENTITY_RECORD).await?;
        let kept = kept.map(|row| row.note::<Identity>()).transpose()?;
        let born_at = Position { offset: log.end().offset + 1, ..log.end() };
        let new = |succeeds| Identity { id: NodeId(rpc.env.random()), boots: 1, born_at, succeeds };

        let identity = match kept {
            None => new((ring.is_some() || log.last_loss().is_some()).then_some(None)),
            Some(kept) if log.last_loss() >= Some(kept.born_at) => match &mut ring {
                // Nobody else remembers anything, so it goes on with what is left.
                Some(ring) if ring.everyone().all(|member| member.id() == kept.id) => {
                    *ring = Ring { epoch: ring.epoch.next(), awaits_fsck: true, ..ring.clone() };
                    Identity { boots: kept.boots + 1, born_at, ..kept }
                }
                _ => {
                    rare::IDENTITY_ENDED.note();
                    new(Some(Some(kept.id)))
                }
            },
            Some(kept) if replaces == Some(kept.id) => new(Some(replaces)),
            Some(kept) => Identity { boots: kept.boots + 1, ..kept },
        };
        let is_the_same = kept.is_some_and(|kept| kept.born_at == identity.born_at);
        match log.put([Record::new(Space::Node, IDENTITY_RECORD).note(&identity)]).await {
            // With a full disk it must still start, so that files can be read and removed.
            Err(error) if !is_the_same => return Err(error.into()),
            _ => rpc.router.identify(identity.id),
        }
        Ok(Self { disk, log, catalog_index, identity, ring, replaces })
    }

    pub fn belongs_nowhere() -> Error {
        Error::Invalid(
            "the folder holds no node\n  if its disk is not mounted, mount it; a new node needs \
             --join, or --init to found a swarm"
                .into(),
        )
    }

    /// This node as its swarm last knew it, under this identity or the one before.
    pub fn member(&self) -> Option<&Member> {
        let find = |id| self.ring.as_ref()?.everyone().find(|member| member.id() == id);
        find(self.identity.id).or_else(|| find(self.identity.succeeds??))
    }
}
