//! `dunlin append --follow`: shipping a growing file, in whole lines, once each.
//!
//! One thread reads the file and writes numbered batches to a journal on this machine. It goes on
//! while the swarm is away, so that rotation cannot take lines before they are sent. The batches
//! are appended in order, as one series: sending one again, after any crash, changes nothing.

mod journal;
mod source;

use std::{
    io::{self, Read},
    path::Path,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use dunlin::{AppendOptions, ErrorKind, Files, Written};
use tokio::sync::{oneshot, watch};

use self::{
    journal::{Checkpoint, Journal},
    source::Source,
};
use crate::{
    cli::Global,
    exit::{self, stop_signal, wrong_call},
    print,
};

const BATCH_BYTES: usize = 4 << 20;
/// A longer line is shipped in parts.
const MAX_LINE_BYTES: usize = 16 << 20;
const POLL: Duration = Duration::from_millis(50);
/// With a backlog, so that an outage leaves few large batches and not many small ones.
const SLOW_POLL: Duration = Duration::from_secs(2);
const BACKLOG_BATCHES: usize = 20;
const RETRY: Duration = Duration::from_millis(500);
/// How long what has been read is still sent after a request to stop. The rest waits in the journal.
const LAST_CHANCE: Duration = Duration::from_secs(2);

pub async fn follow(
    global: &Global,
    local: &Path,
    path: &str,
    options: AppendOptions,
) -> Result<()> {
    if local.is_dir() {
        return Err(wrong_call(format!("{} is a folder", local.display())));
    }
    let scratch = (local == "-").then(tempfile::tempdir).transpose()?;
    let local = std::path::absolute(local)?;
    let folder = match &scratch {
        Some(scratch) => scratch.path().to_owned(),
        None => journal::folder_for(&global.way_in()?.1, &local, path)?,
    };
    let (journal, checkpoint) =
        Journal::open(&folder).with_context(|| format!("cannot use {}", folder.display()))?;
    if scratch.is_none() && checkpoint.cursor.is_none() {
        let (local, folder) = (local.display(), folder.display());
        print::note(format!("shipping {local} from its start, with a new journal in {folder}"));
    }
    let (journal, (written, newest)) = (Arc::new(journal), watch::channel(()));
    let (ended, reading) = oneshot::channel();
    std::thread::spawn({
        let (journal, local) = (journal.clone(), scratch.is_none().then_some(local));
        move || {
            let outcome = read(local.as_deref(), &journal, checkpoint, &written);
            // Sent before `written` is dropped, which tells the sender that no more will come.
            ended.send(outcome).ok();
        }
    });

    let sending = send(global, path, &options, &journal, newest);
    tokio::pin!(sending);
    // `None` if it was stopped before its input had ended.
    let sent = tokio::select! {
        sent = &mut sending => Some(sent),
        signal = stop_signal() => {
            signal?;
            // What is still in a pipe cannot be read again later, so its end is waited for.
            let drained = async {
                while scratch.is_some() || journal.next_unsent().is_some() {
                    tokio::time::sleep(POLL).await;
                }
            };
            tokio::select! {
                sent = &mut sending => Some(sent),
                _ = tokio::time::timeout(LAST_CHANCE, drained) => None,
            }
        }
    };
    // The journal of standard input ends with this process.
    if scratch.is_some() && journal.next_unsent().is_some() {
        let saved =
            journal.save_unsent().context("cannot save the unsent lines, which are lost")?;
        print::note(format!("the unsent lines are in {}", saved.display()));
        print::note("the first of them may have landed all the same");
        return match sent {
            Some(Err(error)) if !exit::is_closed_pipe(&error) => Err(error),
            _ => Err(anyhow!("stopped before every line was sent")),
        };
    }
    let Some(sent) = sent else { return Ok(()) };
    sent?;
    reading.await?.context("cannot read the file, or write its journal")
}

/// Journals batches of whole lines from `local`, for ever, or else from standard input until it ends.
fn read(
    local: Option<&Path>,
    journal: &Journal,
    mut at: Checkpoint,
    written: &watch::Sender<()>,
) -> io::Result<()> {
    let mut source = local.map(|local| Source::resume(local, at.cursor.clone()));
    let mut chunk = vec![0; BATCH_BYTES];
    loop {
        while journal.is_full() {
            std::thread::sleep(RETRY);
        }
        let length = match &mut source {
            Some(source) => source.read(&mut chunk)?,
            None => io::stdin().read(&mut chunk)?,
        };
        let has_ended = length == 0 && source.is_none();
        at.partial_line.extend_from_slice(&chunk[..length]);
        let whole = match memchr::memrchr(b'\n', &chunk[..length]) {
            Some(last) => at.partial_line.len() - (length - last - 1),
            None if has_ended || at.partial_line.len() > MAX_LINE_BYTES => at.partial_line.len(),
            None => 0,
        };
        if whole > 0 {
            let lines: Vec<_> = at.partial_line.drain(..whole).collect();
            at.cursor = source.as_ref().and_then(Source::cursor);
            journal.write(&at, &lines)?;
            written.send_replace(());
        }
        if has_ended {
            return Ok(());
        } else if length < chunk.len() && source.is_some() {
            std::thread::sleep(if journal.unsent() < BACKLOG_BATCHES { POLL } else { SLOW_POLL });
        }
    }
}

async fn send(
    global: &Global,
    path: &str,
    options: &AppendOptions,
    journal: &Journal,
    mut newest: watch::Receiver<()>,
) -> Result<()> {
    let (mut connected, mut is_away) = (None, false);
    loop {
        let Some(number) = journal.next_unsent() else {
            if newest.changed().await.is_err() && journal.next_unsent().is_none() {
                return Ok(());
            }
            continue;
        };
        let attempt = async {
            let files = match connected.take() {
                Some(files) => files,
                None => global.peer().await?.files(),
            };
            let options = options.clone().in_series(&journal.series, number);
            let written = append(&files, path, options, &journal.lines(number)?).await?;
            connected = Some(files);
            anyhow::Ok(written)
        };
        match attempt.await {
            Ok(written) => {
                journal.mark_sent(number)?;
                if std::mem::take(&mut is_away) {
                    print::note("the swarm is back");
                }
                if global.json {
                    print::json(&written)?;
                }
            }
            Err(error)
                if matches!(
                    exit::kind(&error),
                    Some(ErrorKind::Unavailable | ErrorKind::Unknown)
                ) =>
            {
                if !std::mem::replace(&mut is_away, true) {
                    print::note(format!(
                        "warning: {error}\nlines are kept on this machine until it works again"
                    ));
                }
                tokio::time::sleep(RETRY).await;
            }
            Err(error) => return Err(error),
        }
    }
}

async fn append(
    files: &Files,
    path: &str,
    options: AppendOptions,
    lines: &[u8],
) -> dunlin::Result<Written> {
    let mut writer = files.start_append(path, options).await?;
    writer.write(lines).await?;
    writer.finish().await
}
