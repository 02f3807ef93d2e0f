//! What a writer says of a file beside its bytes. Nothing here reads it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::pages::{PageRef, Pages};
use crate::{Error, ExtentId, Result, extent::Owner};

/// It travels in one frame with its operation.
const MAX_LABEL_BYTES: usize = 768 << 10;
const MAX_INLINE_BYTES: usize = 768;

/// A digest of a file's bytes, as the writer that created it has worked it out. Listings show it,
/// and an append or a trim ends it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub digest: [u8; 16],
    /// Zero unless it is a digest of so many digests.
    pub parts: u16,
}

/// Any bytes, which last as long as the generation or until they are replaced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Label {
    Inline(Bytes),
    Paged(PageRef),
}

impl Default for Label {
    fn default() -> Self {
        Self::Inline(Bytes::new())
    }
}

impl Label {
    pub fn new(bytes: Bytes) -> Result<Self> {
        match bytes.len() {
            ..=MAX_LABEL_BYTES => Ok(Self::Inline(bytes)),
            _ => Err(Error::Invalid(format!("a file's label is at most {MAX_LABEL_BYTES} bytes"))),
        }
    }

    pub async fn shrink(&mut self, pages: &Pages, owner: &Owner) -> Result<()> {
        if let Self::Inline(bytes) = self
            && bytes.len() > MAX_INLINE_BYTES
        {
            *self = Self::Paged(pages.store(owner, bytes.clone()).await?);
        }
        Ok(())
    }

    pub async fn bytes(&self, pages: &Pages) -> Result<Bytes> {
        match self {
            Self::Inline(bytes) => Ok(bytes.clone()),
            Self::Paged(page) => Ok(Bytes::clone(&*pages.load(*page).await?)),
        }
    }

    pub fn page(&self) -> Option<ExtentId> {
        if let Self::Paged(page) = self { Some(page.extent) } else { None }
    }
}
