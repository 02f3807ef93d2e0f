//! A script, from its text to its answer.

mod compile;
mod explain;
mod prepare;
mod tables;

use std::{path::PathBuf, sync::Arc};

use arrow::array::ArrayRef;
use bytes::Bytes;
use dunlin_dag::{Failure, Job, JobId, threads};
use dunlin_placement::{FilePath, Grant, Store};
use serde::{Deserialize, Serialize};

use self::explain::Explanation;
pub use self::{
    prepare::{Prepared, prepare},
    tables::{Rowset, Tables},
};
use crate::{
    Error,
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

/// The files that a script reads, as its submitter has found them.
#[derive(Default)]
pub struct Inputs(Option<Arc<Origin>>);

impl Inputs {
    /// Says more of `failure` than a vertex could, where it can.
    pub async fn explain(&self, failure: Failure) -> Failure {
        match &self.0 {
            Some(origin) => origin.explain(failure).await,
            None => failure,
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
    store: &Store,
    request: Request,
    folder: Option<PathBuf>,
    is_detached: bool,
) -> Result<(Job, Inputs), Error> {
    let (id, origin) = (
        JobId(store.rpc().env.random()),
        Arc::new(Origin::new(store.clone(), folder, request.grant.clone())),
    );
    let graph = threads::run(compile::compile(origin.clone(), id, request, is_detached)).await??;
    Ok((Job::submit(store, id, graph).await?, Inputs(Some(origin))))
}
