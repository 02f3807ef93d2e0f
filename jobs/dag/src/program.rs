//! What a vertex runs, and what it may touch.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_placement::{Error, Files, Payload, Piece, Source, Store};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    StageId, Traffic,
    channel::{self, Channels},
    graph::VertexId,
    schedule::{Completion, Ending, Task},
};

pub type Programs = BTreeMap<&'static str, Arc<dyn Program>>;

/// The code of a stage. It may be run more than once for one vertex, and is dropped to cancel it.
#[async_trait]
pub trait Program: Send + Sync {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure>;
}

/// What a vertex leaves beside its channels.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Product {
    /// The bytes of its stage's output file.
    pub output: Option<Payload>,
    /// A few bytes for the submitter, such as warnings.
    pub note: Bytes,
}

/// Why a job ended without an answer.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The program's own error. Running it again would not help.
    #[error("{message}")]
    Program {
        message: String,
        /// For the submitter, who may be able to say more than the vertex could.
        detail: Bytes,
    },
    #[error(transparent)]
    Swarm(#[from] Error),
}

impl Failure {
    pub fn program(message: impl ToString) -> Self {
        Self::Program { message: message.to_string(), detail: Bytes::new() }
    }
}

/// One attempt's view of its job.
pub struct Context {
    store: Store,
    task: Task,
    channels: Arc<Channels>,
    traffic: Mutex<Traffic>,
    /// The first failure that was not the program's fault. It is noted here, so that it need not
    /// survive the program's own handling of errors.
    mishap: Mutex<Option<Ending>>,
}

impl Context {
    pub(crate) fn new(store: Store, task: Task, channels: Arc<Channels>) -> Self {
        Self { store, task, channels, traffic: Mutex::default(), mishap: Mutex::default() }
    }

    pub fn code(&self) -> &Bytes {
        &self.task.code
    }

    pub fn argument(&self) -> &Bytes {
        &self.task.argument
    }

    /// This vertex's position in its stage.
    pub fn number(&self) -> usize {
        self.task.vertex.number
    }

    pub fn files(&self) -> &Files {
        self.store.files()
    }

    /// The bytes of `range` in `pieces` of a stored file, each given with its offset.
    pub fn read_stored(
        self: &Arc<Self>,
        pieces: Vec<(u64, Piece)>,
        range: Range<u64>,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let context = self.clone();
        let count = move |read: Result<(Bytes, Source), Error>| {
            let (bytes, source) =
                read.inspect_err(|error| context.note(Ending::Failed(error.clone().into())))?;
            match source {
                Source::ThisNode => context.traffic.lock().local += bytes.len() as u64,
                Source::Network => context.traffic.lock().remote += bytes.len() as u64,
            }
            Ok(bytes)
        };
        self.files().read_pieces(stream::iter(pieces).map(Ok), range).map(count).boxed()
    }

    /// What vertex `producer` of an input stage wrote to `partition`, cut anywhere.
    pub fn receive(
        self: &Arc<Self>,
        stage: StageId,
        producer: usize,
        partition: usize,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let Some(source) =
            self.task.inputs.get(&stage).and_then(|producers| producers.get(producer))
        else {
            return stream::iter([Err(Error::Invalid(
                "the vertex read a channel that is not its input".into(),
            ))])
            .boxed();
        };
        let (rpc, context) = (self.store.rpc(), self.clone());
        let is_remote = !rpc.is_me(source.node.id);
        let lost = Ending::InputLost(VertexId { stage, number: producer }, source.attempt);
        let count = move |read: &Result<Bytes, Error>| match read {
            Ok(bytes) if is_remote => context.traffic.lock().shuffled += bytes.len() as u64,
            Ok(_) => {}
            Err(_) => context.note(lost.clone()),
        };
        channel::read(rpc, self.task.job, source, partition).into_stream().inspect(count).boxed()
    }

    /// Adds to this vertex's channel for `partition`.
    pub async fn send(&self, partition: usize, bytes: Bytes) -> Result<(), Error> {
        let written = self.channels.write(partition, bytes).await;
        let failed = |cause| Error::Failed(format!("cannot write a channel to disk: {cause}"));
        written.map_err(failed).inspect_err(|error| self.note(Ending::Failed(error.clone().into())))
    }

    fn note(&self, mishap: Ending) {
        self.mishap.lock().get_or_insert(mishap);
    }

    /// After a mishap even a success is not believed: the program may have seen part of its input.
    pub(crate) fn ending(&self, outcome: Result<Product, Failure>) -> Ending {
        self.mishap.lock().take().unwrap_or_else(|| match outcome {
            Ok(product) => Ending::Done(Completion {
                product,
                digest: self.channels.digest(),
                traffic: *self.traffic.lock(),
            }),
            Err(failure) => Ending::Failed(failure),
        })
    }
}
