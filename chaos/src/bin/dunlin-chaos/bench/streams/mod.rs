//! A keyed one-minute aggregate of JSON events, on three nodes.

mod ticks;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dunlin::{Peer, PushOptions};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use self::ticks::Ticks;
use super::{
    Plan, Processes,
    figures::{Comparison, Figures, Unit, in_turns, median, seconds},
    machine::{MIB, settle},
    rivals::bytewax,
};

const SYMBOLS: usize = 1000;
const EVENTS_A_MINUTE: usize = 60_000;
/// Events that have come due are pushed so often.
const TICK: Duration = Duration::from_millis(5);
const REPLACE: &str = r#","_kind":"replace""#;
const MEMORY: &str = "memory=256MiB";

async fn rates(plan: &Plan, peer: &Peer, events: usize) -> Result<Comparison> {
    // It is slower, and gets fewer.
    let (file, rivals_events) = (tempfile::NamedTempFile::new()?, events / 4);
    std::fs::write(&file, ticks::lines(0..rivals_events, SYMBOLS, EVENTS_A_MINUTE, ""))?;
    let mut names = Vec::from_iter(
        ["Dunlin".to_owned()].into_iter().chain(plan.has_rivals().then(bytewax::name).flatten()),
    );
    let turn = async |name: &mut String, round| {
        if name != "Dunlin" {
            return bytewax::rate(file.path(), rivals_events);
        }
        let ticks =
            Ticks::create(peer, &format!("round{round}"), SYMBOLS, EVENTS_A_MINUTE, "").await?;
        let batches = ticks.batches(0..events);
        let rate = events as f64 / seconds(ticks.load(batches)).await?;
        ticks.check(events).await?;
        ticks.remove().await.map(|()| rate)
    };
    let rounds = in_turns(&mut names, plan.rounds(), turn).await?;
    Ok(Comparison::new(
        "Events parsed, stored and aggregated",
        Unit::PerSecond,
        None,
        names.into_iter().zip(rounds),
    ))
}

/// Pushes events at a steady `rate`, while `meanwhile` runs. Returns each one's milliseconds from
/// when it was due until a watcher saw it counted, in rising order.
async fn delays(
    peer: &Peer,
    rate: f64,
    lasts: Duration,
    meanwhile: impl Future<Output = Result<()>>,
) -> Result<Vec<f64>> {
    let (ticks, events) = (
        Ticks::create(peer, "steady", SYMBOLS, EVENTS_A_MINUTE, "").await?,
        (rate * lasts.as_secs_f64()) as usize,
    );
    let (mut pusher, mut watch) =
        (ticks.pusher(PushOptions::default()).await?, ticks.watch().await?);
    let (began, mut delays) = (Instant::now(), vec![f64::NAN; events]);
    let pushing = async {
        let mut sent = 0;
        while sent < events {
            let (now, due) =
                (Instant::now(), ((began.elapsed().as_secs_f64() * rate) as usize).min(events));
            pusher.push(&pusher.parse(ticks.lines(sent..due, ""), 1)?).await?;
            sent = due;
            sleep_until(now + TICK).await;
        }
        anyhow::Ok(())
    };
    let watching = async {
        let mut seen = 0;
        while seen < events {
            let (bars, now) = (watch.next_batch().await?, began.elapsed().as_secs_f64());
            for bar in bars {
                for number in ticks.counted(&bar.row()?)? {
                    if !delays[number].is_nan() {
                        break;
                    }
                    (delays[number], seen) = (1e3 * (now - number as f64 / rate), seen + 1);
                }
            }
        }
        Ok(())
    };
    futures::try_join!(pushing, watching, meanwhile)?;
    ticks.check(events).await?;
    delays.sort_by(f64::total_cmp);
    ticks.remove().await.map(|()| delays)
}

/// Of one revision until it shows, and of each of a thousand that are pushed together.
async fn revisions(plan: &Plan, peer: &Peer, sizes: [usize; 2]) -> Result<[Comparison; 2]> {
    const SINGLES: usize = 40;
    const TOGETHER: usize = 1000;
    let mut streams = Vec::new();
    for events in sizes {
        let ticks =
            Ticks::create(peer, &format!("after{events}"), SYMBOLS, EVENTS_A_MINUTE, "").await?;
        for first in (0..events).step_by(sizes[0]) {
            ticks.load(ticks.batches(first..first + sizes[0])).await?;
        }
        streams.push((ticks, events));
    }
    let mut comparisons = Vec::new();
    for (work, count, times) in [
        ("One revision, until it shows", 1, SINGLES),
        ("A thousand revisions of events anywhere", TOGETHER, 5),
    ] {
        let turn = async |(ticks, events): &mut (Ticks, usize), _| {
            let (mut pusher, mut watch, mut all) =
                (ticks.pusher(PushOptions::default()).await?, ticks.watch().await?, Vec::new());
            for _ in 0..times {
                let lines =
                    ticks.lines((0..count).map(|_| rand::random_range(0..*events)), REPLACE);
                let revising = async {
                    ensure!(
                        pusher.push(&pusher.parse(lines, 1)?).await?.refused == 0,
                        "an event was not found"
                    );
                    if count == 1 {
                        Ok(watch.next().await.map(drop)?)
                    } else {
                        ticks.catch_up().await
                    }
                };
                all.push(1e3 * seconds(revising).await?);
                sleep(4 * TICK).await;
            }
            Ok(median(all))
        };
        let rounds = in_turns(&mut streams, plan.rounds(), turn).await?;
        comparisons.push(Comparison::new(
            work,
            Unit::Milliseconds,
            None,
            sizes.map(|it| format!("After {it} events")).into_iter().zip(rounds),
        ));
    }
    for (ticks, events) in streams {
        ticks.check(events).await?;
        ticks.remove().await?;
    }
    comparisons.try_into().ok().context("there are two")
}

