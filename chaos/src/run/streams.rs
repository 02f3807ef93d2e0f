//! A stream, a chain of two continuous queries, and their watchers.
//!
//! Two sources insert, replace and delete, and one falls silent now and then. The first query has
//! spells of more work than its nodes can do. The watchers keep starting anew from where they are.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use dunlin::{Peer, PushOptions, Pusher, Since, WatchOptions};
use futures::future::{join_all, try_join_all};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    MAX_PAUSE_MS, Plan,
    swarm::{Swarm, eventually},
};
use crate::{
    dice::Dice,
    history::{Recorder, Streaming},
    sql::Rows,
};

const SOURCES: [&str; 2] = ["a", "b"];
const KEYS: usize = 8;
/// At the pace of the `streams` workload. A slower pace has as many silences a minute.
const PUSHES_PER_SILENCE: usize = 100;
const MAX_SILENCE: Duration = Duration::from_secs(20);
/// Events come in spells of so many, and every fourth spell is costly.
const SPELL: usize = 2000;
/// The steps of Lua that a costly event takes. A spell is too much for a node, and the swarm catches up between spells.
const TOIL: usize = 30_000;
/// A watcher starts anew so often.
const WATCH_LASTS: Duration = Duration::from_secs(3);

/// Its key and its value, unless it is deleted.
type Row = Option<(i64, i64)>;

struct Source {
    pusher: Pusher,
    live: BTreeSet<i64>,
    /// That have not been acknowledged, each with its kind.
    unsent: Vec<(&'static str, i64, Row)>,
}

pub struct Feeds<'a> {
    recorder: &'a Recorder,
    peers: Vec<Peer>,
    dice: Dice,
    pause_ms: usize,
    sources: RefCell<Vec<Source>>,
    next_n: Cell<i64>,
    /// Of each watcher.
    positions: [Cell<u64>; 3],
    is_tentative: Cell<bool>,
}

impl<'a> Feeds<'a> {
    pub async fn open(swarm: &Swarm<'_>, recorder: &'a Recorder, plan: &Plan) -> Result<Self> {
        let peers = try_join_all(
            SOURCES.iter().filter(|_| plan.has_streams()).map(|_| swarm.nodes.client()),
        )
        .await?;
        if let Some(peer) = peers.first() {
            let (window, (fragments, toil)) = (
                Streaming::WINDOW,
                if plan.workload == crate::Workload::Streams { (3, TOIL) } else { (1, 0) },
            );
            peer.run(format!(
                "#LUA
                 function toil(n, v)
                   for _ = 1, n // {SPELL} % 4 == 1 and {toil} or 0 do v = (v + 1000) % 1000 end
                   return v
                 end
                 #ENDLUA
                 CREATE FUNCTION toil(long, long) RETURNS long USING LUA;
                 CREATE STREAM feed (n BIGINT, k BIGINT, v BIGINT) TIME n KEY n SOURCES ('a', 'b');
                 CREATE QUERY sums WITH (fragments = {fragments}, shed = true, score = 'v') AS
                   SELECT k, window_start, COUNT(*) AS events, SUM(toil(n, v)) AS s, MAX(v) AS top
                   FROM TUMBLE(feed, {window}) GROUP BY k, window_start;
                 CREATE QUERY totals WITH (fragments = 1) AS SELECT k, SUM(s) AS s FROM sums GROUP BY k"
            ))
            .await?;
        }
        let mut sources = Vec::new();
        for (peer, name) in peers.iter().zip(SOURCES) {
            let pusher = peer.stream("feed").pusher(PushOptions::default().source(name)).await?;
            sources.push(Source { pusher, live: BTreeSet::new(), unsent: Vec::new() });
        }
        let pause_ms = if plan.workload == crate::Workload::Streams {
            2 * MAX_PAUSE_MS
        } else {
            20 * MAX_PAUSE_MS
        };
        let (next_n, positions, is_tentative) = Default::default();
        Ok(Self {
            recorder,
            peers,
            dice: Dice::of(plan.seed, "streams"),
            pause_ms,
            sources: sources.into(),
            next_n,
            positions,
            is_tentative,
        })
    }

    fn make_up(&self, source: &mut Source) {
        let row = Some((self.dice.within(0..KEYS) as i64, self.dice.within(0..1000) as i64));
        let old = source
            .live
            .range(self.dice.within(0..self.next_n.get() as usize + 1) as i64..)
            .next()
            .copied();
        let event = match (old, self.dice.within(0..10)) {
            (Some(n), 0) => ("delete", n, None),
            (Some(n), 1..3) => ("replace", n, row),
            _ => ("insert", self.next_n.replace(self.next_n.get() + 1), row),
        };
        _ = if event.2.is_some() {
            source.live.insert(event.1)
        } else {
            source.live.remove(&event.1)
        };
        source.unsent.push(event);
    }

