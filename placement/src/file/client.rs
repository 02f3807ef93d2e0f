//! The operations on files, as any peer calls them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::{Catalog, Revision, Rpc, Supervisor};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Condition, Name, Payload, Snapshot, Version, Written,
    batcher::{self, ReadHead, Submit},
    head::{Head, Sight},
    label::Label,
    ledger::ReceiptId,
    listing,
    operation::{Change, Content, Operation, Outcome, Parcel, Refused, Touch, Upkeep},
    pages::Pages,
    route::{self, First, Latency},
    stale, upload, watch,
};
use crate::{
    Copies, FilePath, Result,
    extent::{Extents, MAX_EXTENT_BYTES, WriteId},
    register::{Home, Key, Registers},
    ring::View,
    upkeep::Board,
};

/// How long a head that was seen spares a writer from reading it first.
const SEEN_FRESH_FOR: Duration = Duration::from_secs(2);
const MAX_SEEN_PATHS: usize = 4096;
/// How long a call that has something to fall back on waits for a majority.
const IMPATIENT_TIMEOUT: Duration = Duration::from_secs(2);

/// The identity of one write. Sent any number of times, by anyone, it takes effect at most once.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Intent {
    id: ReceiptId,
    pub(super) write: WriteId,
    pub(super) seen: Revision,
}

/// What a writer needs to know of a head.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Seen {
    pub revision: Revision,
    /// `None` if there is no file.
    pub copies: Option<Copies>,
}

impl Seen {
    pub fn of(head: &Head) -> Self {
        Self { revision: head.revision, copies: head.summary().map(|file| file.copies) }
    }
}

/// The swarm's files. Operations on one path are linearizable from any peer (G2).
#[derive(Clone)]
pub struct Files {
    pub(crate) rpc: Rpc,
    pub(crate) view: View,
    pub(crate) registers: Registers,
    pub(crate) extents: Extents,
    pub(crate) pages: Pages,
    /// How long each step waits for enough nodes to answer.
    pub(super) timeout: Duration,
    seen: Arc<Mutex<BTreeMap<FilePath, (Seen, Instant)>>>,
    /// Gives up once every home has been tried twice.
    pub(super) is_impatient: bool,
    pub(super) latency: Latency,
    /// The most that an upload fills, or a read fetches ahead.
    pub(super) buffer_bytes: usize,
    /// In bytes, for the extents that this peer's uploads are storing.
    pub(super) room_in_flight: Arc<Semaphore>,
    pub(super) watch_room: watch::WatchRoom,
}

impl Files {
    pub(crate) fn new(rpc: Rpc, view: View, registers: Registers, timeout: Duration) -> Self {
        let extents = Extents::new(rpc.clone(), view.clone());
        Self {
            rpc,
            view,
            registers,
            pages: Pages::new(extents.clone()),
            extents,
            timeout,
            seen: Arc::default(),
            latency: Latency::default(),
            is_impatient: false,
            buffer_bytes: MAX_EXTENT_BYTES as usize,
            room_in_flight: Semaphore::new(upload::PEER_BYTES_IN_FLIGHT).into(),
            watch_room: Arc::default(),
        }
    }

    /// Makes this node one that others can hand operations to.
    pub(crate) async fn serve(
        &self,
        catalog: &Catalog,
        home: &Home,
        board: &Arc<Board>,
        supervisor: &Supervisor,
    ) -> Result<()> {
        route::serve(self);
        listing::serve(self, catalog);
        stale::serve(self, catalog, home);
        watch::serve(self, catalog, board);
        batcher::start(self, catalog, supervisor).await
    }

    /// Until when a step that begins now waits for enough nodes.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// The same files, for a caller who would rather fall back than wait long for a majority.
    #[must_use]
    pub fn impatient(&self) -> Self {
        Self { timeout: self.timeout.min(IMPATIENT_TIMEOUT), is_impatient: true, ..self.clone() }
    }

