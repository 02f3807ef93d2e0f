//! Clients that make up calls on files, and write down what they are told.

mod caller;
mod round;

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use anyhow::{Result, bail};
use clap::ValueEnum;

pub use self::caller::Caller;
use self::{
    caller::{Errand, Reply},
    round::{Move, OpenAppend, Round, TAG_BYTES, WITHOUT_A_MAJORITY},
};
use crate::{
    dice::Dice,
    history::{Answer, Call, Content, Fate, Recorder, Request},
};

const FOLDER: &str = "/files/";
/// A write that took longer may have been replaced, and collected, before it was acknowledged.
const PROMPT: Duration = Duration::from_secs(4);
/// Of the files of a round that is cleared away, the share that is kept to the end of the run.
const KEPT: f64 = 0.02;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum)]
#[non_exhaustive]
pub enum Workload {
    /// Puts, conditional puts, removals and reads of a few contended paths
    Register,
    /// Appends, some with ids and some that may be deferred, and reads, some of them stale
    Append,
    /// Listings of a folder whose files come and go
    List,
    /// Scripts that write an output, some of them detached
    Jobs,
    /// Transfers between the rows of a mutable dataframe, and audits of it
    Bank,
    /// Two sources of a stream, a chain of continuous queries, and their watchers
    Streams,
    /// All of those
    #[default]
    Mixed,
}

pub struct Clients<'a> {
    recorder: &'a Recorder,
    workload: Workload,
    dice: Dice,
    /// The longest that a writer dawdles before it commits.
    pub longest_delay: Duration,
    /// The last is the current one.
    rounds: RefCell<VecDeque<Rc<Round>>>,
    cleared: RefCell<Vec<Rc<Round>>>,
}

impl<'a> Clients<'a> {
    pub fn new(recorder: &'a Recorder, workload: Workload, dice: Dice) -> Self {
        let rounds = VecDeque::from([Rc::new(Round::new(0))]).into();
        let (longest_delay, cleared) = Default::default();
        Self { recorder, workload, dice, longest_delay, rounds, cleared }
    }

    fn round(&self) -> Rc<Round> {
        self.rounds.borrow().back().cloned().unwrap_or_default()
    }

    pub fn calls_in_this_round(&self) -> usize {
        self.round().calls.get()
    }

    pub fn begin_round(&self) {
        let number = self.rounds.borrow().len() + self.cleared.borrow().len();
        self.rounds.borrow_mut().push_back(Round::new(number).into());
    }

    /// Makes one call.
    pub async fn step(&self, caller: &impl Caller) {
        self.make(self.workload.moves(), caller).await;
    }

    /// Makes a call that can do without a majority, if the workload has such. A caller that makes
    /// no others is never held up for long, and so is there to make them when they count.
    pub async fn step_available(&self, caller: &impl Caller) {
        match self.workload {
            Workload::Append | Workload::Mixed => self.make(WITHOUT_A_MAJORITY, caller).await,
            _ => self.step(caller).await,
        }
    }

    async fn make(&self, moves: &[(Move, usize)], caller: &impl Caller) {
        let round = self.round();
        self.call(caller, &round, round.next_errand(moves, self.longest_delay, &self.dice)).await;
    }

    async fn call(&self, caller: &impl Caller, round: &Round, errand: Errand) -> Reply {
        let (path, request) = (errand.path.clone(), errand.request.clone());
        let tag = errand.bytes.get(..TAG_BYTES).unwrap_or_default().to_vec();
        let (began, repeats) = (self.recorder.now(), caller.repeats());
        let mut call = Call::new(began, began, &path, request, Answer::Refused);
        call.dawdled = !errand.delay.is_zero();
        if call.is_write() {
            round.paths.borrow_mut().insert(path);
        }
        let reply = caller.host(errand.run(caller.files())).await;
        let reply =
            reply.unwrap_or_else(|| Reply::failed(Answer::Unknown, "the caller was killed"));
        (call.ended, call.error) = (self.recorder.now(), reply.error.clone());
        call.answer = match reply.answer.clone() {
            Answer::Unknown if !call.is_write() => Answer::Refused,
            // "Nothing was changed" rests on TCP delivering a send once. The simulator may not.
            Answer::Refused if call.is_write() && caller.repeats() != repeats => Answer::Unknown,
            answer => answer,
        };

        let has_id = matches!(call.request, Request::Append(_, Some(_)));
        match &call.answer {
            Answer::Written(_) if !has_id && began.until(call.ended) < PROMPT => {
                call.disks = caller.find_on_disks(&tag).await;
                let claimed = usize::from(reply.copies);
                call.disks
                    .iter_mut()
                    .for_each(|disks| disks.promised = disks.promised.max(claimed));
            }
            Answer::Found(found) if call.path != round.log() => {
                round.last_version.set(found.version)
            }
            _ if call.is_open() && !tag.is_empty() && call.path == round.log() => {
                let call = self.recorder.history().calls.len();
                round.open.borrow_mut().push(OpenAppend { call, tag, has_id });
            }
            _ => round.unknowns.update(|count| count + usize::from(call.is_open())),
        }
        self.recorder.history().calls.push(call);
        reply
    }

