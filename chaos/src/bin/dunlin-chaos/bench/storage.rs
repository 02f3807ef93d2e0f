//! Benchmarks of upkeep.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use dunlin_placement::{Condition, Cut, Depth, Store, Written};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Processes, figures::median};

const CALLS_AT_ONCE: usize = 512;
const PATIENCE: Duration = Duration::from_secs(300);

async fn write(store: &Store, path: &str, bytes: &[u8], appends: bool) -> Result<Written> {
    let (files, path) = (store.files(), path.parse()?);
    let mut upload = files.upload(&path, Cut::After(b'\n'));
    upload.write(bytes).await?;
    let payload = upload.finish().await?;
    Ok(match appends {
        true => files.append(&path, payload, None).await?,
        false => files.put(&path, payload, Condition::Always).await?,
    })
}

/// A hundred bytes that compress to about half.
fn line(number: usize) -> String {
    format!(
        "{number:09} GET /objects/{} 200 served\n",
        blake3::hash(&number.to_le_bytes()).to_hex()
    )
}

fn median_read_seconds(swarm: &Processes, expected: &[u8]) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..9 {
        let began = Instant::now();
        let read = swarm.run(&["cat", "/log"])?;
        times.push(began.elapsed().as_secs_f64());
        ensure!(read == expected, "the file reads back wrong");
    }
    Ok(median(times))
}

pub async fn compaction(binary: PathBuf, appends: usize) -> Result<Value> {
    let appended = Processes::up(binary.clone(), 3, &["gc_after=5s"])?;
    let (store, began) = (appended.client().await?, Instant::now());
    let append = async |number| {
        anyhow::Ok((write(&store, "/log", line(number).as_bytes(), true).await?.offset, number))
    };
    let mut landed: Vec<_> =
        stream::iter(0..appends).map(append).buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
    let rate = appends as f64 / began.elapsed().as_secs_f64();
    landed.sort();
    let bytes: String = landed.into_iter().map(|(_, number)| line(number)).collect();

    let put = Processes::up(binary, 3, &[])?;
    write(&put.client().await?, "/log", bytes.as_bytes(), false).await?;
    // Receipts expire, their pages are collected, and then the log is cleaned.
    sleep(Duration::from_secs(60)).await;
    let (disk, copies) = (appended.bytes_in(""), put.bytes_in("extents"));
    let [after_appends, after_put] =
        [&appended, &put].map(|swarm| median_read_seconds(swarm, bytes.as_bytes()));
    let (after_appends, after_put) = (after_appends?, after_put?);
    Ok(json!({
        "appends_per_second": rate, "disk_bytes": disk, "copies_bytes": copies, "disk_ratio": disk as f64 / copies as f64,
        "index_bytes": appended.bytes_in("index"), "log_bytes": appended.bytes_in("log"),
        "read_seconds": after_appends, "put_read_seconds": after_put, "read_ratio": after_appends / after_put,
    }))
}

/// Puts small files one after another until `end`, and returns their 99th percentile in ms.
async fn small_writes(store: &Store, end: impl Future<Output = Result<()>>) -> Result<f64> {
    let mut times = Vec::new();
    let writing = async {
        loop {
            let began = Instant::now();
            write(store, &format!("/small/{}", times.len() % 100), &[7; 1000], false).await?;
            times.push(began.elapsed());
        }
    };
    tokio::select! {
        failed = writing => return failed,
        ended = end => ended?,
    }
    times.sort();
    Ok(times.get(times.len() * 99 / 100).map_or(f64::NAN, |time| time.as_secs_f64() * 1e3))
}

pub async fn repair(binary: PathBuf, kibibytes: usize) -> Result<Value> {
    let swarm = Processes::up(binary, 5, &["repair_after=3s"])?;
    let (store, mut noise) = (swarm.client().await?, blake3::Hasher::new().finalize_xof());
    let (mut chunk, mut written) = (vec![0; 64 << 20], blake3::Hasher::new());
    while swarm.bytes_in("n1") < kibibytes as u64 * 1024 {
        noise.fill(&mut chunk);
        written.update(&chunk);
        write(&store, "/big", &chunk, true).await?;
    }
    let lost = swarm.bytes_in("n1");
    let quiet = small_writes(&store, sleep(Duration::from_secs(10)).map(Ok)).await?;

    swarm.run(&["swarm", "stop", "n1"])?;
    let lacking = async || {
        anyhow::Ok(store.status().await?.nodes.iter().any(|n| n.work.backlog.under_replicated > 0))
    };
    let until = async |is_lacking| {
        let began = Instant::now();
        while lacking().await? != is_lacking {
            ensure!(began.elapsed() < PATIENCE, "repair is stuck");
            sleep(Duration::from_millis(if is_lacking { 100 } else { 2000 })).await;
        }
        Ok(())
    };
    small_writes(&store, until(true)).await?;
    let began = Instant::now();
    let repairing = small_writes(&store, until(false)).await?;
    let seconds = began.elapsed().as_secs_f64();
    let left = store.audit(Depth::Listed, None).await?.under_replicated;
    let read = blake3::hash(&swarm.run(&["cat", "/big"])?);
    ensure!(read == written.finalize(), "the file reads back wrong");
    Ok(json!({
        "lost_bytes": lost, "repair_seconds": seconds, "under_replicated_after": left,
        "quiet_p99_ms": quiet, "repair_p99_ms": repairing, "ratio": repairing / quiet,
    }))
}

pub async fn start(binary: PathBuf, files: usize) -> Result<Value> {
    let swarm = Processes::up(binary, 1, &[])?;
    let (store, began) = (swarm.client().await?, Instant::now());
    let put = async |number| {
        write(&store, &format!("/files/{number:07}"), line(number).as_bytes(), false)
            .await
            .map(drop)
    };
    stream::iter(0..files).map(Ok).try_for_each_concurrent(CALLS_AT_ONCE, put).await?;
    let (rate, loading_peak) =
        (files as f64 / began.elapsed().as_secs_f64(), swarm.peak_memory_bytes(0)?);

    let mut starts = Vec::new();
    for _ in 0..2 {
        swarm.run(&["swarm", "down"])?;
        let began = Instant::now();
        swarm.run(&["swarm", "up"])?;
        let last = swarm.run(&["cat", &format!("/files/{:07}", files - 1)])?;
        let seconds = began.elapsed().as_secs_f64();
        ensure!(last == line(files - 1).as_bytes(), "a file reads back wrong");
        sleep(Duration::from_secs(10)).await;
        starts
            .push(json!({ "seconds": seconds, "peak_memory_bytes": swarm.peak_memory_bytes(0)? }));
    }
    Ok(
        json!({ "puts_per_second": rate, "loading_peak_memory_bytes": loading_peak, "starts": starts, "index_bytes": swarm.bytes_in("index") }),
    )
}
