//! Folders that nodes allow datasets to lie in. Only those nodes touch them, and others ask.

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{Call, NodeId, codec, seam::Lane};
use dunlin_placement::Store;
use futures::{Stream, StreamExt, TryStreamExt, future::join_all, stream};
use serde::{Deserialize, Serialize};

use super::{
    Outline, Site,
    disk::{self, Mark},
    split_url,
};
use crate::{
    Error,
    source::{Found, Glob},
};

const READ_BYTES: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(30);

/// Each is answered in bulk bytes.
#[derive(Serialize, Deserialize)]
enum Request {
    Find(String),
    Open(String, u32),
    Read(String, Option<Mark>, Range<u64>),
}

#[derive(Serialize, Deserialize)]
enum Refusal {
    NotAllowed,
    Failed(String),
}

impl Call for Request {
    const METHOD: &'static str = "script.folder";
    type Reply = Result<(), Refusal>;

    fn lane(&self) -> Lane {
        Lane::Bulk
    }
}

/// After links and `..` have been followed. What does not exist yet is judged by the folder above it.
fn is_allowed(path: &str, allowed: &[PathBuf]) -> bool {
    let real = Path::new(path).ancestors().find_map(|it| it.canonicalize().ok());
    let mut folders = allowed.iter().filter_map(|it| it.canonicalize().ok());
    real.is_some_and(|real| folders.any(|folder| real.starts_with(folder)))
}

async fn answer(allowed: &[PathBuf], request: Request) -> Result<Bytes, Refusal> {
    let failed = |error: Error| Refusal::Failed(error.to_string());
    let check = |path: &str| is_allowed(path, allowed).then_some(()).ok_or(Refusal::NotAllowed);
    match request {
        Request::Find(pattern) => {
            let glob = Glob::new(&pattern).map_err(Refusal::Failed)?;
            check(&glob.folder())?;
            let found = disk::find("/".into(), glob.into()).await.map_err(failed)?;
            found.iter().try_for_each(|it| check(it.path.as_str()))?;
            Ok(codec::encode(&found))
        }
        Request::Open(path, piece_bytes) => {
            check(&path)?;
            Ok(codec::encode(&disk::open(path.as_str().into(), piece_bytes).await.map_err(failed)?))
        }
        Request::Read(path, mark, range) => {
            check(&path)?;
            let range = range.start..range.end.min(range.start.saturating_add(READ_BYTES));
            let chunks: Vec<_> = disk::read(path.as_str().into(), mark, range)
                .try_collect()
                .await
                .map_err(failed)?;
            Ok(chunks.concat().into())
        }
    }
}

pub fn serve(store: &Store, allowed: &[PathBuf]) {
    let answering =
        async |allowed: Arc<[PathBuf]>, request, _| match answer(&allowed, request).await {
            Ok(bytes) => (Ok(()), bytes),
            Err(refusal) => (Err(refusal), Bytes::new()),
        };
    store.rpc().router.on_transfer(&Arc::from(allowed), answering);
}

async fn ask_node(
    store: &Store,
    node: NodeId,
    request: &Request,
) -> Result<Result<Bytes, Refusal>, String> {
    let contact = store.ring().member(node).map(|it| it.contact.clone());
    let contact = contact.ok_or_else(|| format!("{node}: it has left the swarm"))?;
    let reply = store.rpc().transfer(&contact, request, Bytes::new(), TIMEOUT).await;
    reply
        .map(|(outcome, bytes)| outcome.map(|()| bytes))
        .map_err(|error| format!("{contact}: {error}"))
}

fn nodes_of(site: &Site) -> Vec<NodeId> {
    if let Site::Folder(nodes, _) = site { nodes.clone() } else { Vec::new() }
}