    /// Reads the log, and so settles what became of its open appends. That spares the checker a
    /// search through all their orders. Unless this `is_the_last` call on it, an append that is
    /// absent may yet land, and one with an id may land again when the file has been removed.
    async fn settle_log(&self, caller: &impl Caller, round: &Round, is_the_last: bool) -> Reply {
        let reply = self.call(caller, round, Errand::new(round.log(), Request::Read)).await;
        if reply.error.is_none() {
            let (log, mut history) =
                (reply.bytes.as_deref().unwrap_or_default(), self.recorder.history());
            round.open.borrow_mut().retain(|OpenAppend { call, tag, has_id }| {
                let found = memchr::memmem::find(log, tag).map(|at| Fate::LandedAt(at as u64));
                let is_sure = is_the_last || (found.is_some() && !has_id);
                history.calls[*call].fate = is_sure.then_some(found.unwrap_or(Fate::Absent));
                !is_sure
            });
        }
        reply
    }

    /// If more than `live` rounds have their files, reads and removes those of the oldest. Then it
    /// looks whether some earlier round's have stayed away. Returns whether there was one.
    pub async fn clear_a_round(&self, caller: &impl Caller, live: usize) -> bool {
        let has_too_many = self.rounds.borrow().len() > live.max(1);
        let is_over = |round: &mut Rc<Round>| has_too_many && Rc::strong_count(round) == 1;
        let Some(round) = self.rounds.borrow_mut().pop_front_if(is_over) else { return false };
        self.cleared.borrow_mut().push(round.clone());
        for path in round.paths.take() {
            let call =
                async |request| self.call(caller, &round, Errand::new(path.clone(), request)).await;
            let must_stay = if path == round.log() {
                self.settle_log(caller, &round, false).await;
                !round.open.borrow().is_empty()
            } else {
                call(Request::Read).await.error.is_some()
            };
            match must_stay || self.dice.chance(KEPT) || call(Request::Remove).await.error.is_some()
            {
                true => round.paths.borrow_mut().insert(path),
                false => round.paths.borrow_mut().remove(&path),
            };
        }
        let earlier = self.dice.pick(&self.cleared.borrow());
        self.call(caller, &earlier, Errand::new(earlier.folder.clone(), Request::List)).await;
        true
    }

    /// When the faults are over, every caller must be able to write, and every file to be read.
    pub async fn reckon(&self, callers: &[impl Caller]) -> Result<()> {
        let (current, mut turns) = (self.round(), callers.iter().cycle());
        let must =
            |reply: Reply| reply.error.map_or(Ok(()), |error| bail!("after the faults: {error}"));
        for caller in callers {
            let bytes = self.dice.bytes(TAG_BYTES);
            let append = Errand::new(current.log(), Request::Append(Content::of(&bytes), None));
            must(self.call(caller, &current, Errand { bytes, ..append }).await)?;
        }
        for caller in callers.iter().take(1) {
            must(self.call(caller, &current, Errand::new(FOLDER.into(), Request::List)).await)?;
        }
        let rounds: Vec<_> = self.cleared.take().into_iter().chain(self.rounds.take()).collect();
        for round in rounds {
            for (path, caller) in round.paths.take().into_iter().zip(&mut turns) {
                must(match path == round.log() {
                    true => self.settle_log(caller, &round, true).await,
                    false => self.call(caller, &round, Errand::new(path, Request::Read)).await,
                })?;
            }
        }
        Ok(())
    }
}
