//! What a vertex runs, and what it may touch.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_placement::{Cut, Error, FilePath, Files, Payload, Piece, Store, Upload};
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::RwLock;

use crate::{
    Cost, JobId,
    channel::{self, Channels},
    task::{Setback, Source, Task},
};

const FETCHES_AHEAD: usize = 4;

pub type Programs = BTreeMap<String, Arc<dyn Program>>;

/// The code of a stage. It may be run more than once for one vertex, and is dropped to cancel it.
#[async_trait]
pub trait Program: Send + Sync {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure>;
}

/// What a vertex leaves beside its channels.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Product {
    /// Its part of its stage's output: see [`Context::upload`].
    pub output: Option<Payload>,
    /// See [`Context::upload_to`].
    pub files: Vec<NamedFile>,
    /// A few bytes for the submitter, such as warnings.
    pub note: Bytes,
}

/// A whole output whose path a vertex has chosen.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NamedFile {
    pub path: FilePath,
    pub payload: Payload,
}

/// Why a job ended without an answer.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The program's own error, which running it again would only repeat.
    #[error("{message}")]
    Certain {
        message: String,
        /// For the submitter, who may be able to say more than the vertex could.
        detail: Bytes,
    },
    /// An error or a panic of the program that may be down to chance, or to its node.
    #[error("{0}")]
    Crashed(String),
    #[error(transparent)]
    Swarm(#[from] Error),
    /// Another writer came between the commit and the publishing of an output.
    #[error("{0}")]
    Conflict(String),
    #[error("the job was cancelled")]
    Cancelled,
}

/// Which of the channels that an edge gives a vertex.
#[derive(Debug, Clone, Copy)]
pub enum Pick {
    /// In producer order, so that a rerun reads the same messages in the same order.
    All,
    /// Those of the vertex with that number.
    Producer(usize),
    /// Those of the first, the second… of the producers that wrote anything.
    Nth(usize),
}

/// One attempt's view of its job.
pub struct Context {
    store: Store,
    job: JobId,
    task: Task,
    channels: Arc<RwLock<Channels>>,
    cost: Mutex<Cost>,
    /// The first failure that was not the program's fault. It is noted here, so that it need not
    /// survive the program's own handling of errors.
    mishap: Mutex<Option<Setback>>,
}

impl Context {
    pub(crate) fn new(
        store: Store,
        job: JobId,
        task: Task,
        channels: Arc<RwLock<Channels>>,
    ) -> Self {
        Self { store, job, task, channels, cost: Mutex::default(), mishap: Mutex::default() }
    }

    pub fn code(&self) -> &Bytes {
        &self.task.code
    }

    pub fn argument(&self) -> &Bytes {
        &self.task.argument
    }

    /// This vertex's position in its stage.
    pub fn number(&self) -> usize {
        self.task.ticket.vertex.number
    }

    /// How many edges lead to its stage.
    pub fn inputs(&self) -> usize {
        self.task.inputs.len()
    }

    /// How much there is to receive on the edge with that number.
    pub fn input_bytes(&self, input: usize) -> u64 {
        self.task.inputs.get(input).into_iter().flatten().map(|source| source.bytes).sum()
    }

    pub fn store(&self) -> &Store {
        &self.store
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
        let count = move |read: Result<(Bytes, _), Error>| {
            let (bytes, source) = read.inspect_err(|error| context.blame(error))?;
            let mut cost = context.cost.lock();
            match source {
                dunlin_placement::Source::ThisNode => cost.bytes_local += bytes.len() as u64,
                dunlin_placement::Source::Network => cost.bytes_remote += bytes.len() as u64,
            }
            Ok(bytes)
        };
        self.files().read_pieces(stream::iter(pieces).map(Ok), range).map(count).boxed()
    }

