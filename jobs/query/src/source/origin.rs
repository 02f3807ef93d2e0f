//! Where a script's files are: in the swarm, or in a folder of this machine.

use std::{
    collections::BTreeMap,
    fs, io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use dunlin_dag::Failure;
use dunlin_gossip::{codec, seam::Timestamp};
use dunlin_placement::{FilePath, Grant, Listed, Listing, Piece, Pin, Placed, Store};
use futures::{TryStreamExt, stream::BoxStream};
use parking_lot::Mutex;

use super::{
    glob::{Glob, Label, hive_labels},
    notes::Notebook,
};
use crate::{
    Error,
    error::no_such,
    extract::{
        File, Reader,
        findings::{Fatal, Findings},
    },
};

const MAX_FILES: usize = 100_000;

pub struct Found {
    pub path: FilePath,
    pub bytes: u64,
    pub labels: Vec<Label>,
}

/// The matches of a glob so far: files, and the files of folders.
#[derive(Default)]
struct Matches([Vec<Found>; 2]);

impl Matches {
    /// `name` is `path` as the glob would spell it.
    fn offer(&mut self, glob: &Glob, name: &str, path: FilePath, bytes: u64) {
        if let Some(found) = glob.matches(name) {
            let list = &mut self.0[usize::from(found.is_beneath)];
            list.extend((list.len() <= MAX_FILES).then_some(Found {
                path,
                bytes,
                labels: found.labels,
            }));
        }
    }

    fn best(self) -> Vec<Found> {
        self.0.into_iter().find(|it| !it.is_empty()).unwrap_or_default()
    }
}

pub struct Origin {
    pub store: Store,
    folder: Option<PathBuf>,
    /// Every file that a script reads is found and opened here, and so under this.
    pub grant: Grant,
    /// So that a path that is named twice is read as of one moment.
    opened: Mutex<BTreeMap<FilePath, Arc<File>>>,
    pub findings: Mutex<Findings>,
    pub notebook: Notebook,
}

impl Origin {
    pub fn new(store: Store, folder: Option<PathBuf>, grant: Grant) -> Self {
        Self {
            store,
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
        self.opened.lock().values().filter_map(|file| Some(file.snapshot.as_ref()?.pin())).collect()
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
            if let Some(file) = self.open(&path.parse()?).await? {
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
        let name: FilePath = text.parse().map_err(|error| format!("{error}"))?;
        let glob = Arc::new(Glob::new(name.as_str())?);
        let single = async |text: &str| {
            let found = |file: Arc<File>| Found {
                path: file.path.clone(),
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
        match found.len() {
            0 if glob.has_wildcards => Err(format!("no file matches {name}").into()),
            0 => Err(format!("no such file: {name}{}", self.likely(name.as_str()).await).into()),
            1..=MAX_FILES => Ok(found),
            _ => Err(format!("{name} matches more than {MAX_FILES} files").into()),
        }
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
            let root = root.to_owned();
            return on_disk(move || walk(&root, &glob)).await;
        }
        let prefix = if glob.has_wildcards { glob.prefix.clone() } else { glob.folder() };
        let (mut listing, mut matches) = (self.list(&prefix, true), Matches::default());
        while let Some(Listed::File(path, summary)) = listing.try_next().await? {
            matches.offer(&glob, path.clone().as_str(), path, summary.size - summary.start);
        }
        Ok(matches.best())
    }

    pub async fn open(&self, path: &FilePath) -> Result<Option<Arc<File>>, Error> {
        self.grant.may_read(path.as_str()).map_err(|denied| denied.within(path))?;
        if let Some(file) = self.opened.lock().get(path) {
            return Ok(Some(file.clone()));
        }
        let (files, path) = (self.store.files(), path.clone());
        let file = if self.folder.is_some() {
            let piece_bytes = self.store.ring().settings.extent_bytes;
            on_disk(move || {
                in_place(path.clone(), piece_bytes)
                    .map_err(|error| format!("cannot read {path}: {error}").into())
            })
            .await?
        } else if let Some(snapshot) = files.snapshot(&path).await? {
            let (pieces, modified) = (files.locate(&snapshot).await?, snapshot.summary.modified);
            Some(File {
                path,
                reader: Reader::Client(files.clone().into()),
                pieces,
                modified,
                snapshot: Some(snapshot),
            })
        } else {
            None
        };
        Ok(file
            .map(|file| self.opened.lock().entry(file.path.clone()).or_insert(file.into()).clone()))
    }

    /// Gives a bad line its number, which takes reading the file up to its split.
    pub async fn explain(&self, failure: Failure) -> Failure {
        let Failure::Certain { detail, .. } = &failure else { return failure };
        let Ok(Some(fatal @ Fatal { after: Some((start, line_end)), .. })) = codec::decode(detail)
        else {
            return failure;
        };
        let Some(file) = self.opened.lock().get(&fatal.path).cloned() else { return failure };
        let count = |lines, chunk: Bytes| async move {
            Ok(lines + memchr::memchr_iter(line_end, &chunk).count() as u64)
        };
        let lines_before = file.read(file.range().start..start).try_fold(0, count).await.ok();
        Failure::Certain { message: fatal.describe(lines_before), detail: Bytes::new() }
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| error.to_string())?
}

fn walk(root: &Path, glob: &Glob) -> Result<Vec<Found>, Error> {
    let (root, mut matches) = (root.to_string_lossy(), Matches::default());
    let (root, folder) = (root.trim_end_matches('/'), glob.folder());
    let start = format!("{root}{folder}");
    if !Path::new(&start).is_dir() {
        return Ok(Vec::new());
    }
    // Folders that match are entered only if no file does.
    for depth in [glob.depth(), usize::MAX] {
        for entry in
            walkdir::WalkDir::new(&start).max_depth(depth).follow_links(true).sort_by_file_name()
        {
            let (path, metadata) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
                Ok((metadata, entry)) => (entry.into_path(), Ok(metadata)),
                Err(error) => (error.path().unwrap_or(Path::new(&start)).into(), Err(error)),
            };
            let path = path.to_string_lossy();
            let name = &path[root.len()..];
            match metadata {
                Ok(metadata) if metadata.is_file() && glob.matches(name).is_some() => {
                    matches.offer(glob, name, path.parse()?, metadata.len())
                }
                Err(error) if glob.matches(name).is_some() => return Err(error.to_string().into()),
                _ => {}
            }
        }
        if !matches.0[0].is_empty() {
            break;
        }
    }
    Ok(matches.best())
}

/// Describes a file of this machine as if it were stored, so that it can be divided alike.
fn in_place(path: FilePath, piece_bytes: u32) -> io::Result<Option<File>> {
    let metadata = match fs::metadata(path.as_str()) {
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            return Ok(None);
        }
        metadata => metadata?,
    };
    if metadata.is_dir() {
        return Ok(None);
    } else if !metadata.is_file() {
        return Err(io::Error::other(
            "it is a pipe or a device, and a script reads its files more than once",
        ));
    }
    let (file, size) = (fs::File::open(path.as_str())?, metadata.len());
    let placed = |offset: u64| {
        let (length, mut last_byte) = ((size - offset).min(piece_bytes.into()), [0]);
        file.read_exact_at(&mut last_byte, offset + length - 1)?;
        let name = codec::encode(&(
            &path,
            metadata.ino(),
            metadata.ctime(),
            metadata.ctime_nsec(),
            size,
            offset,
        ));
        Ok(Placed {
            offset,
            piece: Piece::outside(&name, length as u32, last_byte[0]),
            holders: Vec::new(),
        })
    };
    let pieces = (0..size).step_by(piece_bytes as usize).map(placed).collect::<io::Result<_>>()?;
    let modified = Timestamp(1000 * metadata.mtime().max(0) as u64);
    Ok(Some(File {
        reader: Reader::Disk(path.clone(), None),
        path,
        pieces,
        modified,
        snapshot: None,
    }))
}
