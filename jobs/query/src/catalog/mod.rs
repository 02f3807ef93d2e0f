//! Tables by name, and the triples that describe them.
//!
//! A table is the file `/.dunlin/tables/NAME`, whose label is its [`Definition`]. A dataset's has no
//! bytes, an immutable dataframe's is Parquet, and a mutable one's is its log. Streams and continuous
//! queries are named here too. So a name is taken, and freed, by one change of one head. The triples
//! are a view over those labels, the [`lineage`] that jobs have left, and one mutable dataframe that
//! holds users' own.

mod dealings;
mod held;
pub mod lineage;
mod table;
pub mod triples;
mod views;

use std::sync::Arc;

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::{
    Attributes, Condition, Error as Cause, FilePath, Grant, Listed, Result, Store, Version,
};
use futures::{StreamExt, TryStreamExt};
use quick_cache::sync::Cache;

pub use self::{
    dealings::Dealings,
    held::Held,
    table::{Body, Dataset, Definition, Extraction, Kind, ObjectId, Reach, Table},
    views::{CATALOG, SCHEMA, View},
};
use crate::stream::Streams;

pub const FOLDER: &str = "/.dunlin/tables/";
const MAX_NAME_BYTES: usize = 128;
const READ_AT_ONCE: usize = 16;
const REMEMBERED_TABLES: usize = 256;
const REMEMBERED_LINEAGE: usize = 20_000;

/// One peer's way to the swarm's tables.
pub struct Catalog {
    pub store: Store,
    pub streams: &'static dyn Streams,
    /// Mutable dataframes, so that a lookup is one call. Their keepers refuse what is out of date.
    remembered: Cache<FilePath, Arc<Table>>,
    lineage: Cache<(FilePath, Version), Arc<lineage::Lineage>>,
}

/// It cannot be taken for a path that has a folder or an extension.
pub fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "_- ".contains(c);
    (1..=MAX_NAME_BYTES).contains(&text.len()) && text.chars().all(is_allowed)
}

pub fn path_of(name: &str) -> Result<FilePath> {
    format!("{FOLDER}{}", name.to_lowercase()).parse()
}

impl Catalog {
    pub fn new(store: Store, streams: &'static dyn Streams) -> Arc<Self> {
        let (remembered, lineage) = (Cache::new(REMEMBERED_TABLES), Cache::new(REMEMBERED_LINEAGE));
        Arc::new(Self { store, streams, remembered, lineage })
    }

    /// As it is now, even if it is still loading.
    pub async fn read(&self, path: &FilePath) -> Result<Option<Arc<Table>>> {
        self.remembered.remove(path);
        let files = self.store.files();
        let Some(file) = files.snapshot(path).await? else { return Ok(None) };
        let table = Arc::new(Table::of(files, file).await?);
        if table.mutable().is_some() && !table.is_loading() {
            self.remembered.insert(path.clone(), table.clone());
        }
        Ok(Some(table))
    }

    pub async fn find(&self, name: &str) -> Result<Option<Arc<Table>>> {
        match is_name(name) {
            true => Ok(self.read(&path_of(name)?).await?.filter(|it| !it.is_loading())),
            false => Ok(None),
        }
    }

    pub fn remembered(&self, name: &str) -> Option<Arc<Table>> {
        self.remembered.get(&path_of(name).ok().filter(|_| is_name(name))?)
    }

    pub fn forget(&self, table: &Table) {
        self.remembered.remove(&table.file.path);
    }

    pub async fn is_current(&self, table: &Table) -> Result<bool> {
        Ok(self.read(&table.file.path).await?.is_some_and(|it| it.is_like(table)))
    }

    /// Those that `grant` may read, in order of name.
    pub async fn list(&self, grant: &Grant) -> Result<Vec<Arc<Table>>> {
        let find = async |listed: Result<Listed>| self.find(&listed?.name()[FOLDER.len()..]).await;
        let listed: Vec<_> = self.store.files().list(FOLDER, true).collect().await;
        let finding: Vec<_> = listed.into_iter().map(|it| Box::pin(find(it))).collect();
        let found: Vec<_> =
            futures::stream::iter(finding).buffered(READ_AT_ONCE).try_collect().await?;
        Ok(found.into_iter().flatten().filter(|it| it.admit(grant, Reach::Read).is_ok()).collect())
    }

    /// The continuous queries that read `table`, and if `through_others` those that read them.
    pub async fn readers_of(
        &self,
        table: &Definition,
        through_others: bool,
    ) -> Result<Vec<Arc<Table>>> {
        let (mut rest, mut read) = (self.list(&Grant::default()).await?, vec![table.id]);
        let mut readers = Vec::new();
        while let Some(id) = read.pop() {
            let reads = |it: &mut Arc<Table>| {
                it.query().is_some_and(|it| it.inputs.iter().any(|it| it.1 == id))
            };
            for reader in rest.extract_if(.., reads) {
                read.extend(through_others.then_some(reader.id));
                readers.push(reader);
            }
        }
        Ok(readers)
    }

    /// Makes a file that is nothing but `label`.
    async fn put_label(&self, path: &FilePath, label: Bytes, condition: Condition) -> Result<()> {
        let empty = self.store.files().payload(path, &[], Attributes::default()).await?;
        self.store.files().put(path, empty.labelled(label, None)?, condition).await.map(drop)
    }

    /// Of a table that has no bytes yet. Returns whether `condition` held.
    pub async fn create(&self, definition: &Definition, condition: Condition) -> Result<bool> {
        match self
            .put_label(&path_of(&definition.name)?, codec::encode(definition), condition)
            .await
        {
            Err(Cause::Exists | Cause::WrongVersion { .. } | Cause::NotFound) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }
}
