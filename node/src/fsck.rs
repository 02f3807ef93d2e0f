//! Checking the swarm's files.

use std::time::Duration;

use dunlin_placement::{self as placement, Audit, Depth, Error as Cause};
use serde::Serialize;

use crate::{Peer, Result, builder::node_id, error::Doing};

/// How long a repair that makes no progress is waited for.
const REPAIR_PATIENCE: Duration = Duration::from_secs(20);

/// How a check differs from a quick one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct FsckOptions {
    is_deep: bool,
    repairs: bool,
    without: Option<String>,
}

impl FsckOptions {
    /// Has every copy read and verified, and not merely looked up.
    pub fn deep(self) -> Self {
        Self { is_deep: true, ..self }
    }

    /// Has copies restored now, without waiting for `repair_after`, and reports what is left.
    pub fn repair(self) -> Self {
        Self { repairs: true, ..self }
    }

    /// Reports how things would be if the node with this id were gone.
    pub fn without(self, node: impl Into<String>) -> Self {
        Self { without: Some(node.into()), ..self }
    }
}

/// What a check found. It serializes as `dunlin fsck --json` prints it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Fsck {
    /// Files that were checked.
    pub files: u64,
    /// Their extents, including those that hold manifests.
    pub extents: u64,
    /// Extents with [`Fault::UnderReplicated`].
    pub under_replicated: u64,
    /// Extents with [`Fault::Corrupt`].
    pub corrupt: u64,
    /// Extents with [`Fault::Lost`].
    pub lost: u64,
    /// The first 10,000 stretches that are concerned.
    pub problems: Vec<Problem>,
}

/// A stretch of a file that is not as it should be.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// The file.
    pub path: String,
    /// Where the stretch begins.
    pub offset: u64,
    /// Zero if it concerns only the file's receipts of appends.
    pub length: u64,
    /// What is wrong.
    pub fault: Fault,
}

/// See [`Problem::fault`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Fault {
    /// It has too few copies on nodes that answer, or all in one zone.
    UnderReplicated,
    /// One copy is bad, and another is good.
    Corrupt,
    /// No node that answers has a good copy.
    Lost,
}

impl Peer {
    /// Looks for every extent of every file.
    pub async fn fsck(&self, options: FsckOptions) -> Result<Fsck> {
        self.check_running()?;
        let audit = self.audit(options).await.doing("check the files")?;
        let problem = |placement::Problem { path, range, fault }| Problem {
            path: path.to_string(),
            offset: range.start,
            length: range.end - range.start,
            fault: match fault {
                placement::Fault::UnderReplicated => Fault::UnderReplicated,
                placement::Fault::Corrupt => Fault::Corrupt,
                placement::Fault::Lost => Fault::Lost,
            },
        };
        let Audit { files, extents, under_replicated, corrupt, lost, problems, .. } = audit;
        Ok(Fsck {
            files,
            extents,
            under_replicated,
            corrupt,
            lost,
            problems: problems.into_iter().map(problem).collect(),
        })
    }

    async fn audit(&self, options: FsckOptions) -> Result<Audit, Cause> {
        let (store, depth) =
            (&self.store, if options.is_deep { Depth::Verified } else { Depth::Listed });
        store.status().await?;
        if let Some(node) = options.without {
            return store.audit(depth, Some(node_id(&node)?)).await;
        }
        let mut audit = store.audit(depth, None).await?;
        let (mut fewest, mut since) = (u64::MAX, tokio::time::Instant::now());
        while options.repairs
            && audit.under_replicated + audit.corrupt > 0
            && since.elapsed() < REPAIR_PATIENCE
        {
            store.urge_repair().await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            // A copy that was found to be bad is remembered, so this need not be deep.
            audit = store.audit(Depth::Listed, None).await?;
            if audit.under_replicated + audit.corrupt < fewest {
                (fewest, since) =
                    (audit.under_replicated + audit.corrupt, tokio::time::Instant::now());
            }
        }
        store.name_lost_heads(&mut audit).await.map(|()| audit)
    }
}
