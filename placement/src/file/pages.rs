//! What a head has no room for, stored as extents. A page never changes, so it is safe to cache.

use std::{
    any::Any,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_gossip::codec;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::time::Instant;

use crate::{
    Error, ExtentId, Result,
    extent::{Extents, Owner},
};

/// Counted as stored. Decoded, pages take about twice that.
const CACHE_BYTES: usize = 16 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRef {
    pub extent: ExtentId,
    length: u32,
}

#[async_trait]
pub trait Backing: Send + Sync {
    async fn put(&self, owner: Owner, bytes: Bytes) -> Result<ExtentId>;
    async fn get(&self, id: ExtentId, length: u32) -> Result<Bytes>;
}

/// One pass over the holders: whoever needs the page retries with a deadline of their own.
#[async_trait]
impl Backing for Extents {
    async fn put(&self, owner: Owner, bytes: Bytes) -> Result<ExtentId> {
        self.store_page(owner, bytes).await
    }

    async fn get(&self, id: ExtentId, length: u32) -> Result<Bytes> {
        Ok(self.read(id, 0..length, Instant::now()).await?.0)
    }
}

#[derive(Default)]
struct Cache {
    pages: BTreeMap<ExtentId, Arc<dyn Any + Send + Sync>>,
    oldest_first: VecDeque<PageRef>,
    bytes: usize,
}

impl Cache {
    fn insert(&mut self, page: PageRef, decoded: Arc<dyn Any + Send + Sync>) {
        if self.pages.insert(page.extent, decoded).is_none() {
            self.oldest_first.push_back(page);
            self.bytes += page.length as usize;
        }
        while self.bytes > CACHE_BYTES
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.pages.remove(&oldest.extent);
            self.bytes -= oldest.length as usize;
        }
    }
}

#[derive(Clone)]
pub struct Pages {
    backing: Arc<dyn Backing>,
    cache: Arc<Mutex<Cache>>,
}

impl Pages {
    pub fn new(backing: impl Backing + 'static) -> Self {
        Self { backing: Arc::new(backing), cache: Arc::default() }
    }

    pub async fn store<T: Serialize + Send + Sync + 'static>(
        &self,
        owner: &Owner,
        content: T,
    ) -> Result<PageRef> {
        let bytes = codec::encode(&content);
        let page = PageRef {
            length: bytes.len() as u32,
            extent: self.backing.put(owner.clone(), bytes).await?,
        };
        self.cache.lock().insert(page, Arc::new(content));
        Ok(page)
    }

    pub async fn load<T: DeserializeOwned + Send + Sync + 'static>(
        &self,
        page: PageRef,
    ) -> Result<Arc<T>> {
        let cached = self.cache.lock().pages.get(&page.extent).cloned();
        if let Some(content) = cached.and_then(|content| content.downcast().ok()) {
            return Ok(content);
        }
        let content: Arc<T> = codec::decode(&self.backing.get(page.extent, page.length).await?)
            .map(Arc::new)
            .map_err(|error| {
                Error::Damaged(format!("page {} cannot be read: {error}", page.extent))
            })?;
        self.cache.lock().insert(page, content.clone());
        Ok(content)
    }
}

#[cfg(test)]
pub(super) fn in_memory() -> (Pages, Owner) {
    #[derive(Default)]
    struct Memory(Mutex<Vec<Bytes>>);

    #[async_trait]
    impl Backing for Memory {
        async fn put(&self, _: Owner, bytes: Bytes) -> Result<ExtentId> {
            let mut pages = self.0.lock();
            pages.push(bytes);
            Ok(ExtentId((pages.len() as u128 - 1).to_le_bytes()))
        }

        async fn get(&self, id: ExtentId, _: u32) -> Result<Bytes> {
            Ok(self.0.lock()[u128::from_le_bytes(id.0) as usize].clone())
        }
    }

    (
        Pages::new(Memory::default()),
        Owner {
            path: "/test".parse().unwrap(),
            write: Default::default(),
            stamp: Default::default(),
        },
    )
}
