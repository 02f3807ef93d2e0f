mod bench;

use std::{ops::Range, path::PathBuf, process::ExitCode};

use clap::{Parser, value_parser};
use dunlin_chaos::{Options, sweep};
use serde_json::json;
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Tries to break Dunlin's guarantees. Exits 1 if one was broken.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs simulated swarms under seeded faults, and checks their histories
    Sim {
        /// Replay one seed
        #[arg(long, conflicts_with = "seeds", value_parser = value_parser!(u64).range(..u64::MAX))]
        seed: Option<u64>,
        /// Run the seeds from A up to, and not including, B
        #[arg(long, value_name = "A..B", default_value = "0..100", value_parser = parse_range)]
        seeds: Range<u64>,
        /// How many nodes each swarm starts with [default: the seed decides]
        #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
        nodes: Option<u16>,
        /// Run jobs, and not operations on files
        #[arg(long)]
        jobs: bool,
        /// Print one JSON value
        #[arg(long)]
        json: bool,
    },
    /// Compares made-up queries on five peers with the same in a single DataFusion
    #[cfg(feature = "query")]
    Sql {
        /// One query for each seed from A up to, and not including, B
        #[arg(long, value_name = "A..B", default_value = "0..100", value_parser = parse_range)]
        seeds: Range<u64>,
    },
    /// Measures a swarm of real processes on this machine, and prints JSON
    Bench {
        name: bench::Bench,
        /// How many appends, KiB on the lost node, or files; for TPC-H, thousandths of scale 1
        #[arg(long, value_parser = value_parser!(u32).range(1..))]
        count: Option<u32>,
        /// The `dunlin` binary [default: the one beside this]
        #[arg(long)]
        bin: Option<PathBuf>,
    },
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let range =
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| "expected A..B with A below B, such as 0..1000".into())
}

fn main() -> anyhow::Result<ExitCode> {
    let command = Command::parse();
    let filter = EnvFilter::try_from_env("DUNLIN_LOG").unwrap_or_else(|_| EnvFilter::new("off"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .without_time()
        .with_writer(std::io::stderr)
        .init();
    match command {
        Command::Sim { seed, seeds, nodes, jobs, json } => {
            Ok(sim(seed.map_or(seeds, |seed| seed..seed + 1), nodes, jobs, json))
        }
        #[cfg(feature = "query")]
        Command::Sql { seeds } => {
            let tally =
                tokio::runtime::Runtime::new()?.block_on(dunlin_chaos::sql::compare(seeds))?;
            tally.differences.iter().for_each(|difference| eprintln!("{difference}\n"));
            println!("{tally}");
            Ok(if tally.differences.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
        }
        Command::Bench { name, count, bin } => {
            let bin = bin.unwrap_or(std::env::current_exe()?.with_file_name("dunlin"));
            // Dropping the run stops its processes, which Ctrl-C does not reach.
            let figures = tokio::runtime::Runtime::new()?.block_on(async {
                tokio::select! {
                    figures = bench::run(name, bin, count.map(|count| count as usize)) => figures,
                    _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
                }
            });
            println!("{}", figures?);
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn sim(seeds: Range<u64>, nodes: Option<u16>, jobs: bool, json: bool) -> ExitCode {
    let mut options = Options::default();
    options.nodes = nodes.map(usize::from);
    options.runs_jobs = jobs;
    let runs = sweep(seeds, options);
    let trace = blake3::hash(&runs.iter().flat_map(|run| run.trace).collect::<Vec<_>>()).to_hex();
    let failures: Vec<_> =
        runs.iter().filter_map(|run| Some((run.seed, run.violation.as_ref()?))).collect();

    let size = nodes.map(|nodes| format!(" --nodes {nodes}")).unwrap_or_default();
    let size = size + if jobs { " --jobs" } else { "" };
    for (seed, violation) in &failures {
        eprintln!("seed {seed} broke {violation}\nreplay: dunlin-chaos sim --seed {seed}{size}\n");
    }
    if json {
        let failures: Vec<_> = failures
            .iter()
            .map(|(seed, violation)| json!({ "seed": seed, "guarantee": violation.guarantee }))
            .collect();
        println!(
            "{}",
            json!({ "seeds": runs.len(), "failures": failures, "trace_hash": trace.as_str() })
        );
    } else {
        let (writes, faults) =
            runs.iter().fold((0, 0), |sum, run| (sum.0 + run.writes, sum.1 + run.faults));
        let (seeds, failed) = (runs.len(), failures.len());
        println!(
            "{seeds} seeds, {failed} failed; {writes} acknowledged writes, {faults} faults; trace {}",
            &trace[..16]
        );
    }
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
