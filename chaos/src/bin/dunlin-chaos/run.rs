//! `dunlin-chaos run`.

use std::{fs, io::IsTerminal, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum, value_parser};
use dunlin_chaos::{
    Workload,
    run::{Fault, Plan, enter_own_namespace},
};
use indicatif::ProgressBar;
use tokio::runtime::Runtime;

/// The history is kept in memory.
const MAX_DURATION: Duration = Duration::from_secs(12 * 3600);

#[derive(Args)]
pub struct RunArgs {
    /// What the clients do
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    workload: Workload,
    /// What goes wrong; `--faults=` for nothing [default: all that this machine allows]
    #[arg(long, value_name = "F,…", value_parser = parse_faults, long_help = faults_help())]
    faults: Option<Faults>,
    /// How many nodes the swarm has
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u16).range(3..=20))]
    nodes: u16,
    /// How long the faults go on. The swarm is then given a minute or two to come to rest
    #[arg(long, default_value = "1m", value_parser = parse_duration)]
    duration: Duration,
    /// Picks the calls and the faults [default: at random]
    #[arg(long)]
    seed: Option<u64>,
    /// The folder for the report, the history and the nodes' logs
    #[arg(long, value_name = "DIR", default_value = "dunlin-chaos-report")]
    report: PathBuf,
    /// Give each node a network namespace, and cut links with nftables instead of relays
    #[arg(long)]
    netns: bool,
    /// The `dunlin` binary [default: the one beside this]
    #[arg(long)]
    bin: Option<PathBuf>,
}

#[derive(Clone)]
struct Faults(Vec<Fault>);

fn faults_help() -> String {
    let values = Fault::value_variants().iter().filter_map(Fault::to_possible_value);
    let lines = values.map(|it| {
        format!("\n  {:10} {}", it.get_name(), it.get_help().cloned().unwrap_or_default())
    });
    format!(
        "What goes wrong; `--faults=` for nothing [default: all that this machine allows]{}",
        String::from_iter(lines)
    )
}

fn parse_faults(text: &str) -> Result<Faults, String> {
    let words = text.split(',').map(str::trim).filter(|word| !word.is_empty());
    let fault = |word| {
        Fault::from_str(word, true)
            .map_err(|_| format!("there is no fault `{word}`\n{}", faults_help()))
    };
    words.map(fault).collect::<Result<_, _>>().map(Faults)
}

fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text)
        .ok()
        .filter(|span| !span.is_zero() && *span <= MAX_DURATION);
    span.ok_or_else(|| "expected a time of up to 12 hours, such as 30s or 10m".into())
}

pub fn run(args: RunArgs, json: bool) -> Result<bool> {
    if args.netns {
        enter_own_namespace()?;
    }
    let mut plan = Plan {
        binary: crate::dunlin_binary(args.bin)?,
        logs: args.report.clone(),
        workload: args.workload,
        takes_what_it_can: args.faults.is_none(),
        faults: args.faults.map_or(Fault::value_variants().into(), |faults| faults.0),
        nodes: args.nodes.into(),
        duration: args.duration,
        seed: args.seed.unwrap_or(rand::random::<u32>().into()),
        has_namespaces: args.netns,
    };
    let heading = plan.settle()?;
    fs::create_dir_all(&plan.logs)
        .with_context(|| format!("cannot make {}", plan.logs.display()))?;
    eprintln!("{}", heading.command);
    heading.left_out.iter().for_each(|what| eprintln!("left out {what}"));

    let progress = match std::io::stderr().is_terminal() {
        true => ProgressBar::new_spinner(),
        false => ProgressBar::hidden(),
    };
    progress.enable_steady_tick(Duration::from_millis(200));
    let history = Runtime::new()?.block_on(async {
        dunlin_chaos::run::run(&plan, heading, crate::interruption()?, |news| {
            progress.set_message(news.to_owned())
        })
        .await
    });
    progress.finish_and_clear();
    let history = history?;
    let held = crate::show(&history, Some(args.report), json)?;
    ensure!(!held || history.rest.is_some(), "the run was interrupted");
    Ok(held)
}
