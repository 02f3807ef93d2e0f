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
use crate::{Epoch, Error, FilePath, Result, path::SYSTEM_FOLDER};

const PAGE_ENTRIES: usize = 1024;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Listed {
    File(FilePath, Summary),
    /// A prefix, ending in `/`, that has files under it.
    Folder(String),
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
        self.listing(prefix, recursive, true)
    }

    /// Like [`Files::list`], but as any one node that answers has last heard (G6).
    pub fn list_stale(&self, prefix: &str, recursive: bool) -> BoxStream<'static, Result<Listed>> {
        self.listing(prefix, recursive, false)
    }

    fn listing(
        &self,
        prefix: &str,
        recursive: bool,
        is_strict: bool,
    ) -> BoxStream<'static, Result<Listed>> {
        let start =
            (self.clone(), prefix.to_owned(), Some(KeyRange::with_prefix(prefix.as_bytes())));
        let pages = stream::try_unfold(start, move |(files, prefix, paths)| async move {
            let Some(paths) = paths.filter(|paths| !paths.is_empty()) else {
                return Ok::<_, Error>(None);
            };
            let list = |epoch| List { epoch, paths: paths.clone(), is_strict };
            let mut page: Page = match is_strict {
                true => files.ask(&prefix, list).await?,
                false => files.ask_anyone(&prefix, list).await?,
            };
            page.files.retain(|(path, _)| !path.is_system() || prefix.starts_with(SYSTEM_FOLDER));
            let (listed, rest) = roll_up(page, (!recursive).then_some(prefix.len()));
            Ok(Some((stream::iter(listed).map(Ok), (files, prefix, rest))))
        });
        pages.try_flatten().boxed()
    }
}

/// Shows each path that has a `/` after `prefix_bytes` as its folder, and skips the rest of the
/// last folder, so that a huge one costs one page.
fn roll_up(
    Page { files, mut rest }: Page,
    prefix_bytes: Option<usize>,
) -> (Vec<Listed>, Option<KeyRange>) {
    let folder_of = |path: &FilePath| {
        let (path, start) = (path.as_str(), prefix_bytes?);
        Some(path[..=start + path.get(start..)?.find('/')?].to_owned())
    };
    let mut listed: Vec<_> = files
        .into_iter()
        .map(|(path, summary)| folder_of(&path).map_or(Listed::File(path, summary), Listed::Folder))
        .collect();
    listed.dedup();
    if let (Some(Listed::Folder(last)), Some(rest)) = (listed.last(), &mut rest)
        && let Some(past) = KeyRange::with_prefix(last.as_bytes()).end
    {
        rest.start = past.max(rest.start.clone());
    }
    (listed, rest)
}
