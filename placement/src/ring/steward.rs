//! The actor that sees ring changes through. Every member has one, and any may act: they
//! propose, the members decide, and two stewards at work only waste effort.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Call, Mailbox, NodeId, Rpc, Supervisor, Vigil, seam::KeyRange};
use futures::FutureExt;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use serde::{Deserialize, Serialize};
use tokio::{task::JoinHandle, time::Instant};

use super::{Application, Epoch, Member, Ring, Standing, View, contacts};
use crate::{Error, Result, rare, register::Registers, status, upkeep::Board};

const TICK: Duration = Duration::from_secs(1);
/// Lets nodes that were started together join in one change.
const GATHER: Duration = Duration::from_millis(20);
/// How long a change may fail to advance. In a swarm of one or two, writes wait for this.
const ABANDON_AFTER: Duration = Duration::from_secs(3);
/// How long a change is left to each member ahead of this one, in case that one is stuck.
const TURN: Duration = Duration::from_secs(10);
const MAX_WAITING: usize = 256;
/// How long a node asks in vain before it gives up joining.
const JOIN_PATIENCE: Duration = Duration::from_secs(60);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Asks to be part of the next change. It is repeated until the joiner sees itself in the ring.
#[derive(Serialize, Deserialize)]
struct Join(Application);

impl Call for Join {
    const METHOD: &'static str = "ring.join";
    type Reply = Result<Arc<Ring>>;
}

#[derive(Clone)]
pub struct Steward {
    pub rpc: Rpc,
    pub view: View,
    pub registers: Registers,
    /// This node as it is now, which the ring may not yet reflect.
    pub me: Member,
    pub board: Arc<Board>,
}

pub enum Event {
    Join(Application, RpcReplyPort<()>),
    Tick,
    Act,
}

pub struct State {
    waiting: Vec<Application>,
    /// The current epoch, and when this node first saw it.
    epoch_since: (Epoch, Instant),
    work: Option<JoinHandle<Option<()>>>,
}

impl Steward {
    pub async fn start(&self, supervisor: &Supervisor) -> Result<()> {
        let service = (self.view.clone(), supervisor.keep("steward", self.clone()).await?);
        self.rpc.router.on(
            &service,
            async |(view, mailbox): (View, Mailbox<Event>), Join(joiner)| {
                view.ring().check(&joiner)?;
                mailbox.ask(|noted| Event::Join(joiner, noted)).await?;
                Ok(view.ring())
            },
        );
        let view = self.view.clone();
        self.rpc.env.spawn(async move {
            loop {
                view.ask_for_news().await;
                tokio::time::sleep(2 * TICK).await;
            }
        });
        Ok(())
    }

    /// Returns once this node is a settled member.
    pub async fn join(&self, replaces: Option<NodeId>) -> Result<()> {
        let replaced = replaces.and_then(|id| Some(self.view.ring().member(id)?.contact.clone()));
        let replaced_is_up = match &replaced {
            Some(old) => status::answers(&self.rpc, old).await,
            None => false,
        };
        if let Some(old) = replaced.filter(|_| replaced_is_up) {
            tracing::warn!(%old, "the member that this node replaces is up, and will be drained");
        }
        let application = Join(Application { member: self.me.clone(), replaces, replaced_is_up });
        let (began, mut stall) = (Instant::now(), Vigil::begin());
        loop {
            let ring = self.view.ring();
            if ring.member(self.me.id()).is_some() {
                return Ok(());
            } else if ring.next.is_some() {
                stall = Vigil::begin();
            } else if stall.has_outlasted(JOIN_PATIENCE) {
                let cause = "a majority of the swarm's members must be up to admit a node";
                return Err(Error::Unavailable(cause.into()));
            }
            let sponsors = ring.members.iter().filter(|member| Some(member.id()) != replaces);
            let sponsors = self.rpc.peers.live_first(contacts(sponsors));
            // The first, so that joiners meet there, but in time any: it may be cut off.
            let is_early = began.elapsed() < 2 * ABANDON_AFTER;
            if let Some(member) =
                if is_early { sponsors.first() } else { self.rpc.env.pick(&sponsors) }
            {
                match self.rpc.call(member, &application, CALL_TIMEOUT).await {
                    Ok(Ok(ring)) => self.view.adopt(ring).await?,
                    Ok(Err(
                        refusal @ (Error::Failed(_) | Error::Invalid(_) | Error::Removed(_)),
                    )) => return Err(refusal),
                    Ok(Err(_)) | Err(_) => {}
                }
            }
            self.view.await_newer(ring.epoch, TICK / 4).await;
        }
    }

    /// A change is the turn of the first member that seems alive, and in time of the others.
    fn is_my_turn(&self, ring: &Ring, waited: Duration) -> bool {
        let ahead = ring.members.iter().map(Member::id).take_while(|id| *id != self.me.id());
        let ahead: Vec<NodeId> = ahead.filter(|id| !self.rpc.peers.doubts(*id)).collect();
        waited >= TURN * ahead.len() as u32
    }

