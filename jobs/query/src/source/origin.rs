//! Where a script's files are: in the swarm, in a folder of this machine, or outside both.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use dunlin_dag::Failure;
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Grant, Listed, Listing, Pin, Snapshot, Store};
use futures::{TryStreamExt, stream::BoxStream};
use parking_lot::Mutex;

use super::{
    glob::{Glob, hive_labels},
    matches::{Found, Matches, within_limit},
    notes::Notebook,
};
use crate::{
    Error,
    catalog::{Catalog, Dealings, Table},
    error::no_such,
    extract::{
        File, FileName, Reader,
        findings::{Fatal, Findings},
    },
    outside::{Location, Outline, Site, disk},
};

pub struct Origin {
    pub store: Store,
    folder: Option<PathBuf>,
    /// Every file that a script reads is found and opened here, and so under this.
    pub grant: Grant,
    /// So that a path that is named twice is read as of one moment. Each is with its site, encoded,
    /// since two stores may have objects of one name.
    opened: Mutex<BTreeMap<(FileName, Bytes), Arc<File>>>,
    pins: Mutex<BTreeSet<Pin>>,
    pub tables: Dealings,
    pub findings: Mutex<Findings>,
    pub notebook: Notebook,
}

impl Origin {
    pub fn new(catalog: &Arc<Catalog>, folder: Option<PathBuf>, grant: Grant) -> Self {
        Self {
            store: catalog.store.clone(),
            tables: Dealings::new(catalog.clone()),
            pins: Mutex::default(),
            folder,
            grant,
            opened: Mutex::default(),
            findings: Mutex::default(),
            notebook: Notebook::default(),
        }
    }

    pub fn is_swarm(&self) -> bool {
        self.folder.is_none()
    }

    pub fn pins(&self) -> Vec<Pin> {
        self.pins.lock().iter().cloned().collect()
    }

    pub fn pin(&self, pin: Pin) {
        self.pins.lock().insert(pin);
    }

    /// For a script that has changed something: a path that it names from now on is read anew.
    pub fn forget_files(&self) {
        self.opened.lock().clear();
    }

    /// What `text` may mean: in a folder, an absolute path is looked for there first.
    fn roots(&self, text: &str) -> Vec<&Path> {
        let machine = (self.folder.is_some() && text.starts_with('/')).then_some(Path::new("/"));
        [self.folder.as_deref().unwrap_or(Path::new("/"))].into_iter().chain(machine).collect()
    }

    /// The one file of that name.
    pub async fn file(&self, text: &str) -> Result<Option<Arc<File>>, Error> {
        let name: FilePath = text.parse().map_err(|error| format!("{error}"))?;
        for root in self.roots(text) {
            let path = format!("{}{name}", root.to_string_lossy().trim_end_matches('/'));
            if let Some(file) = self.open(&path.as_str().into(), &Site::Script).await? {
                return Ok(Some(file));
            }
        }
        Ok(None)
    }

    pub async fn whole_file(&self, text: &str, most_bytes: u64) -> Result<Bytes, Error> {
        let file = self.file(text).await?.ok_or_else(|| format!("no such file: {text}"))?;
        file.front(most_bytes).await
    }

    /// The files that a path, a folder's name or a glob stands for, in order.
    pub async fn find(&self, text: &str) -> Result<Vec<Found>, Error> {
        if !crate::outside::split_url(text).0.is_empty() {
            return Err(Error::Failed(
                "a URL is read through a dataset: CREATE DATASET name FROM \"s3://…\"".into(),
            ));
        }
        let (found, name) = (self.find_any(text).await?, text.parse::<FilePath>()?);
        match found.len() {
            0 if Glob::new(name.as_str())?.has_wildcards => {
                Err(format!("no file matches {name}").into())
            }
            0 => Err(format!("no such file: {name}{}", self.likely(name.as_str()).await).into()),
            _ => within_limit(found, name.as_str()),
        }
    }

    /// The same for a dataset, which may have none there.
    pub async fn find_at(&self, Location { text, site }: &Location) -> Result<Vec<Found>, Error> {
        let found = match site.is_outside() {
            true => site.find(&self.store, text).await?,
            false => self.find_any(text).await?,
        };
        within_limit(found, text)
    }

    /// The one file of an immutable dataframe, whose reader has been admitted.
    pub async fn find_table(&self, table: &Table) -> Result<Found, Error> {
        let path = FileName::from(format!("`{}`", table.name).as_str());
        let file = self.stored(path.clone(), Site::Table, table.file.clone()).await?;
        self.opened.lock().insert((path.clone(), codec::encode(&Site::Table)), file.into());
        Ok(Found { path, site: Site::Table, bytes: table.file.summary.size, labels: Vec::new() })
    }

