//! A node's view of a dataframe, from which it answers lookups and commits transactions.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_gossip::{ActorGone, codec};
use dunlin_placement::{Attributes, Error, FilePath, Files, Result, Snapshot, Store, Version};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{self, OwnedRwLockWriteGuard, oneshot},
    time::{Instant, sleep, timeout},
};

use super::{
    Key, Position, log,
    lookup::GroupCache,
    protocol::{ClaimId, Found, Moment, Subject},
    recent::{Batch, Proposal, Recent, Refusal},
};
use crate::catalog::Table;

const MAX_WAITING: usize = 4096;
const MAX_WAITING_BYTES: usize = 64 << 20;
/// Writers are refused when compaction has fallen so far behind.
const MAX_LOG_BYTES: u64 = 64 << 20;
/// Of all the keepers of a node. Beyond it, those that were used longest ago are dropped.
const MAX_CHANGES_IN_MEMORY: usize = 2_000_000;
const DROPPED_AFTER: Duration = Duration::from_secs(60);
/// How often one batch is validated again because somebody else has written the file.
const MAX_ROUNDS: u32 = 6;
/// Less than callers wait before they turn to another node.
const CLAIM_LASTS: Duration = Duration::from_secs(1);

type Verdict = Result<Result<Position, Refusal>>;

pub struct Keepers {
    store: Store,
    groups: Arc<GroupCache>,
    /// Each with when it was last asked.
    all: Mutex<BTreeMap<FilePath, (Arc<Keeper>, Instant)>>,
}

/// It holds only what has been chosen, and may be behind.
#[derive(Default)]
struct View {
    /// `None` if there is no such dataframe.
    table: Option<Arc<Table>>,
    version: Version,
    recent: Recent,
}

struct Waiting {
    subject: Subject,
    proposal: Arc<Proposal>,
    reply: oneshot::Sender<Verdict>,
}

pub struct Keeper {
    store: Store,
    path: FilePath,
    groups: Arc<GroupCache>,
    view: RwLock<View>,
    waiting: Mutex<Vec<Waiting>>,
    /// A permit for each byte of proposals that may yet be taken in.
    room: sync::Semaphore,
    /// Whoever has it may change the view, and commits for all who wait.
    turn: sync::Mutex<()>,
    /// Commits share it, and a claim has it alone.
    road: Arc<sync::RwLock<()>>,
    claim: Mutex<Option<(ClaimId, OwnedRwLockWriteGuard<()>)>>,
}

impl Keepers {
    pub fn new(store: Store) -> Self {
        Self { store, groups: Arc::default(), all: Mutex::default() }
    }

    pub fn files(&self) -> &Files {
        self.store.files()
    }

    pub fn of(&self, path: &FilePath) -> Arc<Keeper> {
        let new = || {
            let (store, path, groups) = (self.store.clone(), path.clone(), self.groups.clone());
            let (view, waiting, turn, road, claim) = Default::default();
            let room = sync::Semaphore::new(MAX_WAITING_BYTES);
            let keeper = Keeper { store, path, groups, view, waiting, room, turn, road, claim };
            (Arc::new(keeper), Instant::now())
        };
        let mut all = self.all.lock();
        let (keeper, used) = all.entry(path.clone()).or_insert_with(new);
        *used = Instant::now();
        keeper.clone()
    }

    /// Frees memory. A keeper that is needed again reads its log again.
    pub fn drop_idle(&self) {
        let mut all = self.all.lock();
        let mut by_use: Vec<_> = all.values().cloned().collect();
        by_use.sort_by_key(|(_, used)| used.elapsed());
        let mut changes = 0;
        for (keeper, used) in by_use {
            if used.elapsed() > DROPPED_AFTER || changes > MAX_CHANGES_IN_MEMORY {
                all.remove(&keeper.path);
            }
            changes += keeper.view.read().recent.changes();
        }
    }
}

impl View {
    fn table_of(&self, subject: &Subject) -> Option<&Arc<Table>> {
        self.table.as_ref().filter(|table| table.id == subject.id)
    }

    fn is_overgrown(&self) -> bool {
        let mutable = self.table.as_ref().and_then(|table| table.mutable());
        mutable.is_some_and(|it| self.recent.end.0 > it.base.position.0 + MAX_LOG_BYTES)
    }

