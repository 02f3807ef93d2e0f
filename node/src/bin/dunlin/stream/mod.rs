//! `dunlin stream`.

mod lines;
mod push;

use std::io::Write;

use anyhow::Result;
use clap::{Args, Subcommand, ValueEnum};
use dunlin::{Since, WatchOptions};

use crate::{cli::Global, print};

#[derive(Subcommand)]
pub enum StreamCommand {
    /// Add events, as JSON lines; "_kind" may be "insert", "replace" or "delete"
    Push(push::PushArgs),
    /// Print the events of a stream, a query or a mutable dataframe, as JSON lines
    Watch(WatchArgs),
}

#[derive(Args)]
pub struct WatchArgs {
    /// The stream, query or dataframe
    name: String,
    /// Where to begin: start, now, or after an event's _position
    #[arg(long, value_name = "POSITION", default_value = "start")]
    from: Since,
    /// How tentative events are put right
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    corrections: Corrections,
    /// Stop after so many events
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum Corrections {
    /// Each row is replaced by its stable self
    #[default]
    Rows,
    /// One event takes them all back, and the right ones follow
    Undo,
}

pub async fn run(global: &Global, command: StreamCommand) -> Result<()> {
    match command {
        StreamCommand::Push(args) => push::push(global, args).await,
        StreamCommand::Watch(args) => watch(global, args).await,
    }
}

async fn watch(
    global: &Global,
    WatchArgs { name, from, corrections, limit }: WatchArgs,
) -> Result<()> {
    let options = WatchOptions::default().since(from);
    let options = if let Corrections::Undo = corrections { options.undo() } else { options };
    let mut watch = global.peer().await?.stream(name).watch(options).await?;
    let (mut out, mut left) = (print::raw_stdout()?, limit.unwrap_or(usize::MAX));
    while left > 0 {
        let resuming = format!("--from {} goes on where this has stopped", watch.position());
        let events = watch.next_batch().await.inspect_err(|error| {
            if error.kind() == dunlin::ErrorKind::Unavailable {
                print::note(resuming);
            }
        })?;
        let text: String = events.iter().take(left).flat_map(|it| [&it.json, "\n"]).collect();
        out.write_all(text.as_bytes())?;
        left = left.saturating_sub(events.len());
    }
    Ok(())
}
