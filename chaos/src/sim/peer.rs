use std::sync::Arc;

use dunlin_placement::{
    Appended, Condition, Cut, Error, FilePath, Files, Listed, Payload, Result, Snapshot, Store,
    Summary, Written,
};
use futures::TryStreamExt;

use super::network::Endpoint;

/// A simulated node or client.
#[derive(Clone)]
pub struct Peer {
    #[doc(hidden)]
    pub store: Store,
    /// The same peer as the `dunlin` crate shows it, for a program's own code. It has files, and no
    /// scripts, dataframes or streams.
    pub library: dunlin::Peer,
    pub(crate) endpoint: Arc<Endpoint>,
}

impl Peer {
    pub(super) fn new(store: Store, endpoint: Arc<Endpoint>) -> Self {
        Self { library: dunlin::Peer::simulated(store.clone()), store, endpoint }
    }
}

/// Shorthand for Dunlin's own scenarios, in the types of the layer below the library.
#[doc(hidden)]
impl Peer {
    pub fn files(&self) -> &Files {
        self.store.files()
    }

    pub async fn upload(&self, path: &FilePath, bytes: &[u8]) -> Result<Payload> {
        let mut upload = self.files().upload(path, Cut::Anywhere).for_append();
        upload.write(bytes).await?;
        upload.finish().await
    }

    pub async fn put(&self, path: &str, bytes: &[u8]) -> Result<Written> {
        let path = path.parse()?;
        self.files().put(&path, self.upload(&path, bytes).await?, Condition::Always).await
    }

    pub async fn append(&self, path: &str, bytes: &[u8]) -> Result<Written> {
        let path = path.parse()?;
        self.files().append(&path, self.upload(&path, bytes).await?, None).await
    }

    pub async fn remove(&self, path: &str) -> Result<Written> {
        self.files().remove(&path.parse()?).await
    }

    pub async fn append_or_defer(&self, path: &str, bytes: &[u8]) -> Result<Appended> {
        self.files()
            .append_or_defer(&path.parse()?, bytes.to_vec().into(), None, Default::default())
            .await
    }

    /// Reads without asking a majority.
    pub async fn read_stale(&self, path: &str) -> Result<Vec<u8>> {
        let snapshot = self.files().stale_snapshot(&path.parse()?).await?.ok_or(Error::NotFound)?;
        self.read_range(&snapshot, snapshot.summary.start..u64::MAX).await
    }

    pub async fn snapshot(&self, path: &str) -> Result<Snapshot> {
        self.files().snapshot(&path.parse()?).await?.ok_or(Error::NotFound)
    }

    pub async fn read(&self, path: &str) -> Result<Vec<u8>> {
        let snapshot = self.snapshot(path).await?;
        self.read_range(&snapshot, snapshot.summary.start..u64::MAX).await
    }

    pub async fn read_range(
        &self,
        snapshot: &Snapshot,
        range: std::ops::Range<u64>,
    ) -> Result<Vec<u8>> {
        Ok(self.files().read(snapshot, range).try_collect::<Vec<_>>().await?.concat())
    }

    /// Every file under `prefix`.
    pub async fn list(&self, prefix: &str) -> Result<Vec<(FilePath, Summary)>> {
        let listed: Vec<_> = self.files().list(prefix, true).try_collect().await?;
        let file = |listed| match listed {
            Listed::File(path, summary) => Some((path, summary)),
            Listed::Folder(_) => None,
        };
        Ok(listed.into_iter().filter_map(file).collect())
    }
}