    /// Sends what it has, even if that is nothing.
    async fn push(&self, source: &mut Source) -> Result<()> {
        let line = |(kind, n, row): &(_, _, Row)| json!({ "_kind": kind, "n": n, "k": row.map(|it| it.0), "v": row.map(|it| it.1) });
        let (batch, began) =
            (source.pusher.batch(source.unsent.iter().map(line))?, self.recorder.now());
        let outcome = source.pusher.push(&batch).await;
        let events = source.unsent.iter().map(|(_, n, row)| (*n, *row)).collect();
        let (ended, error) = (self.recorder.now(), outcome.as_ref().err().map(ToString::to_string));
        self.recorder.history().streams.push(Streaming::Push { began, ended, events, error });
        outcome.map(|_| source.unsent.clear()).map_err(Into::into)
    }

    async fn fall_silent(&self, goes_on: &impl Fn() -> bool) {
        let (began, deadline) = (self.recorder.now(), Instant::now() + MAX_SILENCE);
        while !self.is_tentative.get() && Instant::now() < deadline {
            if !goes_on() {
                return;
            }
            sleep(Duration::from_millis(10)).await;
        }
        let (ended, was_noticed) = (self.recorder.now(), self.is_tentative.get());
        self.recorder.history().streams.push(Streaming::Silence { began, ended, was_noticed });
    }

    /// For a while, from where the watcher of that number is.
    async fn watch(&self, number: usize, lasts: Duration) -> Result<()> {
        let (name, position) = (Streaming::WATCHERS[number], &self.positions[number]);
        let options = WatchOptions::default().since(Since::Position(position.get()));
        let (query, options) = name
            .split_once(' ')
            .map_or((name, options.clone()), |(query, _)| (query, options.undo()));
        let mut watch = self.peers[number % SOURCES.len()].stream(query).watch(options).await?;
        let deadline = Instant::now() + lasts;
        while let Ok(event) = timeout_at(deadline, watch.next()).await {
            let event: Value = event?.row()?;
            if number == 0 {
                self.is_tentative.set(event["_tentative"] == true);
            }
            self.recorder.history().streams.push(Streaming::Shown { watcher: name.into(), event });
            position.set(watch.position());
        }
        position.set(watch.position());
        Ok(())
    }

    pub async fn work_while(&self, goes_on: impl Fn() -> bool) {
        let mut sources = self.sources.take();
        let feed = async |(number, source): (usize, &mut Source)| {
            while goes_on() {
                if source.unsent.is_empty() {
                    (0..self.dice.within(1..20)).for_each(|_| self.make_up(source));
                }
                let is_due =
                    self.dice.within(0..PUSHES_PER_SILENCE * 2 * MAX_PAUSE_MS) < self.pause_ms;
                if self.push(source).await.is_ok() && number == 1 && is_due {
                    self.fall_silent(&goes_on).await;
                }
                sleep(self.dice.millis(1..self.pause_ms)).await;
            }
        };
        let watch = async |number| {
            while goes_on() && !self.peers.is_empty() {
                self.watch(number, WATCH_LASTS).await.ok();
                sleep(self.dice.millis(1..MAX_PAUSE_MS)).await;
            }
        };
        futures::join!(
            join_all(sources.iter_mut().enumerate().map(feed)),
            join_all((0..self.positions.len()).map(watch))
        );
        self.sources.replace(sources);
    }

    /// Sends what is left, and has the watchers shown everything.
    pub async fn close(&self) -> Result<()> {
        let Some(peer) = self.peers.first() else { return Ok(()) };
        let mut sources = self.sources.take();
        // The second time, each says that it has no more.
        for number in [0, 1, 0, 1] {
            let source = tokio::sync::Mutex::new(&mut sources[number]);
            eventually("a source could not push", async || {
                self.push(&mut **source.lock().await).await
            })
            .await?;
        }
        let ask = async |script: &str| Rows::query(peer, script).await.map(|it| it.0);
        for (number, watcher) in Streaming::WATCHERS.into_iter().enumerate() {
            let query = watcher.split(' ').next().unwrap_or_default();
            let catch_up = async || {
                let health = ask(&format!("SELECT state, backlog, tentative, position, error FROM catalog.queries WHERE name = '{query}'")).await?.concat();
                let [state, backlog, tentative, position, ..] = &health[..] else {
                    bail!("the catalog does not list {query}");
                };
                ensure!(
                    state == "running" && backlog == "0" && tentative == "false",
                    "{query} is {}",
                    health.join(" ")
                );
                self.watch(number, WATCH_LASTS / 6).await?;
                ensure!(
                    self.positions[number].get() >= position.parse::<u64>()?,
                    "its watcher is behind"
                );
                Ok(())
            };
            eventually("a query did not settle", catch_up).await?;
        }
        let position = ask("SELECT DISTINCT position FROM catalog.streams")
            .await?
            .concat()
            .concat()
            .parse()?;
        self.recorder.history().streams.push(Streaming::End { position });
        Ok(())
    }
}
