//! A node as the home of registers: the acceptor, given a log and an epoch to check.

use std::{
    cmp::Ordering,
    collections::VecDeque,
    io,
    sync::{
        Arc,
        atomic::{self, AtomicU64},
    },
};

use bytes::Bytes;
use dunlin_gossip::{
    Call, CatalogEntry, Revision, Rpc,
    seam::{KeyRange, Timestamp},
};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::{
    Accepted, Ballot, Key, Value,
    acceptor::{Acceptor, Ask, Effect},
};
use crate::{
    Epoch, Ring,
    log::{Log, Record, Row, Space},
    ring::View,
    upkeep::Board,
};

const MAX_SUPERSEDED: usize = 16_384;
const KEY_LOCKS: usize = 1024;
pub const MAX_SURVEY_ROWS: usize = 1024;

#[derive(Debug, Serialize, Deserialize)]
pub enum Verdict<T> {
    Answer(T),
    Outbid(Ballot),
    /// The ring has moved on. Start again in this one.
    NewerRing(Arc<Ring>),
    /// The home has not heard of that epoch. Tell it, and ask again.
    OlderRing,
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Round {
    pub epoch: Epoch,
    pub key: Key,
    pub ask: Ask,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub accepted: Option<Accepted>,
    pub clock: Timestamp,
}

impl Report {
    pub fn ballot(&self) -> Option<Ballot> {
        self.accepted.as_ref().map(|accepted| accepted.ballot)
    }
}

impl Call for Round {
    const METHOD: &'static str = "register.round";
    type Reply = Verdict<Report>;
}

/// Asks what a home has accepted for a range of paths.
#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub epoch: Epoch,
    pub paths: KeyRange,
    pub limit: usize,
}

impl Call for Survey {
    const METHOD: &'static str = "register.survey";
    type Reply = Verdict<Vec<(Bytes, Gist)>>;
}

/// An acceptance without its body: the note of its log record.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Gist {
    pub ballot: Ballot,
    pub revision: Revision,
    pub summary: Bytes,
}

impl Gist {
    pub fn is_tombstone(&self) -> bool {
        self.summary.is_empty()
    }

    pub fn is_of(&self, entry: &CatalogEntry) -> bool {
        (self.revision, &self.summary) == (entry.revision, &entry.value)
    }
}

/// Asks under which ballots a node has accepted these registers, if it has.
#[derive(Serialize, Deserialize)]
pub struct Glance {
    pub epoch: Epoch,
    pub names: Vec<Bytes>,
}

impl Call for Glance {
    const METHOD: &'static str = "register.glance";
    type Reply = Verdict<Vec<Option<Ballot>>>;
}

#[derive(Clone)]
pub struct Home {
    rpc: Rpc,
    view: View,
    log: Log,
    board: Arc<Board>,
    /// Held from reading a register's state until its next state is durable.
    key_locks: Arc<[Mutex<()>]>,
    highest_round: Arc<AtomicU64>,
    /// Where the values lie that were replaced last. The newest may not be known to be chosen.
    superseded: Arc<parking_lot::Mutex<VecDeque<(Bytes, Row)>>>,
}

impl Home {
    pub(super) fn serve(
        rpc: Rpc,
        view: View,
        log: Log,
        board: Arc<Board>,
        highest_round: Arc<AtomicU64>,
    ) -> Self {
        let key_locks = (0..KEY_LOCKS).map(|_| Mutex::new(())).collect();
        let superseded = Arc::default();
        let home = Self { rpc, view, log, board, key_locks, highest_round, superseded };
        home.rpc.router.on(&home, async |home: Self, Round { epoch, key, ask }| {
            home.board.pace.note_user();
            home.in_epoch(epoch, home.answer(key.name(), ask)).await
        });
        home.rpc.router.on(&home, async |home: Self, Survey { epoch, paths, limit }| {
            home.in_epoch(epoch, home.survey(paths, limit)).await
        });
        home.rpc.router.on(&home, async |home: Self, Glance { epoch, names }| {
            let ballots = async {
                let gists = home.gists(&names).await?.into_iter();
                Ok(Verdict::Answer(gists.map(|held| Some(held?.0.ballot)).collect()))
            };
            home.in_epoch(epoch, ballots).await
        });
        home
    }

    /// What it has accepted for each name, and whether it still has the whole value.
    pub async fn gists(&self, names: &[Bytes]) -> io::Result<Vec<Option<(Gist, bool)>>> {
        let names: Vec<_> = names.iter().map(|name| (Space::Accepted, name.clone())).collect();
        let gist = |row: Row| Ok((row.note()?, row.has_body));
        self.log.find_all(&names).await?.into_iter().map(|row| row.map(gist).transpose()).collect()
    }

    pub async fn accepted(&self, name: &[u8]) -> io::Result<Option<Accepted>> {
        let found = self.log.read(Space::Accepted, name).await?;
        found.map(|(row, body)| accepted(&row, body)).transpose()
    }

    /// The value that `entry` sums up, if it is still here. The catalog holds only chosen ones.
    pub async fn recall(&self, entry: &CatalogEntry) -> Option<Value> {
        let newest = self.log.find(Space::Accepted, &entry.key).await.ok()?;
        let is_it = |row: &Row| row.note::<Gist>().is_ok_and(|gist| gist.is_of(entry));
        let row = newest.filter(is_it).or_else(|| {
            let superseded = self.superseded.lock();
            let found = superseded.iter().rfind(|(name, row)| *name == entry.key && is_it(row));
            found.map(|(_, row)| row.clone())
        })?;
        Some(accepted(&row, self.log.body(&row).await.ok()?).ok()?.value)
    }

