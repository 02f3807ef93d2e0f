//! A price feed, and the query that makes bars of it. An event follows from its number.

use std::{io::Write, ops::Range, time::Duration};

use anyhow::{Result, ensure};
use dunlin::{Peer, PushOptions, Pusher, Since, Watch, WatchOptions};
use dunlin_chaos::sql::Rows;
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;

const FIRST_MILLISECOND: i64 = 1_767_225_600_000;
const EVENTS_A_BATCH: usize = 10_000;
/// Batches that are parsed or pushed at once.
const IN_FLIGHT: usize = 3;

pub struct Ticks<'a> {
    pub peer: &'a Peer,
    pub name: String,
    symbols: usize,
    /// They are spread evenly over each.
    events_a_minute: usize,
}

#[derive(Deserialize)]
pub struct Bar {
    symbol: String,
    minute: usize,
    n: usize,
}

pub fn lines(
    numbers: impl Iterator<Item = usize>,
    symbols: usize,
    events_a_minute: usize,
    extra: &str,
) -> Vec<u8> {
    let mut text = Vec::new();
    for id in numbers {
        let millisecond = FIRST_MILLISECOND + (id * 60_000 / events_a_minute) as i64;
        let time = chrono::DateTime::from_timestamp_millis(millisecond)
            .unwrap_or_default()
            .format("%FT%T%.3fZ");
        let (symbol, price) = (
            id % symbols,
            if extra.is_empty() { id * 7919 % 10_007 } else { rand::random_range(0..1_000_000) },
        );
        writeln!(
            text,
            r#"{{"time":"{time}","id":{id},"symbol":"S{symbol}","price":{}{extra}}}"#,
            price as f64 / 100.0
        )
        .ok();
    }
    text
}

impl<'a> Ticks<'a> {
    /// `events_a_minute` is a multiple of `symbols`.
    pub async fn create(
        peer: &'a Peer,
        name: &str,
        symbols: usize,
        events_a_minute: usize,
        clauses: &str,
    ) -> Result<Self> {
        let first_minute = FIRST_MILLISECOND / 60_000;
        peer.run(format!(
            "CREATE STREAM {name} (time TIMESTAMP, id BIGINT, symbol VARCHAR, price DOUBLE) TIME time KEY id {clauses};
             CREATE QUERY {name}_bars AS
               SELECT symbol, to_unixtime(window_start) / 60 - {first_minute} AS minute, COUNT(*) AS n, AVG(price) AS mean
               FROM TUMBLE({name}, INTERVAL '1 minute') GROUP BY symbol, window_start"
        ))
        .await?;
        let ticks = Self { peer, name: name.into(), symbols, events_a_minute };
        ticks.catch_up().await.map(|()| ticks)
    }

    pub async fn remove(self) -> Result<()> {
        Ok(self
            .peer
            .run(format!("DROP QUERY {0}_bars; DROP STREAM {0}", self.name))
            .await
            .map(drop)?)
    }

    pub fn lines(&self, numbers: impl Iterator<Item = usize>, extra: &str) -> Vec<u8> {
        lines(numbers, self.symbols, self.events_a_minute, extra)
    }

    pub fn batches(&self, numbers: Range<usize>) -> Vec<Vec<u8>> {
        let batch = |first: usize| self.lines(first..numbers.end.min(first + EVENTS_A_BATCH), "");
        numbers.clone().step_by(EVENTS_A_BATCH).map(batch).collect()
    }

    pub async fn pusher(&self, options: PushOptions) -> Result<Pusher> {
        Ok(self.peer.stream(&self.name).pusher(options).await?)
    }

    /// Returns once they are in the result.
    pub async fn load(&self, batches: Vec<Vec<u8>>) -> Result<()> {
        let push = async |text: Vec<u8>| {
            let mut pusher = self.pusher(PushOptions::default()).await?;
            let task = tokio::spawn(async move { pusher.push(&pusher.parse(text, 1)?).await });
            ensure!(task.await??.refused == 0, "events were refused");
            Ok(())
        };
        stream::iter(batches).map(push).buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
        self.catch_up().await
    }

    async fn ask(&self, script: String) -> Result<String> {
        Ok(Rows::of(&self.peer.run(script).await?.collect().await?)?.0.concat().join(" "))
    }

    pub async fn catch_up(&self) -> Result<()> {
        let health = format!(
            "SELECT state, backlog, error FROM catalog.queries WHERE name = '{}_bars'",
            self.name
        );
        while let health = self.ask(health.clone()).await?
            && !health.starts_with("running 0 ")
        {
            ensure!(!health.starts_with("failing"), "the query is {health}");
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(())
    }

    /// Against the same SQL as a batch.
    pub async fn check(&self, events: usize) -> Result<()> {
        let (name, digest) = (&self.name, "SELECT SUM(n), COUNT(*), round(SUM(mean))");
        let found = self.ask(format!("{digest} FROM {name}_bars")).await?;
        let bars = format!(
            "SELECT COUNT(*) AS n, AVG(price) AS mean FROM TUMBLE({name}, INTERVAL '1 minute') GROUP BY symbol, window_start"
        );
        let right = self.ask(format!("{digest} FROM ({bars})")).await?;
        ensure!(
            found == right && found.starts_with(&format!("{events} ")),
            "of {events} events, the query has made {found}, and a batch {right}"
        );
        Ok(())
    }

    pub async fn watch(&self) -> Result<Watch> {
        Ok(self
            .peer
            .stream(format!("{}_bars", self.name))
            .watch(WatchOptions::default().since(Since::Now))
            .await?)
    }

    /// The numbers of the events that `bar` has counted, last first, if they were pushed in order.
    pub fn counted(&self, bar: &Bar) -> Result<impl Iterator<Item = usize> + use<>> {
        let (first, step) =
            (bar.minute * self.events_a_minute + bar.symbol[1..].parse::<usize>()?, self.symbols);
        Ok((0..bar.n).rev().map(move |place| first + place * step))
    }
}
