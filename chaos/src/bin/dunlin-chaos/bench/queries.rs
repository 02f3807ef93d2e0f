//! Queries with little memory, and small ones.

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use dunlin::arrow::{array::AsArray, datatypes::Int64Type};
use dunlin_chaos::sql::tpch;
use futures::future::try_join_all;
use serde_json::{Value, json};

use super::{
    Processes,
    figures::{median, seconds},
};

const SMALL_QUERIES: usize = 200;

pub async fn tpch_memory(binary: PathBuf, scale: f64) -> Result<Value> {
    let (swarm, tables) = (Processes::up(binary, 5, &["memory=256MiB"])?, tpch::tables(scale)?);
    let (peer, single) = (swarm.peer().await?, tables.reference(None).await?);
    tables.load(&peer).await?;
    let peaks = || (0..5).map(|node| swarm.peak_memory_bytes(node)).collect::<Result<Vec<_>>>();
    let (loaded, mut each) = (peaks()?, Vec::new());
    for number in tpch::NUMBERS {
        let (query, began) = (tpch::query(number, scale), Instant::now());
        let rows = tables
            .run(&peer, &query)
            .await
            .map_err(|error| error.context(format!("query {number}")))?;
        let (seconds, peak) = (began.elapsed().as_secs_f64(), peaks()?.into_iter().max());
        each.push(json!({ "query": number, "seconds": seconds, "peak_memory_bytes_so_far": peak }));
        tpch::check(number, &rows, &single.run(&query).await?)?;
    }
    Ok(
        json!({ "queries": each, "peak_memory_bytes_after_loading": loaded, "peak_memory_bytes": peaks()? }),
    )
}

pub async fn small(binary: PathBuf) -> Result<Value> {
    let swarm = Processes::up(binary, 3, &[])?;
    let peer = swarm.peer().await?;
    peer.files().put("/small", "a line of a small file\n".repeat(1000)).await?;
    let count = async || {
        let rows = peer
            .run(r#"SELECT count(*) FROM "/small" USING LineExtractor"#)
            .await?
            .collect()
            .await?;
        let count = rows.first().and_then(|rows| rows.column(0).as_primitive_opt::<Int64Type>());
        ensure!(
            count.is_some_and(|count| count.values() == &[1000]),
            "the count is wrong: {rows:?}"
        );
        Ok(())
    };
    let mut alone = Vec::new();
    for _ in 0..SMALL_QUERIES {
        alone.push(1e3 * seconds(count()).await?);
    }
    let worst = alone.iter().copied().fold(0.0, f64::max);
    let together = seconds(try_join_all((0..SMALL_QUERIES).map(|_| count()))).await?;
    Ok(
        json!({ "median_ms": median(alone), "worst_ms": worst, "at_once": SMALL_QUERIES, "at_once_seconds": together }),
    )
}
