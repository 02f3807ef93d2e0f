//! Following a journal, and taking over when its leader falls silent or is stranded.

use std::time::Duration;

use dunlin_gossip::Contact;
use dunlin_placement::{Error, Result};
use tokio::time::{Instant, sleep};

use super::{Managers, member::Mandate, protocol::Ping, scribe};
use crate::{
    JobId,
    journal::{Commit, Entry, Journal, Submission},
    rare,
    schedule::Schedule,
    task::{Attempt, Term},
};

const PING_EVERY: Duration = Duration::from_millis(200);
const PING_TIMEOUT: Duration = Duration::from_millis(1500);
const CATCH_UP_EVERY: Duration = Duration::from_secs(1);
/// How long the leader must have been silent for the first follower, and how much longer for each
/// next one. Time only keeps them from racing: the journal lets one of them win.
const PATIENCE: Duration = Duration::from_millis(400);
const TURN: Duration = Duration::from_millis(900);
/// Two members that cannot hear each other would otherwise depose one another without a pause.
const PATIENCE_WHEN_DEPOSED: Duration = Duration::from_secs(2);

pub struct Follower {
    job: JobId,
    managers: Managers,
    journal: Journal,
    /// Replayed as far as the journal has been read.
    replica: Option<(Submission, Schedule)>,
    commit: Option<Commit>,
    leader: Option<Contact>,
    highest_term: u64,
    last_sign: Instant,
    patience: Duration,
}

impl Follower {
    pub fn new(job: JobId, managers: Managers, lost: Option<Term>) -> Self {
        let has_rival = lost.is_some_and(|term| term.leader != managers.me.id);
        Self {
            job,
            journal: Journal::new(managers.store.files(), job),
            managers,
            replica: None,
            commit: None,
            leader: None,
            highest_term: lost.map_or(0, |term| term.number),
            last_sign: Instant::now(),
            patience: if has_rival { PATIENCE_WHEN_DEPOSED } else { PATIENCE },
        }
    }

    /// Returns when it has won a term, or with `None` when it is no longer needed.
    pub async fn follow(mut self) -> Option<Mandate> {
        loop {
            match self.step().await {
                Ok(Step::Follow) => {}
                Ok(Step::Retire) => return None,
                Ok(Step::Lead(term)) => {
                    let (submission, schedule) = self.replica?;
                    return Some(Mandate {
                        term,
                        submission,
                        schedule,
                        journal: self.journal,
                        commit: self.commit,
                    });
                }
                Err(error) => {
                    tracing::debug!(job = %self.job, %error, "cannot follow the journal for now");
                    sleep(if matches!(error, Error::WrongVersion { .. }) {
                        PING_EVERY
                    } else {
                        CATCH_UP_EVERY
                    })
                    .await;
                }
            }
        }
    }

    async fn step(&mut self) -> Result<Step> {
        let Some(entries) = self.journal.catch_up().await? else {
            self.managers.unfinished.lock().remove(&self.job);
            // Its leader does so too, unless it has just died.
            if let Some((Submission { graph, .. }, _)) = &self.replica {
                scribe::unprotect(self.managers.store.files(), self.job, graph).await;
            }
            return Ok(Step::Retire);
        };
        entries.into_iter().for_each(|entry| self.replay(entry));
        let caught_up = Instant::now();
        if self.is_my_turn() {
            let term = Term { number: self.highest_term + 1, leader: self.managers.me.id };
            self.journal.append(&[Entry::Term(term.number, self.managers.me.clone())]).await?;
            tracing::info!(job = %self.job, term = term.number, "taking a job over");
            rare::TAKEN_OVER.note();
            return Ok(Step::Lead(term));
        }
        loop {
            let (mut is_behind, rpc) = (true, self.managers.rpc());
            if let Some(leader) = &self.leader
                && let Ok(Some(lead)) = rpc.call(leader, &Ping(self.job), PING_TIMEOUT).await
                && (!lead.is_stranded || self.managers.is_stranded(self.job))
            {
                (self.last_sign, is_behind) =
                    (Instant::now(), lead.version != self.journal.version);
                if !self.managers.group(self.job).contains(&self.managers.me.id) {
                    return Ok(Step::Retire);
                }
            }
            if self.is_my_turn() || (is_behind && caught_up.elapsed() > CATCH_UP_EVERY) {
                return Ok(Step::Follow);
            }
            sleep(PING_EVERY).await;
        }
    }

    fn is_my_turn(&self) -> bool {
        let (me, leader) = (self.managers.me.id, self.leader.as_ref().map(|leader| leader.id));
        let ahead = self.managers.group(self.job).into_iter().take_while(|node| *node != me);
        let ahead = ahead.filter(|node| Some(*node) != leader).count() as u32;
        self.last_sign.elapsed() >= self.patience + TURN * ahead
    }

    fn replay(&mut self, entry: Entry) {
        match (entry, &mut self.replica) {
            (Entry::Submitted(submission), _) => {
                let schedule = Schedule::new(
                    submission.graph.clone(),
                    Attempt(self.managers.rpc().env.random()),
                );
                self.replica = Some((submission, schedule));
            }
            (Entry::Term(number, leader), _) => {
                self.highest_term = self.highest_term.max(number);
                (self.leader, self.last_sign) = (Some(leader), Instant::now());
            }
            (Entry::Completed(completions), Some((_, schedule))) => {
                completions
                    .into_iter()
                    .for_each(|completion| _ = schedule.completed(completion, false));
            }
            (Entry::Completed(_), None) => {}
            (Entry::Committed(commit), _) => self.commit = Some(commit),
        }
    }
}

enum Step {
    Follow,
    Lead(Term),
    Retire,
}
