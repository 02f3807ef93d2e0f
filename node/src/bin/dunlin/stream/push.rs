//! `dunlin stream push`.

use std::{fs::File, io::Seek, os::fd::AsFd, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use dunlin::{Batch, Parser, PushOptions, Pushed, Pusher};

use super::lines::Lines;
use crate::{cli::Global, exit, print};

/// A source that has nothing to send says so this often.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// Of a file's text. What it has beyond this is parsed twice: to check it, and to send it.
const KEPT_BYTES: usize = 128 << 20;
const MAX_WARNINGS: usize = 1000;

#[derive(Args)]
pub struct PushArgs {
    /// The stream
    name: String,
    /// A file, or - for standard input
    #[arg(default_value = "-")]
    local: PathBuf,
    /// The source that these events come from
    #[arg(long)]
    source: Option<String>,
    /// Repeated with the same id, each event lands once
    #[arg(long)]
    id: Option<String>,
    /// Be a proxy, and send only what the stream's queries need
    #[arg(long)]
    edge: bool,
}

/// Also returns how long its text was.
async fn next(lines: &mut Lines, parser: &Parser) -> Result<Option<(Batch, usize)>> {
    let Some(lines) = lines.next(HEARTBEAT).await? else { return Ok(None) };
    let (parser, bytes) = (parser.clone(), lines.text.len());
    let batch =
        tokio::task::spawn_blocking(move || parser.parse(lines.text, lines.first_line)).await?;
    // It is the input that is wrong, and not the call.
    Ok(Some((batch.map_err(|error| anyhow!("{error}"))?.with_more_to_come(lines.has_more), bytes)))
}

/// Parses all of a file before any is sent. Returns its batches, unless they are too many to keep.
async fn check(file: File, parser: &Parser) -> Result<Option<Vec<Batch>>> {
    let (mut lines, mut kept, mut room) = (Lines::of(file), Some(Vec::new()), KEPT_BYTES);
    while let Some((batch, bytes)) = next(&mut lines, parser).await? {
        room = room.saturating_sub(bytes);
        if room == 0 {
            kept = None;
        } else if let Some(kept) = &mut kept {
            kept.push(batch);
        }
    }
    Ok(kept)
}

/// Adds a batch's outcome to `total`, and prints its warnings.
fn note(total: &mut Pushed, pushed: Pushed) {
    total.stored += pushed.stored;
    total.repeats += pushed.repeats;
    total.refused += pushed.refused;
    total.filtered += pushed.filtered;
    total.sampled += pushed.sampled;
    total.position = total.position.max(pushed.position);
    for warning in &pushed.warnings {
        print::note(format_args!("warning: {}", print::printable(warning)));
    }
    total.warnings.extend(pushed.warnings);
    total.warnings.truncate(MAX_WARNINGS);
}

async fn send(mut file: File, pusher: &mut Pusher, total: &mut Pushed) -> Result<()> {
    let parser = pusher.parser();
    if file.metadata()?.is_file() {
        let start = file.stream_position()?;
        if let Some(batches) = check(file.try_clone()?, &parser).await? {
            for (left, batch) in (0..batches.len()).rev().zip(batches) {
                note(total, pusher.push(&batch.with_more_to_come(left > 0)).await?);
            }
        } else {
            file.seek(std::io::SeekFrom::Start(start))?;
        }
    }
    let mut lines = Lines::of(file);
    let mut batch = next(&mut lines, &parser).await?;
    while let Some((events, _)) = &batch {
        let sending = async { anyhow::Ok(pusher.push(events).await.map(|it| note(total, it))?) };
        // A malformed line must not cut short the batch before it.
        let ((), following) =
            futures::try_join!(sending, async { Ok(next(&mut lines, &parser).await) })?;
        batch = following?;
    }
    // Its source has no more, whatever the last batch has said.
    Ok(pusher.push(&parser.parse("", 1)?).await.map(drop)?)
}

pub async fn push(
    global: &Global,
    PushArgs { name, local, source, id, edge }: PushArgs,
) -> Result<()> {
    let file = match local.as_os_str() == "-" {
        true => std::io::stdin().as_fd().try_clone_to_owned()?.into(),
        false => File::open(&local).with_context(|| format!("cannot read {}", local.display()))?,
    };
    let options = source.into_iter().fold(PushOptions::default(), PushOptions::source);
    let options = id.into_iter().fold(options, PushOptions::id);
    let options = if edge { options.edge() } else { options };
    let (mut pusher, mut total) =
        (global.peer().await?.stream(name).pusher(options).await?, Pushed::default());
    let outcome = send(file, &mut pusher, &mut total).await;
    let stay = format!("the {} events of earlier batches are stored, and stay", total.stored);
    match outcome {
        Err(error) if total.stored > 0 => return Err(exit::after_changes(error, &stay)),
        outcome => outcome?,
    }
    if global.json { print::json(&total) } else { Ok(()) }
}