    /// Drops what it has accepted under `ballot` and any promise, as far as they are from before
    /// `epoch`, which must still be current. Ballots that old are refused anyway.
    pub async fn forget(
        &self,
        epoch: Epoch,
        name: Bytes,
        ballot: Option<Ballot>,
    ) -> io::Result<()> {
        let (_held, ring) = self.view.hold().await;
        let _lock = self.lock_of(&name).lock().await;
        let (Acceptor { promised, accepted }, _) = self.acceptor(&name).await?;
        let is_old = |kept: Ballot| kept != Ballot::default() && kept.epoch < epoch;
        let removals = [
            is_old(promised).then(|| Record::removal(Space::Promised, &name)),
            (is_old(accepted) && Some(accepted) == ballot)
                .then(|| Record::removal(Space::Accepted, &name)),
        ];
        let removals: Vec<_> = removals.into_iter().flatten().collect();
        if ring.epoch != epoch || removals.is_empty() {
            Ok(())
        } else {
            self.log.put(removals).await
        }
    }

    /// Runs `work` only if `epoch` is current, and keeps it current meanwhile. So a survey in a
    /// new epoch sees all that this node will ever accept in older ones.
    async fn in_epoch<T>(
        &self,
        epoch: Epoch,
        work: impl Future<Output = io::Result<Verdict<T>>>,
    ) -> Verdict<T> {
        let (_held, ring) = self.view.hold().await;
        match ring.epoch.cmp(&epoch) {
            Ordering::Greater => Verdict::NewerRing(ring),
            Ordering::Less => Verdict::OlderRing,
            Ordering::Equal => {
                work.await.unwrap_or_else(|error| Verdict::Failed(error.to_string()))
            }
        }
    }

    async fn answer(&self, name: Bytes, ask: Ask) -> io::Result<Verdict<Report>> {
        let _lock = match ask {
            Ask::Peek => None,
            _ => Some(self.lock_of(&name).lock().await),
        };
        let (acceptor, stored) = self.acceptor(&name).await?;
        let accepted = match acceptor.step(ask) {
            Effect::Refuse { outbid_by } => return Ok(Verdict::Outbid(outbid_by)),
            Effect::Report => self.load(&name, stored).await?,
            Effect::PromiseAndReport(ballot) => {
                self.highest_round.fetch_max(ballot.round, atomic::Ordering::Relaxed);
                self.log.put([Record::new(Space::Promised, &name).note(&ballot)]).await?;
                self.load(&name, stored).await?
            }
            Effect::Accept(Accepted { ballot, value: Value { revision, summary, body } }) => {
                let gist = Gist { ballot, revision, summary };
                let acceptance = Record::new(Space::Accepted, &name).note(&gist).body(body);
                // It is at least as high as the promise, and stands for it from now on.
                self.log.put([acceptance, Record::removal(Space::Promised, &name)]).await?;
                self.board.head_changed_here(&name);
                let mut superseded = self.superseded.lock();
                superseded.extend(stored.map(|row| (name, row)));
                if superseded.len() > MAX_SUPERSEDED {
                    superseded.pop_front();
                }
                None
            }
        };
        Ok(Verdict::Answer(Report { accepted, clock: self.rpc.env.now() }))
    }

    async fn acceptor(&self, name: &Bytes) -> io::Result<(Acceptor, Option<Row>)> {
        let names = [Space::Promised, Space::Accepted].map(|space| (space, name.clone()));
        let mut rows = self.log.find_all(&names).await?.into_iter();
        let (promised, stored) = (rows.next().flatten(), rows.next().flatten());
        let gist = stored.as_ref().map(Row::note::<Gist>).transpose()?;
        let acceptor = Acceptor {
            promised: promised.map(|row| row.note()).transpose()?.unwrap_or_default(),
            accepted: gist.map(|gist| gist.ballot).unwrap_or_default(),
        };
        Ok((acceptor, stored))
    }

    fn lock_of(&self, name: &[u8]) -> &Mutex<()> {
        let [.., high, low] = *blake3::hash(name).as_bytes();
        &self.key_locks[usize::from(u16::from_be_bytes([high, low])) % KEY_LOCKS]
    }

    async fn load(&self, name: &[u8], stored: Option<Row>) -> io::Result<Option<Accepted>> {
        let Some(row) = stored else { return Ok(None) };
        match self.log.body(&row).await {
            Ok(body) => accepted(&row, body).map(Some),
            // Cleaning may just have moved it.
            Err(_) => self.accepted(name).await.inspect_err(|_| self.board.suspect_the_log()),
        }
    }

    async fn survey(
        &self,
        paths: KeyRange,
        limit: usize,
    ) -> io::Result<Verdict<Vec<(Bytes, Gist)>>> {
        // Rings are registers too, and their names sort before every path.
        let paths = KeyRange { start: paths.start.max("/".into()), ..paths };
        let rows = self.log.scan(Space::Accepted, &paths, limit.min(MAX_SURVEY_ROWS)).await?;
        let gists = rows.into_iter().map(|(name, row)| Ok((name, row.note()?)));
        gists.collect::<io::Result<_>>().map(Verdict::Answer)
    }
}

fn accepted(row: &Row, body: Bytes) -> io::Result<Accepted> {
    let Gist { ballot, revision, summary } = row.note()?;
    Ok(Accepted { ballot, value: Value { revision, summary, body } })
}
