//! Strict listing: a node asks a majority of every path's homes, a page at a time (G2).

use dunlin_gossip::{
    Call, Catalog, CatalogEntry,
    seam::{KeyRange, Lane},
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{Files, Summary, head::Synopsis, route::Routed};
use crate::{Epoch, Error, FilePath, Grant, Result, path::SYSTEM_FOLDER};

const PAGE_ENTRIES: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Listed {
    File(FilePath, Summary),
    /// A prefix, ending in the delimiter, that has files under it.
    Folder(String),
}

impl Listed {
    pub fn name(&self) -> &str {
        match self {
            Self::File(path, _) => path.as_str(),
            Self::Folder(prefix) => prefix,
        }
    }
}

/// Which files to list, and how.
#[derive(Debug, Clone, Default)]
pub struct Listing {
    pub prefix: String,
    /// A path that has it after the prefix is shown as its folder.
    pub delimiter: Option<String>,
    /// Only the files and folders whose names sort after it.
    pub after: Option<String>,
    pub grant: Grant,
    /// As any one node that answers has last heard (G6).
    pub is_stale: bool,
}

impl Listing {
    pub fn new(prefix: &str, recursive: bool) -> Self {
        Self {
            prefix: prefix.into(),
            delimiter: (!recursive).then(|| "/".into()),
            ..Self::default()
        }
    }

    pub fn folder_of<'a>(&self, path: &'a str) -> Option<&'a str> {
        let delimiter = self.delimiter.as_deref().filter(|it| !it.is_empty())?;
        let within = path.strip_prefix(&self.prefix)?.find(delimiter)?;
        Some(&path[..self.prefix.len() + within + delimiter.len()])
    }

    /// What is left of `paths` after `name`. A huge folder is skipped, and so costs one page.
    fn skip(&self, paths: KeyRange, name: &str) -> KeyRange {
        let past = self.folder_of(name).and_then(|it| KeyRange::with_prefix(it.as_bytes()).end);
        let next = past.unwrap_or_else(|| KeyRange::successor(name.as_bytes()));
        KeyRange { start: next.max(paths.start), ..paths }
    }

    fn roll_up(&self, files: Vec<(FilePath, Summary)>) -> Vec<Listed> {
        let is_shown = |(path, _): &(FilePath, _)| {
            self.grant.covers(path.as_str())
                && (!path.is_system() || self.prefix.starts_with(SYSTEM_FOLDER))
        };
        let listed = |(path, summary): (FilePath, _)| match self.folder_of(path.as_str()) {
            Some(folder) => Listed::Folder(folder.into()),
            None => Listed::File(path, summary),
        };
        let mut listed: Vec<_> = files.into_iter().filter(is_shown).map(listed).collect();
        listed.dedup();
        listed
    }
}

#[derive(Serialize, Deserialize)]
struct List {
    epoch: Epoch,
    paths: KeyRange,
    /// If not, the node's own catalog answers.
    is_strict: bool,
}

#[derive(Serialize, Deserialize)]
struct Page {
    files: Vec<(FilePath, Summary)>,
    rest: Option<KeyRange>,
}

impl Call for List {
    const METHOD: &'static str = "file.list";
    type Reply = Routed<Page>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

pub(super) fn serve(files: &Files, catalog: &Catalog) {
    let service = (files.clone(), catalog.clone());
    files.rpc.router.on(
        &service,
        async |(files, catalog): (Files, Catalog), List { epoch, paths, is_strict }| {
            files.routed(epoch, page(&files, &catalog, paths, is_strict).await)
        },
    );
}

async fn page(files: &Files, catalog: &Catalog, paths: KeyRange, is_strict: bool) -> Result<Page> {
    let (mut entries, mut rest) = match is_strict {
        true => files.registers.list(catalog, paths.clone()).await?,
        false => (catalog.scan(paths.clone(), PAGE_ENTRIES).await?, None),
    };
    entries.truncate(PAGE_ENTRIES);
    if let Some(last) = entries.get(PAGE_ENTRIES - 1) {
        rest = Some(KeyRange { start: KeyRange::successor(&last.key), end: paths.end });
    }
    let mut files = Vec::new();
    for CatalogEntry { key, value, .. } in entries {
        if let Some(summary) = Synopsis::decode(&value)?.file {
            files.push((FilePath::of_name(&key)?, summary));
        }
    }
    Ok(Page { files, rest })
}

impl Files {
    /// The files whose paths start with `prefix`, in order. Unless `recursive`, those with a
    /// further `/` are shown as their folder. The system's own files are shown only if asked for.
    pub fn list(&self, prefix: &str, recursive: bool) -> BoxStream<'static, Result<Listed>> {
        self.listing(Listing::new(prefix, recursive))
    }

    pub fn listing(&self, listing: Listing) -> BoxStream<'static, Result<Listed>> {
        let paths = match listing.grant.may_list(&listing.prefix) {
            Ok(paths) => listing.after.iter().fold(paths, |paths, name| listing.skip(paths, name)),
            Err(denied) => return stream::iter([Err(denied)]).boxed(),
        };
        let start = (self.clone(), listing, Some(paths));
        let pages = stream::try_unfold(start, |(files, listing, paths)| async move {
            let Some(paths) = paths.filter(|paths| !paths.is_empty()) else {
                return Ok::<_, Error>(None);
            };
            let list = |epoch| List { epoch, paths: paths.clone(), is_strict: !listing.is_stale };
            let page: Page = match listing.is_stale {
                false => files.ask(&listing.prefix, list).await?,
                true => files.ask_anyone(&listing.prefix, list).await?,
            };
            let listed = listing.roll_up(page.files);
            let skip_last = |rest| {
                listed.last().into_iter().fold(rest, |rest, last| listing.skip(rest, last.name()))
            };
            let rest = page.rest.map(skip_last);
            Ok(Some((stream::iter(listed).map(Ok), (files, listing, rest))))
        });
        pages.try_flatten().boxed()
    }
}
