//! Reading and changing registers. Any peer may, with or without a disk.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use dunlin_gossip::{NodeId, Rpc, codec, seam::Timestamp};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use super::{
    Accepted, Ballot, Home, Key, Value,
    acceptor::Ask,
    canvass::{Canvass, Setback},
    home::{Report, Round},
};
use crate::{
    Copies, Error, Member, Result, Ring,
    log::Log,
    rare,
    ring::{Quorum, View, is_well_spread},
    upkeep::Board,
};

/// How long rival proposers are fought before the caller is told.
pub(super) const CONTENTION_PATIENCE: Duration = Duration::from_secs(5);
/// The longest wait for a rival to finish, on top of the usual back-off.
const MAX_YIELD: Duration = Duration::from_secs(2);
/// How long a chosen value waits for its third copy or its second zone.
const SPREAD_PATIENCE: Duration = Duration::from_millis(250);
/// How long a read waits for more homes to agree before it takes the full round, which may outbid
/// a writer. If a quorum has taken longer than this to answer, so may the others.
pub(super) const AGREEMENT_PATIENCE: Duration = Duration::from_millis(20);

/// How long a bare quorum has to answer before the other homes are asked. It is what a frozen home
/// costs a read or a prepare, until it is doubted.
const BARE_QUORUM_PATIENCE: Duration = Duration::from_millis(50);
/// After this, a write had better learn by a promise that it has no majority, than by an accept
/// whose outcome is then unknown.
const SEQUEL_FRESH_FOR: Duration = Duration::from_millis(100);

/// Two clocks that differ by more than this wait for a third.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Registers {
    pub(super) rpc: Rpc,
    pub(super) view: View,
    /// The highest round seen here for any key, so that a first ballot is seldom too low.
    highest_round: Arc<AtomicU64>,
}

/// The middle of a majority's wall clocks: two readings, if their number is even. Whoever dates
/// things by the later and expires them by the earlier expires nothing early for one wrong clock.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Clocks {
    pub earliest: Timestamp,
    pub latest: Timestamp,
}

impl Clocks {
    fn of(reports: &BTreeMap<NodeId, Report>) -> Self {
        let mut times: Vec<_> = reports.values().map(|report| report.clock).collect();
        times.sort();
        let at = |rank: usize| times.get(rank).copied().unwrap_or_default();
        Self { earliest: at(times.len().saturating_sub(1) / 2), latest: at(times.len() / 2) }
    }

    pub(crate) fn agree(self) -> bool {
        self.earliest.until(self.latest) < CLOCK_TOLERANCE
    }
}

/// A register's value, and what it was read in.
#[derive(Clone)]
pub struct Reading {
    pub value: Option<Value>,
    pub ring: Arc<Ring>,
    pub clocks: Clocks,
}

impl Reading {
    fn agreed(ring: Arc<Ring>, quorum: &Quorum, peeks: &BTreeMap<NodeId, Report>) -> Option<Self> {
        let witness = &peeks[&agreed(quorum, peeks, Report::ballot)?];
        let value = witness.accepted.as_ref().map(|accepted| accepted.value.clone());
        Some(Self { value, ring, clocks: Clocks::of(peeks) })
    }
}

/// A majority's promise. It serves one accept, in the epoch that granted it.
pub struct Prepared {
    key: Key,
    ballot: Ballot,
    quorum: Quorum,
    /// Possibly not yet chosen: nothing may be concluded from it until an accept succeeds.
    pub current: Reading,
}

/// What a chosen value leaves its proposer: the promise for the next one.
pub struct Sequel {
    prepared: Prepared,
    since: Instant,
}

/// Paces the attempts at one change, and bounds them.
pub struct Attempts<'a> {
    registers: &'a Registers,
    deadline: Instant,
    last_began: Instant,
    count: u32,
}

impl Attempts<'_> {
    pub async fn after(&mut self, setback: Setback) -> Result<()> {
        // A rival needs as long as this attempt did, however slow that is.
        let (taken, is_overtaken) =
            (self.last_began.elapsed(), matches!(setback, Setback::Overtaken(_)));
        match setback {
            Setback::TooFew(error) => return Err(error),
            Setback::Outbid(ballot) | Setback::Overtaken(ballot) => {
                self.registers.highest_round.fetch_max(ballot.round, Ordering::Relaxed);
            }
            Setback::NewerRing => {}
        }
        if Instant::now() > self.deadline {
            return Err(Error::Unavailable("other nodes kept changing it at the same time".into()));
        }
        if is_overtaken {
            tokio::time::sleep(taken.min(MAX_YIELD / 2)).await;
        }
        if self.count > 0 {
            let (env, rounds) = (&self.registers.rpc.env, taken * (2 << self.count.min(2)));
            tokio::time::sleep(rounds.min(MAX_YIELD).mul_f32(env.random())).await;
            env.back_off(self.count).await;
        }
        (self.count, self.last_began) = (self.count + 1, Instant::now());
        Ok(())
    }
}

impl Registers {
    pub fn new(rpc: Rpc, view: View) -> Self {
        Self { rpc, view, highest_round: Arc::default() }
    }

