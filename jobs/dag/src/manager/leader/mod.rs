//! Leading a job: carrying out what its `Schedule` decides.
//!
//! Nothing here waits. Liaisons talk to the workers and the scribe writes, each in a task that
//! ends with the term.

mod answers;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use dunlin_gossip::{Contact, NodeId, Vigil, seam::Timestamp};
use parking_lot::Mutex;
use ractor::RpcReplyPort;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc},
    time::{Instant, sleep},
};

use super::{
    liaison::Liaison,
    member::{Mandate, Post, Spawned},
    protocol::{HOLD, Milestone},
    scribe::{Errand, Scribe},
};
use crate::{
    Failure, LEASE, State,
    journal::Submission,
    schedule::Schedule,
    task::{Completion, Digest, Ending, Term},
    worker::protocol::{Dismiss, Roll},
};

const DISMISS_TIMEOUT: Duration = Duration::from_secs(2);

pub enum News {
    Tick,
    Decide,
    Admitted(OwnedSemaphorePermit),
    Roll(NodeId, Roll),
    Lost(NodeId, String),
    Accepted,
    Published(Result<(), Failure>, Digest),
    Closed,
    Deposed(Term),
}

pub enum Outcome {
    Leading,
    Deposed(Term),
    Ended,
}

enum Phase {
    Computing,
    /// Too late to cancel.
    Committing,
    /// It has succeeded, and keeps its results for the submitter. They must have that digest, if
    /// outputs have been published beside them.
    Serving(Option<Digest>),
    /// The report is being written, or has been.
    Closing {
        state: State,
        is_told: bool,
    },
}

pub struct Leader {
    post: Post,
    submission: Submission,
    schedule: Schedule,
    phase: Phase,
    turn: Option<OwnedSemaphorePermit>,
    is_accepted: bool,
    is_about_to_decide: bool,
    ended: Option<Timestamp>,
    bytes_returned: u64,

    liaisons: BTreeMap<NodeId, Liaison>,
    /// Workers that may hold an earlier leader's attempts, and have yet to say so.
    unheard: BTreeSet<NodeId>,
    /// Workers whose last order failed.
    silent: BTreeSet<NodeId>,
    unwritten: Arc<Mutex<Vec<Completion>>>,
    errands: mpsc::Sender<Errand>,

    waiting: Vec<(Milestone, RpcReplyPort<Bytes>)>,
    submitter_silence: Vigil,
    _tasks: [Spawned; 3],
}

impl Leader {
    pub fn begin(
        post: Post,
        Mandate { submission, journal, schedule, commit, .. }: Mandate,
    ) -> Self {
        let (ticking, queueing) = (post.clone(), post.clone());
        let ticks = post.spawn(async move {
            loop {
                sleep(HOLD).await;
                ticking.report(News::Tick).await;
            }
        });
        let queue = post.spawn(async move {
            if let Ok(turn) = queueing.managers.turns.clone().acquire_owned().await {
                queueing.remind(News::Admitted(turn));
            }
        });
        // A commit and a close are all that it is ever sent.
        let ((errands, inbox), unwritten) = (mpsc::channel(2), Arc::<Mutex<_>>::default());
        let (is_accepted, phase) = (
            journal.version.is_some(),
            if commit.is_some() { Phase::Committing } else { Phase::Computing },
        );
        let scribe = Scribe {
            post: post.clone(),
            submission: submission.clone(),
            journal,
            unwritten: unwritten.clone(),
            errands: inbox,
        };
        let mut leader = Self {
            _tasks: [ticks, queue, post.spawn(scribe.run(commit))],
            post,
            submission,
            schedule,
            phase,
            turn: None,
            is_accepted,
            is_about_to_decide: false,
            ended: None,
            bytes_returned: 0,
            liaisons: BTreeMap::new(),
            unheard: BTreeSet::new(),
            silent: BTreeSet::new(),
            unwritten,
            errands,
            waiting: Vec::new(),
            submitter_silence: Vigil::begin(),
        };
        if leader.term().number > 1 {
            leader.call_the_roll();
        }
        leader
    }

    /// Fences earlier leaders off, and finds what they have had done.
    fn call_the_roll(&mut self) {
        for site in self.post.managers.sites() {
            self.unheard.extend(site.is_up.then_some(site.contact.id));
            self.liaison(site.contact).wake();
        }
    }

    pub fn term(&self) -> Term {
        self.post.term
    }

    fn liaison(&mut self, node: Contact) -> &Liaison {
        self.liaisons.entry(node.id).or_insert_with(|| Liaison::new(&self.post, node))
    }

    pub fn nudge(&self, node: NodeId) {
        self.liaisons.get(&node).into_iter().for_each(Liaison::wake);
    }

