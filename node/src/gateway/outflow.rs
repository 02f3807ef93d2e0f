//! Answers that stream. Each holds memory or a job, and lets go when its client stops reading.

use std::{future::ready, sync::Arc};

use arrow::{
    array::RecordBatch,
    datatypes::{Schema, SchemaRef},
};
use bytes::Bytes;
use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::mpsc;

use super::{Shared, room::Place};
use crate::{Answer, Error, ErrorKind, Result};

/// A client must read this much within `client_timeout`.
const SLICE_BYTES: usize = 256 << 10;

/// `None` is the end. A channel that just closes must not be taken for that (G4).
type Message<T> = Result<Option<T>>;

impl Shared {
    async fn pour<T>(
        &self,
        items: impl Stream<Item = Result<T>>,
        channel: mpsc::Sender<Message<T>>,
    ) {
        let mut messages = std::pin::pin!(items.map_ok(Some).chain(stream::once(ready(Ok(None)))));
        while let Some(message) = messages.next().await {
            let has_failed = message
                .as_ref()
                .inspect_err(|cause| tracing::warn!(%cause, "an answer was cut short"))
                .is_err();
            if channel.send_timeout(message, self.limits.client_timeout).await.is_err()
                || has_failed
            {
                return;
            }
        }
    }

    /// It waits for the first bytes, so that a file that cannot be read gets a proper error.
    /// What is too small to need a place is read whole.
    pub async fn download(
        self: &Arc<Self>,
        mut chunks: BoxStream<'static, Result<Bytes>>,
        place: Place,
    ) -> Result<impl Stream<Item = Result<Bytes>> + Send + Sync + use<>> {
        if place.is_none() {
            let few: Vec<_> = chunks.try_collect().await?;
            return Ok(stream::iter(few).map(Ok).left_stream());
        }
        let first = chunks.try_next().await?;
        Ok(self.relay(stream::iter(first.map(Ok)).chain(chunks).boxed(), place).right_stream())
    }

    /// It reads one slice ahead of its client.
    pub fn relay(
        self: &Arc<Self>,
        chunks: BoxStream<'static, Result<Bytes>>,
        place: Place,
    ) -> impl Stream<Item = Result<Bytes>> + Send + Sync + use<> {
        let (shared, (channel, messages)) = (self.clone(), mpsc::channel(1));
        let slices = |mut chunk: Bytes| {
            let next = move || {
                Some(chunk.split_to(SLICE_BYTES.min(chunk.len()))).filter(|it| !it.is_empty())
            };
            stream::iter(std::iter::from_fn(next).map(Ok))
        };
        self.spawn(async move {
            shared.pour(chunks.map_ok(slices).try_flatten(), channel).await;
            drop(place);
        });
        received(messages)
    }

    /// The last rowset of a script.
    pub fn rows(
        self: &Arc<Self>,
        answer: Answer,
        place: Place,
    ) -> (SchemaRef, BoxStream<'static, Result<RecordBatch>>) {
        let schema = answer.rowsets().last().map_or(Schema::empty().into(), |last| last.schema());
        let (shared, (channel, messages)) = (self.clone(), mpsc::channel(1));
        self.spawn(async move {
            let last = answer.rowsets().pop().map(|last| last.batches());
            shared.pour(stream::iter(last).flatten(), channel).await;
            drop(place);
        });
        (schema, received(messages).boxed())
    }
}

fn received<T: Send>(
    messages: mpsc::Receiver<Message<T>>,
) -> impl Stream<Item = Result<T>> + use<T> {
    let cut =
        || Err(Error::new(ErrorKind::Other, "the answer was not read within `client_timeout`"));
    stream::try_unfold(messages, move |mut messages| async move {
        Ok(messages.recv().await.unwrap_or_else(cut)?.map(|item| (item, messages)))
    })
}
