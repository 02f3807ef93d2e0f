//! What filtering beside the data saves, after the experiment in the Skyhook paper.

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use cpu_time::ProcessTime;
use datafusion::{
    arrow::{
        array::{Int64Array, RecordBatch},
        compute::{filter_record_batch, kernels::cmp::lt_eq},
    },
    parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder,
};
use dunlin::Peer;
use dunlin_chaos::sql::tpch;
use futures::TryStreamExt;
use serde_json::{Value, json};

use super::{Processes, figures::median};

const ROUNDS: usize = 3;
const PATH: &str = "/lineitem.parquet";
/// It is spread evenly over every row group, so statistics save nothing.
const KEY: &str = "l_partkey";
const KEYS_AT_SCALE_1: f64 = 200_000.0;

#[derive(Default)]
struct Outcome {
    rows: usize,
    bytes_moved: u64,
    /// Of what vertices have read, if any ran.
    share_read_locally: Option<f64>,
}

async fn on_the_nodes(peer: &Peer, last_key: Option<i64>, file_bytes: u64) -> Result<Outcome> {
    let filter = last_key.map_or(String::new(), |last| format!("WHERE {KEY} <= {last}"));
    let answer = peer.run(format!("SELECT * FROM '{PATH}' {filter}")).await?.wait().await?;
    let count = async |rows, batch: RecordBatch| Ok(rows + batch.num_rows());
    let (rows, id) = (
        answer.rowsets()[0].batches().try_fold(0, count).await?,
        answer.report().context("it ran no job")?.id.clone(),
    );
    answer.release().await;
    let report = peer.jobs().report(&id).await?;
    if report.stages.is_empty() {
        return Ok(Outcome { rows, bytes_moved: file_bytes, share_read_locally: None });
    }
    Ok(Outcome {
        rows,
        bytes_moved: report.bytes_remote + report.bytes_shuffled + report.bytes_returned,
        share_read_locally: Some(
            report.bytes_local as f64 / (report.bytes_local + report.bytes_remote) as f64,
        ),
    })
}

async fn at_the_client(peer: &Peer, last_key: Option<i64>) -> Result<Outcome> {
    let file = peer.files().read(PATH).await?;
    let mut outcome = Outcome { bytes_moved: file.len() as u64, ..Outcome::default() };
    for batch in ParquetRecordBatchReaderBuilder::try_new(file)?.with_batch_size(8192).build()? {
        let mut batch = batch?;
        if let Some(last) = last_key {
            batch =
                filter_record_batch(&batch, &lt_eq(&batch[KEY], &Int64Array::new_scalar(last))?)?;
        }
        outcome.rows += batch.num_rows();
    }
    Ok(outcome)
}

async fn timed(work: impl AsyncFn() -> Result<Outcome>) -> Result<(usize, Value)> {
    let (mut seconds, mut cpu, mut outcome) = (Vec::new(), Vec::new(), Outcome::default());
    for _ in 0..ROUNDS {
        let (began, spent) = (Instant::now(), ProcessTime::try_now()?);
        outcome = work().await?;
        seconds.push(began.elapsed().as_secs_f64());
        cpu.push(spent.try_elapsed()?.as_secs_f64());
    }
    let Outcome { rows, bytes_moved, share_read_locally } = outcome;
    let figures = json!({
        "bytes_moved": bytes_moved,
        "share_read_locally": share_read_locally,
        "seconds": median(seconds),
        "client_cpu_seconds": median(cpu),
    });
    Ok((rows, figures))
}

pub async fn measure(binary: PathBuf, scale: f64) -> Result<Value> {
    let swarm = Processes::up(binary, 5, &[])?;
    let peer = swarm.peer().await?;
    tpch::lineitem(scale)?.load(&peer).await?;
    let (file_bytes, mut scans) =
        (peer.files().stat(PATH).await?.map_or(0, |it| it.size), Vec::new());
    for percent in [1, 10, 100] {
        let last_key = (percent < 100).then_some((KEYS_AT_SCALE_1 * scale) as i64 * percent / 100);
        let (rows, with) = timed(async || on_the_nodes(&peer, last_key, file_bytes).await).await?;
        let (expected, without) = timed(async || at_the_client(&peer, last_key).await).await?;
        ensure!(rows == expected, "{percent}% are {expected} rows, and the swarm gave {rows}");
        scans.push(
            json!({ "percent": percent, "rows": rows, "with_pushdown": with, "without": without }),
        );
    }
    Ok(json!({ "file_bytes": file_bytes, "scans": scans }))
}
