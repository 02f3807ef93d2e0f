//! Random events, late ones, replacements and deletes, through every operator and through chains. Each
//! query must end with the rows of its SQL as a batch, and its events must add up to those.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use dunlin::{Peer, PushOptions, WatchOptions};
use dunlin_chaos::{
    Replica,
    sql::{Peers, Rows},
};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IteratorRandom};
use serde_json::{Value, json};

use crate::{sql::rows, streams::settled};

const STEPS: usize = 24;

const TABLES: &str = "
    CREATE STREAM a (time TIMESTAMP, id BIGINT, k VARCHAR, v BIGINT, x DOUBLE, d DECIMAL(8, 2), tags BIGINT[])
      TIME time KEY id SOURCES ('p', 'q');
    CREATE STREAM b (time TIMESTAMP, id BIGINT, k VARCHAR, v BIGINT) TIME time KEY id;
    CREATE STREAM c (n BIGINT, k VARCHAR, v BIGINT) TIME n KEY n WITH (retention = 60);
    CREATE MUTABLE DATAFRAME weights (k VARCHAR PRIMARY KEY, w BIGINT);
    CREATE DATAFRAME names AS SELECT * FROM (VALUES ('a', 'first'), ('b', 'second'), ('b', 'other')) t (k, name);";

const LUA: &str = "#LUA\nfunction bucket(v) return v and v % 3 end\n#ENDLUA\nCREATE FUNCTION bucket(long) RETURNS long USING LUA;";

/// Each is named `q` and its number, by which those after it may read it.
const AGGREGATES: &[&str] = &[
    "SELECT id, upper(k) AS key, v * 2 AS twice, tags FROM a WHERE v > 3 OR x < 0",
    "SELECT k, COUNT(*) AS n, COUNT(v) AS vs, SUM(v) AS s, AVG(x) AS mean, SUM(d) AS sd, AVG(d) AS md, round(STDDEV(x), 9) AS dev, round(VAR_POP(v), 9) AS var FROM a GROUP BY k",
    "SELECT k, MIN(v) AS least, MAX(x) AS most, MIN(x) AS low, MAX(k) AS name, MIN(time) AS first, BOOL_AND(v > 1) AS every FROM a GROUP BY k HAVING COUNT(*) > 2",
    "SELECT COUNT(*) AS n, COUNT(DISTINCT k) AS ks, SUM(DISTINCT v) AS s, MAX(v) FILTER (WHERE k = 'a') AS top FROM a",
    "SELECT DISTINCT k, bucket(v) AS third FROM a",
    "SELECT k, v FROM a UNION ALL SELECT k, v FROM b WHERE v > 2 UNION ALL SELECT k, -v FROM a",
    "SELECT k, v % 2 AS odd FROM b UNION SELECT k, v FROM c",
    "SELECT tag, COUNT(*) AS n FROM (SELECT unnest(tags) AS tag FROM a) GROUP BY tag",
    "SELECT n % 3 AS third, MAX(s) AS top, COUNT(*) AS groups FROM q1 GROUP BY n % 3",
    "SELECT MIN(top) AS least, SUM(groups) AS groups FROM q8",
    "SELECT k, SUM(12 / v) FILTER (WHERE v > 0) AS s FROM a GROUP BY k, k",
    "SELECT round(x / 8) + 0.0 AS near, COUNT(*) AS n FROM a GROUP BY round(x / 8)",
];

const WINDOWS: &[&str] = &[
    "SELECT k, window_start, window_end, SUM(v) AS s, FIRST_VALUE(x ORDER BY time, id) AS open, LAST_VALUE(x ORDER BY time, id) AS close FROM TUMBLE(a, INTERVAL '1 minute') GROUP BY k, window_start, window_end",
    "SELECT window_start, COUNT(DISTINCT k) AS ks, MAX(v) AS top FROM HOP(a, INTERVAL '50 seconds', INTERVAL '20 seconds') GROUP BY window_start",
    "SELECT k, window_start, window_end, COUNT(*) AS n, MIN(v) AS least FROM SESSION(a, INTERVAL '25 seconds') GROUP BY k, window_start, window_end",
    "SELECT window_end, SUM(v) AS s FROM SESSION(b, INTERVAL '5 seconds') WHERE v > 1 GROUP BY window_end HAVING window_end > TIMESTAMP '2026-01-01 00:00:30'",
    "SELECT window_start, k, AVG(v) AS mean FROM TUMBLE(c, 10) GROUP BY 1, 2",
    "SELECT window_start, window_end, COUNT(*) AS n FROM HOP(c, 9, 3) GROUP BY ALL",
    "SELECT k, window_start, window_end, COUNT(*) AS n FROM SESSION(c, 5) GROUP BY ALL",
    "SELECT window_start, MAX(s) AS top, COUNT(*) AS bars FROM TUMBLE(q0, INTERVAL '2 minutes') GROUP BY window_start",
    "SELECT done, COUNT(*) AS n FROM (SELECT window_end AS done FROM SESSION(b, INTERVAL '5 seconds')) GROUP BY done, done",
];

