//! What a Rust program is given when it runs as a vertex.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use dunlin_dag::{
    Context, Failure, Pick, Product, Program,
    text::{Line, Split, SplitReader},
    threads,
};
use dunlin_gossip::codec;
use dunlin_placement::{Cut, Error as Cause, Upload};
use futures::{StreamExt, stream::BoxStream};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::{Result, error::Doing};

/// Keeps users' names apart from those of built-in programs.
pub fn program_name(name: &str) -> String {
    format!("rust:{name}")
}

#[derive(Serialize, Deserialize)]
pub struct Code {
    pub argument: Bytes,
    /// The vertices of the stages that read this one by hash.
    pub partitions: usize,
}

/// One run of one vertex of a [`crate::Stage`].
pub struct Vertex {
    context: Arc<Context>,
    code: Code,
    splits: VecDeque<Split>,
    /// In a mutex only so that a vertex can be shared between threads.
    reader: Mutex<Option<SplitReader>>,
    /// Each with its offset. `None` for one that is too long.
    lines: VecDeque<(u64, Option<Vec<u8>>)>,
    upload: Arc<Mutex<Option<Upload>>>,
}

impl Vertex {
    /// Its position in its stage.
    pub fn number(&self) -> usize {
        self.context.number()
    }

    /// See [`crate::Stage::argument`].
    pub fn argument(&self) -> &Bytes {
        &self.code.argument
    }

    /// The next of its lines of [`crate::Stage::lines_of`], without its line end.
    pub async fn next_line(&mut self) -> Result<Option<Vec<u8>>> {
        let reader = self.reader.get_mut();
        while self.lines.is_empty() {
            let open = match (reader.take(), &mut self.splits) {
                (Some(open), _) => Some(open),
                (None, splits) => {
                    splits.pop_front().map(|split| SplitReader::new(&self.context, split))
                }
            };
            let Some(mut open) = open else { return Ok(None) };
            let keep =
                |offset, line: Line| self.lines.push_back((offset, line.map(<[u8]>::to_vec)));
            *reader = open.feed(keep).await.doing("read a line")?.then_some(open);
        }
        let too_long =
            |offset| Cause::Failed(format!("the one at byte {offset} is longer than 1 MiB"));
        self.lines
            .pop_front()
            .map(|(offset, line)| line.ok_or_else(|| too_long(offset)))
            .transpose()
            .doing("read a line")
    }

    /// The messages for it from the input with that number, one producer after another.
    pub fn receive(&self, input: usize) -> BoxStream<'static, Result<Bytes>> {
        self.context
            .receive(input, Pick::All)
            .map(|message| message.doing("receive a message"))
            .boxed()
    }

    /// Over a hash edge, this goes to the first vertex.
    pub async fn send(&self, message: &[u8]) -> Result<()> {
        self.send_to(0, message).await
    }

    /// Over a hash edge, messages with equal keys go to the same vertex.
    pub async fn send_by_key(&self, key: &[u8], message: &[u8]) -> Result<()> {
        let [a, b, c, d, ..] = *blake3::hash(key).as_bytes();
        self.send_to(
            u32::from_le_bytes([a, b, c, d]) as usize % self.code.partitions.max(1),
            message,
        )
        .await
    }

    async fn send_to(&self, partition: usize, message: &[u8]) -> Result<()> {
        self.context.count(1, Duration::ZERO);
        self.context.send(partition, message).await.doing("send a message")
    }

    /// Adds to its part of [`crate::Stage::output`].
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let writing = async {
            match &mut *self.upload.lock().await {
                Some(upload) => upload.write(bytes).await,
                none => none.insert(self.context.upload(Cut::After(b'\n'))?).write(bytes).await,
            }
        };
        writing.await.doing("write the output")
    }
}

pub struct RustProgram<P>(pub P);

#[async_trait]
impl<P, F> Program for RustProgram<P>
where
    P: Fn(Vertex) -> F + Send + Sync,
    F: Future<Output = Result<(), Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
{
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let unreadable = |error| Failure::Crashed(format!("a vertex cannot be read: {error}"));
        let upload = Arc::<Mutex<_>>::default();
        let vertex = Vertex {
            code: codec::decode(context.code()).map_err(unreadable)?,
            splits: codec::decode(context.argument()).map_err(unreadable)?,
            context: context.clone(),
            reader: Mutex::default(),
            lines: VecDeque::new(),
            upload: upload.clone(),
        };
        let (outcome, cpu) =
            threads::run(threads::timed(self.0(vertex))).await.map_err(Failure::Crashed)?;
        outcome.map_err(|error| Failure::Crashed(error.to_string()))?;
        context.count(0, cpu);
        let upload: Option<Upload> = upload.lock().await.take();
        let output = match upload {
            Some(upload) => Some(upload.finish().await?),
            None => None,
        };
        Ok(Product { output, ..Product::default() })
    }
}