    /// The same files, with smaller extents and less read ahead.
    #[must_use]
    pub fn buffering(&self, bytes: usize) -> Self {
        Self { buffer_bytes: bytes.min(self.buffer_bytes), ..self.clone() }
    }

    /// The file as it is now, or `None` if there is none.
    pub async fn snapshot(&self, path: &FilePath) -> Result<Option<Snapshot>> {
        Ok(self.sight(path).await?.head.into_snapshot(path))
    }

    /// Fails as a put on `condition` would now, so that a long upload need not be made in vain.
    pub async fn check(&self, path: &FilePath, condition: Condition) -> Result<()> {
        Ok(self.sight(path).await?.head.meets(condition)?)
    }

    /// Replaces or creates the file, in one step.
    pub async fn put(
        &self,
        path: &FilePath,
        payload: Payload,
        condition: Condition,
    ) -> Result<Written> {
        self.change(path, Change::Put { payload, condition }).await
    }

    /// Adds to the file, which is created if absent. Appends with one `name` land once.
    pub async fn append(
        &self,
        path: &FilePath,
        payload: Payload,
        name: Option<Name>,
    ) -> Result<Written> {
        Ok(self.append_parcel(path, payload, name, None).await??)
    }

    pub(super) async fn append_parcel(
        &self,
        path: &FilePath,
        mut payload: Payload,
        name: Option<Name>,
        parcel: Option<Parcel>,
    ) -> Result<Outcome> {
        let mut tries_left = 3;
        loop {
            let seen = self.seen(path).await?;
            if let Content::Carried(_, copies) = &mut payload.content {
                *copies = seen.copies.unwrap_or(payload.attributes.copies);
            }
            let append = Change::Append {
                payload: payload.clone(),
                condition: Condition::Always,
                name,
                parcel,
            };
            tries_left -= 1;
            match self.submit(self.new_intent(seen.revision), path, append).await? {
                // The file was replaced since it was seen. The refusal has shown the new one.
                Err(Refused::FewerCopies) if tries_left > 0 => {}
                outcome => return Ok(outcome),
            }
        }
    }

    /// Adds to the file, if it meets `condition`.
    pub async fn append_if(
        &self,
        path: &FilePath,
        payload: Payload,
        condition: Condition,
    ) -> Result<Written> {
        self.change(path, Change::Append { payload, condition, name: None, parcel: None }).await
    }

    /// Adds to the file unless anything has been written since `version`. Its writer has just seen
    /// that version, so unlike [`Files::append_if`] it spends no round on looking.
    pub async fn append_after(
        &self,
        path: &FilePath,
        payload: Payload,
        version: Version,
    ) -> Result<Written> {
        let condition = Condition::IfVersion(version);
        let append = Change::Append { payload, condition, name: None, parcel: None };
        Ok(self.submit(self.new_intent(self.seen(path).await?.revision), path, append).await??)
    }

    pub async fn relabel(
        &self,
        path: &FilePath,
        label: Bytes,
        condition: Condition,
        touch: Touch,
    ) -> Result<Written> {
        self.change(path, Change::Relabel(Label::new(label)?, condition, touch)).await
    }

    pub async fn seal(&self, path: &FilePath) -> Result<Written> {
        self.change(path, Change::Seal).await
    }

    pub async fn remove(&self, path: &FilePath) -> Result<Written> {
        self.remove_if(path, Condition::Always).await
    }

    pub async fn remove_if(&self, path: &FilePath, condition: Condition) -> Result<Written> {
        self.change(path, Change::Remove(condition)).await
    }

    /// Drops the bytes before an offset. Those after it keep theirs.
    pub async fn trim(&self, path: &FilePath, before: u64) -> Result<Written> {
        self.trim_if(path, before, Condition::Always).await
    }

    pub async fn trim_if(
        &self,
        path: &FilePath,
        before: u64,
        condition: Condition,
    ) -> Result<Written> {
        self.change(path, Change::Trim { before, condition }).await
    }

