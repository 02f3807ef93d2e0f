//! A table's current rows, for a batch query: ranges of ids, each read by one vertex.

use std::{ops::Range, sync::Arc};

use arrow::array::RecordBatch;
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_placement::Store;
use dunlin_query::{
    Table,
    stream::{Division, Pieces, Portion, Reader},
};
use futures::{SinkExt, StreamExt, TryStreamExt, channel::mpsc, stream::BoxStream};
use serde::{Deserialize, Serialize};

use crate::{
    Result,
    book::{Cache, Header, Record, Shelf, past, space},
    folder,
    row::Layouts,
};

const BATCH_ROWS: usize = 8192;
const BATCH_BYTES: usize = 4 << 20;
/// Each vertex reads all of the log that is in no run, so less is not worth one.
const MIN_PORTION_BYTES: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
struct Whole {
    layouts: Layouts,
    shelf: Shelf,
    log: Pieces,
    end: u64,
}

pub async fn divide(store: &Store, table: &Table) -> Result<Division> {
    let files = store.files();
    let Some(file) = files.snapshot(&folder::log(table)?).await? else {
        return Ok(Division::default());
    };
    let (shelf, header) =
        futures::try_join!(Shelf::of(files, &file), Header::last(files, Some(&file)))?;
    let (end, pins) = (
        file.summary.size,
        shelf.runs.iter().map(|it| it.pin.clone()).chain([file.pin()]).collect(),
    );
    let bytes = shelf.runs.iter().map(|it| it.contents.end).sum::<u64>() + end - shelf.flushed;
    let count =
        (bytes / MIN_PORTION_BYTES).clamp(1, 4 * store.ring().members.len() as u64) as usize;

    let mut bounds = vec![Bytes::from_static(&[space::ROW]), past(&[space::ROW])];
    if count > 1 {
        let runs = shelf.open(&Reader::Client(files.clone().into()), &Cache::new(0)).await?.runs;
        let keys = runs.iter().flat_map(|it| it.sections()).map(|it| &it.first_key);
        let mut keys: Vec<_> = keys.filter(|it| it.first() == Some(&space::ROW)).collect();
        keys.sort();
        bounds.splice(
            1..1,
            (1..count).filter_map(|part| keys.get(part * keys.len() / count).copied().cloned()),
        );
        bounds.dedup();
    }
    let log = file.pieces(shelf.flushed..end, files).try_collect().await?;
    let whole = Whole { layouts: Layouts::of(table), shelf, log, end };
    let portion = |pair: &[Bytes]| Portion {
        holders: Vec::new(),
        bytes: bytes / (bounds.len() - 1) as u64,
        work: codec::encode(&(&whole, &pair[0]..&pair[1])),
    };
    Ok(Division { portions: bounds.windows(2).map(portion).collect(), pins, rows: header.rows })
}

async fn send_rows(
    portion: Bytes,
    columns: Vec<usize>,
    reader: Reader,
    mut batches: mpsc::Sender<RecordBatch>,
) -> Result<()> {
    let (Whole { layouts, shelf, log, end }, ids): (_, Range<Bytes>) = codec::decode(&portion)?;
    let decoder = layouts.decoder(Arc::new(layouts.schema()?.project(&columns)?))?;
    let mut layers = shelf.open(&reader, &Cache::new(0)).await?;
    for record in
        Record::decode_all(&reader.read_whole(log, shelf.flushed..end).await?, shelf.flushed)?
    {
        layers.replay(&record, |id| &ids.start[..] <= id && id < &ids.end[..]);
    }
    let mut walk = layers.walk(&ids.start, &ids.end, true);
    loop {
        let (mut rows, mut bytes) = (Vec::new(), 0);
        while rows.len() < BATCH_ROWS
            && bytes < BATCH_BYTES
            && let Some((_, row)) = walk.next().await?
        {
            bytes += row.len();
            rows.extend((!row.is_empty()).then_some(row));
        }
        if rows.is_empty()
            || batches
                .send(decoder.decode(&Vec::from_iter(rows.iter().map(|it| &it[..])))?)
                .await
                .is_err()
        {
            return Ok(());
        }
    }
}

pub fn read(
    portion: Bytes,
    columns: Vec<usize>,
    reader: Reader,
) -> BoxStream<'static, Result<RecordBatch>> {
    let (sender, batches) = mpsc::channel(0);
    let ending = futures::stream::once(send_rows(portion, columns, reader, sender));
    let failure = ending.filter_map(|ending| std::future::ready(ending.err().map(Err)));
    futures::stream::select(batches.map(Ok), failure).boxed()
}
