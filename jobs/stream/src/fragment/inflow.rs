//! Following a growing file. Its lines are pushed like any events, with their offsets for a span, so
//! the stream itself remembers how far each generation of the file has been read.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::{BooleanArray, RecordBatch},
    compute::filter_record_batch,
};
use dunlin_placement::Snapshot;
use dunlin_query::{
    Table,
    stream::{EventKind, Tail},
};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::{Liaison, Site};
use crate::{Events, Pusher, Result};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const PACE: Duration = Duration::from_millis(10);
const STEP_BYTES: u64 = 1280 << 10;

/// Without the rows that lack a time or a key.
fn complete(table: &Table, rows: &RecordBatch) -> Result<RecordBatch> {
    let needed: Vec<_> = rows
        .columns()
        .iter()
        .zip(table.schema.fields())
        .filter(|(_, it)| !it.is_nullable())
        .collect();
    let kept = (0..rows.num_rows()).map(|row| Some(needed.iter().all(|(it, _)| it.is_valid(row))));
    Ok(filter_record_batch(rows, &BooleanArray::from_iter(kept))?)
}

/// Pushes the next whole lines, and returns where they end.
async fn push(tail: &mut Tail, pusher: &Pusher, file: &Snapshot, from: u64) -> Result<u64> {
    let (table, mut step) = (&pusher.table, STEP_BYTES);
    loop {
        let (batches, end, mut remarks) = tail.rows(file, from..from + step).await?;
        if end == from {
            let is_too_long = from + step <= file.summary.size;
            return if is_too_long {
                Err(format!("the line at offset {from} of {} is too long", file.path).into())
            } else {
                Ok(from)
            };
        }
        let parts = batches
            .iter()
            .map(|it| Events::of_rows(table, EventKind::Insert, &complete(table, it)?));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        if !Pusher::fits_one_span(&parts) {
            step /= 2;
            continue;
        }
        let (next, refused) = pusher.push_span(from..end, &parts).await?;
        let incomplete = batches.iter().map(RecordBatch::num_rows).sum::<usize>()
            - parts.iter().map(Events::len).sum::<usize>();
        remarks
            .extend((incomplete > 0).then(|| format!("{incomplete} lines have no time or no key")));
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
            read = push(&mut tail, &pusher, &file, from).await?;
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