    /// Whether its caller has seen something that it has not.
    fn may_be_behind(&self, subject: &Subject, basis: Position) -> bool {
        basis > self.recent.end
            || self.table_of(subject).is_none_or(|it| it.schema.fields().len() < subject.columns)
    }
}

impl Keeper {
    fn files(&self) -> &Files {
        self.store.files()
    }

    /// The caller has the turn.
    async fn catch_up(&self, file: Snapshot) -> Result<()> {
        let (known, version, end) = {
            let view = self.view.read();
            (view.table.clone(), view.version, view.recent.end)
        };
        if file.summary.version <= version {
            return Ok(());
        }
        let table = match known.clone().filter(|it| it.file.labelled == file.labelled) {
            Some(table) => table,
            None => Table::of(self.files(), file.clone()).await?.into(),
        };
        let is_same = known.is_some_and(|known| known.id == table.id);
        let size = Position(file.summary.size);
        let horizon = table.mutable().map_or(size, |it| it.base.horizon);
        let from = if is_same { end.max(horizon) } else { horizon };
        let commits = log::read(self.files(), &file, from..size).await?;

        let mut view = self.view.write();
        if !is_same {
            view.recent = Recent::default();
        }
        view.recent.advance(horizon);
        commits.into_iter().for_each(|(position, commit)| view.recent.push(position, commit));
        (view.table, view.version) = (Some(table), file.summary.version);
        Ok(())
    }

    /// The caller has the turn, so nothing newer than this read is in the view.
    async fn refresh(&self) -> Result<()> {
        match self.files().snapshot(&self.path).await? {
            None => *self.view.write() = View::default(),
            Some(file) => self.catch_up(file).await?,
        }
        Ok(())
    }

    /// Like a refresh, but it waits for the turn only if there is news.
    async fn look_for_news(&self) -> Result<()> {
        let file = self.files().snapshot(&self.path).await?;
        if file.as_ref().is_none_or(|it| it.summary.version > self.view.read().version) {
            let _turn = self.turn.lock().await;
            match file {
                Some(file) => self.catch_up(file).await?,
                None => self.refresh().await?,
            }
        }
        Ok(())
    }

    pub async fn look_up(
        &self,
        subject: &Subject,
        moment: Moment,
        keys: &[Key],
    ) -> Result<Result<Found, Refusal>> {
        let basis = if let Moment::At(basis) = moment { Some(basis) } else { None };
        let is_behind = self.view.read().may_be_behind(subject, basis.unwrap_or_default());
        if !is_behind && !matches!(moment, Moment::Now) {
            // If this fails, the view may be so old that its segments have been collected.
            if let Ok(found) = self.find(subject, basis, keys).await {
                return Ok(found);
            }
        }
        self.look_for_news().await?;
        self.find(subject, basis, keys).await
    }

    async fn find(
        &self,
        subject: &Subject,
        basis: Option<Position>,
        keys: &[Key],
    ) -> Result<Result<Found, Refusal>> {
        let (table, at, changed) = {
            let view = self.view.read();
            let at = basis.unwrap_or(view.recent.end);
            let changed =
                keys.iter().map(|key| view.recent.get(key, at).map(|(_, row)| row.clone()));
            (view.table_of(subject).cloned(), at, changed.collect())
        };
        let Some((table, mutable)) = table.as_ref().and_then(|it| Some((it, it.mutable()?))) else {
            return Ok(Err(Refusal::OutOfSight));
        };
        if table.schema.fields().len() != subject.columns {
            return Ok(Err(Refusal::Altered));
        } else if at < mutable.base.position {
            return Ok(Err(Refusal::Conflict));
        }
        let rows = self.groups.rows(&self.store, table, keys, changed).await?;
        Ok(Ok((at, rows)))
    }

    pub async fn claim(self: Arc<Self>, id: ClaimId) {
        let Ok(road) = timeout(CLAIM_LASTS, self.road.clone().write_owned()).await else { return };
        *self.claim.lock() = Some((id, road));
        self.store.rpc().env.clone().spawn(async move {
            sleep(CLAIM_LASTS).await;
            self.claim.lock().take_if(|(held, _)| *held == id);
        });
    }

