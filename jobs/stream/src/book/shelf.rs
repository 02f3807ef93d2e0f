//! From a book's file to its entries, for its owner and for whoever only reads it.

use std::sync::Arc;

use dunlin_gossip::codec;
use dunlin_placement::{Files, Snapshot};
use dunlin_query::stream::Reader;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    READ_BYTES,
    layers::Layers,
    record::Record,
    run::{Cache, Listing, Run},
};
use crate::Result;

/// A book's label.
#[derive(Default, Serialize, Deserialize)]
pub struct Shelf {
    /// The runs have the entries of the records before this offset.
    pub flushed: u64,
    pub runs: Vec<Listing>,
}

impl Shelf {
    pub async fn of(files: &Files, file: &Snapshot) -> Result<Self> {
        let label = files.label(file).await?;
        Ok(if label.is_empty() { Self::default() } else { codec::decode(&label)? })
    }

    pub async fn open(&self, reader: &Reader, cache: &Arc<Cache>) -> Result<Layers> {
        let runs = self.runs.iter().map(|it| Run::open(it.clone(), reader.clone(), cache.clone()));
        Ok(Layers { runs: try_join_all(runs).await?, ..Layers::default() })
    }

    /// Of the entries in memory it takes those that `is_wanted`.
    pub async fn load(
        &self,
        files: &Files,
        file: &Snapshot,
        cache: &Arc<Cache>,
        is_wanted: fn(&[u8]) -> bool,
    ) -> Result<Layers> {
        let (mut layers, mut offset) =
            (self.open(&Reader::Client(files.clone().into()), cache).await?, self.flushed);
        while offset < file.summary.size {
            for record in Record::read(files, file, offset, 4 * READ_BYTES).await? {
                layers.replay(&record, is_wanted);
                offset = record.end;
            }
        }
        Ok(layers)
    }
}
