//! One seed's story for G8: jobs under faults, a power cut on every node, and then the reckoning.

mod shuffles;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use dunlin_dag::{Job, JobId, State};
use dunlin_placement::Error;
use futures::{TryStreamExt, future::join_all};
use tokio::time::{sleep, timeout};

pub use self::shuffles::Shuffles;
use crate::{Guarantee, Peer, Run, Setup, Swarm, Violation, faults::Nemesis};

const JOBS: usize = 5;
const FAULTS_LAST: Duration = Duration::from_secs(25);
/// Longer than the faults, since it is also how long pins outlast a swarm that is down.
const RETENTION: Duration = Duration::from_secs(150);
const ENDS_WITHIN: Duration = Duration::from_secs(100);

/// What a submitter has been told of its job.
struct Told {
    job: Shuffles,
    id: JobId,
    has_outputs: bool,
    is_accepted: bool,
    /// Whether it asked to cancel the job, and whether it heard that it was.
    cancelled: Option<bool>,
    has_succeeded: bool,
    result: Option<Vec<u8>>,
}

pub(crate) async fn story(mut setup: Setup, run: &mut Run) -> Result<()> {
    let millis = [1..20, 50..1500, 1..6000][run.seed as usize % 3].clone();
    (setup.programs, setup.max_jobs) = (Shuffles::programs(run.seed, millis), 2);
    (setup.settings.job_retention, setup.settings.extent_bytes) = (RETENTION, 4 << 10);
    let swarm = Swarm::found(run.seed, setup).await?;
    let (dice, mut nemesis, mut jobs) = (&swarm.dice, Nemesis::new(&swarm), Vec::new());
    for number in 0..JOBS {
        let job =
            Shuffles { folder: format!("/job{number}"), numbers: dice.pick(&[0, 30, 600, 1200]) };
        swarm.put(&job.path("in"), &job.input()).await?;
        // So that each output's next version is known.
        for path in job.outputs() {
            swarm.put(&path, b"old").await?;
        }
        let (id, has_outputs) = (JobId(dice.seed()), dice.chance(0.8));
        let told = Told {
            job,
            id,
            has_outputs,
            is_accepted: false,
            cancelled: None,
            has_succeeded: false,
            result: None,
        };
        jobs.push((told, swarm.new_client().await?));
    }

    let submitting = join_all(jobs.iter_mut().map(async |(told, client)| {
        sleep(dice.millis(1..8000)).await;
        // Its submitter may die at any moment.
        let lifetime =
            if dice.chance(0.3) { dice.millis(1..5000) } else { FAULTS_LAST + ENDS_WITHIN };
        timeout(lifetime, submit(&swarm, client, told)).await.ok();
        swarm.kill_client(client);
    }));
    let striking = async {
        let gap_ms = dice.pick(&[300, 1500, 4000]);
        let faults = async {
            loop {
                sleep(dice.millis(1..gap_ms)).await;
                nemesis.strike();
            }
        };
        timeout(FAULTS_LAST, faults).await.ok();
        (0..swarm.size()).for_each(|node| swarm.cut_power(node));
        nemesis.relent();
        swarm.settle().await
    };
    futures::join!(submitting, striking).1?;

    let (onlooker, faults) = (swarm.new_client().await?, nemesis.faults);
    (run.trace, run.faults) = (swarm.network.trace().into(), faults);
    for (told, _) in &jobs {
        let checked = timeout(ENDS_WITHIN, reckon(&onlooker, told))
            .await
            .context("it does not end")
            .flatten();
        match checked {
            Ok(outputs) => run.writes += outputs,
            Err(error) => {
                run.violation =
                    Some(Violation::new(Guarantee::G8, format!("job {}: {error:#}", told.id)))
            }
        }
    }
    if run.violation.is_none() {
        sleep(RETENTION).await;
        let has_channels =
            |node| swarm.file_names(node).iter().any(|name| name.starts_with("channels"));
        let leftover = swarm.members().into_iter().find(|node| has_channels(*node));
        let leftover = leftover.map(|node| {
            Violation::new(Guarantee::G8, format!("node {node} has channel files left"))
        });
        run.violation = leftover.or(swarm.come_to_rest().await.err());
    }
    Ok(())
}

/// Whatever goes wrong, the submitter has only been told less.
async fn submit(swarm: &Swarm, client: &Peer, told: &mut Told) -> Result<()> {
    let (dice, store) = (&swarm.dice, &client.store);
    let mut graph = told.job.graph(store, told.has_outputs).await?;
    if told.has_outputs && dice.chance(0.4) {
        (graph.is_detached, graph.results) = (true, Vec::new());
    }
    let reads = !graph.is_detached;
    let job = Job::submit(store, told.id, graph).await?;
    if told.has_outputs {
        job.accepted().await?;
        told.is_accepted = true;
        if dice.chance(0.3) {
            client.put(&told.job.path("in"), b"other numbers\n").await.ok();
        }
    }
    if dice.chance(0.15) {
        sleep(dice.millis(1..4000)).await;
        told.cancelled = Some(false);
        told.cancelled =
            Some(matches!(dunlin_dag::cancel(store, told.id).await?.state, State::Cancelled));
    }
    job.wait(|_| {}).await?;
    told.has_succeeded = true;
    if reads {
        let (mut messages, mut result) = (job.result(0), Vec::new());
        while let Some(message) = messages.try_next().await? {
            result.extend([&message[..], b"\n"].concat());
            sleep(if dice.chance(0.01) { dice.millis(1..1000) } else { Duration::ZERO }).await;
        }
        told.result = Some(result);
    }
    job.release().await;
    Ok(())
}

/// Returns how many outputs the job has published.
async fn reckon(onlooker: &Peer, told: &Told) -> Result<usize> {
    let mut answers: Vec<_> = told.result.iter().cloned().collect();
    let state = loop {
        match dunlin_dag::inspect(&onlooker.store, told.id).await {
            Ok(report) if report.state.has_ended() => break Some(report.state),
            Err(Error::NotFound) => break None,
            _ => sleep(Duration::from_secs(1)).await,
        }
    };
    let mut published = 0;
    for path in told.job.outputs() {
        match onlooker.snapshot(&path).await?.summary.version.0 {
            1 => continue,
            2 => published += 1,
            _ => bail!("{path} was written twice"),
        }
        answers.push(onlooker.read(&path).await?);
    }
    match state {
        _ if !told.has_outputs => {}
        Some(State::Succeeded) => ensure!(
            published == 2 && told.cancelled != Some(true),
            "it has published {published} outputs, or was cancelled"
        ),
        _ if published > 0 || told.has_succeeded => bail!("it has published, and is {state:?}"),
        Some(State::Cancelled) => ensure!(told.cancelled.is_some(), "nobody has cancelled it"),
        _ => ensure!(!told.is_accepted, "it was accepted, and is {state:?}"),
    }
    if !answers.is_empty() {
        told.job.check(&answers)?;
    }
    Ok(published)
}