    pub async fn propose(
        &self,
        subject: Subject,
        claim: Option<ClaimId>,
        proposal: Arc<Proposal>,
    ) -> Verdict {
        let claimed = self.claim.lock().take_if(|(held, _)| Some(*held) == claim);
        let full = || Error::Unavailable("too many transactions wait for it".into());
        let bytes = proposal.bytes().min(MAX_WAITING_BYTES) as u32;
        let _room = self.room.try_acquire_many(bytes).map_err(|_| full())?;
        let _shared = if claimed.is_none() { Some(self.road.read().await) } else { None };
        let (reply, mut verdict) = oneshot::channel();
        {
            let mut waiting = self.waiting.lock();
            // Those whose callers have given up hold no room any more.
            waiting.retain(|it| !it.reply.is_closed());
            if waiting.len() >= MAX_WAITING {
                return Err(full());
            }
            waiting.push(Waiting { subject, proposal, reply });
        }
        let in_doubt = |_| Err(Error::Unknown(ActorGone.to_string()));
        tokio::select! {
            biased;
            verdict = &mut verdict => return verdict.unwrap_or_else(in_doubt),
            _turn = self.turn.lock() => {
                let batch = std::mem::take(&mut *self.waiting.lock());
                let verdicts = self.commit(&batch).await;
                for (number, Waiting { reply, .. }) in batch.into_iter().enumerate() {
                    reply.send(verdicts.as_ref().map(|all| all[number]).map_err(Clone::clone)).ok();
                }
            }
        }
        verdict.await.unwrap_or_else(in_doubt)
    }

    /// The caller has the turn.
    async fn commit(&self, all: &[Waiting]) -> Result<Vec<Result<Position, Refusal>>> {
        let is_news = |it: &Waiting| self.view.read().may_be_behind(&it.subject, it.proposal.basis);
        let mut is_current = false;
        for round in 0..MAX_ROUNDS {
            if round > 0 || all.iter().any(is_news) || self.view.read().is_overgrown() {
                self.refresh().await?;
                is_current = true;
            }
            if self.view.read().is_overgrown() {
                return Err(Error::Unavailable("its compaction has fallen behind".into()));
            }
            let (verdicts, batch, version) = self.validate(all);
            let passes_unwritten = batch.commits.is_empty() && verdicts.iter().any(Result::is_ok);
            // An append would show by its condition that the view is current.
            if passes_unwritten && !is_current {
                continue;
            }
            match self.append(&batch, version).await {
                Ok(end) => return Ok(verdicts.into_iter().map(|it| it.map(|()| end)).collect()),
                Err(Error::WrongVersion { .. }) if round > 0 => {
                    self.store.rpc().env.back_off(round).await
                }
                Err(Error::WrongVersion { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Err(Error::Unavailable("other nodes kept changing it at the same time".into()))
    }

    fn validate<'a>(&self, all: &'a [Waiting]) -> (Vec<Result<(), Refusal>>, Batch<'a>, Version) {
        let (view, mut batch) = (self.view.read(), Batch::default());
        let verdict = |Waiting { subject, proposal, .. }: &'a Waiting| {
            let table = view.table_of(subject).ok_or(Refusal::OutOfSight)?;
            view.recent.admit(proposal, table.schema.fields().len() == subject.columns, &mut batch)
        };
        let verdicts = all.iter().map(verdict).collect();
        (verdicts, batch, view.version)
    }

    /// Returns where the log then ends.
    async fn append(&self, batch: &Batch<'_>, version: Version) -> Result<Position> {
        if !batch.commits.is_empty() {
            let records: Vec<_> = batch.commits.iter().map(codec::encode).collect();
            let (files, bytes) = (self.files(), records.concat());
            let payload = files.payload(&self.path, &bytes, Attributes::default()).await?;
            let written = files.append_after(&self.path, payload, version).await?;
            let (mut view, mut end) = (self.view.write(), written.offset);
            for (record, commit) in records.iter().zip(&batch.commits) {
                end += record.len() as u64;
                view.recent.push(Position(end), (*commit).clone());
            }
            view.version = written.version;
        }
        Ok(self.view.read().recent.end)
    }
}
