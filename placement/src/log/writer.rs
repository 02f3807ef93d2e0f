//! The actor that appends to the log. Records that arrive during one fsync share the next.

use std::{io, sync::Arc};

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};

use super::{FOLDER, Position, Record, Shared, format, recovery, segment_name};

/// Cleaning one takes several times this much memory.
const SEGMENT_BYTES: u32 = 8 << 20;
const GROUP_BYTES: usize = 4 << 20;
/// A file system syncs sooner when the file has not grown. So a busy log writes zeros ahead of its
/// small groups: this many for each group since it was last quiet, up to a limit.
const PADDING_STEP_BYTES: usize = 2 << 10;
const MAX_PADDING_BYTES: usize = 1 << 20;
const SMALL_GROUP_BYTES: usize = 32 << 10;

type Done = RpcReplyPort<Result<(), String>>;

pub enum Task {
    Put(Vec<Record>),
    /// Writes again those of the records that the index still finds at their old places.
    Move(Vec<(Record, Position)>),
    /// Ends the last segment, so that it can be cleaned.
    Roll,
    /// Puts an empty group after the last, so that rot in that one is not taken for a torn write.
    Cap,
    RebuildIndex,
}

pub enum Request {
    Do(Task, Done),
    Commit,
}

#[derive(Clone)]
pub struct Writer(pub(super) Arc<Shared>);

/// The group that is gathering, and what is known of the log's tail, where it will go.
#[derive(Default)]
pub struct Group {
    records: Vec<Record>,
    waiting: Vec<Done>,
    bytes: usize,
    /// False if a failed group, or a crashed predecessor's, may lie past the end of the log.
    tail_is_clean: bool,
    is_capped: bool,
    /// Where the zeros after the last group end, and how many to write next.
    padded_to: u32,
    next_padding: usize,
}

fn reply(outcome: io::Result<()>, waiting: impl IntoIterator<Item = Done>) {
    let outcome = outcome.map_err(|error| format!("it cannot write its log: {error}"));
    if let Err(error) = &outcome {
        tracing::error!(%error, "a write to the log failed");
    }
    waiting.into_iter().for_each(|done| drop(done.send(outcome.clone())));
}

impl Writer {
    async fn commit(&self, group: &mut Group) {
        let (records, waiting) = (group.records.split_off(0), group.waiting.split_off(0));
        group.bytes = 0;
        if !waiting.is_empty() {
            reply(self.append(records, group).await, waiting);
        }
    }

    /// Cuts off what a failed group has left, since later answers assume that it never happened.
    async fn clean_end(&self, group: &mut Group) -> io::Result<Position> {
        let end = self.0.fresh.lock().end;
        if !group.tail_is_clean {
            let file = self.0.segment(end.segment).await?;
            file.truncate(end.offset.into()).await?;
            file.sync().await?;
            (group.tail_is_clean, group.padded_to, group.next_padding) = (true, 0, 0);
        }
        Ok(end)
    }

    /// Cuts off the padding too. In any segment but the last, it would be taken for lost records.
    async fn bare_end(&self, group: &mut Group) -> io::Result<Position> {
        group.tail_is_clean &= group.padded_to == 0;
        self.clean_end(group).await
    }

    async fn roll(&self, group: &mut Group) -> io::Result<Position> {
        let at = Position { segment: self.bare_end(group).await?.segment + 1, offset: 0 };
        self.0.disk.create(&segment_name(at.segment)).await?;
        self.0.disk.sync_folder(FOLDER).await?;
        self.0.publish([].into_iter(), at).await;
        Ok(at)
    }

    async fn append(&self, records: Vec<Record>, group: &mut Group) -> io::Result<()> {
        self.0.check_index()?;
        self.write(records, group).await
    }

    async fn cap(&self, group: &mut Group) -> io::Result<()> {
        if group.is_capped {
            return Ok(());
        }
        self.bare_end(group).await?;
        group.next_padding = 0;
        self.write(Vec::new(), group).await
    }

    async fn write(&self, records: Vec<Record>, group: &mut Group) -> io::Result<()> {
        let mut at = self.clean_end(group).await?;
        if at.offset >= SEGMENT_BYTES {
            at = self.roll(group).await?;
        }
        let (mut bytes, rows) = format::encode_group(at, &records);
        let end = Position { offset: at.offset + bytes.len() as u32, ..at };
        if end.offset > group.padded_to
            && bytes.len() <= SMALL_GROUP_BYTES
            && group.next_padding > 0
        {
            bytes.resize(bytes.len() + group.next_padding, 0);
            group.padded_to = at.offset + bytes.len() as u32;
        }
        group.next_padding = MAX_PADDING_BYTES.min(group.next_padding + PADDING_STEP_BYTES);
        let file = self.0.segment(at.segment).await?;
        group.tail_is_clean = false;
        // G1: every promise, acceptance and small extent is acknowledged after this line.
        file.write_and_sync(at.offset.into(), bytes.into()).await?;

        group.is_capped = records.is_empty();
        self.0.publish(records.into_iter().map(|record| record.key).zip(rows), end).await;
        group.tail_is_clean = true;
        Ok(())
    }

    /// Runs between groups, so no row changes meanwhile.
    async fn carry_out(&self, task: Task, group: &mut Group) -> io::Result<()> {
        match task {
            Task::Put(records) => self.append(records, group).await,
            Task::Move(records) => {
                let rows =
                    self.0.rows(records.iter().map(|(r, _)| r.key.clone()).collect()).await?;
                let unchanged = records.into_iter().zip(rows).filter_map(|((record, at), row)| {
                    row.is_some_and(|row| row.at == at).then_some(record)
                });
                self.append(unchanged.collect(), group).await
            }
            Task::Roll => self.roll(group).await.map(drop),
            Task::Cap => self.cap(group).await,
            Task::RebuildIndex => {
                // So that the log shows any loss at the next start too. The disk may be full.
                self.cap(group).await.ok();
                self.bare_end(group).await?;
                recovery::rebuild(&self.0).await
            }
        }
    }
}

impl Actor for Writer {
    type Msg = Request;
    type State = Group;
    type Arguments = ();

    async fn pre_start(&self, _: ActorRef<Request>, (): ()) -> Result<Group, ActorProcessingErr> {
        Ok(Group::default())
    }

    async fn handle(
        &self,
        myself: ActorRef<Request>,
        request: Request,
        group: &mut Group,
    ) -> Result<(), ActorProcessingErr> {
        match request {
            Request::Do(Task::Put(records), done) => {
                if group.waiting.is_empty() {
                    // It queues behind every record that is already waiting.
                    myself.send_message(Request::Commit)?;
                }
                group.bytes += records.iter().map(|record| record.body.len()).sum::<usize>();
                group.records.extend(records);
                group.waiting.push(done);
                if group.bytes >= GROUP_BYTES {
                    self.commit(group).await;
                }
            }
            Request::Do(task, done) => {
                self.commit(group).await;
                reply(self.carry_out(task, group).await, [done]);
            }
            Request::Commit => self.commit(group).await,
        }
        Ok(())
    }
}