const JOINS: &[&str] = &[
    "SELECT id, v * w AS weighted FROM a JOIN weights USING (k)",
    "SELECT a.k, SUM(v * w) AS s, COUNT(w) AS n FROM a LEFT JOIN weights ON a.k = weights.k AND w > v GROUP BY a.k",
    "SELECT name, COUNT(b.id) AS n FROM b RIGHT JOIN names USING (k) GROUP BY name",
    "SELECT a.id, b.id AS other, a.v + b.v AS s FROM a JOIN b ON a.k = b.k AND b.time BETWEEN a.time - INTERVAL '10 seconds' AND a.time + INTERVAL '20 seconds'",
    "SELECT a.id, b.id AS other FROM a FULL JOIN b ON a.time > b.time AND a.time < b.time + INTERVAL '4 seconds' AND a.v <> b.v",
    "SELECT one.n, other.n AS next FROM c one LEFT JOIN c other ON one.k = other.k AND other.n BETWEEN one.n + 1 AND one.n + 4",
    "SELECT id FROM b WHERE k IN (SELECT k FROM weights WHERE w > 3) AND NOT EXISTS (SELECT 1 FROM a WHERE a.v = b.v AND a.k = b.k)",
    "SELECT q1.k, s, w FROM q1, weights WHERE q1.k = weights.k AND n > 0",
    "SELECT a.id, b.id AS other FROM a JOIN b ON a.k = b.k AND a.v > b.v + 2",
];

/// What the streams have been told, as far as the next events need it.
struct Feed {
    dice: StdRng,
    /// By stream, each id with its time.
    live: [BTreeMap<i64, i64>; 3],
    now: i64,
    next_id: i64,
}

impl Feed {
    fn sometimes(&mut self, value: Value) -> Value {
        if self.dice.random_bool(0.1) { Value::Null } else { value }
    }

    fn event(&mut self, stream: usize) -> Value {
        let known = self.live[stream].iter().map(|(id, time)| (*id, *time)).choose(&mut self.dice);
        self.now += self.dice.random_range(0..3);
        let late = self.now - self.dice.random_range(0..200);
        let (kind, id, time) = match (known, self.dice.random_range(0..10)) {
            (Some((id, time)), 0..2) => ("delete", id, time),
            (Some((id, time)), 2..4) => ("replace", id, time),
            (Some((id, _)), 4) => ("replace", id, late),
            (_, chance) => {
                self.next_id += 1;
                ("insert", self.next_id, if chance == 5 { late } else { self.now })
            }
        };
        match kind {
            "delete" => self.live[stream].remove(&id),
            _ => self.live[stream].insert(id, time),
        };
        let (k, v) =
            (["a", "b", "c", ""][self.dice.random_range(0..4)], self.dice.random_range(0..8));
        let mut event =
            json!({ "_kind": kind, "k": self.sometimes(k.into()), "v": self.sometimes(v.into()) });
        if stream == 2 {
            event["n"] = id.into();
            return event;
        }
        let time = chrono::DateTime::from_timestamp(1_767_225_600 + time, 0).unwrap();
        (event["id"], event["time"]) = (id.into(), time.naive_utc().to_string().into());
        if stream == 0 {
            // Quarters, so that a batch's sums are exact in any order.
            let x = f64::from(self.dice.random_range(-40..40)) / 4.0;
            let tags = Vec::from_iter(
                (0..self.dice.random_range(0..3)).map(|_| self.dice.random_range(0..4)),
            );
            (event["x"], event["d"], event["tags"]) =
                (self.sometimes(x.into()), (x + 0.5).into(), self.sometimes(tags.into()));
        }
        event
    }

    async fn step(&mut self, peer: &Peer) -> Result<()> {
        for (stream, name) in ["a", "b", "c"].into_iter().enumerate() {
            let events =
                Vec::from_iter((0..self.dice.random_range(1..9)).map(|_| self.event(stream)));
            let source = (stream == 0).then(|| if self.dice.random_bool(0.7) { "p" } else { "q" });
            let mut pusher = peer
                .stream(name)
                .pusher(source.into_iter().fold(PushOptions::default(), PushOptions::source))
                .await?;
            let pushed = pusher.push(&pusher.batch(&events)?).await?;
            ensure!(pushed.refused == 0 || stream == 2, "{:?}", pushed.warnings);
        }
        let (k, weights) =
            (["a", "b", "c"][self.dice.random_range(0..3)], peer.dataframe("weights"));
        match self.dice.random_range(0..10) {
            0..2 => weights.delete(k).await?,
            w => weights.put(&json!({ "k": k, "w": w })).await?,
        }
        Ok(())
    }
}

