//! A script, from its text to its answer.

mod change;
mod compile;
mod define;
mod explain;
mod prepare;
mod push;
mod run;
mod tables;
mod title;

use std::{path::PathBuf, sync::Arc};

use arrow::array::ArrayRef;
use bytes::Bytes;
use dunlin_dag::{Failure, Job, threads};
use dunlin_placement::{Error as Cause, FilePath, Grant};
use serde::{Deserialize, Serialize};

use self::explain::Explanation;
pub use self::{
    prepare::{Prepared, prepare},
    tables::{Rowset, Tables},
};
use crate::{
    Error,
    catalog::Catalog,
    extract::{Part, Scan},
    source::Origin,
};

#[derive(Debug, Clone, Default)]
pub struct Request {
    pub text: String,
    /// Each value is an array of one. Those of `?` and `$1` are named by their numbers.
    pub params: Vec<(String, ArrayRef)>,
    pub grant: Grant,
    /// In a shell, the scripts before it, whose names it may use.
    pub earlier: Option<Vec<String>>,
}

/// What a script's submitter knows beside what its last job will tell.
#[derive(Default)]
pub struct Inputs {
    origin: Option<Arc<Origin>>,
    /// Of the statements that have been carried out.
    settled: Tables,
}

/// A script whose statements have been carried out, but for what its last job computes.
pub struct Started {
    /// `None` if nothing is left to compute.
    pub job: Option<Job>,
    pub inputs: Inputs,
}

impl Inputs {
    /// Says more of `failure` than a vertex could, where it can.
    pub async fn explain(&self, failure: Failure) -> Failure {
        match (failure, &self.origin) {
            (Failure::Swarm(cause @ Cause::Unavailable(_)), _) if self.settled.has_changes => {
                Failure::Crashed(Error::from(cause).after_changes().to_string())
            }
            (failure, Some(origin)) => origin.explain(failure).await,
            (failure, None) => failure,
        }
    }
}

/// What a job carries so that any peer can make sense of its report.
#[derive(Default, Serialize, Deserialize)]
struct Memo {
    warnings: Vec<String>,
    /// The rowsets that were output, and the last: each one's schema, outputs and rows.
    rowsets: Vec<(Bytes, Vec<FilePath>, Rows)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Rows {
    /// The job's result with that number.
    Result(usize),
    /// Messages in a file, which lasts as long as the job's record.
    Kept(FilePath),
    /// They are all that some files hold, and the submitter reads those.
    Stored(Scan, Vec<Part>),
    /// One message, which the submitter has made.
    Known(Bytes),
    Explained(Explanation),
    /// They are in its outputs only.
    Gone,
}

/// Plans a script here, on snapshots of its inputs, and starts it on the swarm. With `folder` its
/// files are this machine's, and the nodes must have been told the same.
pub async fn submit(
    catalog: &Arc<Catalog>,
    request: Request,
    folder: Option<PathBuf>,
    is_detached: bool,
) -> Result<Started, Error> {
    let origin = Arc::new(Origin::new(catalog, folder, request.grant.clone()));
    threads::run(run::run(origin, request, is_detached)).await?
}
