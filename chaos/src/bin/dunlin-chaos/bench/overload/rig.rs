//! Feeds at known rates, into queries of known costs, and what really comes out.

use std::{collections::BTreeSet, ops::Range, time::Duration};

use anyhow::{Result, ensure};
use dunlin::{EventKind, Peer, PushOptions, WatchOptions};
use dunlin_chaos::sql::{BURN, Rows};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

/// Events that have come due are pushed so often.
const TICK: Duration = Duration::from_millis(100);
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct Event {
    n: usize,
    /// Seconds after the start.
    due: f64,
}

/// A stream, and the last query that its events pass through.
pub struct Feed {
    pub name: String,
    /// Events a second, while it is on.
    pub rate: f64,
    /// Whether it sends, so many seconds after the start.
    pub is_on: fn(f64) -> bool,
}

/// Of the seconds that are measured.
pub struct Outcome {
    pub pushed: usize,
    /// The rows that came out in them.
    pub delivered: usize,
    /// Of the events that were due in them. One that has not come out in time counts until the end.
    pub delays: Vec<f64>,
}

pub async fn ask(peer: &Peer, script: &str) -> Result<Vec<Vec<String>>> {
    Ok(Rows::of(&peer.run(script).await?.collect().await?)?.sorted().0)
}

pub fn stream(name: &str) -> String {
    format!("CREATE STREAM {name}_in (n BIGINT, due DOUBLE) TIME n KEY n;")
}

/// It takes so many `seconds` for each event.
pub fn query(name: &str, input: &str, seconds: f64, options: &str) -> String {
    let micros = (1e6 * seconds).round();
    format!(
        "CREATE QUERY {name} WITH ({options}) AS SELECT burn({micros}, n) AS n, due FROM {input};"
    )
}

pub async fn settle(peer: &Peer) -> Result<()> {
    let (began, unsettled) = (
        Instant::now(),
        "SELECT name, state, backlog, error FROM catalog.queries WHERE state <> 'running' OR backlog > 0 OR tentative",
    );
    // Twice, since a query may read another that is looked at after it.
    for _ in 0..2 {
        while let [first, ..] = &ask(peer, unsettled).await?[..] {
            ensure!(began.elapsed() < PATIENCE, "a query does not settle: {}", first.join(" "));
            sleep(5 * TICK).await;
        }
    }
    Ok(())
}

impl Feed {
    pub fn steady(name: &str, rate: f64) -> Self {
        Self { name: name.into(), rate, is_on: |_| true }
    }

    async fn run(&self, peer: &Peer, began: Instant, measured: &Range<f64>) -> Result<Outcome> {
        let dues = (0..(measured.end * self.rate) as usize).map(|it| it as f64 / self.rate);
        let events =
            dues.filter(|it| (self.is_on)(*it)).enumerate().map(|(n, due)| Event { n, due });
        let (events, now) = (Vec::from_iter(events), || began.elapsed().as_secs_f64());
        let pushing = async {
            let mut pusher =
                peer.stream(format!("{}_in", self.name)).pusher(PushOptions::default()).await?;
            let mut rest = &events[..];
            while !rest.is_empty() {
                let (tick, due);
                (tick, (due, rest)) =
                    (Instant::now(), rest.split_at(rest.partition_point(|it| it.due <= now())));
                pusher.push(&pusher.batch(due)?).await?;
                sleep_until(tick + TICK).await;
            }
            anyhow::Ok(())
        };
        let watching = async {
            let mut watch = peer.stream(&self.name).watch(WatchOptions::default()).await?;
            let (mut came, end) =
                (vec![None; events.len()], began + Duration::from_secs_f64(measured.end + 3.0));
            while let Ok(batch) = timeout_at(end, watch.next_batch()).await {
                for event in batch?.iter().filter(|it| it.kind == EventKind::Insert) {
                    let n = event.row::<Event>()?.n;
                    ensure!(came[n].replace(now()).is_none(), "event {n} has come out twice");
                }
            }
            Ok(came)
        };
        let ((), came) = futures::try_join!(pushing, watching)?;
        let own = events.iter().zip(&came).filter(|(it, _)| measured.contains(&it.due));
        let delays = Vec::from_iter(own.map(|(it, came)| came.unwrap_or(now()) - it.due));
        let delivered = came.iter().flatten().filter(|it| measured.contains(it)).count();
        Ok(Outcome { pushed: delays.len(), delivered, delays })
    }
}

/// The script `then` is run halfway through the warm-up. Afterwards it waits for the queries to catch up, and checks each against its stream.
pub async fn drive(
    peer: &Peer,
    script: &str,
    then: &str,
    feeds: &[Feed],
    measured: Range<f64>,
) -> Result<Vec<Outcome>> {
    peer.run(format!("{BURN} {script}")).await?;
    settle(peer).await?;
    let began = Instant::now();
    let feeding = try_join_all(feeds.iter().map(|it| it.run(peer, began, &measured)));
    let changing = async {
        if !then.is_empty() {
            sleep(Duration::from_secs_f64(measured.start / 2.0)).await;
            peer.run(format!("{BURN} {then}")).await?;
        }
        Ok(())
    };
    let (outcomes, ()) = futures::try_join!(feeding, changing)?;
    settle(peer).await?;
    for Feed { name, .. } in feeds {
        let found = ask(peer, &format!("SELECT n, due FROM {name}")).await?;
        let right = ask(peer, &format!("SELECT n, due FROM {name}_in")).await?;
        ensure!(found == right, "{name} has not ended with its batch answer");
    }
    Ok(outcomes)
}

/// Of all the delays, in milliseconds.
pub fn p99(outcomes: &[Outcome]) -> Option<f64> {
    let mut all = Vec::from_iter(outcomes.iter().flat_map(|it| &it.delays));
    all.sort_by(|a, b| a.total_cmp(b));
    all.get(all.len() * 99 / 100).map(|it| (1e3 * **it).round())
}

/// The names of those whose fragments have moved.
pub async fn moved(peer: &Peer, feeds: &[Feed]) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for Feed { name, .. } in feeds {
        let shown = ask(peer, &format!("EXPLAIN QUERY {name}")).await?.concat().concat();
        names.extend(shown.contains("moves from").then(|| name.clone()));
    }
    Ok(names)
}