/// The longest that any event took, while each node in turn was killed or frozen.
async fn failovers(swarm: &Processes, peer: &Peer) -> Result<Value> {
    let mut longest = json!({});
    for (name, signal) in [("killed", Signal::KILL), ("frozen", Signal::STOP)] {
        let mut all = Vec::new();
        for node in 0..3 {
            let pid = Pid::from_raw(swarm.process_ids()?[node] as i32)
                .context("a node has no process")?;
            let strike = async {
                sleep(Duration::from_secs(1)).await;
                Ok(kill_process(pid, signal)?)
            };
            let delays = delays(peer, 1000.0, Duration::from_secs(6), strike).await;
            kill_process(pid, Signal::CONT).ok();
            all.push(delays?.last().map(|it| it.round()));
            swarm.run(&["swarm", "up"])?;
            // Until nobody doubts it any more, and it would be given fragments.
            sleep(Duration::from_secs(6)).await;
        }
        longest[name] = all.into();
    }
    Ok(longest)
}

/// From a push that a silent source leaves unanswered, to its tentative row.
async fn tentative_ms(peer: &Peer) -> Result<f64> {
    let ticks =
        Ticks::create(peer, "halved", SYMBOLS, EVENTS_A_MINUTE, "SOURCES ('a', 'b')").await?;
    let (mut pusher, mut watch) =
        (ticks.pusher(PushOptions::default().source("a")).await?, ticks.watch().await?);
    let waiting = async {
        pusher.push(&pusher.parse(ticks.lines(0..1, ""), 1)?).await?;
        ensure!(watch.next().await?.is_tentative, "the row is not tentative");
        Ok(())
    };
    let milliseconds = 1e3 * seconds(waiting).await?;
    ticks.remove().await.map(|()| milliseconds.round())
}

/// Each key gets two events.
async fn memory(plan: &Plan, keys: usize) -> Result<Value> {
    let swarm = Processes::up(plan.binary()?, 3, &[MEMORY])?;
    let peer = swarm.peer().await?;
    let ticks = Ticks::create(&peer, "many", keys, 2 * keys, "").await?;
    let batches = ticks.batches(0..2 * keys);
    let rate = 2.0 * keys as f64 / seconds(ticks.load(batches)).await?;
    let peaks = (0..3)
        .map(|node| Ok((swarm.peak_memory_bytes(node)? as f64 / MIB).round()))
        .collect::<Result<Vec<_>>>()?;
    ticks.check(2 * keys).await?;
    Ok(
        json!({ "keys": keys, "setting": MEMORY, "peak_mib": peaks, "events_a_second": rate.round() }),
    )
}

pub async fn measure(plan: &Plan, events: usize) -> Result<Figures> {
    let swarm = plan.swarm()?;
    let peer = swarm.peer().await?;
    let rates = rates(plan, &peer, 2 * events).await?;
    let (rate, lasts) =
        (rates.entries[0].median / 10.0, Duration::from_secs_f64((events as f64 / 5e4).max(1.0)));
    settle().await;
    let steady = delays(&peer, rate, lasts, async { Ok(()) }).await?;
    let at = |share: f64| {
        steady.get((share * steady.len() as f64) as usize).map(|it| (it * 10.0).round() / 10.0)
    };
    let [single, together] = revisions(plan, &peer, [events, 10 * events]).await?;
    let mut details = json!({
        "delay_ms": { "events_a_second": rate.round(), "median": at(0.5), "p99": at(0.99), "p999": at(0.999) },
        "tentative_after_ms": tentative_ms(&peer).await?,
    });
    drop((peer, swarm));
    details["memory"] = memory(plan, events).await?;
    Ok(Figures { comparisons: vec![rates, single, together], ..details.into() })
}

pub async fn failover(plan: &Plan) -> Result<Figures> {
    let swarm = plan.swarm()?;
    Ok(json!({ "longest_delay_ms": failovers(&swarm, &swarm.peer().await?).await? }).into())
}
