//! A seed's jobs, whose submitters may cancel them, overwrite their input, or die.

use std::time::Duration;

use anyhow::Result;
use dunlin_dag::{JobId, State};
use dunlin_placement::Error;
use futures::TryStreamExt;
use tokio::time::{sleep, timeout};

use super::Shuffles;
use crate::{
    Peer, Swarm,
    history::{Content, Ending, Job, Recorder},
};

const JOBS: usize = 5;
pub const FAULTS_LAST: Duration = Duration::from_secs(25);
/// Longer than the faults and the wait for their end, since it is also how long pins outlast a
/// swarm that is down.
pub const RETENTION: Duration = Duration::from_secs(150);
const ENDS_WITHIN: Duration = Duration::from_secs(100);

pub struct Submitter {
    client: Peer,
    shuffles: Shuffles,
    id: JobId,
    has_outputs: bool,
    told: Job,
    result: Option<Vec<u8>>,
}

pub async fn prepare(swarm: &Swarm) -> Result<Vec<Submitter>> {
    let (dice, mut submitters) = (&swarm.dice, Vec::new());
    for number in 0..JOBS {
        let (folder, numbers) = (format!("/job{number}"), dice.pick(&[0, 30, 300, 1000]));
        let shuffles = Shuffles { folder, numbers };
        swarm.put(&shuffles.path("in"), &shuffles.input()).await?;
        // So that each output's next version is known.
        for path in shuffles.outputs() {
            swarm.put(&path, b"old").await?;
        }
        let (id, has_outputs) = (JobId(dice.seed()), dice.chance(0.8));
        let (client, told) =
            (swarm.new_client().await?, Job { id: id.to_string(), ..Job::default() });
        submitters.push(Submitter { client, shuffles, id, has_outputs, told, result: None });
    }
    Ok(submitters)
}

impl Submitter {
    pub async fn submit(&mut self, swarm: &Swarm, recorder: &Recorder) {
        let dice = &swarm.dice;
        sleep(dice.millis(1..8000)).await;
        let lifetime =
            if dice.chance(0.3) { dice.millis(1..5000) } else { FAULTS_LAST + ENDS_WITHIN };
        self.told.began = recorder.now();
        let error = timeout(lifetime, self.see_through(swarm)).await.ok().and_then(Result::err);
        // Rows that were lost with a node cannot be read on, since a rerun gives others.
        let error = error.filter(|_| !self.told.was_told_of_success);
        (self.told.ended, self.told.error) = (recorder.now(), error.map(|error| error.to_string()));
        swarm.kill_client(&self.client);
    }

    /// Whatever goes wrong, the submitter has only been told less.
    async fn see_through(&mut self, swarm: &Swarm) -> Result<()> {
        let (dice, store, told) = (&swarm.dice, &self.client.store, &mut self.told);
        let mut graph = self.shuffles.graph(store, self.has_outputs).await?;
        if self.has_outputs && dice.chance(0.4) {
            (graph.is_detached, graph.results) = (true, Vec::new());
        }
        let reads = !graph.is_detached;
        let job = dunlin_dag::Job::submit(store, self.id, graph).await?;
        if self.has_outputs {
            job.accepted().await?;
            told.was_accepted = true;
            if dice.chance(0.3) {
                self.client.put(&self.shuffles.path("in"), b"other numbers\n").await.ok();
            }
        }
        if dice.chance(0.15) {
            sleep(dice.millis(1..4000)).await;
            told.cancelled = Some(false);
            let state = dunlin_dag::cancel(store, self.id).await?.state;
            told.cancelled = Some(matches!(state, State::Cancelled));
        }
        job.wait(|_| {}).await?;
        told.was_told_of_success = true;
        if reads {
            let (mut messages, mut result) = (job.result(0), Vec::new());
            while let Some(message) = messages.try_next().await? {
                result.extend([&message[..], b"\n"].concat());
                if dice.chance(0.01) {
                    sleep(dice.millis(1..1000)).await;
                }
            }
            self.result = Some(result);
        }
        job.release().await;
        Ok(())
    }

    pub async fn reckon(self, onlooker: &Peer, recorder: &Recorder) -> Result<Job> {
        let ending = timeout(ENDS_WITHIN, self.ending(onlooker)).await.unwrap_or(Ending::Never);
        let ending = match ending {
            Ending::Forgotten if self.told.began.until(recorder.now()) > RETENTION => {
                Ending::Expired
            }
            ending => ending,
        };
        let (mut answers, mut writes) = (Vec::from_iter(self.result), Vec::new());
        for path in self.shuffles.outputs().into_iter().filter(|_| self.has_outputs) {
            let version = onlooker.snapshot(&path).await?.summary.version.0;
            writes.push(version.saturating_sub(1));
            if version > 1 {
                answers.push(onlooker.read(&path).await?);
            }
        }
        let sorted = |answer: &Vec<u8>| Content::of(Shuffles::rows(answer).join("\n").as_bytes());
        let expected = answers.get(..1).filter(|first| self.shuffles.check(first).is_ok());
        let expected = expected.map(|first| sorted(&first[0]));
        Ok(Job {
            ending,
            writes,
            answers: answers.iter().map(sorted).collect(),
            expected,
            ..self.told
        })
    }

    async fn ending(&self, onlooker: &Peer) -> Ending {
        loop {
            match dunlin_dag::inspect(&onlooker.store, self.id).await.map(|report| report.state) {
                Ok(State::Succeeded) => return Ending::Succeeded,
                Ok(State::Cancelled) => return Ending::Cancelled,
                Ok(State::Failed(failure)) => return Ending::Failed(failure.to_string()),
                Err(Error::NotFound) => return Ending::Forgotten,
                _ => sleep(Duration::from_secs(1)).await,
            }
        }
    }
}
