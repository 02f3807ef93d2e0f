//! Strict listing: a node catches its catalog up on a range of paths, and then scans it (G2).

use dunlin_gossip::{
    Call, Catalog, CatalogEntry, codec,
    seam::{KeyRange, Lane},
};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use serde::{Deserialize, Serialize};

use super::{Files, Summary, route::Routed};
use crate::{Epoch, Error, FilePath, Result};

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
        async |(files, catalog): (Files, Catalog), List { epoch, paths }| {
            files.routed(epoch, page(&files, &catalog, paths).await)
        },
    );
}

async fn page(files: &Files, catalog: &Catalog, paths: KeyRange) -> Result<Page> {
    let mut rest = files.registers.catch_up(catalog, paths.clone()).await?;
    let end = rest.as_ref().map(|rest| rest.start.clone()).or(paths.end.clone());
    let entries = catalog.scan(KeyRange { start: paths.start, end }, PAGE_ENTRIES).await?;
    if let Some(last) = entries.get(PAGE_ENTRIES - 1) {
        rest = Some(KeyRange { start: KeyRange::successor(&last.key), end: paths.end });
    }
    let mut files = Vec::new();
    for CatalogEntry { key, value, .. } in entries {
        let summary: Option<Summary> = codec::decode(&value).map_err(std::io::Error::from)?;
        if let Some(summary) = summary {
            files.push((String::from_utf8_lossy(&key).parse()?, summary));
        }
    }
    Ok(Page { files, rest })
}

impl Files {
    /// The files whose paths start with `prefix`, in order. Unless `recursive`, those with a
    /// further `/` are shown as their folder. The system's own files are left out.
    pub fn list(&self, prefix: &str, recursive: bool) -> BoxStream<'static, Result<Listed>> {
        let start =
            (self.clone(), prefix.to_owned(), Some(KeyRange::with_prefix(prefix.as_bytes())));
        let pages = stream::try_unfold(start, move |(files, prefix, paths)| async move {
            let Some(paths) = paths.filter(|paths| !paths.is_empty()) else {
                return Ok::<_, Error>(None);
            };
            let page: Page =
                files.ask(&prefix, |epoch| List { epoch, paths: paths.clone() }).await?;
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
    let visible = files.into_iter().filter(|(path, _)| !path.is_system());
    let mut listed: Vec<_> = visible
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