    fn act(&self, state: &mut State) {
        let ring = self.view.ring();
        if state.epoch_since.0 != ring.epoch {
            state.epoch_since = (ring.epoch, Instant::now());
        }
        if state.work.as_ref().is_some_and(|work| !work.is_finished()) {
            return;
        }
        let (steward, age) = (self.clone(), state.epoch_since.1.elapsed());
        let work = if ring.has_removed(self.me.id()) {
            return self.board.end(Error::removed(self.me.id()));
        } else if ring.member(self.me.id()).is_none() {
            if !self.board.has_joined() {
                return;
            }
            // It was evicted, and is welcome back with its extents.
            rare::EVICTED_RETURNED.note();
            async move { steward.join(None).await }.boxed()
        } else if let Some(proposal) = self.proposal(&ring, age, &mut state.waiting) {
            async move { steward.advance(ring, Some(proposal)).await }.boxed()
        } else if ring.next.is_some() && self.is_my_turn(&ring, age) {
            async move { steward.advance(ring, None).await }.boxed()
        } else {
            return;
        };
        let warn = |error| tracing::warn!(%error, "the ring cannot change for now");
        state.work = Some(self.rpc.env.spawn(work.map(move |ended| ended.unwrap_or_else(warn))));
    }

    /// What this member wants to follow `ring`, which it has known for `age`.
    fn proposal(&self, ring: &Ring, age: Duration, waiting: &mut Vec<Application>) -> Option<Ring> {
        let (listed, peers) = (ring.member(self.me.id())?, &self.rpc.peers);
        if (&listed.contact, listed.capacity_bytes) != (&self.me.contact, self.me.capacity_bytes) {
            return Some(ring.with_details_of(&self.me));
        } else if ring.next.is_some() {
            return None;
        }
        let is_up = |id| !peers.doubts(id);
        let has_applicants = !waiting.is_empty();
        // A removal that could not end would only be begun and abandoned for ever.
        let can_remove =
            |change: &Ring| self.is_my_turn(ring, age) && change.has_every_majority(is_up);
        let change = ring.changing(&std::mem::take(waiting));
        if let Some(change) = change.filter(|change| has_applicants || can_remove(change)) {
            return Some(change);
        }
        if listed.standing == Standing::Leaving && self.board.is_drained_in(ring.epoch) {
            return Some(ring.demoting(listed.id(), Standing::Gone, true));
        }
        let evicted = ring.members.iter().find(|member| {
            member.standing < Standing::Gone
                && peers.has_been_down_for(member.id(), ring.settings.evict_after)
                && ring.may_evict(member.id(), is_up)
        });
        if let Some(evicted) = evicted {
            tracing::warn!(node = %evicted.contact, "evicting a node that has been down too long");
            rare::NODE_EVICTED.note();
            return Some(ring.demoting(evicted.id(), Standing::Gone, false));
        }
        // Whoever saw a path absent before this epoch has had time to finish, or to say so.
        let is_ripe = age >= ring.settings.purge_grace();
        self.board.wanted_floor().filter(|_| is_ripe).map(|wanted| ring.raising_floor(wanted))
    }

    async fn advance(&self, mut ring: Arc<Ring>, proposal: Option<Ring>) -> Result<()> {
        if let Some(listed) =
            ring.member(self.me.id()).filter(|listed| listed.contact != self.me.contact)
        {
            let checked = status::refuse_twin(&self.rpc, &listed.contact, &self.board).await;
            checked.inspect_err(|twin| self.board.end(twin.clone()))?;
        }
        if let Some(proposal) = proposal {
            ring = self.registers.decide(&ring, proposal).await?;
        }
        let mut rest = KeyRange::default();
        let mut last_progress = Instant::now();
        while ring.next.is_some() && self.view.ring().epoch == ring.epoch {
            let ending = match self.hand_over_some(&ring, rest.clone()).await {
                Ok(Some(more)) => {
                    (rest, last_progress) = (more, Instant::now());
                    continue;
                }
                Ok(None) => ring.settling(),
                Err(error)
                    if last_progress.elapsed() > ABANDON_AFTER
                        && ring.abandoning().next != ring.next =>
                {
                    tracing::warn!(%error, "abandoning a change of the ring");
                    rare::CHANGE_ABANDONED.note();
                    ring.abandoning()
                }
                Err(_) => {
                    tokio::time::sleep(TICK / 10).await;
                    continue;
                }
            };
            self.registers.decide(&ring, ending).await?;
        }
        Ok(())
    }

    /// Moves a page of registers to their new homes, and returns the keys that are left.
    async fn hand_over_some(&self, ring: &Arc<Ring>, keys: KeyRange) -> Result<Option<KeyRange>> {
        let rest = self.registers.hand_over(ring, keys).await?;
        if self.view.tell(&contacts(ring.joiners())).await {
            Ok(rest)
        } else {
            Err(Error::Unavailable("a joining node does not answer".into()))
        }
    }
}

impl Actor for Steward {
    type Msg = Event;
    type State = State;
    type Arguments = ();

    async fn pre_start(
        &self,
        myself: ActorRef<Event>,
        (): (),
    ) -> Result<State, ActorProcessingErr> {
        myself.send_message(Event::Tick)?;
        Ok(State { waiting: Vec::new(), epoch_since: (Epoch(0), Instant::now()), work: None })
    }

    async fn handle(
        &self,
        myself: ActorRef<Event>,
        event: Event,
        state: &mut State,
    ) -> Result<(), ActorProcessingErr> {
        match event {
            Event::Join(joiner, noted) => {
                state.waiting.retain(|waiting| waiting.member.id() != joiner.member.id());
                if state.waiting.len() < MAX_WAITING {
                    state.waiting.push(joiner);
                    myself.send_after(GATHER, || Event::Act);
                }
                noted.send(()).ok();
            }
            Event::Tick => {
                myself.send_after(TICK, || Event::Tick);
                self.act(state);
            }
            Event::Act => self.act(state),
        }
        Ok(())
    }
}
