mod bench;
mod run;
mod sim;

use std::{fs::File, io::BufReader, ops::Range, path::PathBuf, process::ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use dunlin_chaos::{Report, history::History};
use tokio::{
    runtime::Runtime,
    signal::unix::{SignalKind, signal},
};
use tracing_subscriber::EnvFilter;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Tries to break Dunlin's guarantees. Exits 1 if one was broken, and 2 if it could not try
/// or a benchmark failed
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON value
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Starts a swarm of real processes, works it under faults, and reports what held
    Run(run::RunArgs),
    /// Runs simulated swarms under seeded faults, and checks their histories
    Sim(sim::SimArgs),
    /// Checks a recorded history again
    Check {
        /// The file `history.jsonl` of a report, or its folder
        history: PathBuf,
        /// Write a new report into this folder
        #[arg(long, value_name = "DIR")]
        report: Option<PathBuf>,
    },
    /// Compares made-up queries on five peers with the same in a single DataFusion
    #[cfg(feature = "query")]
    Sql {
        /// One query for each seed from A up to, and not including, B
        #[arg(long, value_name = "A..B", default_value = "0..100", value_parser = parse_range)]
        seeds: Range<u64>,
    },
    /// Measures a swarm on this machine, beside the systems that it replaces
    Bench(bench::Plan),
    /// Draws what `bench --json` has printed, from standard input, as SVG
    Chart,
    /// What `bench tpch` runs as a single DataFusion
    #[cfg(feature = "query")]
    #[command(hide = true)]
    Datafusion(bench::rivals::datafusion::Query),
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let range =
        text.split_once("..").and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    range
        .filter(|range| !range.is_empty())
        .ok_or_else(|| "expected A..B with A below B, such as 0..1000".into())
}

fn dunlin_binary(given: Option<PathBuf>) -> Result<PathBuf> {
    Ok(std::path::absolute(given.unwrap_or(std::env::current_exe()?.with_file_name("dunlin")))?)
}

/// From this call on, SIGINT, SIGTERM and SIGHUP end the future and not the process.
fn interruption() -> std::io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

fn main() -> ExitCode {
    let Cli { command, json } = Cli::parse();
    let filter = EnvFilter::try_from_env("DUNLIN_LOG").unwrap_or_else(|_| EnvFilter::new("off"));
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .without_time()
        .with_writer(std::io::stderr)
        .init();
    match all_held(command, json) {
        Ok(held) => ExitCode::from(u8::from(!held)),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(2)
        }
    }
}

fn all_held(command: Command, json: bool) -> Result<bool> {
    match command {
        Command::Run(args) => run::run(args, json),
        Command::Sim(args) => sim::sim(args, json),
        Command::Check { mut history, report } => {
            history.extend(history.is_dir().then_some("history.jsonl"));
            let read = || History::read(BufReader::new(File::open(&history)?));
            let history = read().with_context(|| format!("cannot read {}", history.display()))?;
            show(&history, report, json)
        }
        #[cfg(feature = "query")]
        Command::Sql { seeds } => {
            let tally = Runtime::new()?.block_on(dunlin_chaos::sql::compare(seeds))?;
            tally.differences.iter().for_each(|difference| eprintln!("{difference}\n"));
            let (same, refused, different) = (tally.same, tally.refused, tally.differences.len());
            match json {
                true => println!(
                    "{}",
                    serde_json::json!({ "same": same, "different": different, "refused": refused })
                ),
                false => println!("{tally}"),
            }
            Ok(different == 0)
        }
        Command::Chart => {
            println!("{}", bench::chart::draw(std::io::stdin().lock())?);
            Ok(true)
        }
        #[cfg(feature = "query")]
        Command::Datafusion(query) => Runtime::new()?.block_on(query.print()).map(|()| true),
        Command::Bench(plan) => {
            let measuring = bench::run(&plan);
            // Dropping the run stops its processes, which no signal to this one reaches.
            // One thread, so that the client takes no more of the machine than it must.
            let runtime = match plan.has_nodes_in_this_process() {
                true => Runtime::new()?,
                false => tokio::runtime::Builder::new_current_thread().enable_all().build()?,
            };
            let figures = runtime.block_on(async {
                tokio::select! {
                    figures = measuring => figures,
                    () = interruption()? => anyhow::bail!("interrupted"),
                }
            });
            match json {
                true => println!("{}", serde_json::to_string(&figures?)?),
                false => print!("{}", figures?),
            }
            Ok(true)
        }
    }
}

/// Checks a history, prints the verdicts and saves the report. Returns whether all held.
fn show(history: &History, folder: Option<PathBuf>, json: bool) -> Result<bool> {
    let report = Report::of(history);
    match json {
        true => println!("{}", report.json()),
        false => println!("{report}"),
    }
    if let Some(folder) = folder {
        eprintln!("report: {}", report.save(&folder)?.display());
    }
    Ok(report.violations.is_empty())
}
