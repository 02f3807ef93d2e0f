//! What becomes of the figures with ten times the data, and with more nodes.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use super::{
    Plan, Processes,
    figures::{Comparison, Figures, Unit},
    machine::{self, MIB, noise},
    objects::{self, Load},
    tpch::{Engine, Tpch},
};

const NODES: [usize; 3] = [3, 5, 9];
const WRITES: usize = 2000;
const PUTS_AT_ONCE: usize = 16;

/// The times of each round in milliseconds, and the swarm that did the work.
async fn timed(
    plan: &Plan,
    load: Option<Load>,
    scale: f64,
) -> Result<(Vec<f64>, Option<Processes>)> {
    let Some(load) = load else {
        let (swarm, tpch, mut rounds) = (plan.swarm()?, Tpch::generate(scale)?, Vec::new());
        tpch.load(&swarm)?;
        for _ in 0..plan.rounds() {
            rounds.push(tpch.round(Engine::Dunlin(&swarm)).await?.iter().sum());
        }
        return Ok((rounds, Some(swarm)));
    };
    let (mut comparison, swarm) = objects::measure(plan, load).await?;
    let milliseconds = |figure: f64| match load {
        Load::Put { mebibytes } | Load::Get { mebibytes } => 1e3 * mebibytes as f64 / figure,
        _ => figure,
    };
    Ok((comparison.entries.remove(0).rounds.into_iter().map(milliseconds).collect(), swarm))
}

/// Each size gets a swarm of its own.
pub async fn tenfold(plan: &Plan, per_cent: usize) -> Result<Figures> {
    let (mut plan, mut figures) = (plan.clone(), Figures::default());
    plan.alone = true;
    let works = |times: usize| {
        let [mebibytes, keys, thousandths] =
            [256, objects::KEYS, 1000].map(|usual| times * (usual * per_cent).div_ceil(100));
        let scale = thousandths as f64 / 1e3;
        [
            ("PUT", format!("{mebibytes} MiB"), Some(Load::Put { mebibytes })),
            ("GET", format!("{mebibytes} MiB"), Some(Load::Get { mebibytes })),
            ("Listing", format!("{keys} keys"), Some(Load::Listing { keys })),
            ("TPC-H", format!("scale {scale}"), None),
        ]
        .map(|(work, size, load)| (work, size, load, scale))
    };
    for (usual, large) in works(1).into_iter().zip(works(10)) {
        let (work, mut sizes) = (usual.0, Vec::new());
        for (_, size, load, scale) in [usual, large] {
            let (rounds, swarm) = timed(&plan, load, scale).await?;
            for swarm in swarm.iter() {
                let peak = (0..3).map(|node| swarm.peak_memory_bytes(node));
                let peak = peak.collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
                let allowed = swarm.metric("memory_limit_bytes").await?[0];
                let [peak, allowed] = [peak as f64, allowed].map(|bytes| (bytes / MIB).round());
                let memory = json!({ "peak_mib": peak, "allowed_mib": allowed });
                figures.details.insert(format!("{work} of {size}"), memory);
            }
            sizes.push((size, rounds));
        }
        figures.comparisons.push(Comparison::new(work, Unit::Milliseconds, None, sizes));
    }
    Ok(figures)
}

/// By how much `work` raises that metric on each node, with all that follows behind it.
async fn rise(
    swarm: &Processes,
    metric: &str,
    work: impl Future<Output = Result<()>>,
) -> Result<Vec<f64>> {
    machine::settle().await;
    let before = swarm.metric(metric).await?;
    work.await?;
    machine::settle().await;
    Ok(swarm.metric(metric).await?.into_iter().zip(before).map(|(now, then)| now - then).collect())
}

pub async fn spread(plan: &Plan, scale: f64) -> Result<Value> {
    let (tpch, mut swarms) = (Tpch::generate(scale)?, Vec::new());
    let hundredths = |figure: f64| (100.0 * figure).round() / 100.0;
    for nodes in NODES {
        let swarm = Processes::up(plan.binary()?, nodes, &[])?;
        let peer = swarm.peer().await?;
        let (files, writes) = (&peer.files(), || stream::iter(0..WRITES).map(Ok));
        let put = async |seed| {
            let (path, bytes) = (format!("/puts/{seed}"), noise(seed, 4096));
            anyhow::Ok(files.put(&path, bytes).await.map(drop)?)
        };
        let append = async |seed| {
            let offset = files.append("/appends", noise(seed, 256)).await?.offset;
            anyhow::ensure!(offset == Some(256 * seed as u64), "an append is at the wrong offset");
            Ok(())
        };
        let puts = rise(&swarm, "calls_total", writes().try_for_each_concurrent(PUTS_AT_ONCE, put))
            .await?;
        let appends = rise(&swarm, "calls_total", writes().try_for_each(append)).await?;
        let appended = Vec::from_iter((0..WRITES).flat_map(|seed| noise(seed, 256)));
        anyhow::ensure!(files.read("/appends").await? == appended, "the appends read back wrong");
        for seed in 0..WRITES {
            let read = files.read(&format!("/puts/{seed}")).await?;
            anyhow::ensure!(read == noise(seed, 4096), "a put reads back wrong");
        }
        let [puts, appends] =
            [puts, appends].map(|calls| hundredths(calls.iter().sum::<f64>() / WRITES as f64));

        tpch.load(&swarm)?;
        let queries = async { tpch.round(Engine::Dunlin(&swarm)).await.map(drop) };
        let seconds = rise(&swarm, "cpu_seconds_total", queries).await?;
        let all: f64 = seconds.iter().sum();
        let shares = Vec::from_iter(seconds.iter().map(|own| hundredths(own * nodes as f64 / all)));
        swarms.push(json!({
            "nodes": nodes, "calls_for_a_put": puts, "calls_for_an_append": appends,
            "tpch_cpu_seconds": hundredths(all), "each_node_over_an_even_share": shares,
        }));
    }
    Ok(json!({ "swarms": swarms }))
}
