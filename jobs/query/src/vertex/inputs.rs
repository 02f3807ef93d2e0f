//! What the leaves of a vertex's plan read from.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use bytes::Bytes;
use dunlin_dag::{Context, Pick};
use dunlin_gossip::codec;
use futures::{StreamExt, stream::BoxStream};
use parking_lot::Mutex;

use crate::{
    Error,
    extract::scan::Findings,
    ipc,
    plan::leaf::{Deal, Source, Stored},
};

pub struct Inputs {
    pub(super) context: Arc<Context>,
    /// By the number of the scan.
    pub(super) shares: BTreeMap<usize, Bytes>,
    pub(super) findings: Arc<Mutex<Findings>>,
}

impl Inputs {
    pub fn open(
        &self,
        source: &Source,
        partition: usize,
        schema: SchemaRef,
        batch_rows: usize,
    ) -> Result<BoxStream<'static, Result<RecordBatch, Error>>, Error> {
        let (context, share) =
            (self.context.clone(), |scan| self.shares.get(&scan).cloned().unwrap_or_default());
        Ok(match source.clone() {
            Source::Stored(number, stored, sieves) => {
                let (share, reader) = (share(number), context.clone());
                let batches = match stored {
                    Stored::Text(scan) => scan
                        .batches(schema, codec::decode(&share)?, reader, self.findings.clone())
                        .boxed(),
                    Stored::Parquet(scan) => {
                        scan.batches(codec::decode(&share)?, batch_rows, reader).boxed()
                    }
                };
                sieves
                    .into_iter()
                    .fold(batches, |rows, sieve| sieve.sift(rows, context.clone()).boxed())
            }
            Source::Channels(input, deal) => {
                let pick = match deal {
                    Deal::All => Pick::All,
                    Deal::ByProducer => Pick::Producer(partition),
                    Deal::Apart => Pick::Nth(partition),
                };
                ipc::batches(context.receive(input, pick)).boxed()
            }
        })
    }
}