async fn ask(store: &Store, site: &Site, request: Request) -> Result<Bytes, Error> {
    let (mut nodes, mut causes) = (nodes_of(site), String::new());
    nodes.sort_by_key(|node| (!store.rpc().is_me(*node), store.rpc().peers.doubts(*node)));
    for node in nodes {
        match ask_node(store, node, &request).await {
            Ok(Ok(bytes)) => return Ok(bytes),
            Ok(Err(Refusal::Failed(cause))) => causes += &format!("\n  {node}: {cause}"),
            Ok(Err(Refusal::NotAllowed)) => {
                causes += &format!("\n  {node}: its `allow_folders` does not hold all of that")
            }
            Err(cause) => causes += &format!("\n  {cause}"),
        }
    }
    Err(format!("no node gives it{causes}").into())
}

pub async fn find(store: &Store, site: &Site, pattern: &str) -> Result<Vec<Found>, Error> {
    Ok(codec::decode(&ask(store, site, Request::Find(pattern.into())).await?)?)
}

/// With the site that its readers are to be given.
pub async fn open(
    store: &Store,
    site: &Site,
    path: &str,
) -> Result<Option<(Site, Outline)>, Error> {
    let request = Request::Open(path.into(), store.ring().settings.extent_bytes);
    let opened: Option<(Mark, Outline)> = codec::decode(&ask(store, site, request).await?)?;
    Ok(opened.map(|(mark, mut outline)| {
        outline.pieces.iter_mut().for_each(|piece| piece.holders = nodes_of(site));
        (Site::Folder(nodes_of(site), Some(mark)), outline)
    }))
}

pub fn read(
    store: Store,
    site: Site,
    path: String,
    range: Range<u64>,
) -> impl Stream<Item = Result<Bytes, Error>> {
    let mark = if let Site::Folder(_, mark) = &site { *mark } else { None };
    let read = move |start: u64| {
        let (store, site, request) =
            (store.clone(), site.clone(), Request::Read(path.clone(), mark, start..range.end));
        async move { ask(&store, &site, request).await }
    };
    stream::iter((range.start..range.end).step_by(READ_BYTES as usize)).then(read)
}

/// Settles which nodes `file://NODE/…` or `file:///…` means: those that allow it and have files there.
/// Several must have the same, as on a shared mount. Otherwise one that was down would go unmissed.
pub async fn settle(store: &Store, text: &str) -> Result<Site, Error> {
    let (root, pattern) = split_url(text);
    let (wanted, request) = (&root["file://".len()..], Request::Find(pattern.into()));
    let members = store.ring().members.iter().map(|it| it.contact.id).collect::<Vec<_>>();
    let nodes: Vec<_> =
        members.into_iter().filter(|it| wanted.is_empty() || it.to_string() == wanted).collect();
    let answers = join_all(nodes.iter().map(|node| ask_node(store, *node, &request))).await;
    let mut by_files = BTreeMap::<Vec<_>, Vec<_>>::new();
    for (node, answer) in nodes.iter().zip(answers) {
        match answer {
            Ok(Ok(bytes)) => {
                let found: Vec<Found> = codec::decode(&bytes)?;
                by_files
                    .entry(found.into_iter().map(|it| (it.path, it.bytes)).collect())
                    .or_default()
                    .push(*node);
            }
            Ok(Err(Refusal::Failed(cause))) => {
                return Err(format!("cannot list {text}: {cause}").into());
            }
            Ok(Err(Refusal::NotAllowed)) | Err(_) => {}
        }
    }
    if by_files.len() > 1 {
        by_files.remove(&Vec::new());
    }
    match &Vec::from_iter(by_files.into_values())[..] {
        [] if nodes.is_empty() => {
            Err(format!("`{wanted}` is no node's id; a folder is file:///PATH or file://NODE/PATH")
                .into())
        }
        [] => Err(format!(
            "no node that answers allows {text}: start one with --set allow_folders=FOLDER"
        )
        .into()),
        [alike] => Ok(Site::Folder(alike.clone(), None)),
        several => Err(Error::Failed(format!(
            "nodes have different files at {text}: name each that is meant, as in file://{}{pattern} and file://{}{pattern}",
            several[0][0], several[1][0]
        ))),
    }
}
