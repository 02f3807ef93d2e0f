//! What the leaves of a vertex's plan read from.

use std::{collections::BTreeMap, sync::Arc};

use arrow::array::RecordBatch;
use bytes::Bytes;
use datafusion::execution::TaskContext;
use dunlin_dag::{Context, Pick};
use dunlin_gossip::codec;
use futures::{StreamExt, stream::BoxStream};

use crate::{
    Error,
    host::Host,
    ipc,
    plan::leaf::{Deal, Source},
};

pub struct Inputs {
    pub context: Arc<Context>,
    pub host: Arc<Host>,
    /// By the number of the scan.
    pub(super) shares: BTreeMap<usize, Bytes>,
}

impl Inputs {
    pub fn of(task: &TaskContext) -> Result<Arc<Self>, Error> {
        task.session_config()
            .get_extension()
            .ok_or_else(|| Error::Failed("a stage runs only in a vertex".into()))
    }

    pub fn open(
        &self,
        source: &Source,
        partition: usize,
        batch_rows: usize,
    ) -> Result<BoxStream<'static, Result<RecordBatch, Error>>, Error> {
        let context = self.context.clone();
        Ok(match source.clone() {
            Source::Stored(number, scan, sieves) => {
                let parts = codec::decode(&self.shares.get(&number).cloned().unwrap_or_default())?;
                let batches = scan.batches(parts, batch_rows, self.host.clone())?;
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
