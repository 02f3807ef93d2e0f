//! What one script has to do with tables: which it has seen, and its transactions on them.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
};

use dunlin_placement::FilePath;
use parking_lot::Mutex;
use tokio::sync::{self, MappedMutexGuard, MutexGuard};

use super::{Catalog, ObjectId, Table, path_of};
use crate::{
    Error,
    frame::{Change, Freshness, Position, RightOfWay, Transaction},
    stream::Division,
};

#[derive(Default)]
struct Seen {
    /// Read since the script last changed anything.
    current: BTreeMap<FilePath, Arc<Table>>,
    /// Remembered from earlier scripts, and so perhaps dropped or altered.
    hoped: Vec<Arc<Table>>,
    /// Only a statement that can be run again may use a remembered table.
    may_hope: bool,
    /// So that all of a statement's scans of a stream see one moment.
    divisions: BTreeMap<ObjectId, Division>,
    /// The one dataframe that the transaction changes.
    written: Option<Arc<Table>>,
    freshness: Freshness,
    claim: RightOfWay,
}

pub struct Dealings {
    pub catalog: Arc<Catalog>,
    seen: Mutex<Seen>,
    /// One for each mutable dataframe that is read, so that all its reads see one moment.
    transactions: sync::Mutex<BTreeMap<ObjectId, Transaction>>,
}

impl Dealings {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        Self { catalog, seen: Mutex::default(), transactions: sync::Mutex::default() }
    }

    /// What follows sees all that has been committed so far. With `attempt`, a conflict has it run again.
    pub async fn start_afresh(&self, attempt: Option<RightOfWay>) {
        self.transactions.lock().await.clear();
        let (may_hope, claim) = (attempt.is_some(), attempt.unwrap_or_default());
        *self.seen.lock() = Seen { may_hope, claim, ..Seen::default() };
    }

    /// For the table that is written, unless it has been read already.
    pub fn read_with(&self, freshness: Freshness) {
        self.seen.lock().freshness = freshness;
    }

    pub async fn find(&self, name: &str) -> Result<Option<Arc<Table>>, Error> {
        let current =
            path_of(name).ok().and_then(|path| self.seen.lock().current.get(&path).cloned());
        if current.is_some() {
            return Ok(current);
        } else if let Some(table) =
            self.catalog.remembered(name).filter(|_| self.seen.lock().may_hope)
        {
            self.seen.lock().hoped.push(table.clone());
            return Ok(Some(table));
        }
        Ok(self.catalog.find(name).await?.inspect(|table| self.note(table)))
    }

    fn note(&self, table: &Arc<Table>) {
        self.seen.lock().current.insert(table.file.path.clone(), table.clone());
    }

    pub fn latest(&self, table: &Arc<Table>) -> Arc<Table> {
        let current = self.seen.lock().current.get(&table.file.path).cloned();
        current.filter(|it| it.id == table.id).unwrap_or_else(|| table.clone())
    }

    /// Fails with a conflict if a definition that was remembered is out of date. That of the table
    /// that is written may be left to its commit.
    pub async fn confirm(&self, is_about_to_commit: bool) -> Result<(), Error> {
        let written = self.written();
        let hoped = std::mem::take(&mut self.seen.lock().hoped);
        for table in hoped {
            let has_answered = self
                .transactions
                .lock()
                .await
                .get(&table.id)
                .is_some_and(|it| it.is_confirmed && it.table.is_like(&table));
            if is_about_to_commit && written.as_ref().is_some_and(|it| it.is_like(&table)) {
                self.seen.lock().hoped.push(table);
            } else if !has_answered {
                let current = self.catalog.read(&table.file.path).await?;
                self.note(
                    &current.filter(|it| it.is_like(&table)).ok_or_else(|| table.conflict())?,
                );
            }
        }
        Ok(())
    }

    pub async fn transaction(
        &self,
        table: &Arc<Table>,
    ) -> Result<MappedMutexGuard<'_, Transaction>, Error> {
        let mut all = self.transactions.lock().await;
        if let Entry::Vacant(vacant) = all.entry(table.id) {
            let Seen { freshness, claim, .. } = *self.seen.lock();
            let is_written = self.written().is_some_and(|it| it.id == table.id);
            let freshness = if is_written { freshness } else { Freshness::Current };
            vacant.insert(Transaction::new(&self.catalog, self.latest(table), freshness, claim)?);
        }
        MutexGuard::try_map(all, |all| all.get_mut(&table.id)).map_err(|_| table.conflict())
    }

    /// The table as it is now or was a moment ago, where its transaction reads, and what that has changed.
    pub async fn scan(
        &self,
        table: &Arc<Table>,
    ) -> Result<(Arc<Table>, Position, Vec<Change>), Error> {
        let basis = self.transactions.lock().await.get(&table.id).and_then(|it| it.basis);
        let known = self.seen.lock().current.get(&table.file.path).cloned();
        let current = match known.filter(|it| Some(it.end()) >= basis) {
            Some(current) => Some(current),
            None => self.catalog.read(&table.file.path).await?,
        };
        let current = current.filter(|it| it.id == table.id);
        let current = current.ok_or_else(|| format!("`{}` has been dropped", table.name))?;
        self.note(&current);
        let (basis, own) = self.transaction(&current).await?.scan(&current)?;
        Ok((current, basis, own))
    }

    pub async fn division(&self, table: &Table) -> Result<Division, Error> {
        if let Some(known) = self.seen.lock().divisions.get(&table.id) {
            return Ok(known.clone());
        }
        let division = self.catalog.streams.divide(&self.catalog, table).await?;
        Ok(self.seen.lock().divisions.entry(table.id).or_insert(division).clone())
    }

    pub fn written(&self) -> Option<Arc<Table>> {
        self.seen.lock().written.clone()
    }

    /// Only one head changes at a time, so only one dataframe can.
    pub fn will_write(&self, table: &Arc<Table>) -> Result<(), Error> {
        match self.seen.lock().written.get_or_insert_with(|| table.clone()) {
            first if first.id == table.id => Ok(()),
            first => Err(Error::Failed(format!(
                "a transaction changes one dataframe only, and this would change both `{}` and `{}`",
                first.name, table.name
            ))),
        }
    }

    pub async fn commit(&self) -> Result<(), Error> {
        self.confirm(true).await?;
        let Some(written) = self.written() else { return Ok(()) };
        self.transaction(&written).await?.commit().await
    }

    pub async fn has_read(&self) -> bool {
        !self.transactions.lock().await.is_empty()
    }

    /// Removes what was stored for a commit that will not be made.
    pub async fn discard(&self) {
        for transaction in self.transactions.lock().await.values_mut() {
            transaction.discard().await;
        }
    }

    /// Fails with a conflict if what it has read was out of date.
    pub async fn abandon(&self) -> Result<(), Error> {
        if let Some(written) = self.written() {
            self.transaction(&written).await?.abandon().await?;
        }
        self.confirm(false).await
    }
}
