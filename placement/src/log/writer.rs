//! The actor that appends to the log. Records that arrive during one fsync share the next.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
};

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};

use super::{FOLDER, Position, Record, Shared, format, recovery, segment_name};

const SEGMENT_BYTES: u32 = 32 << 20;
const GROUP_BYTES: usize = 4 << 20;

type Done = RpcReplyPort<Result<(), String>>;

pub enum Request {
    Put(Record, Done),
    Commit,
}

#[derive(Clone)]
pub struct Writer(pub(super) Arc<Shared>);

pub struct Group {
    records: Vec<(Record, Done)>,
    bytes: usize,
    /// Whether a failed group may lie past the end of the log.
    tail_in_doubt: bool,
}

impl Writer {
    async fn commit(&self, group: &mut Group) {
        let (records, waiting): (Vec<_>, Vec<_>) = group.records.drain(..).unzip();
        group.bytes = 0;
        if records.is_empty() {
            return;
        }
        let outcome = self.append(records, group.tail_in_doubt).await;
        group.tail_in_doubt = outcome.is_err();
        let outcome = outcome.map_err(|error| format!("it cannot write its log: {error}"));
        if let Err(error) = &outcome {
            tracing::error!(%error, "a write to the log failed");
        }
        for done in waiting {
            done.send(outcome.clone()).ok();
        }
    }

    async fn append(&self, records: Vec<Record>, tail_in_doubt: bool) -> io::Result<()> {
        let shared = &self.0;
        let mut at = shared.checkpoint.lock().end;
        if tail_in_doubt {
            // Later answers assume that the failed group never happened: make that true.
            let file = shared.segment(at.segment).await?;
            file.truncate(at.offset.into()).await?;
            file.sync().await?;
        }
        if at.offset >= SEGMENT_BYTES {
            at = Position { segment: at.segment + 1, offset: 0 };
            shared.disk.create(&segment_name(at.segment)).await?;
            shared.disk.sync_folder(FOLDER).await?;
            recovery::advance(shared, Vec::new(), at).await?;
        }

        let (bytes, rows) = format::encode_group(at, &records);
        let length = bytes.len() as u32;
        let file = shared.segment(at.segment).await?;
        file.write(at.offset.into(), bytes.into()).await?;
        // G1: every promise, acceptance and small extent is acknowledged after this line.
        file.sync().await?;

        let rows = records.into_iter().map(|record| record.key).zip(rows).collect();
        recovery::advance(shared, rows, Position { offset: at.offset + length, ..at }).await?;
        shared.bytes.fetch_add(length.into(), Ordering::Relaxed);
        Ok(())
    }
}

impl Actor for Writer {
    type Msg = Request;
    type State = Group;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Request>, (): ()) -> Result<Group, ActorProcessingErr> {
        // A predecessor may have crashed in the middle of a group.
        Ok(Group { records: Vec::new(), bytes: 0, tail_in_doubt: true })
    }

    async fn handle(
        &self,
        myself: ActorRef<Request>,
        request: Request,
        group: &mut Group,
    ) -> Result<(), ActorProcessingErr> {
        match request {
            Request::Put(record, done) => {
                if group.records.is_empty() {
                    // It queues behind every record that is already waiting.
                    myself.send_message(Request::Commit)?;
                }
                group.bytes += record.body.len();
                group.records.push((record, done));
                if group.bytes >= GROUP_BYTES {
                    self.commit(group).await;
                }
            }
            Request::Commit => self.commit(group).await,
        }
        Ok(())
    }
}