async fn sorted(peer: &Peer, script: String) -> Result<Rows> {
    Ok(Rows::query(peer, &script).await?.sorted())
}

async fn check(peer: &Peer, queries: &[&'static str]) -> Result<()> {
    for source in ["p", "q"] {
        let mut pusher = peer.stream("a").pusher(PushOptions::default().source(source)).await?;
        pusher.push(&pusher.batch([(); 0])?).await?;
    }
    settled(peer).await?;
    for (number, sql) in queries.iter().enumerate() {
        let (name, batch) =
            (format!("q{number}"), sorted(peer, format!("{LUA} {sql}")).await.context(*sql)?);
        let found = sorted(peer, format!("SELECT * FROM {name}")).await?;
        ensure!(!batch.0.is_empty(), "{sql} has no rows, and so shows nothing");
        found.difference_from(&batch).map_or(Ok(()), |it| Err(anyhow::anyhow!("{sql}\n{it}")))?;

        let end =
            rows(peer, &format!("SELECT position FROM catalog.queries WHERE name = '{name}'"))
                .await?
                .parse()?;
        let mut replicas = Vec::new();
        for options in [WatchOptions::default(), WatchOptions::default().undo()] {
            let (mut watch, mut replica) =
                (peer.stream(&name).watch(options).await?, Replica::default());
            let deadline = tokio::time::Instant::now() + 120 * crate::SECOND;
            // What ends the book may be shown to the other kind of watcher only.
            while watch.position() < end {
                ensure!(tokio::time::Instant::now() < deadline, "{sql}: its watcher is stuck");
                if let Ok(event) = tokio::time::timeout(crate::SECOND / 10, watch.next()).await {
                    replica.apply(&event?.row()?).context(*sql)?;
                }
            }
            ensure!(
                replica.rows().len() == found.0.len() && !replica.is_tentative(),
                "{sql}: its events do not add up"
            );
            replicas.push(replica.rows());
        }
        ensure!(replicas[0] == replicas[1], "{sql}: an undo has left other rows");
    }
    Ok(())
}

/// A third of the queries start from history, and a third are other queries at first.
async fn play(seed: u64, queries: &[&'static str]) -> Result<()> {
    let mut swarm = Peers::start(3, &[("memory", "16MiB")]).await?;
    let mut feed =
        Feed { dice: StdRng::seed_from_u64(seed), live: Default::default(), now: 0, next_id: 0 };
    let is_read = |number: usize| queries.iter().any(|it| it.contains(&format!("q{number}")));
    let manner = |number: usize| if is_read(number) { 0 } else { (number as u64 + seed) % 3 };
    let create = |number: usize, sql: &str| {
        format!(
            "CREATE QUERY q{number} WITH (max_delay = '100ms', fragments = {}) AS {sql};",
            1 + (number as u64 + seed) % 2
        )
    };
    let (mut first, mut later) = (format!("{LUA} {TABLES}"), LUA.to_owned());
    for (number, sql) in queries.iter().enumerate() {
        match manner(number) {
            0 => first += &create(number, sql),
            1 => later += &create(number, sql),
            _ => {
                first += &create(number, "SELECT k, COUNT(*) AS n FROM b GROUP BY k");
                later += &format!("ALTER QUERY q{number} AS {sql};");
            }
        }
    }
    rows(&swarm.nodes[0], &first).await?;
    for step in 0..STEPS {
        match step * 4 {
            quarters if quarters == STEPS => drop(rows(&swarm.nodes[0], &later).await?),
            quarters if quarters == 3 * STEPS => {
                swarm.restart(&[feed.dice.random_range(0..3)]).await?
            }
            _ => {}
        }
        feed.step(&swarm.nodes[step % 3]).await?;
    }
    rows(&swarm.nodes[0], "UPSERT INTO weights VALUES ('a', 5), ('c', 7)").await?;
    check(&swarm.nodes[0], queries).await
}

/// `REVISION_SEEDS=N` plays more.
async fn play_seeds(queries: &[&'static str]) -> Result<()> {
    for seed in 0..std::env::var("REVISION_SEEDS").map_or(Ok(1), |it| it.parse())? {
        play(seed, queries).await.with_context(|| format!("seed {seed}"))?;
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn filters_unions_and_aggregates_end_with_the_batch_answer() -> Result<()> {
    play_seeds(AGGREGATES).await
}

#[tokio::test(flavor = "multi_thread")]
async fn windows_end_with_the_batch_answer() -> Result<()> {
    play_seeds(WINDOWS).await
}

#[tokio::test(flavor = "multi_thread")]
async fn joins_end_with_the_batch_answer() -> Result<()> {
    play_seeds(JOINS).await
}
