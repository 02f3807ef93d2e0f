use std::fmt::Write;

use dunlin_gossip::{ActorGone, Address, Contact, NodeId};
use serde::{Deserialize, Serialize};

use crate::Version;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed. The caller adds which operation, and on which path.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("no such file")]
    NotFound,
    #[error("it already exists")]
    Exists,
    #[error("{}, not at version {wanted}", .found.map_or("it is absent".into(), |v| format!("it is at version {v}")))]
    WrongVersion { wanted: Version, found: Option<Version> },
    #[error("it is sealed")]
    Sealed,
    #[error(
        "it already remembers {0} append ids, which is the limit; lower `id_retention`, or append without an id"
    )]
    TooManyIds(u32),
    /// Too few nodes answered, and nothing was changed.
    #[error("{0}")]
    Unavailable(String),
    /// The write may have landed, or may yet land.
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Damaged(String),
    #[error("{0}")]
    Invalid(String),
    /// By the limits of an access key.
    #[error("{0}")]
    Denied(String),
    #[error("the upload has been completed or given up, or has expired")]
    Closed,
    #[error("the node at {0} holds a different swarm secret")]
    WrongSecret(Address),
    /// This node is no member any more, and may not become one again.
    #[error("{0}")]
    Removed(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub(crate) fn removed(id: NodeId) -> Self {
        Self::Removed(format!(
            "node {id} has been removed from its swarm\n  \
             to have its folder join again as a new member, pass --replace {id}"
        ))
    }

    /// Puts `context` before the cause, and keeps what may be concluded.
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        match self {
            Self::Unavailable(cause) => Self::Unavailable(format!("{context}: {cause}")),
            Self::Damaged(cause) => Self::Damaged(format!("{context}: {cause}")),
            Self::Denied(cause) => Self::Denied(format!("{context}: {cause}")),
            other => other,
        }
    }

    /// `headline`, and then a line for each node that did not help.
    pub(crate) fn too_few(mut headline: String, missing: &[(Contact, String)]) -> Self {
        let mut missing = missing.to_vec();
        missing.sort();
        missing.dedup_by_key(|(node, _)| node.id);
        for (node, cause) in missing {
            write!(headline, "\n  missing: {node}: {cause}").ok();
        }
        Self::Unavailable(headline)
    }
}

impl From<ActorGone> for Error {
    fn from(gone: ActorGone) -> Self {
        Self::Unavailable(gone.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<ractor::SpawnErr> for Error {
    fn from(error: ractor::SpawnErr) -> Self {
        Self::Failed(error.to_string())
    }
}