    async fn find_any(&self, text: &str) -> Result<Vec<Found>, Error> {
        let name: FilePath = text.parse().map_err(|error| format!("{error}"))?;
        let glob = Arc::new(Glob::new(name.as_str())?);
        let single = async |text: &str| {
            let found = |file: Arc<File>| Found {
                path: file.path.clone(),
                site: Site::Script,
                bytes: file.bytes(),
                labels: hive_labels(text),
            };
            Ok::<Vec<_>, Error>(self.file(text).await?.map(found).into_iter().collect())
        };
        let unescaped = &glob.prefix[usize::from(!text.starts_with('/'))..];
        let mut found = match glob.has_wildcards {
            _ if !self.grant.covers(name.as_str()) && self.grant.may_list(&glob.prefix).is_ok() => {
                Vec::new()
            }
            true if text.contains('*') => Vec::new(),
            // Such as `report [final].csv`.
            true => single(text).await?,
            false => single(unescaped).await?,
        };
        for root in self.roots(text) {
            if found.is_empty() {
                found = self.matches(root, glob.clone()).await?;
            }
        }
        Ok(found)
    }

    fn list(
        &self,
        prefix: &str,
        recursive: bool,
    ) -> BoxStream<'static, dunlin_placement::Result<Listed>> {
        self.store
            .files()
            .listing(Listing { grant: self.grant.clone(), ..Listing::new(prefix, recursive) })
    }

    /// A hint at a neighbour that `path` may have meant.
    async fn likely(&self, path: &str) -> String {
        const NEIGHBOURS: usize = 1000;
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let names: Vec<String> = match &self.folder {
            Some(root) => {
                let entries = fs::read_dir(root.join(folder.trim_start_matches('/')))
                    .into_iter()
                    .flatten()
                    .flatten();
                entries.take(NEIGHBOURS).map(|it| it.file_name().to_string_lossy().into()).collect()
            }
            None => {
                let name = |listed| match listed {
                    Listed::File(path, _) => path.as_str()[folder.len() + 1..].to_owned(),
                    Listed::Folder(path) => path[folder.len() + 1..].to_owned(),
                };
                let listing =
                    futures::StreamExt::take(self.list(&format!("{folder}/"), false), NEIGHBOURS);
                listing.map_ok(name).try_collect().await.unwrap_or_default()
            }
        };
        no_such("file", name, names)
            .split_once("; did")
            .map_or(String::new(), |(_, hint)| format!("; did{hint}"))
    }

    async fn matches(&self, root: &Path, glob: Arc<Glob>) -> Result<Vec<Found>, Error> {
        if self.folder.is_some() {
            return disk::find(root.to_owned(), glob).await;
        }
        let prefix = if glob.has_wildcards { glob.prefix.clone() } else { glob.folder() };
        let (mut listing, mut matches) = (self.list(&prefix, true), Matches::default());
        while let Some(Listed::File(path, summary)) = listing.try_next().await? {
            matches.offer(&glob, path.as_str(), path.as_str().into(), summary.size - summary.start);
        }
        Ok(matches.best())
    }

    async fn stored(&self, path: FileName, site: Site, snapshot: Snapshot) -> Result<File, Error> {
        let (files, modified) = (self.store.files(), snapshot.summary.modified);
        let (pieces, reader) =
            (files.locate(&snapshot).await?, Reader::Client(files.clone().into()));
        self.pin(snapshot.pin());
        Ok(File { path, site, reader, pieces, modified, snapshot: Some(snapshot) })
    }

    pub async fn open(&self, path: &FileName, site: &Site) -> Result<Option<Arc<File>>, Error> {
        if let Site::Script = site {
            self.grant.may_read(path.as_str()).map_err(|denied| denied.within(path))?;
        }
        let name = (path.clone(), codec::encode(site));
        if let Some(file) = self.opened.lock().get(&name) {
            return Ok(Some(file.clone()));
        }
        let unstored = |site, reader, Outline { pieces, modified }| File {
            path: path.clone(),
            site,
            reader,
            pieces,
            modified,
            snapshot: None,
        };
        let file = match site {
            Site::Script if self.folder.is_some() => {
                let outline =
                    disk::open(path.clone(), self.store.ring().settings.extent_bytes).await?;
                outline.map(|(mark, it)| {
                    unstored(Site::Local(mark), Reader::Disk(path.clone(), Some(mark), None), it)
                })
            }
            Site::Script => match self.store.files().snapshot(&path.as_str().parse()?).await? {
                Some(snapshot) => Some(self.stored(path.clone(), Site::Script, snapshot).await?),
                None => None,
            },
            Site::Table => None,
            outside => outside.open(&self.store, path).await?.map(|(site, outline)| {
                let reader =
                    Reader::Outside((self.store.clone(), site.clone(), path.clone()).into(), None);
                unstored(site, reader, outline)
            }),
        };
        Ok(file.map(|file| self.opened.lock().entry(name).or_insert(file.into()).clone()))
    }

    /// Gives a bad line its number, which takes reading the file up to its split.
    pub async fn explain(&self, failure: Failure) -> Failure {
        let Failure::Certain { detail, .. } = &failure else { return failure };
        let Ok(Some(fatal @ Fatal { after: Some((start, line_end)), .. })) = codec::decode(detail)
        else {
            return failure;
        };
        let alike =
            Vec::from_iter(self.opened.lock().values().filter(|it| it.path == fatal.path).cloned());
        let [file] = &alike[..] else { return failure };
        let count = |lines, chunk: Bytes| async move {
            Ok(lines + memchr::memchr_iter(line_end, &chunk).count() as u64)
        };
        let lines_before = file.read(file.range().start..start).try_fold(0, count).await.ok();
        Failure::Certain { message: fatal.describe(lines_before), detail: Bytes::new() }
    }
}
