//! Running scripts.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayRef, BooleanArray, Float64Array, Int64Array, NullArray, RecordBatch, StringArray,
    },
    datatypes::SchemaRef,
};
use dunlin_placement::Error as Cause;
use dunlin_query as query;
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use serde::de::DeserializeOwned;

use super::{Answer, Job};
use crate::{Error, ErrorKind, Peer, Result, Value, error::Doing};

/// A script's text, and the values of its variables. Any string becomes one.
///
/// ```
/// let script = dunlin::Script::new("DECLARE least = 1; SELECT @least;").param("least", 10);
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Script {
    request: query::Request,
    params: Vec<(String, Value)>,
}

impl Script {
    /// A script with no values given.
    pub fn new(text: impl Into<String>) -> Self {
        Self {
            request: query::Request { text: text.into(), ..Default::default() },
            params: Vec::new(),
        }
    }

    /// Gives `@name` a number, a text, a `bool` or `None`. If the variable has a `DECLARE`, it is read as
    /// that type, which is the way to give a time or a decimal. It is never taken for script.
    pub fn param(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.params.push((name.into(), value.into()));
        self
    }

    /// `value` is an array of one.
    #[cfg(feature = "gateways")]
    pub(crate) fn value(mut self, name: impl Into<String>, value: ArrayRef) -> Self {
        self.request.params.push((name.into(), value));
        self
    }

    /// Lets it use what those scripts have named, as in a shell. They are not run again.
    pub fn after(mut self, earlier: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.request.earlier = Some(earlier.into_iter().map(Into::into).collect());
        self
    }
}

impl<T: AsRef<str>> From<T> for Script {
    fn from(text: T) -> Self {
        Self::new(text.as_ref())
    }
}

/// The rows of one query of a script.
pub struct Rowset<'a> {
    answer: &'a Answer,
    rowset: &'a query::Rowset,
}

pub(crate) fn public<T>(outcome: Result<T, query::Error>) -> Result<T> {
    outcome.or_else(|error| match error {
        query::Error::Script(mistake) => Err(Error::new(ErrorKind::Script, mistake)),
        query::Error::Swarm(Cause::Unknown(cause)) => Err(Error::new(
            ErrorKind::Unknown,
            format!("cannot tell how a statement has ended: {cause}\n  it may have taken effect, or may yet"),
        )),
        query::Error::Swarm(cause) => Err(cause).doing("run the script"),
        query::Error::Conflict(cause) => Err(Error::new(ErrorKind::ConditionFailed, cause)),
        query::Error::Failed(cause) => Err(Error::new(ErrorKind::Other, cause)),
    })
}

impl Peer {
    /// Plans `script` on snapshots of its inputs, and starts it on the nodes that hold them.
    /// Statements that change tables are carried out before this returns, in their order.
    pub async fn run(&self, script: impl Into<Script>) -> Result<Job> {
        self.submit(script.into(), false).await
    }

    /// Like [`Peer::run`], but returns once the job is accepted: it then ends, whatever becomes of
    /// this peer. If its last query has no output, the rows are kept for [`crate::Jobs::watch`].
    pub async fn run_detached(&self, script: impl Into<Script>) -> Result<Job> {
        self.submit(script.into(), true).await
    }

    fn request(&self, Script { mut request, params }: Script) -> Result<query::Request> {
        self.check_running()?;
        for (name, value) in params {
            let array: ArrayRef = match value {
                Value::Null => Arc::new(NullArray::new(1)),
                Value::Bool(it) => Arc::new(BooleanArray::from(vec![it])),
                Value::Int(it) => Arc::new(Int64Array::from(vec![it])),
                Value::Float(it) => Arc::new(Float64Array::from(vec![it])),
                Value::Text(it) => Arc::new(StringArray::from(vec![it])),
                _ => {
                    let cause = format!("the value of `{name}` cannot be a list or a row");
                    return Err(Error::new(ErrorKind::Invalid, cause));
                }
            };
            request.params.push((name, array));
        }
        Ok(query::Request { grant: (*self.grant).clone(), ..request })
    }

    #[cfg(feature = "gateways")]
    pub(crate) async fn prepare(&self, script: Script) -> Result<query::Prepared> {
        public(Box::pin(query::prepare(&self.tables.catalog, self.request(script)?)).await)
    }

    async fn submit(&self, script: Script, is_detached: bool) -> Result<Job> {
        let request = self.request(script)?;
        let started =
            query::submit(&self.tables.catalog, request, self.running.inputs.clone(), is_detached);
        // Boxed, or a caller's own futures would be nested beyond the compiler's limit.
        let query::Started { job, inputs } = public(Box::pin(started).await)?;
        Ok(Job { inputs, ..Job::new(self, job) })
    }
}

impl Job {
    /// Waits, and fetches all the rows of the script's last query.
    pub async fn collect(self) -> Result<Vec<RecordBatch>> {
        let answer = self.wait().await?;
        answer.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let last = answer.rowsets().pop().map(|rowset| rowset.batches());
        futures::stream::iter(last).flatten().try_collect().await
    }

    /// Like [`Job::collect`], as any type whose fields have the columns' names, or as tuples. Dates,
    /// times and decimals may be strings.
    pub async fn rows<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let mut rows = Vec::new();
        for batch in self.collect().await? {
            let typed = query::typed_rows(&batch);
            rows.extend(typed.map_err(|cause| Error::new(ErrorKind::Invalid, cause))?);
        }
        Ok(rows)
    }
}

impl Answer {
    /// The queries that were written to an output, and the last.
    pub fn rowsets(&self) -> Vec<Rowset<'_>> {
        self.script.0.rowsets.iter().map(|rowset| Rowset { answer: self, rowset }).collect()
    }

    /// How many rows the script has inserted, updated or deleted, if it has such a statement.
    pub fn changed_rows(&self) -> Option<u64> {
        self.script.0.changed_rows
    }

    /// What a user should be told, such as which lines were skipped.
    pub fn warnings(&self) -> &[String] {
        &self.script.0.warnings
    }
}

impl<'a> Rowset<'a> {
    /// Its columns.
    pub fn schema(&self) -> SchemaRef {
        self.rowset.schema.clone()
    }

    /// The paths that it was written to.
    pub fn outputs(&self) -> Vec<String> {
        self.rowset.outputs.iter().map(ToString::to_string).collect()
    }

    /// Streams the rows from the nodes that computed them. If one of those dies, it goes on after
    /// a rerun, provided that gives the very same rows.
    pub fn batches(&self) -> BoxStream<'a, Result<RecordBatch>> {
        let Answer { job: Job { peer, job, .. }, script: (tables, report), .. } = self.answer;
        let (batches, has_changes) = (
            self.rowset.batches(&peer.store, job.as_ref().zip(report.as_ref())),
            tables.has_changes,
        );
        batches
            .map_err(move |error| if has_changes { error.after_changes() } else { error })
            .map(|batch| peer.check_running().and(public(batch)))
            .boxed()
    }
}