    pub fn hear(&mut self, news: News) -> Outcome {
        let is_tick = matches!(news, News::Tick);
        match news {
            News::Decide => {
                self.is_about_to_decide = false;
                self.decide();
                self.tell(false);
                return Outcome::Leading;
            }
            News::Tick => self.tick(),
            News::Admitted(turn) => {
                self.turn = Some(turn).filter(|_| matches!(self.phase, Phase::Computing))
            }
            News::Roll(node, roll) => {
                self.take_roll(node, roll).unwrap_or_else(|failure| self.fail(failure))
            }
            News::Lost(node, cause) => {
                self.unheard.remove(&node);
                self.silent.insert(node);
                self.schedule.lose(node, &cause).unwrap_or_else(|failure| self.fail(failure));
            }
            News::Accepted => self.is_accepted = true,
            News::Published(Ok(()), results) => self.succeed(Some(results)),
            News::Published(Err(failure), _) => self.close(State::Failed(failure)),
            News::Closed => {
                if let Phase::Closing { is_told, .. } = &mut self.phase {
                    (*is_told, self.is_accepted) = (true, true);
                }
                self.tell(true);
                return Outcome::Ended;
            }
            News::Deposed(term) => return Outcome::Deposed(term),
        }
        self.tell(is_tick);
        self.decide_soon();
        Outcome::Leading
    }

    /// After all the news that is waiting, so that a large job decides once for many.
    fn decide_soon(&mut self) {
        if !std::mem::replace(&mut self.is_about_to_decide, true) {
            self.post.remind(News::Decide);
        }
    }

    fn tick(&mut self) {
        self.schedule.tick();
        if self.submitter_silence.has_outlasted(LEASE) {
            self.let_go();
        }
    }

    /// Nobody wants the results any more.
    fn let_go(&mut self) {
        match self.phase {
            Phase::Serving(_) => self.close(State::Succeeded),
            Phase::Computing if !self.submission.graph.is_durable() => self.close(State::Cancelled),
            _ => {}
        }
    }

    fn take_roll(&mut self, node: NodeId, roll: Roll) -> Result<(), Failure> {
        self.post.managers.loads.lock().insert(node, (roll.load, Instant::now()));
        self.silent.remove(&node);
        if !roll.has_more {
            self.unheard.remove(&node);
        }
        roll.unended
            .into_iter()
            .for_each(|(ticket, elapsed)| self.schedule.note_running(node, ticket, elapsed));
        for ending in roll.endings {
            match ending {
                Ending::Undone(ticket, setback) => self.schedule.undone(node, ticket, setback)?,
                Ending::Done(completion) => {
                    if self.schedule.completed(Completion::clone(&completion), true) {
                        self.unwritten.lock().push(*completion);
                    }
                }
            }
        }
        Ok(())
    }

    fn decide(&mut self) {
        let may_start = match self.phase {
            Phase::Computing => self.turn.is_some(),
            Phase::Serving(_) => true,
            Phase::Committing | Phase::Closing { .. } => false,
        };
        let mut sites = self.post.managers.sites();
        self.unheard.retain(|node| self.post.managers.is_up(*node));
        for site in &mut sites {
            site.is_up &=
                may_start && self.unheard.is_empty() && !self.silent.contains(&site.contact.id);
        }
        let decision = self.schedule.decide(&sites);
        for (node, attempt) in decision.stop {
            self.liaisons.get(&node).into_iter().for_each(|liaison| liaison.stop(attempt));
        }
        for (node, task) in decision.start {
            // So that the next job sees it before the worker has said so.
            self.post.managers.loads.lock().entry(node.id).and_modify(|(load, _)| load.demand += 1);
            self.liaison(node).start(task);
        }
        let outputs = self.schedule.outputs().filter(|_| matches!(self.phase, Phase::Computing));
        match outputs.map(|parts| (parts, self.schedule.named_files())) {
            Some((parts, named)) if parts.is_empty() && named.is_empty() => self.succeed(None),
            Some((parts, named)) => {
                (self.phase, self.turn) = (Phase::Committing, None);
                let commit = Errand::Commit(parts, named, self.schedule.results_digest());
                self.errands.try_send(commit).ok();
            }
            None => {}
        }
    }

    fn succeed(&mut self, results: Option<Digest>) {
        let graph = &self.submission.graph;
        (self.phase, self.turn) = (Phase::Serving(results), None);
        self.ended = Some(self.post.managers.rpc().env.now());
        if graph.is_detached || graph.results.is_empty() {
            self.close(State::Succeeded);
        }
    }

    fn fail(&mut self, failure: Failure) {
        match self.phase {
            Phase::Computing => self.close(State::Failed(failure)),
            // Only its results are lost.
            Phase::Serving(_) => self.close(State::Succeeded),
            Phase::Committing | Phase::Closing { .. } => {}
        }
    }

    /// That a durable job has failed is told only once no successor could go on with it.
    fn close(&mut self, state: State) {
        let is_told =
            !self.submission.graph.is_durable() || matches!(self.phase, Phase::Serving(Some(_)));
        let rpc = self.post.managers.rpc();
        (self.turn, self.ended) = (None, self.ended.or(Some(rpc.env.now())));
        for liaison in std::mem::take(&mut self.liaisons).into_values() {
            rpc.notify(liaison.node, Dismiss(self.post.job, self.term()), DISMISS_TIMEOUT);
        }
        self.errands.try_send(Errand::Close(self.report(state.clone(), true).into())).ok();
        self.phase = Phase::Closing { state, is_told };
    }
}
