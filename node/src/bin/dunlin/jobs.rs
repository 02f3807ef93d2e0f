//! `dunlin jobs`.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use clap::Subcommand;
use dunlin::{Answer, Job, JobReport, JobState, Peer, StageReport};

use crate::{
    cli::Global,
    exit::unless_interrupted,
    print,
    progress::StageBars,
    rows::{self, RowArgs},
};

#[derive(Subcommand)]
pub enum JobsCommand {
    /// List the jobs that have not ended and those that ended last, newest first
    Ls {
        /// How many
        #[arg(short = 'n', long, default_value_t = 50)]
        limit: usize,
    },
    /// Show a job's managers, stages and traffic
    Show {
        /// Its id, from `dunlin jobs ls`
        id: String,
    },
    /// Wait until a job has ended, and exit as it did; prints a detached job's rows
    Wait {
        /// Its id, from `dunlin jobs ls`
        id: String,
        #[command(flatten)]
        rows: RowArgs,
    },
    /// End a job, and free all that it holds
    Cancel {
        /// Its id, from `dunlin jobs ls`
        id: String,
    },
}

pub async fn run(global: &Global, command: JobsCommand) -> Result<()> {
    let peer = global.peer().await?;
    match command {
        JobsCommand::Ls { limit } => match peer.jobs().list(limit).await? {
            jobs if global.json => print::json(&jobs),
            jobs => list(&jobs),
        },
        JobsCommand::Show { id } => match peer.jobs().report(&id).await? {
            job if global.json => print::json(&job),
            job => show(&job),
        },
        JobsCommand::Wait { id, rows } => {
            let format = rows.format(global)?;
            let answer = unless_interrupted(wait(peer.jobs().watch(&id)?)).await?;
            match format.zip(answer.rowsets().pop()) {
                Some((format, rowset)) => {
                    unless_interrupted(rows::print(&rowset, format)).await.map(drop)
                }
                None if global.json => print::json(&answer.report()),
                None => Ok(()),
            }
        }
        JobsCommand::Cancel { id } => match cancel(&peer, &id).await? {
            job if global.json => print::json(&job),
            _ => Ok(()),
        },
    }
}

/// Shows the job's progress, and then its warnings.
pub async fn wait(job: Job) -> Result<Answer> {
    let mut bars = StageBars::default();
    let answer = job.wait_with(move |report| bars.show(&report)).await?;
    answer.warnings().iter().for_each(|warning| print::note(format!("warning: {warning}")));
    Ok(answer)
}

pub async fn cancel(peer: &Peer, id: &str) -> Result<JobReport> {
    let job = peer.jobs().cancel(id).await?;
    ensure!(
        job.state == JobState::Cancelled,
        "it is too late to cancel job {id}: it has {}",
        state(&job)
    );
    Ok(job)
}

fn state(job: &JobReport) -> String {
    format!("{:?}", job.state).to_lowercase()
}

fn took(job: &JobReport) -> String {
    job.seconds.map_or("-".into(), |seconds| format!("{seconds:.2}s"))
}

fn list(jobs: &[JobReport]) -> Result<()> {
    let row = |job: &JobReport| {
        let (done, width) =
            job.stages.iter().fold((0, 0), |sum, stage| (sum.0 + stage.done, sum.1 + stage.width));
        let submitted = humantime::format_rfc3339_seconds(job.submitted).to_string();
        vec![
            job.id.clone(),
            state(job),
            submitted,
            took(job),
            format!("{done}/{width}"),
            job.title.clone(),
        ]
    };
    let header = ["ID", "STATE", "SUBMITTED", "TOOK", "VERTICES", "TITLE"].map(String::from).into();
    print::columns([header].into_iter().chain(jobs.iter().map(row)))
}

fn show(job: &JobReport) -> Result<()> {
    let [local, remote, shuffled, returned] =
        [job.bytes_local, job.bytes_remote, job.bytes_shuffled, job.bytes_returned]
            .map(print::size);
    let facts = [
        ("job", job.id.clone()),
        ("title", job.title.clone()),
        ("state", state(job)),
        ("submitted", humantime::format_rfc3339_seconds(job.submitted).to_string()),
        ("took", took(job)),
        ("leader", job.leader.clone()),
        ("managers", job.managers.join(" ")),
        (
            "bytes",
            format!("{local} local, {remote} remote, {shuffled} shuffled, {returned} returned"),
        ),
    ];
    let facts = facts.into_iter().chain(job.error.clone().map(|error| ("error", error)));
    print::columns(facts.map(|(name, value)| vec![name.into(), value]))?;
    print::line("")?;
    let row = |(number, stage): (usize, &StageReport)| {
        let nodes: BTreeSet<_> =
            stage.vertices.iter().filter_map(|vertex| vertex.node.as_ref()).collect();
        vec![
            number.to_string(),
            format!("{}/{}", stage.done, stage.width),
            stage.vertices.iter().map(|vertex| vertex.attempts).sum::<u32>().to_string(),
            nodes.len().to_string(),
            stage.rows.to_string(),
            print::size(stage.bytes),
            format!("{:.2}s", stage.cpu_seconds),
            stage.name.clone(),
        ]
    };
    let header = ["STAGE", "DONE", "ATTEMPTS", "NODES", "ROWS", "WRITTEN", "CPU", "NAME"]
        .map(String::from)
        .into();
    print::columns([header].into_iter().chain(job.stages.iter().enumerate().map(row)))
}
