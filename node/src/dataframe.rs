//! A mutable dataframe's rows, by key and as a program's own types.

use std::{future::ready, sync::Arc};

use dunlin_placement::Error as Cause;
use dunlin_query::{self as query, Attempts, Edit, Reach};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::{Error, ErrorKind, Peer, Result, jobs::public};

/// A mutable dataframe, which a script has made. From [`Peer::dataframe`].
///
/// A row is any type whose fields have the columns' names. A key is one value, or a tuple in the
/// order of `PRIMARY KEY`. Dates, times and decimals may be strings. No call here runs a job.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let peer = dunlin::Peer::builder().dir(folder.path()).init().start().await?;
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Account {
///     id: i64,
///     balance: i64,
/// }
///
/// peer.run("CREATE MUTABLE DATAFRAME accounts (id BIGINT PRIMARY KEY, balance BIGINT)").await?;
/// let accounts = peer.dataframe("accounts");
/// accounts.put(&Account { id: 7, balance: 100 }).await?;
/// let withdraw = |mut rows: dunlin::Transaction| async move {
///     let balance = rows.get::<Account>(7).await?.map_or(0, |it| it.balance);
///     anyhow::ensure!(balance >= 30, "insufficient funds");
///     Ok(rows.put(&Account { id: 7, balance: balance - 30 })?)
/// };
/// accounts.transact(withdraw).await?;
/// assert_eq!(accounts.get::<Account>(7).await?.map(|it| it.balance), Some(70));
/// # peer.stop().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Dataframe {
    inner: query::Dataframe,
    peer: Peer,
}

/// One attempt at [`Dataframe::transact`]. It reads one moment, with its own changes.
pub struct Transaction(OwnedMutexGuard<Attempt>);

struct Attempt {
    edit: Edit,
    name: String,
    /// The last of its own errors, which may call for another attempt.
    failure: Option<query::Error>,
}

impl Peer {
    /// The mutable dataframe of that name. Whether there is one shows when it is used.
    pub fn dataframe(&self, name: impl Into<String>) -> Dataframe {
        let (catalog, name, grant) =
            (self.tables.catalog.clone(), name.into(), (*self.grant).clone());
        Dataframe { inner: query::Dataframe { catalog, name, grant }, peer: self.clone() }
    }
}

fn about<T>(outcome: Result<T, query::Error>, name: &str) -> Result<T> {
    match outcome {
        Err(query::Error::Swarm(Cause::NotFound)) => {
            Err(Error::new(ErrorKind::NotFound, format!("there is no dataframe `{name}`")))
        }
        Err(query::Error::Swarm(cause)) if !matches!(cause, Cause::Unknown(_)) => {
            Err(Error::of(cause, format_args!("use `{name}`")))
        }
        Err(query::Error::Failed(cause)) => {
            Err(Error::new(ErrorKind::Invalid, format!("cannot use `{name}`: {cause}")))
        }
        other => public(other),
    }
}

impl Attempt {
    fn noted<T>(&mut self, outcome: Result<T, query::Error>) -> Result<T> {
        if !matches!(self.failure, Some(query::Error::Conflict(_))) {
            self.failure = outcome.as_ref().err().cloned();
        }
        about(outcome, &self.name)
    }
}

impl Dataframe {
    /// The row that has `key`, after every change that was acknowledged before this call.
    pub async fn get<T: DeserializeOwned>(&self, key: impl Serialize) -> Result<Option<T>> {
        let key = &key;
        self.retry(Reach::Read, |mut rows| async move { rows.get(key).await }).await
    }

    /// Inserts `row`, or replaces the one that has its key. Columns that it lacks get their defaults.
    pub async fn put(&self, row: &impl Serialize) -> Result<()> {
        self.transact(|mut rows| ready(rows.put(row))).await
    }

    /// Deletes the row that has `key`, if there is one.
    pub async fn delete(&self, key: impl Serialize) -> Result<()> {
        self.transact(|mut rows| ready(rows.delete(&key))).await
    }

    /// Commits all that `work` changes, or nothing if it fails, with any error. Transactions are serializable.
    ///
    /// If another has changed a row that this has read, `work` is run again, until the peer's timeout
    /// has passed. Then the error is [`ErrorKind::ConditionFailed`].
    ///
    /// Where nothing else tells the error's type, end `work` with `Ok::<_, dunlin::Error>(…)`.
    pub async fn transact<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        work: impl FnMut(Transaction) -> F,
    ) -> Result<T, E> {
        self.retry(Reach::Write, work).await
    }

    /// `work` owns its transaction, since the compiler cannot tell that a future which borrows one is `Send`.
    async fn retry<T, E: From<Error>, F: Future<Output = Result<T, E>>>(
        &self,
        reach: Reach,
        mut work: impl FnMut(Transaction) -> F,
    ) -> Result<T, E> {
        let (name, mut attempts) = (&self.inner.name, Attempts::default());
        loop {
            self.peer.check_running()?;
            let edit = about(self.inner.begin(reach, &attempts).await, name)?;
            let attempt = Arc::new(Mutex::new(Attempt { edit, name: name.clone(), failure: None }));
            let outcome = work(Transaction(attempt.clone().lock_owned().await)).await;
            let kept = || Error::new(ErrorKind::Invalid, "a transaction has outlived its work");
            let Attempt { edit, failure, .. } =
                Arc::into_inner(attempt).ok_or_else(kept)?.into_inner();
            let verdict = match failure {
                // Work that has gone on after a conflict has not read what it thought.
                Some(conflict @ query::Error::Conflict(_)) => Err(conflict),
                _ if outcome.is_ok() => Ok(()),
                Some(failure) => Err(failure),
                None => return outcome,
            };
            match self.inner.end(edit, verdict, &mut attempts).await {
                Ok(true) => {}
                Ok(false) => return outcome,
                Err(conflict @ query::Error::Conflict(_)) => {
                    return Ok(about(Err(conflict), name)?);
                }
                Err(error) => return outcome.and_then(|_| Ok(about(Err(error), name)?)),
            }
        }
    }
}

impl Transaction {
    /// The row that has `key`.
    pub async fn get<T: DeserializeOwned>(&mut self, key: impl Serialize) -> Result<Option<T>> {
        let row = self.0.edit.get(&key).await;
        self.0.noted(row)
    }

    /// As [`Dataframe::put`], when the transaction commits.
    pub fn put(&mut self, row: &impl Serialize) -> Result<()> {
        let outcome = self.0.edit.put(row);
        self.0.noted(outcome)
    }

    /// As [`Dataframe::delete`], when the transaction commits.
    pub fn delete(&mut self, key: impl Serialize) -> Result<()> {
        let outcome = self.0.edit.delete(&key);
        self.0.noted(outcome)
    }
}

impl std::fmt::Debug for Dataframe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dataframe").field("name", &self.inner.name).finish_non_exhaustive()
    }
}
