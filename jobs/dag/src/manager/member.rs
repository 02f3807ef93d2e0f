//! One node's actor for one job. It follows until it wins a term, and leads until it loses one.

use std::sync::Arc;

use bytes::Bytes;
use dunlin_gossip::NodeId;
use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Managers, Seat,
    follower::Follower,
    leader::{Leader, News, Outcome},
    protocol::Request,
};
use crate::{
    JobId,
    journal::{Commit, Journal, Submission},
    schedule::Schedule,
    task::{Attempt, Term},
};

/// All that a leader begins its term with.
pub struct Mandate {
    pub term: Term,
    pub submission: Submission,
    pub journal: Journal,
    pub schedule: Schedule,
    pub commit: Option<Commit>,
}

impl Mandate {
    /// From the submitter. It has no journal yet, and is void if one turns out to exist.
    pub fn first(managers: &Managers, job: JobId, term: u64, submission: Submission) -> Self {
        Self {
            term: Term { number: term, leader: managers.me.id },
            journal: Journal::new(managers.store.files(), job),
            schedule: Schedule::new(submission.graph.clone(), Attempt(managers.rpc().env.random())),
            submission,
            commit: None,
        }
    }
}

/// The mailbox is bounded: callers wait for their answers, and each task for its last event.
pub enum Event {
    Asked(Request, RpcReplyPort<Bytes>),
    Nudged(NodeId, RpcReplyPort<()>),
    /// The follower has stopped following.
    Elected(Option<Box<Mandate>>),
    /// From the tasks of the leader in that term.
    Heard(Term, News, Option<RpcReplyPort<()>>),
}

/// How the tasks of one term reach their leader.
#[derive(Clone)]
pub struct Post {
    pub job: JobId,
    pub term: Term,
    pub managers: Managers,
    pub(super) seat: Arc<Seat>,
    actor: ActorRef<Event>,
}

impl Post {
    /// Returns once the leader has taken note.
    pub async fn report(&self, news: News) {
        self.actor.call(|noted| Event::Heard(self.term, news, Some(noted)), None).await.ok();
    }

    /// Puts `news` behind all that the leader has still to hear.
    pub fn remind(&self, news: News) {
        self.actor.send_message(Event::Heard(self.term, news, None)).ok();
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Spawned {
        AbortOnDropHandle::new(self.managers.rpc().env.spawn(task))
    }
}

/// A task that ends when this is dropped.
pub type Spawned = AbortOnDropHandle<Option<()>>;

pub struct Member {
    pub job: JobId,
    pub managers: Managers,
    pub(super) seat: Arc<Seat>,
    pub _room: Option<OwnedSemaphorePermit>,
}

/// However the actor ends, even by a panic, its seat is free for another.
impl Drop for Member {
    fn drop(&mut self) {
        self.managers.seats.lock().remove(&self.job);
    }
}

pub enum Role {
    Following { _task: Spawned },
    Leading(Box<Leader>),
}

impl Member {
    /// `lost` is the term that this member has just been deposed by, or in.
    fn follow(&self, actor: ActorRef<Event>, lost: Option<Term>) -> Role {
        *self.seat.leads_at.lock() = None;
        let follower = Follower::new(self.job, self.managers.clone(), lost);
        let following = async move {
            drop(actor.send_message(Event::Elected(follower.follow().await.map(Box::new))))
        };
        Role::Following { _task: AbortOnDropHandle::new(self.managers.rpc().env.spawn(following)) }
    }

    fn lead(&self, actor: ActorRef<Event>, mandate: Mandate) -> Role {
        *self.seat.leads_at.lock() = Some(mandate.journal.version);
        let (managers, seat) = (self.managers.clone(), self.seat.clone());
        Role::Leading(
            Leader::begin(
                Post { job: self.job, term: mandate.term, managers, seat, actor },
                mandate,
            )
            .into(),
        )
    }
}

impl Actor for Member {
    type Msg = Event;
    type State = Role;
    type Arguments = Option<Mandate>;

    async fn pre_start(
        &self,
        myself: ActorRef<Event>,
        mandate: Option<Mandate>,
    ) -> Result<Role, ActorProcessingErr> {
        Ok(match mandate {
            Some(mandate) => self.lead(myself, mandate),
            None => self.follow(myself, None),
        })
    }

    async fn handle(
        &self,
        myself: ActorRef<Event>,
        event: Event,
        role: &mut Role,
    ) -> Result<(), ActorProcessingErr> {
        match (event, &mut *role) {
            (Event::Elected(Some(mandate)), _) => *role = self.lead(myself, *mandate),
            (Event::Elected(None), _) => myself.stop(None),
            (Event::Asked(request, reply), Role::Leading(leader)) => leader.answer(request, reply),
            (Event::Nudged(node, _noted), Role::Leading(leader)) => leader.nudge(node),
            (Event::Heard(term, news, _noted), Role::Leading(leader)) if term == leader.term() => {
                match leader.hear(news) {
                    Outcome::Leading => {}
                    Outcome::Deposed(term) => *role = self.follow(myself, Some(term)),
                    Outcome::Ended => myself.stop(None),
                }
            }
            // Dropping a reply's port answers that this node does not lead.
            (Event::Asked(..) | Event::Nudged(..) | Event::Heard(..), _) => {}
        }
        Ok(())
    }
}