    /// Fixes the identity of a put that others may make, and repeat, on this peer's behalf.
    /// The condition is that nobody else writes first.
    pub async fn intend(&self, path: &FilePath) -> Result<(Intent, Condition)> {
        let head = self.sight(path).await?.head;
        let unchanged =
            head.summary().map_or(Condition::IfAbsent, |file| Condition::IfVersion(file.version));
        Ok((self.new_intent(head.revision), unchanged))
    }

    /// The inner error is the head's last word. After the outer, the same call may yet succeed.
    pub async fn put_as(
        &self,
        (intent, condition): (Intent, Condition),
        path: &FilePath,
        payload: Payload,
    ) -> Result<Result<Written>> {
        Ok(self.submit(intent, path, Change::Put { payload, condition }).await?.map_err(Into::into))
    }

    pub(crate) async fn keep_up(&self, path: &FilePath, upkeep: Upkeep) -> Result<()> {
        let seen = self.seen.lock().get(path).map(|(seen, _)| seen.revision);
        let intent = self.new_intent(seen.unwrap_or_default());
        Ok(self.submit(intent, path, Change::Upkeep(upkeep)).await?.map(drop)?)
    }

    pub(super) fn new_intent(&self, seen: Revision) -> Intent {
        let env = &self.rpc.env;
        Intent { id: ReceiptId(env.random()), write: WriteId(env.random()), seen }
    }

    async fn change(&self, path: &FilePath, change: Change) -> Result<Written> {
        let (seen, first) = match change {
            Change::Put { condition: Condition::Always, .. } => {
                // Nobody else is likely to be writing to a path that has no file.
                let Seen { revision, copies } = self.seen(path).await?;
                (revision, if copies.is_none() { First::Nearest } else { First::InRank })
            }
            _ => {
                // What a read can refuse is never sent, and so leaves no receipt and no tombstone.
                let head = self.sight(path).await?.head;
                head.check(&change).map(|()| (head.revision, First::InRank))?
            }
        };
        Ok(self.submit_to(first, self.new_intent(seen), path, change).await??)
    }

    async fn submit(&self, intent: Intent, path: &FilePath, change: Change) -> Result<Outcome> {
        self.submit_to(First::InRank, intent, path, change).await
    }

    async fn submit_to(
        &self,
        first: First,
        intent: Intent,
        path: &FilePath,
        change: Change,
    ) -> Result<Outcome> {
        let operation = Operation { id: intent.id, seen: intent.seen, change };
        let submit = |epoch| Submit { epoch, path: path.clone(), operation: operation.clone() };
        let (seen, outcome) = self.route(path.as_str(), first, submit).await?;
        self.saw(path, seen);
        Ok(outcome)
    }

    pub(crate) async fn sight(&self, path: &FilePath) -> Result<Sight> {
        // A client would need a connection to each home.
        let glimpse = match self.rpc.router.id() {
            Some(_) => self.registers.glimpse(&Key::Head(path.clone())).await,
            None => None,
        };
        let sight = match glimpse {
            Some(reading) => Sight::of(&reading)?,
            None => self.ask(path.as_str(), |epoch| ReadHead { epoch, path: path.clone() }).await?,
        };
        self.saw(path, Seen::of(&sight.head));
        Ok(sight)
    }

    /// The head as it was a moment ago, or else as it is now.
    pub(super) async fn seen(&self, path: &FilePath) -> Result<Seen> {
        let cached = self.seen.lock().get(path).copied();
        match cached.filter(|(_, when)| when.elapsed() < SEEN_FRESH_FOR) {
            Some((seen, _)) => Ok(seen),
            None => Ok(Seen::of(&self.sight(path).await?.head)),
        }
    }

    fn saw(&self, path: &FilePath, head: Seen) {
        let mut seen = self.seen.lock();
        if seen.len() >= MAX_SEEN_PATHS {
            seen.clear();
        }
        seen.insert(path.clone(), (head, Instant::now()));
    }
}
