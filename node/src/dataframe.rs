//! A mutable dataframe's rows, by key and as a program's own types.

use dunlin_placement::Error as Cause;
use dunlin_query::{self as query, Attempts, Edit, Reach};
use serde::{Serialize, de::DeserializeOwned};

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
/// accounts
///     .transact(async |rows| {
///         let balance = rows.get::<Account>(7).await?.map_or(0, |it| it.balance);
///         rows.put(&Account { id: 7, balance: balance - 30 })?;
///         rows.put(&Account { id: 8, balance: 30 })
///     })
///     .await?;
/// assert_eq!(accounts.get::<Account>(7).await?.map(|it| it.balance), Some(70));
/// # peer.stop().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct Dataframe {
    inner: query::Dataframe,
    _peer: Peer,
}

/// One attempt at [`Dataframe::transact`]. It reads one moment, with its own changes.
pub struct Transaction {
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
        Dataframe { inner: query::Dataframe { catalog, name, grant }, _peer: self.clone() }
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

/// One transaction's attempts. Being no closure, it leaves the futures that use it `Send`.
struct Tries<'a>(&'a query::Dataframe, Reach, Attempts);

impl Tries<'_> {
    async fn begin(&self) -> Result<Transaction> {
        let (edit, name) = (self.0.begin(self.1, &self.2).await, self.0.name.clone());
        Ok(Transaction { edit: about(edit, &name)?, name, failure: None })
    }

    /// `None` if it is to be tried again.
    async fn end<T>(&mut self, attempt: Transaction, outcome: Result<T>) -> Result<Option<T>> {
        let failure = match attempt.failure {
            // Work that has gone on after a conflict has not read what it thought.
            conflict @ Some(query::Error::Conflict(_)) => conflict,
            Some(failure) if outcome.is_err() => Some(failure),
            _ if outcome.is_err() => return outcome.map(Some),
            _ => None,
        };
        let goes_again = self.0.end(attempt.edit, failure.map_or(Ok(()), Err), &mut self.2).await;
        Ok(if about(goes_again, &attempt.name)? { None } else { Some(outcome?) })
    }
}

impl Dataframe {
    /// The row that has `key`, after every change that was acknowledged before this call.
    pub async fn get<T: DeserializeOwned>(&self, key: impl Serialize) -> Result<Option<T>> {
        let mut tries = Tries(&self.inner, Reach::Read, Attempts::default());
        loop {
            let mut attempt = tries.begin().await?;
            let row = attempt.get(&key).await;
            if let Some(row) = tries.end(attempt, row).await? {
                return Ok(row);
            }
        }
    }

    /// Inserts `row`, or replaces the one that has its key. Columns that it lacks get their defaults.
    pub async fn put(&self, row: &impl Serialize) -> Result<()> {
        self.write(|attempt| attempt.put(row)).await
    }

    /// Deletes the row that has `key`, if there is one.
    pub async fn delete(&self, key: impl Serialize) -> Result<()> {
        self.write(|attempt| attempt.delete(&key)).await
    }

    async fn write(&self, change: impl Fn(&mut Transaction) -> Result<()>) -> Result<()> {
        let mut tries = Tries(&self.inner, Reach::Write, Attempts::default());
        loop {
            let mut attempt = tries.begin().await?;
            let outcome = change(&mut attempt);
            if let Some(()) = tries.end(attempt, outcome).await? {
                return Ok(());
            }
        }
    }

    /// Commits all that `work` changes, or nothing if it fails. Transactions are serializable.
    ///
    /// If another has changed a row that this has read, `work` is run again, until the peer's timeout
    /// has passed. Then the error is [`ErrorKind::ConditionFailed`].
    pub async fn transact<T>(
        &self,
        mut work: impl AsyncFnMut(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        let mut tries = Tries(&self.inner, Reach::Write, Attempts::default());
        loop {
            let mut attempt = tries.begin().await?;
            let outcome = work(&mut attempt).await;
            if let Some(value) = tries.end(attempt, outcome).await? {
                return Ok(value);
            }
        }
    }
}

impl Transaction {
    fn noted<T>(&mut self, outcome: Result<T, query::Error>) -> Result<T> {
        if !matches!(self.failure, Some(query::Error::Conflict(_))) {
            self.failure = outcome.as_ref().err().cloned();
        }
        about(outcome, &self.name)
    }

    /// The row that has `key`.
    pub async fn get<T: DeserializeOwned>(&mut self, key: impl Serialize) -> Result<Option<T>> {
        let row = self.edit.get(&key).await;
        self.noted(row)
    }

    /// As [`Dataframe::put`], when the transaction commits.
    pub fn put(&mut self, row: &impl Serialize) -> Result<()> {
        let outcome = self.edit.put(row);
        self.noted(outcome)
    }

    /// As [`Dataframe::delete`], when the transaction commits.
    pub fn delete(&mut self, key: impl Serialize) -> Result<()> {
        let outcome = self.edit.delete(&key);
        self.noted(outcome)
    }
}

impl std::fmt::Debug for Dataframe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dataframe").field("name", &self.inner.name).finish_non_exhaustive()
    }
}
