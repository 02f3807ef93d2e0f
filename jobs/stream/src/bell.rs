//! Being told that a book has grown.
//!
//! A book's owner tells the file's first live home of each append. A peer keeps one call waiting at each such
//! home, for all the files that it follows there: a call for each would use up the connection.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use dunlin_gossip::{Call, Contact, NodeId, seam::Lane};
use dunlin_placement::{FilePath, Store, Summary, Version};
use dunlin_query::stream::TABLES;
use futures::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::folder;

const HELD_FOR: Duration = Duration::from_millis(500);
const RETRY_AFTER: Duration = Duration::from_millis(50);
/// A follower looks for itself after so long, in case its home has been cut off from the others.
const TRUSTED_FOR: Duration = Duration::from_secs(2);

type Versions = Vec<(FilePath, Version)>;

/// Answered with those that are past the given versions, once there are any.
#[derive(Serialize, Deserialize)]
struct Await(Versions);

impl Call for Await {
    const METHOD: &'static str = "stream.await";
    type Reply = Versions;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

/// The catalog would say the same, but it gathers changes for some milliseconds first.
#[derive(Serialize, Deserialize)]
struct Grown(FilePath, Version);

impl Call for Grown {
    const METHOD: &'static str = "stream.grown";
    type Reply = ();
}

pub fn ring(store: &Store, path: &FilePath, version: Version) {
    if let Some(home) = store.files().first_home(path) {
        store.rpc().notify(home, Grown(path.clone(), version), HELD_FOR);
    }
}

/// What a node has heard of the tables' files and the streams'. It may be late.
#[derive(Default)]
pub struct Heard {
    files: Mutex<BTreeMap<FilePath, Summary>>,
    /// The names whose files have come or gone.
    stirred: Mutex<BTreeSet<String>>,
    changes: watch::Sender<()>,
}

/// Of the table that a file is, or belongs to.
fn name_in(path: &FilePath) -> Option<String> {
    let rest = [TABLES, folder::ROOT].iter().find_map(|root| path.as_str().strip_prefix(root))?;
    rest.split('/').next().map(Into::into)
}

impl Heard {
    pub async fn serve(store: &Store) -> dunlin_placement::Result<Arc<Self>> {
        let heard = Arc::new(Self::default());
        for root in [TABLES, folder::ROOT] {
            let heard = heard.clone();
            store.observe(root, move |path, file| heard.note(path, file)).await?;
        }
        store.rpc().router.on(&heard, async |heard: Arc<Self>, Await(known)| {
            timeout(HELD_FOR, heard.news(&known)).await.unwrap_or_default()
        });
        store.rpc().router.on(&heard, async |heard: Arc<Self>, Grown(path, version)| {
            if let Some(file) = heard.files.lock().get_mut(&path) {
                file.version = version.max(file.version);
            }
            heard.changes.send_replace(());
        });
        Ok(heard)
    }

    fn note(&self, path: FilePath, file: Option<Summary>) {
        let before = match file {
            Some(file) => self.files.lock().insert(path.clone(), file),
            None => self.files.lock().remove(&path),
        };
        if before.map(|it| it.generation) != file.map(|it| it.generation) {
            self.stirred.lock().extend(name_in(&path));
        }
        self.changes.send_replace(());
    }

    async fn news(&self, known: &Versions) -> Versions {
        let mut changes = self.changes.subscribe();
        loop {
            let newer = |(path, known): &(FilePath, Version)| {
                Some((path.clone(), self.file(path).map(|it| it.version).filter(|it| it > known)?))
            };
            let news: Vec<_> = known.iter().filter_map(newer).collect();
            if !news.is_empty() || changes.changed().await.is_err() {
                return news;
            }
        }
    }

    pub fn file(&self, path: &FilePath) -> Option<Summary> {
        self.files.lock().get(path).copied()
    }

    pub fn files_in(&self, folder: &str) -> Vec<FilePath> {
        let (files, Ok(first)) = (self.files.lock(), folder.parse::<FilePath>()) else {
            return Vec::new();
        };
        let paths = files.range(first..).map(|(path, _)| path);
        paths.take_while(|it| it.as_str().starts_with(folder)).cloned().collect()
    }

    pub fn stir_all(&self) {
        let paths: Vec<_> = self.files.lock().keys().cloned().collect();
        self.stirred.lock().extend(paths.iter().filter_map(name_in));
    }

    /// Takes those that `may_take`.
    pub fn take_stirred(&self, may_take: impl Fn(&String) -> bool) -> Vec<String> {
        self.stirred.lock().extract_if(.., may_take).collect()
    }
}

pub struct Bell {
    store: Store,
    /// With the newest version that each is known to have. `None` while no task asks for news.
    followed: Mutex<Option<BTreeMap<FilePath, watch::Sender<Version>>>>,
    newly_followed: Notify,
}

/// For one file.
pub struct Ear(watch::Receiver<Version>);

impl Ear {
    /// Returns when the file is likely to be past `version`.
    pub async fn wait_past(&mut self, version: Version) {
        timeout(TRUSTED_FOR, self.0.wait_for(|it| *it > version)).await.ok();
    }

    /// For a file that is absent, and so has no version.
    pub async fn wait(&mut self) {
        timeout(TRUSTED_FOR, self.0.changed()).await.ok();
    }
}

impl Bell {
    pub fn new(store: Store) -> Arc<Self> {
        Arc::new(Self { store, followed: Mutex::default(), newly_followed: Notify::new() })
    }

    pub fn listen(self: &Arc<Self>, path: &FilePath) -> Ear {
        let mut followed = self.followed.lock();
        let followed = followed.get_or_insert_with(|| {
            self.store.rpc().env.spawn(self.clone().ask_for_news());
            BTreeMap::new()
        });
        let new = || {
            self.newly_followed.notify_one();
            watch::Sender::default()
        };
        Ear(followed.entry(path.clone()).or_insert_with(new).subscribe())
    }

    /// `None` once nobody listens.
    fn by_home(&self) -> Option<BTreeMap<Contact, Versions>> {
        let (mut followed, mut by_home) = (self.followed.lock(), BTreeMap::<_, Versions>::new());
        followed.as_mut()?.retain(|_, ears| !ears.is_closed());
        followed.take_if(|it| it.is_empty());
        for (path, version) in followed.as_ref()? {
            if let Some(home) = self.store.files().first_home(path) {
                by_home.entry(home).or_default().push((path.clone(), *version.borrow()));
            }
        }
        Some(by_home)
    }

    async fn ask(&self, home: Contact, known: Versions) -> NodeId {
        match self.store.rpc().call(&home, &Await(known), 2 * HELD_FOR).await {
            Ok(news) => {
                for (path, version) in news {
                    let followed = self.followed.lock();
                    followed
                        .as_ref()
                        .and_then(|it| it.get(&path))
                        .map(|it| it.send_replace(version));
                }
            }
            Err(_) => sleep(RETRY_AFTER).await,
        }
        home.id
    }

    async fn ask_for_news(self: Arc<Self>) {
        let (mut calls, mut asked) = (FuturesUnordered::new(), BTreeSet::new());
        while let Some(by_home) = self.by_home() {
            let unasked = by_home.into_iter().filter(|(home, _)| asked.insert(home.id));
            calls.extend(unasked.map(|(home, known)| self.ask(home, known)));
            tokio::select! {
                Some(home) = calls.next() => drop(asked.remove(&home)),
                () = self.newly_followed.notified() => {
                    (calls, asked) = Default::default();
                    // Followers come in crowds, and each call that is given up stays held for a while.
                    sleep(RETRY_AFTER / 2).await;
                }
            }
        }
    }
}