    /// Makes this node a home too.
    pub fn serve(&self, log: Log, board: Arc<Board>) -> Home {
        Home::serve(self.rpc.clone(), self.view.clone(), log, board, self.highest_round.clone())
    }

    pub fn attempts(&self) -> Attempts<'_> {
        self.attempts_for(CONTENTION_PATIENCE)
    }

    fn attempts_for(&self, patience: Duration) -> Attempts<'_> {
        let now = Instant::now();
        Attempts { registers: self, deadline: now + patience, last_began: now, count: 0 }
    }

    fn canvass(&self, quorum: &Quorum, round: Round) -> Canvass<Report> {
        Canvass::begin(&self.rpc, &self.view, &quorum.nodes, round)
    }

    /// As few homes as meet `quorum`, this node first, and then the others. `None` if that would
    /// take one that is doubted.
    fn bare_quorum(&self, quorum: &Quorum) -> Option<(Vec<Member>, Vec<Member>)> {
        let (doubts, mut homes) =
            (|home: &Member| self.rpc.peers.doubts(home.id()), quorum.nodes.clone());
        homes.sort_by_cached_key(|home| (doubts(home), !self.rpc.is_me(home.id())));
        let suffice =
            |count: &usize| quorum.is_met(|id| homes[..*count].iter().any(|it| it.id() == id));
        let others = homes.split_off((1..=homes.len()).find(suffice)?);
        (!homes.iter().any(doubts)).then_some((homes, others))
    }

    pub async fn prepare(&self, ring: &Arc<Ring>, key: &Key) -> Result<Prepared, Setback> {
        let round = self.highest_round.fetch_add(1, Ordering::Relaxed) + 1;
        let ballot = Ballot { epoch: ring.epoch, round, nonce: self.rpc.env.random(), step: 0 };
        let (key, quorum) = (key.clone(), key.quorum(ring));
        let round = || Round { epoch: ring.epoch, key: key.clone(), ask: Ask::Prepare(ballot) };
        // Each promise costs its home a sync, and a home needs none in order to accept.
        let (bare, others) =
            self.bare_quorum(&quorum).unwrap_or((quorum.nodes.clone(), Vec::new()));
        let mut promises = Canvass::begin(&self.rpc, &self.view, &bare, round());
        let is_met = |answered: &dyn Fn(NodeId) -> bool| quorum.is_met(answered);
        match timeout(BARE_QUORUM_PATIENCE, promises.until(is_met)).await {
            Ok(Ok(())) if Clocks::of(&promises.answers).agree() => {}
            Ok(Ok(()) | Err(Setback::TooFew(_))) | Err(_) => {
                promises.widen(&self.view, &others, round());
                promises.until(is_met).await?;
                promises.linger(SPREAD_PATIENCE, |answers| Clocks::of(answers).agree()).await?;
            }
            Ok(Err(setback)) => return Err(setback),
        }

        let clocks = Clocks::of(&promises.answers);
        let accepted = promises.answers.into_values().filter_map(|report| report.accepted);
        let value = accepted.max_by_key(|accepted| accepted.ballot).map(|latest| latest.value);
        Ok(Prepared { key, ballot, quorum, current: Reading { value, ring: ring.clone(), clocks } })
    }

    /// Stands for a prepare, unless anything has come between that would make one worth its time.
    pub fn resume(&self, Sequel { mut prepared, since }: Sequel) -> Option<Prepared> {
        let Clocks { earliest, latest } = &mut prepared.current.clocks;
        (*earliest, *latest) = (earliest.plus(since.elapsed()), latest.plus(since.elapsed()));
        let is_calm = since.elapsed() < SEQUEL_FRESH_FOR
            && prepared.ballot.epoch == self.view.ring().epoch
            && prepared.current.clocks.agree()
            && !prepared.quorum.nodes.iter().any(|home| self.rpc.peers.doubts(home.id()));
        is_calm.then_some(prepared)
    }

    /// On success `value` is chosen. On failure it may be, or may yet be.
    pub async fn accept(
        &self,
        prepared: Prepared,
        value: Value,
    ) -> Result<Option<Sequel>, Setback> {
        let Prepared { key, ballot, quorum, current } = prepared;
        let ask = Ask::Accept(Accepted { ballot, value: value.clone() });
        let round = Round { epoch: ballot.epoch, key: key.clone(), ask };
        let mut acceptances = self.canvass(&quorum, round);
        acceptances.until(|answered| quorum.is_met(answered)).await.map_err(
            |setback| match setback {
                Setback::Outbid(rival) => Setback::Overtaken(rival),
                other => other,
            },
        )?;

        // A majority may be two nodes of three, or lie in one zone. G1 asks more when it can be had.
        let well_spread = |answers: &BTreeMap<NodeId, Report>| {
            let holders = quorum.nodes.iter().filter(|node| answers.contains_key(&node.id()));
            is_well_spread(Copies::default(), holders, &quorum.nodes)
        };
        if acceptances.linger(SPREAD_PATIENCE, well_spread).await? {
            acceptances.doubt_the_silent();
        }
        let current =
            Reading { value: Some(value), clocks: Clocks::of(&acceptances.answers), ..current };
        let prepared = ballot.sequel().map(|ballot| Prepared { key, ballot, quorum, current });
        Ok(prepared.map(|prepared| Sequel { prepared, since: Instant::now() }))
    }

    /// Like a read, but it asks no more homes than it must, this node first, and outbids nobody.
    /// `None` unless those agree, and soon.
    pub async fn glimpse(&self, key: &Key) -> Option<Reading> {
        let ring = self.view.ring();
        let quorum = key.quorum(&ring);
        let (homes, _) = self.bare_quorum(&quorum)?;
        let peek = Round { epoch: ring.epoch, key: key.clone(), ask: Ask::Peek };
        let mut peeks = Canvass::begin(&self.rpc, &self.view, &homes, peek);
        timeout(BARE_QUORUM_PATIENCE, peeks.until(|answered| quorum.is_met(answered)))
            .await
            .ok()?
            .ok()?;
        Reading::agreed(ring, &quorum, &peeks.answers).filter(|reading| reading.clocks.agree())
    }

    /// The chosen value, at least as new as any that was chosen before this call.
    pub async fn read(&self, key: &Key) -> Result<Reading> {
        self.read_within(CONTENTION_PATIENCE, key).await
    }

    pub(super) async fn read_within(&self, patience: Duration, key: &Key) -> Result<Reading> {
        let mut attempts = self.attempts_for(patience);
        loop {
            match self.try_read(&self.view.ring(), key).await {
                Ok(reading) => return Ok(reading),
                Err(setback) => attempts.after(setback).await?,
            }
        }
    }

    /// Like a read, but always by a full round, which leaves the value on every home that answers.
    pub async fn spread(&self, key: &Key) -> Result<Reading> {
        let mut attempts = self.attempts();
        loop {
            match self.choose_again(&self.view.ring(), key).await {
                Ok(reading) => return Ok(reading),
                Err(setback) => attempts.after(setback).await?,
            }
        }
    }

    async fn choose_again(&self, ring: &Arc<Ring>, key: &Key) -> Result<Reading, Setback> {
        let prepared = self.prepare(ring, key).await?;
        let current = prepared.current.clone();
        if let Some(value) = &current.value {
            self.accept(prepared, value.clone()).await?;
        }
        Ok(current)
    }

    async fn try_read(&self, ring: &Arc<Ring>, key: &Key) -> Result<Reading, Setback> {
        let (quorum, began) = (key.quorum(ring), Instant::now());
        let mut peeks =
            self.canvass(&quorum, Round { epoch: ring.epoch, key: key.clone(), ask: Ask::Peek });
        peeks.until(|answered| quorum.is_met(answered)).await?;
        let is_clear = |answers: &_| {
            agreed(&quorum, answers, Report::ballot).is_some() && Clocks::of(answers).agree()
        };
        peeks.linger(AGREEMENT_PATIENCE.max(began.elapsed()), is_clear).await?;
        let answers = peeks.into_answers();
        if let Some(reading) = Reading::agreed(ring.clone(), &quorum, &answers) {
            return Ok(reading);
        }
        // Nobody may be shown a value that could still be lost, so choose it first.
        rare::READ_CHOSE_AGAIN.note();
        self.choose_again(ring, key).await
    }

    /// Has the members of `ring` decide what follows it, and returns the newest ring known then.
    /// That is `proposal` unless a rival's came first.
    pub async fn decide(&self, ring: &Arc<Ring>, proposal: Ring) -> Result<Arc<Ring>> {
        let proposal = Value { body: codec::encode(&proposal), ..Value::default() };
        let mut attempts = self.attempts();
        while self.view.ring().epoch == ring.epoch {
            let attempt = async {
                let prepared = self.prepare(ring, &Key::RingAfter(ring.epoch)).await?;
                let value = prepared.current.value.clone().unwrap_or_else(|| proposal.clone());
                self.accept(prepared, value.clone()).await.map(|_| value)
            };
            match attempt.await {
                Ok(chosen) => {
                    let next = codec::decode(&chosen.body).map_err(std::io::Error::from)?;
                    self.view.adopt(next).await?;
                    self.view.tell_everyone().await;
                }
                Err(setback) => attempts.after(setback).await?,
            }
        }
        Ok(self.view.ring())
    }
}

/// A node whose ballot a whole quorum shares. Its value is chosen, and none that was chosen
/// before the question was put is newer: some node of that quorum would have reported it.
pub(super) fn agreed<T>(
    quorum: &Quorum,
    answers: &BTreeMap<NodeId, T>,
    ballot: impl Fn(&T) -> Option<Ballot>,
) -> Option<NodeId> {
    let ballot_of = |id| answers.get(&id).map(&ballot);
    let mut candidates =
        quorum.nodes.iter().map(|node| node.id()).filter(|id| answers.contains_key(id));
    candidates.find(|witness| quorum.is_met(|id| ballot_of(id) == ballot_of(*witness)))
}
