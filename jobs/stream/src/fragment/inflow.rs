//! Following a growing file. Its lines are pushed like any events, with their offsets for a span, so
//! the stream itself remembers how far each generation of the file has been read.

use std::{sync::Arc, time::Duration};

use arrow::array::RecordBatch;
use dunlin_placement::{Files, Snapshot};
use dunlin_query::{
    Table,
    stream::{EventKind, Tail},
};
use futures::TryStreamExt;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{Liaison, Site};
use crate::{Events, Pusher, Result};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const PACE: Duration = Duration::from_millis(10);
const STEP_BYTES: u64 = 1280 << 10;

/// Without the rows that are no events, such as those that lack a time.
fn events_of(
    table: &Table,
    rows: &RecordBatch,
    events: &mut Vec<Events>,
    remarks: &mut Vec<String>,
) {
    let half = rows.num_rows() / 2;
    match Events::of_rows(table, EventKind::Insert, rows) {
        Ok(all) => events.push(all),
        Err(error) if half == 0 => {
            remarks.push(error.to_string().replace("row 1:", "a line is skipped:"))
        }
        Err(_) => {
            events_of(table, &rows.slice(0, half), events, remarks);
            events_of(table, &rows.slice(half, rows.num_rows() - half), events, remarks);
        }
    }
}

/// Of the line that goes on at `from`, if it has one yet.
async fn line_end(files: &Files, file: &Snapshot, mut from: u64) -> Result<Option<u64>> {
    let mut chunks = files.read(file, from..u64::MAX);
    while let Some(chunk) = chunks.try_next().await? {
        match chunk.iter().position(|it| *it == b'\n') {
            Some(end) => return Ok(Some(from + end as u64 + 1)),
            None => from += chunk.len() as u64,
        }
    }
    Ok(None)
}

/// Pushes the next whole lines, and returns where they end.
async fn push(
    files: &Files,
    tail: &mut Tail,
    pusher: &Pusher,
    file: &Snapshot,
    from: u64,
) -> Result<u64> {
    let (table, mut step) = (&pusher.table, STEP_BYTES);
    // The step is sought between one that has no whole line and one that has too many events.
    let (mut too_short, mut too_long) = (0, STEP_BYTES + 1);
    loop {
        let (batches, mut end, mut remarks) = tail.rows(file, from..from + step).await?;
        if end == from && step + 1 < too_long {
            (too_short, step) = (step, (step + too_long) / 2);
            continue;
        } else if end == from {
            let Some(skipped) = line_end(files, file, from + step).await? else { return Ok(from) };
            remarks.push("a line is skipped: it is too long".into());
            end = skipped;
        }
        let mut parts = Vec::new();
        batches.iter().for_each(|rows| events_of(table, rows, &mut parts, &mut remarks));
        if !Pusher::fits_one_span(&parts) {
            (too_long, step) = (step, (too_short + step) / 2);
            continue;
        }
        let (next, refused) = pusher.push_span(from..end, &parts).await?;
        remarks.dedup();
        remarks.extend(
            (refused > 0).then(|| format!("{refused} lines have expired, or have another's key")),
        );
        remarks
            .iter()
            .for_each(|remark| tracing::warn!(stream = table.name, offset = from, "{remark}"));
        return Ok(next);
    }
}

pub async fn run(site: Site, table: Arc<Table>, liaison: Arc<Mutex<Liaison>>) -> Result<()> {
    let (store, Some(inflow)) =
        (&site.library.store, table.stream().and_then(|it| it.inflow.clone()))
    else {
        return Ok(());
    };
    let files = store.files();
    loop {
        let Some(mut file) = files.snapshot(&inflow.path).await? else {
            liaison.lock().is_working = true;
            sleep(LOOK_EVERY).await;
            continue;
        };
        let generation = file.summary.generation;
        let name = format!("\0file {}", generation.0);
        let pusher =
            Pusher::new(store.clone(), table.clone(), None, Some(&name))?.remembered_for_ever();
        let mut tail = Tail::new(
            site.client.catalog.clone(),
            site.facilities.clone(),
            table.clone(),
            inflow.clone(),
        );
        let (mut read, _) = pusher.push_span(0..0, &[]).await?;
        while file.summary.generation == generation {
            let from = read.max(file.summary.start);
            read = push(files, &mut tail, &pusher, &file, from).await?;
            liaison.lock().is_working = true;
            if read == from {
                sleep(PACE).await;
                file = match timeout(5 * LOOK_EVERY, files.next_snapshot(&file)).await {
                    Ok(next) => next?,
                    Err(_) => files.snapshot(&inflow.path).await?.unwrap_or(file),
                };
            }
        }
    }
}
