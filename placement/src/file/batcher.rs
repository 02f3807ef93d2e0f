//! The actor that lets one round at a time run on each path, and queues the rest for the next.
//!
//! Reads queue too. One that came before a round began is answered by that round, so readers of
//! a hot file never fight its writers for ballots.

use std::collections::{BTreeMap, VecDeque};

use dunlin_gossip::{Call, Catalog, Mailbox, Supervisor, seam::Lane};
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use serde::{Deserialize, Serialize};

use super::{
    Files,
    batch::Batch,
    client::Seen,
    head::Sight,
    operation::{Operation, Outcome},
    route::Routed,
};
use crate::{Epoch, FilePath, Result, register::Sequel};

const MAX_BATCH_OPERATIONS: usize = 1024;
const MAX_BATCH_BYTES: u32 = 1 << 20;
const MAX_SEQUELS: usize = 1024;

#[derive(Serialize, Deserialize)]
pub struct ReadHead {
    pub epoch: Epoch,
    pub path: FilePath,
}

impl Call for ReadHead {
    const METHOD: &'static str = "file.read";
    type Reply = Routed<Sight>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

#[derive(Serialize, Deserialize)]
pub struct Submit {
    pub epoch: Epoch,
    pub path: FilePath,
    pub operation: Operation,
}

impl Call for Submit {
    const METHOD: &'static str = "file.submit";
    type Reply = Routed<(Seen, Outcome)>;

    fn lane(&self) -> Lane {
        Lane::Delegated
    }
}

type WriteReply = RpcReplyPort<Result<(Seen, Outcome)>>;

enum Event {
    Read(FilePath, RpcReplyPort<Result<Sight>>),
    Write(FilePath, Operation, WriteReply),
    RoundEnded(FilePath, Option<Sequel>),
}

#[derive(Default)]
struct Queue {
    reads: Vec<RpcReplyPort<Result<Sight>>>,
    writes: VecDeque<(Operation, WriteReply)>,
}

#[derive(Default)]
struct Paths {
    /// A path is here while a round runs on it. The mailbox bounds what waits.
    busy: BTreeMap<FilePath, Queue>,
    sequels: BTreeMap<FilePath, Sequel>,
}

#[derive(Clone)]
struct Batcher {
    files: Files,
    catalog: Catalog,
}

pub async fn start(files: &Files, catalog: &Catalog, supervisor: &Supervisor) -> Result<()> {
    let batcher = Batcher { files: files.clone(), catalog: catalog.clone() };
    let service = (files.clone(), supervisor.keep("batcher", batcher).await?);
    files.rpc.router.on(
        &service,
        async |(files, mailbox): (Files, Mailbox<Event>), ReadHead { epoch, path }| {
            let answer = mailbox.ask(|reply| Event::Read(path, reply)).await;
            files.routed(epoch, answer.unwrap_or_else(|gone| Err(gone.into())))
        },
    );
    files.rpc.router.on(
        &service,
        async |(files, mailbox): (Files, Mailbox<Event>), call: Submit| {
            let answer = mailbox.ask(|reply| Event::Write(call.path, call.operation, reply)).await;
            files.routed(
                call.epoch,
                answer.unwrap_or_else(|gone| Err(crate::Error::Unknown(gone.to_string()))),
            )
        },
    );
    Ok(())
}

/// Frees the path when its round ends, even by a panic.
struct Turn {
    batcher: ActorRef<Event>,
    path: FilePath,
    sequel: Option<Sequel>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.batcher.send_message(Event::RoundEnded(self.path.clone(), self.sequel.take())).ok();
    }
}

impl Batcher {
    fn begin_round(&self, mut turn: Turn, queue: &mut Queue) {
        let mut room = self.files.view.ring().settings.extent_bytes.min(MAX_BATCH_BYTES) as usize;
        let fitting =
            queue.writes.iter().take(MAX_BATCH_OPERATIONS).take_while(|(operation, _)| {
                let carried =
                    operation.change.payload().map_or(0, |payload| payload.carried().len());
                room.checked_sub(carried).inspect(|left| room = *left).is_some()
            });
        let count = fitting.count().max(1).min(queue.writes.len());
        let (operations, writers): (Vec<_>, Vec<_>) = queue.writes.drain(..count).unzip();
        let readers = std::mem::take(&mut queue.reads);

        let Self { files, catalog } = self.clone();
        self.files.rpc.env.spawn(async move {
            let batch = Batch {
                files: &files,
                catalog: &catalog,
                path: &turn.path,
                operations: &operations,
            };
            let chosen = batch.commit(&mut turn.sequel).await;
            for (number, writer) in writers.into_iter().enumerate() {
                let outcome = chosen
                    .as_ref()
                    .map(|(sight, outcomes)| (Seen::of(&sight.head), outcomes[number]));
                writer.send(outcome.map_err(Clone::clone)).ok();
            }
            // Writes can fail where reads would not, as when every disk is full.
            let read = match chosen {
                Err(_) if !readers.is_empty() && !operations.is_empty() => {
                    Batch { operations: &[], ..batch }.commit(&mut None).await
                }
                chosen => chosen,
            };
            for reader in readers {
                reader
                    .send(read.as_ref().map(|(sight, _)| sight.clone()).map_err(Clone::clone))
                    .ok();
            }
            drop(turn);
        });
    }
}

impl Actor for Batcher {
    type Msg = Event;
    type State = Paths;
    type Arguments = ();

    async fn pre_start(
        &self,
        _: ActorRef<Event>,
        (): (),
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok(Paths::default())
    }

    async fn handle(
        &self,
        myself: ActorRef<Event>,
        event: Event,
        Paths { busy, sequels }: &mut Paths,
    ) -> Result<(), ActorProcessingErr> {
        let (Event::Read(path, _) | Event::Write(path, ..) | Event::RoundEnded(path, _)) = &event;
        let path = path.clone();
        let is_free = matches!(event, Event::RoundEnded(..)) || !busy.contains_key(&path);
        let queue = busy.entry(path.clone()).or_default();
        match event {
            Event::Read(_, reply) => queue.reads.push(reply),
            Event::Write(_, operation, reply) => queue.writes.push_back((operation, reply)),
            Event::RoundEnded(path, sequel) => {
                if sequels.len() >= MAX_SEQUELS {
                    sequels.clear();
                }
                sequels.extend(sequel.map(|sequel| (path, sequel)));
            }
        }
        if queue.reads.is_empty() && queue.writes.is_empty() {
            busy.remove(&path);
        } else if is_free {
            self.begin_round(Turn { batcher: myself, sequel: sequels.remove(&path), path }, queue);
        }
        Ok(())
    }
}
