//! What was made of what. Each record is the label of a file under `/.dunlin/lineage/`.
//!
//! A job writes its records with its outputs, by the same commit. A record outlives what it describes
//! for as long as anything that exists was made of that, so a chain through a dropped table stays whole.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use dunlin_dag::JobId;
use dunlin_gossip::codec;
use dunlin_placement::{Condition, Error as Cause, FilePath, Grant, Listed, Result, Summary};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Catalog, Definition, READ_AT_ONCE};

const FOLDER: &str = "/.dunlin/lineage/";
/// So that a record fits in a label.
const MAX_SOURCES: usize = 300;

/// A table, a path or a glob.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Object {
    /// A table's id, or the path.
    pub text: String,
    /// Of a table.
    pub name: Option<String>,
    /// See [`Definition::guards`].
    guards: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Lineage {
    pub made: Object,
    pub sources: Vec<Object>,
    pub job: Option<JobId>,
}

impl Object {
    pub fn table(table: &Definition) -> Self {
        Self { text: table.id.to_string(), name: Some(table.name.clone()), guards: table.guards() }
    }

    pub fn path(text: &str) -> Self {
        let text = format!("/{}", text.strip_prefix('/').unwrap_or(text).trim_end_matches('/'));
        Self { guards: vec![text.clone()], text, name: None }
    }

    pub fn is_seen_by(&self, grant: &Grant) -> bool {
        self.guards.iter().all(|path| grant.covers(path))
    }
}

impl Lineage {
    pub fn new(made: Object, sources: &BTreeSet<Object>, job: Option<JobId>) -> Self {
        let mut sources: Vec<_> = sources.iter().filter(|it| **it != made).cloned().collect();
        sources.sort_by_key(|it| it.name.is_none());
        sources.truncate(MAX_SOURCES);
        Self { made, sources, job }
    }

    /// Its file and that one's label. A file's lineage is that of the last job that wrote it, and a
    /// table's adds up.
    pub fn remark(&self) -> Result<(FilePath, Bytes)> {
        let sources = self.made.name.as_ref().map(|_| &self.sources);
        let name = blake3::hash(&codec::encode(&(&self.made.text, sources)));
        Ok((format!("{FOLDER}{}", &name.to_hex()[..32]).parse()?, codec::encode(self)))
    }

    pub async fn record(&self, catalog: &Catalog) -> Result<()> {
        let (path, label) = self.remark()?;
        catalog.put_label(&path, label, Condition::Always).await
    }
}

type Record = (FilePath, Summary, Arc<Lineage>);

async fn read(catalog: &Catalog, listed: Listed) -> Result<Option<Record>> {
    let (Listed::File(path, listed), files) = (listed, catalog.store.files()) else {
        return Ok(None);
    };
    if let Some(known) = catalog.lineage.get(&(path.clone(), listed.version)) {
        return Ok(Some((path, listed, known)));
    }
    let Some(file) = files.snapshot(&path).await? else { return Ok(None) };
    let lineage: Arc<Lineage> =
        codec::decode(&files.label(&file).await?).map_err(std::io::Error::from)?;
    catalog.lineage.insert((path.clone(), file.summary.version), lineage.clone());
    Ok(Some((path, file.summary, lineage)))
}

pub async fn all(catalog: &Catalog) -> Result<Vec<Record>> {
    let listed: Vec<_> = catalog.store.files().list(FOLDER, true).try_collect().await?;
    let reading: Vec<_> = listed.into_iter().map(|it| read(catalog, it)).collect();
    let records: Vec<_> = stream::iter(reading).buffered(READ_AT_ONCE).try_collect().await?;
    Ok(records.into_iter().flatten().collect())
}

async fn exists(catalog: &Catalog, object: &Object) -> Result<bool> {
    let files = catalog.store.files();
    Ok(match &object.name {
        Some(name) => catalog.find(name).await?.is_some_and(|it| it.id.to_string() == object.text),
        None if files.snapshot(&object.text.parse()?).await?.is_some() => true,
        None => files.list(&format!("{}/", object.text), false).try_next().await?.is_some(),
    })
}

/// Removes the records that nothing which exists was made of. One node does so.
pub async fn prune(catalog: &Catalog) -> Result<()> {
    let store = &catalog.store;
    if !store.files().is_first_home(&FOLDER.parse()?) {
        return Ok(());
    }
    let (mut spent, mut needed) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    let (now, lease) = (store.rpc().env.now(), store.ring().settings.lease());
    for record in all(catalog).await? {
        let (_, file, lineage) = &record;
        // What was made of it may be about to get its own record.
        if file.modified.plus(lease) > now || exists(catalog, &lineage.made).await? {
            needed.push(lineage.clone());
        } else {
            spent.entry(lineage.made.text.clone()).or_default().push(record);
        }
    }
    while let Some(lineage) = needed.pop() {
        let earlier = lineage.sources.iter().filter_map(|source| spent.remove(&source.text));
        needed.extend(earlier.flatten().map(|(.., lineage)| lineage));
    }
    for (path, file, _) in spent.into_values().flatten() {
        match store.files().remove_if(&path, Condition::IfVersion(file.version)).await {
            Ok(_) | Err(Cause::NotFound | Cause::WrongVersion { .. }) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
