//! `dunlin-chaos sim`.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{ControlFlow, Range},
    path::PathBuf,
    time::Duration,
};

use anyhow::Result;
use clap::{Args, value_parser};
use dunlin_chaos::{Options, Report, Run, rare_paths, shrink, sweep};
use indicatif::ProgressBar;
use serde_json::json;

const SHRINK_FOR: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct SimArgs {
    /// Replay one seed
    #[arg(long, conflicts_with = "seeds", value_parser = value_parser!(u64).range(..u64::MAX))]
    seed: Option<u64>,
    /// Run the seeds from A up to, and not including, B
    #[arg(long, value_name = "A..B", default_value = "0..100", value_parser = crate::parse_range)]
    seeds: Range<u64>,
    /// How many nodes each swarm starts with [default: the seed decides]
    #[arg(long, value_parser = value_parser!(u16).range(1..=1000))]
    nodes: Option<u16>,
    /// Run jobs in every seed, and not in one of four
    #[arg(long)]
    jobs: bool,
    /// End at the first seed that fails
    #[arg(long)]
    fail_fast: bool,
    /// Do not spend up to a minute on making the first failure shorter
    #[arg(long)]
    no_shrink: bool,
    /// How many calls the clients make under the faults
    #[arg(long, value_parser = value_parser!(u16).range(..=2000))]
    calls: Option<u16>,
    /// Carry out only these steps of the seed's schedule
    #[arg(long, value_name = "STEP,…", requires = "seed", value_parser = parse_steps)]
    only: Option<BTreeSet<usize>>,
    /// Write a report of the first seed that fails, or else of the last, into this folder
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
}

fn parse_steps(text: &str) -> Result<BTreeSet<usize>, std::num::ParseIntError> {
    let steps = text.split(',').map(str::trim).filter(|step| !step.is_empty());
    steps.map(|step| step.parse::<u16>().map(usize::from)).collect()
}

#[derive(Default)]
struct Tally {
    seeds: usize,
    failures: Vec<serde_json::Value>,
    /// Each as the sum, and the least of any seed.
    operations: (usize, Option<usize>),
    faults: (usize, Option<usize>),
    trace: blake3::Hasher,
    /// By how many seeds.
    reached: BTreeMap<&'static str, usize>,
    /// The first that failed, or else the last.
    shown: Option<Run>,
}

impl Tally {
    fn add(&mut self, run: Run) {
        let counts = [run.history.operations(), run.history.faults.len()];
        for ((sum, least), count) in
            [&mut self.operations, &mut self.faults].into_iter().zip(counts)
        {
            (*sum, *least) = (*sum + count, Some(least.unwrap_or(count).min(count)));
        }
        self.seeds += 1;
        self.trace.update(&run.trace);
        run.reached.iter().for_each(|rare| *self.reached.entry(rare.0).or_default() += 1);
        let failure =
            run.violation.as_ref().map(|it| json!({ "seed": run.seed, "guarantee": it.guarantee }));
        if self.failures.is_empty() {
            self.shown = Some(run);
        }
        self.failures.extend(failure);
    }

    fn print(&self, json: bool) {
        let Self { seeds, failures, operations, faults, reached, .. } = self;
        let trace = self.trace.finalize().to_hex();
        let unreached =
            Vec::from_iter(rare_paths().map(|rare| rare.0).filter(|it| !reached.contains_key(it)));
        if json {
            let trace = trace.as_str();
            let all = json!({
                "seeds": seeds, "failures": failures, "trace_hash": trace, "reached": reached, "unreached": unreached,
            });
            return println!("{all}");
        }
        if *seeds > 1 {
            println!(
                "{} of {} rare paths were reached",
                reached.len(),
                reached.len() + unreached.len()
            );
            unreached.iter().for_each(|path| println!("  by no seed: {path}"));
        }
        let counted = |(sum, least): &(usize, Option<usize>), what| {
            format!("{sum} {what} (at least {} a seed)", least.unwrap_or_default())
        };
        let (operations, faults) = (counted(operations, "operations"), counted(faults, "faults"));
        println!(
            "{seeds} seeds, {} failed; {operations}, {faults}; trace {}",
            failures.len(),
            &trace[..16]
        );
    }
}

pub fn sim(args: SimArgs, json: bool) -> Result<bool> {
    let mut options = Options::default();
    (options.nodes, options.calls) = (args.nodes.map(usize::from), args.calls.map(usize::from));
    (options.runs_jobs, options.only) = (args.jobs, args.only);
    let seeds = args.seed.map_or(args.seeds, |seed| seed..seed + 1);
    let (mut tally, progress) = (Tally::default(), ProgressBar::new(seeds.end - seeds.start));
    sweep(seeds, &options, |run| {
        if let Some(violation) = &run.violation {
            let replay = &run.history.heading.command;
            progress
                .suspend(|| eprintln!("seed {} broke {violation}\nreplay: {replay}\n", run.seed));
        }
        progress.inc(1);
        tally.add(run);
        if args.fail_fast && !tally.failures.is_empty() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    progress.finish_and_clear();

    let mut shown = tally.shown.take().unwrap_or_default();
    if shown.violation.is_some() && !args.no_shrink && options.only.is_none() {
        let steps = shown.steps.len();
        (shown, _) = shrink(shown, options, SHRINK_FOR);
        eprintln!("seed {} shrinks from {steps} steps to {}", shown.seed, shown.steps.len());
        shown.steps.iter().for_each(|(step, what)| eprintln!("  step {step}, at {what}"));
        shown.violation.iter().for_each(|violation| eprintln!("which break {violation}"));
        eprintln!("replay: {}\n", shown.history.heading.command);
    }
    tally.print(json);
    if let Some(folder) = args.report {
        eprintln!("report: {}", Report::of(&shown.history).save(&folder)?.display());
    }
    Ok(tally.failures.is_empty())
}
