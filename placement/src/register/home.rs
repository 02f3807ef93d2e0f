//! A node as the home of registers: the acceptor, given a log and an epoch to check.

use std::{
    cmp::Ordering,
    io,
    sync::{
        Arc,
        atomic::{self, AtomicU64},
    },
};

use bytes::Bytes;
use dunlin_gossip::{
    Call, Revision, Rpc, codec,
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
};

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

#[derive(Clone)]
pub struct Home {
    rpc: Rpc,
    view: View,
    log: Log,
    /// Held from reading a register's state until its next state is durable.
    key_locks: Arc<[Mutex<()>]>,
    highest_round: Arc<AtomicU64>,
}

impl Home {
    pub(super) fn serve(rpc: Rpc, view: View, log: Log, highest_round: Arc<AtomicU64>) {
        let key_locks = (0..KEY_LOCKS).map(|_| Mutex::new(())).collect();
        let home = Self { rpc, view, log, key_locks, highest_round };
        home.rpc.router.on(&home, async |home: Self, Round { epoch, key, ask }| {
            home.in_epoch(epoch, home.answer(key.name(), ask)).await
        });
        home.rpc.router.on(&home, async |home: Self, Survey { epoch, paths, limit }| {
            home.in_epoch(epoch, home.survey(paths, limit)).await
        });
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
        let names = [Space::Promised, Space::Accepted].map(|space| (space, name.clone()));
        let mut rows = self.log.find_all(names.into()).await?.into_iter();
        let promised = rows.next().flatten().map(|row| codec::decode(&row.note)).transpose()?;
        let stored = rows.next().flatten().map(with_gist).transpose()?;
        let acceptor = Acceptor {
            promised: promised.unwrap_or_default(),
            accepted: stored.as_ref().map(|(gist, _)| gist.ballot).unwrap_or_default(),
        };

        let accepted = match acceptor.step(ask) {
            Effect::Refuse { outbid_by } => return Ok(Verdict::Outbid(outbid_by)),
            Effect::Report => self.load(stored).await?,
            Effect::PromiseAndReport(ballot) => {
                self.highest_round.fetch_max(ballot.round, atomic::Ordering::Relaxed);
                self.log
                    .put(Record::new(Space::Promised, &name).note(codec::encode(&ballot)))
                    .await?;
                self.load(stored).await?
            }
            Effect::Accept(Accepted { ballot, value: Value { revision, summary, body } }) => {
                let gist = codec::encode(&Gist { ballot, revision, summary });
                self.log.put(Record::new(Space::Accepted, &name).note(gist).body(body)).await?;
                None
            }
        };
        Ok(Verdict::Answer(Report { accepted, clock: self.rpc.env.now() }))
    }

    fn lock_of(&self, name: &[u8]) -> &Mutex<()> {
        let [.., high, low] = *blake3::hash(name).as_bytes();
        &self.key_locks[usize::from(u16::from_be_bytes([high, low])) % KEY_LOCKS]
    }

    async fn load(&self, stored: Option<(Gist, Row)>) -> io::Result<Option<Accepted>> {
        let Some((Gist { ballot, revision, summary }, row)) = stored else { return Ok(None) };
        let value = Value { revision, summary, body: self.log.body(&row).await? };
        Ok(Some(Accepted { ballot, value }))
    }

    async fn survey(
        &self,
        paths: KeyRange,
        limit: usize,
    ) -> io::Result<Verdict<Vec<(Bytes, Gist)>>> {
        // Rings are registers too, and their names sort before every path.
        let paths = KeyRange { start: paths.start.max("/".into()), ..paths };
        let rows = self.log.scan(Space::Accepted, &paths, limit.min(MAX_SURVEY_ROWS)).await?;
        let gists = rows.into_iter().map(|(name, row)| Ok((name, with_gist(row)?.0)));
        gists.collect::<io::Result<_>>().map(Verdict::Answer)
    }
}

fn with_gist(row: Row) -> io::Result<(Gist, Row)> {
    Ok((codec::decode(&row.note)?, row))
}
