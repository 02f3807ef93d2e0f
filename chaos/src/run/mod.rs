//! Runs on real processes, driven through the public library.

#[cfg(feature = "query")]
mod bank;
mod clock;
mod disks;
mod jobs;
mod nemesis;
mod network;
mod nodes;
mod plan;
#[cfg(feature = "query")]
mod streams;
mod swarm;

use std::{fs, time::Duration};

use anyhow::Result;
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use self::{nemesis::Nemesis, nodes::Nodes, swarm::Swarm};
pub use self::{
    network::enter_own_namespace,
    plan::{Fault, Plan},
};
use crate::{
    Workload,
    dice::Dice,
    history::{Heading, History, Recorder},
    workload::Clients,
};

const CALLERS: usize = 8;
const MAX_PAUSE_MS: usize = 50;
const CALLS_IN_A_ROUND: usize = 200;
/// Well within `id_retention`, since a round uses its ids again.
const ROUND_LASTS: Duration = Duration::from_secs(10);
/// Enough for every file to live through several faults.
const LIVE_ROUNDS: usize = 15;
const TEND_EVERY: Duration = Duration::from_millis(100);
const GAUGE_EVERY: Duration = Duration::from_secs(1);

/// Carries out a plan that has been settled, or as much of it as comes before `interruption`.
/// Either way it leaves no process and no data. `tell` is shown how it is going.
pub async fn run(
    plan: &Plan,
    heading: Heading,
    interruption: impl Future<Output = ()>,
    tell: impl Fn(&str),
) -> Result<History> {
    let (nodes, recorder) = (Nodes::new(plan).await?, Recorder::new(heading));
    let everything = async {
        let swarm = Swarm::found(&nodes, plan.nodes).await?;
        let tending = async {
            loop {
                sleep(TEND_EVERY).await;
                nodes.tend().await?;
            }
        };
        let outcome = tokio::select! {
            outcome = work_and_reckon(&swarm, &recorder, plan, &tell) => outcome,
            crash = tending => crash,
        };
        recorder.history().mishaps.extend(outcome.err().map(|error| format!("{error:#}")));
        Ok(())
    };
    let outcome: Result<()> = tokio::select! {
        biased;
        () = interruption => Ok(()),
        outcome = everything => outcome,
    };
    nodes.kill(&nodes.in_use()).await;
    for log in nodes.slots().map(|node| nodes.log(node)) {
        let said = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        let panic = said.lines().find(|line| line.contains("panicked at"));
        recorder.history().mishaps.extend(panic.map(|line| format!("{}: {line}", log.display())));
    }
    outcome.map(|()| recorder.finish())
}

async fn work_and_reckon(
    swarm: &Swarm<'_>,
    recorder: &Recorder,
    plan: &Plan,
    tell: &impl Fn(&str),
) -> Result<()> {
    let connect = async |_| swarm.nodes.client().await.map(|peer| (peer, swarm));
    let callers = try_join_all((0..CALLERS).map(connect)).await?;
    #[cfg(feature = "query")]
    let bank = bank::Bank::open(swarm, recorder, plan).await?;
    #[cfg(feature = "query")]
    let feeds = streams::Feeds::open(swarm, recorder, plan).await?;
    let clients = Clients::new(recorder, plan.workload, Dice::of(plan.seed, "calls"));
    let (ends, dice) = (Instant::now() + plan.duration, Dice::of(plan.seed, "pauses"));
    let (nemesis, goes_on) = (Nemesis::new(swarm, recorder, plan, ends), || Instant::now() < ends);

    // Beside jobs, the bank or streams, one caller is enough to show whether the swarm takes writes.
    let (working, submitting) = callers.split_at(match plan.workload {
        Workload::Jobs | Workload::Bank | Workload::Streams => 1,
        _ => CALLERS - usize::from(plan.has_jobs()),
    });
    let submitting = if plan.has_jobs() { submitting } else { &[] };
    let on_tables = async {
        #[cfg(feature = "query")]
        futures::join!(bank.work_while(goes_on), feeds.work_while(goes_on));
    };
    let calling = join_all(working.iter().enumerate().map(async |(number, caller)| {
        while goes_on() {
            match number {
                1 => clients.step_available(caller).await,
                _ => clients.step(caller).await,
            }
            sleep(dice.millis(1..MAX_PAUSE_MS)).await;
        }
    }));
    let submitting = join_all(submitting.iter().enumerate().map(async |(first, caller)| {
        for number in (first..).step_by(CALLERS).take_while(|_| goes_on()) {
            jobs::run_one(
                &caller.0,
                recorder,
                number,
                &Dice::of(plan.seed, &format!("job {number}")),
            )
            .await;
            sleep(dice.millis(1..10 * MAX_PAUSE_MS)).await;
        }
    }));
    let turning = async {
        let mut began = Instant::now();
        while goes_on() {
            if clients.calls_in_this_round() >= CALLS_IN_A_ROUND || began.elapsed() > ROUND_LASTS {
                began = Instant::now();
                clients.begin_round();
            }
            sleep(TEND_EVERY).await;
        }
    };
    let clearing = async {
        while goes_on() {
            if !clients.clear_a_round(&callers[0], LIVE_ROUNDS).await {
                sleep(TEND_EVERY).await;
            }
        }
    };
    let watching = async {
        while goes_on() {
            swarm.gauge(recorder);
            let (now, operations) = (recorder.now().seconds(), recorder.history().operations());
            let latest =
                recorder.history().faults.last().map(|fault| format!("; last: {}", fault.detail));
            tell(&format!("{now:.0} s, {operations} operations{}", latest.unwrap_or_default()));
            sleep(GAUGE_EVERY).await;
        }
    };
    let work = async {
        anyhow::Ok(futures::join!(calling, submitting, on_tables, turning, clearing, watching))
    };
    futures::try_join!(work, nemesis.cause_outages(), nemesis.cause_upheavals())?;

    if plan.has(Fault::Kill) {
        nemesis.kill_all().await?;
    }
    tell("the faults are over; waiting for the swarm to mend itself and free its space");
    // Queries that still take in what they have shed keep making garbage.
    #[cfg(feature = "query")]
    feeds.close().await?;
    let rest = swarm.rest().await;
    recorder.history().rest = Some(rest);
    tell("reading every file back");
    #[cfg(feature = "query")]
    bank.close().await?;
    clients.reckon(&callers).await
}