    /// The messages for this vertex on the stage's edge with that number.
    pub fn receive(
        self: &Arc<Self>,
        input: usize,
        pick: Pick,
    ) -> BoxStream<'static, Result<Bytes, Error>> {
        let Some(sources) = self.task.inputs.get(input) else {
            let mistake = Error::Invalid(format!("the vertex has no input {input}"));
            return stream::iter([Err(mistake)]).boxed();
        };
        // Single producers are picked to be merged, many at once.
        let one = |source: Option<&Source>| (source.into_iter().cloned().collect(), 1);
        let (sources, ahead) = match pick {
            Pick::All => (sources.clone(), FETCHES_AHEAD),
            Pick::Producer(number) => one(sources.iter().find(|source| source.producer == number)),
            Pick::Nth(position) => one(sources.get(position)),
        };
        let context = self.clone();
        let count = move |read: Result<(Bytes, _), _>| match read {
            Ok((message, node)) => {
                if !context.store.rpc().is_me(node) {
                    context.cost.lock().bytes_shuffled += message.len() as u64;
                }
                Ok(message)
            }
            Err((node, cause)) => {
                let error = Error::Unavailable(format!("an input is lost: {cause}"));
                context.mishap.lock().get_or_insert(Setback::InputLost(node, cause));
                Err(error)
            }
        };
        channel::messages(self.store.rpc(), self.job, sources, ahead).map(count).boxed()
    }

    /// Adds to this vertex's channel for `partition`.
    pub async fn send(&self, partition: usize, message: &[u8]) -> Result<(), Error> {
        self.written(self.channels.write().await.write(partition, message).await)
    }

    /// Forgets what has been sent, for a program that wants to try another way.
    pub async fn start_over(&self) {
        self.channels.write().await.clear();
        self.cost.lock().rows = 0;
    }

    /// For this vertex's part of its stage's output.
    pub fn upload(&self, cut: Cut) -> Result<Upload, Error> {
        let no_output = || Error::Invalid("the vertex's stage has no output to write to".into());
        let (path, intent) = self.task.output.as_ref().ok_or_else(no_output)?;
        Ok(self.files().upload(path, cut).for_intent(*intent))
    }

    /// For a [`NamedFile`], in a stage of [`crate::Graph::naming`]. No leader knows of it before
    /// the vertex ends, so it is held open here, for as long as a job may take.
    pub async fn upload_to(&self, path: &FilePath, cut: Cut) -> Result<Upload, Error> {
        let (files, settings) = (self.files(), &self.store.ring().settings);
        let (intent, _) = files.intend(path).await?;
        files.hold(path, intent, settings.job_retention.max(settings.lease())).await?;
        Ok(files.upload(path, cut).for_intent(intent))
    }

    pub fn count(&self, rows: u64, cpu: Duration) {
        *self.cost.lock() += Cost { rows, cpu, ..Cost::default() };
    }

    /// For input that is not stored in the swarm.
    pub fn count_outside(&self, bytes: u64, is_local: bool) {
        let Cost { bytes_local, bytes_remote, .. } = &mut *self.cost.lock();
        *(if is_local { bytes_local } else { bytes_remote }) += bytes;
    }

    fn written(&self, outcome: io::Result<()>) -> Result<(), Error> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::InvalidInput => Error::Failed(cause.to_string()),
            // Another node may have room.
            _ => Error::Unavailable(format!("cannot write a channel to disk: {cause}")),
        };
        outcome.map_err(failed).inspect_err(|error| self.blame(error))
    }

    fn blame(&self, error: &Error) {
        self.mishap.lock().get_or_insert(Setback::Failed(error.clone().into()));
    }

    /// After a mishap even a success is not believed: the program may have seen part of its input.
    pub(crate) async fn finish(
        &self,
        outcome: Result<Product, Failure>,
    ) -> Result<(Product, Cost), Setback> {
        if outcome.is_ok() {
            self.written(self.channels.write().await.settle().await).ok();
        }
        let mishap = self.mishap.lock().take();
        mishap
            .map_or(outcome.map_err(Setback::Failed), Err)
            .map(|product| (product, *self.cost.lock()))
    }
}
