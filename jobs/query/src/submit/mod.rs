//! A script, from its text to its answer.

mod compile;
mod explain;
mod inputs;
mod tables;

use bytes::Bytes;
use dunlin_dag::{Job, JobId, threads};
use dunlin_placement::{FilePath, Store};
use serde::{Deserialize, Serialize};

use self::explain::Explanation;
pub use self::{
    inputs::Inputs,
    tables::{Rowset, Tables},
};
use crate::{Error, MAX_SCRIPT_BYTES};

/// What a job carries so that any peer can make sense of its report.
#[derive(Default, Serialize, Deserialize)]
struct Memo {
    /// By `InputId`.
    paths: Vec<FilePath>,
    /// The queries that were output, and the last: each one's schema, outputs and rows.
    rowsets: Vec<(Bytes, Vec<FilePath>, Rows)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Rows {
    /// The job's result with that number.
    Result(usize),
    /// Messages in a file, which lasts as long as the job's record.
    Kept(FilePath),
    Explained(Explanation),
    /// They are in its outputs only.
    Gone,
}

/// Plans `script` here, on snapshots of its inputs, and starts it on the swarm.
pub async fn submit(
    store: &Store,
    script: &str,
    is_detached: bool,
) -> Result<(Job, Inputs), Error> {
    if script.len() > MAX_SCRIPT_BYTES {
        return Err(Error::Failed(format!(
            "the script is longer than the limit of {MAX_SCRIPT_BYTES} bytes"
        )));
    }
    let id = JobId(store.rpc().env.random());
    let compiling = compile::compile(store.clone(), id, script.to_owned(), is_detached);
    let (graph, inputs) = threads::run(compiling).await.map_err(Error::Failed)??;
    Ok((Job::submit(store, id, graph).await?, inputs))
}
