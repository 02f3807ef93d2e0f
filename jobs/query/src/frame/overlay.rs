//! What a vertex does to scan a mutable dataframe: it leaves out the base's rows that the log has
//! changed, and one vertex adds their new ones.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, LazyLock},
};

use arrow::{
    array::{BooleanArray, BooleanBufferBuilder},
    compute::FilterBuilder,
};
use bytes::Bytes;
use futures::{
    StreamExt, TryFutureExt,
    stream::{self, BoxStream},
};
use quick_cache::{Weighter, sync::Cache};
use serde::{Deserialize, Serialize};

use super::{Change, Mutable, Position, Shape, log, shape::Cells};
use crate::{
    Error,
    catalog::ObjectId,
    extract::{Pace, Pieces, Reader, RowGroups, text::Decoded},
    ipc,
};

const CACHE_BYTES: u64 = 128 << 20;
/// What a change takes in memory beside its bytes.
const CHANGE_BYTES: usize = 96;

/// The changes that lie over a base.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Overlay {
    pub id: ObjectId,
    pub schema: Bytes,
    /// Without its base.
    pub mutable: Mutable,
    pub logged: Range<Position>,
    pub pieces: Pieces,
    /// Of the transaction that scans.
    pub own: Vec<Change>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Merged {
    pub overlay: Arc<Overlay>,
    /// With how many columns their segment has. `None` stands for the changed rows.
    pub groups: Option<(RowGroups, usize)>,
}

/// The net changes of a stretch of a log, in order of key.
type Net = Arc<Vec<Change>>;

/// A dataframe, and the position of its base.
type LogName = (ObjectId, Position);

/// The longest stretch that has been read, and its end.
type Longest = Arc<tokio::sync::Mutex<(Position, Net)>>;

#[derive(Clone)]
struct ByLog;

impl Weighter<LogName, (Longest, u64)> for ByLog {
    fn weight(&self, _: &LogName, (_, bytes): &(Longest, u64)) -> u64 {
        *bytes
    }
}

/// So that the vertices of a process read a log once, and later scans only what is new in it.
static READ: LazyLock<Cache<LogName, (Longest, u64), ByLog>> =
    LazyLock::new(|| Cache::with_weighter(16, CACHE_BYTES, ByLog));

fn laid_over(older: &Net, newer: impl IntoIterator<Item = Change>) -> Net {
    Arc::new(older.iter().cloned().chain(newer).collect::<BTreeMap<_, _>>().into_iter().collect())
}

impl Overlay {
    async fn read(
        &self,
        from: Position,
        reader: &Reader,
    ) -> Result<impl Iterator<Item = Change> + use<>, Error> {
        let bytes = reader.read_whole(self.pieces.clone(), from.0..self.logged.end.0).await?;
        Ok(log::decode(&bytes, from)?.into_iter().flat_map(|(_, commit)| commit.changes))
    }

    async fn changes(&self, reader: &Reader) -> Result<Net, Error> {
        let (Range { start, end }, name) = (self.logged.clone(), (self.id, self.logged.start));
        let empty = || Ok::<_, Error>((Arc::new((start, Net::default()).into()), 1));
        let (longest, _) = READ.get_or_insert_with(&name, empty)?;
        let mut known = longest.lock().await;
        if known.0 < end {
            *known = (end, laid_over(&known.1, self.read(known.0, reader).await?));
            let bytes = end.0 - start.0 + (known.1.len() * CHANGE_BYTES) as u64;
            READ.insert(name, (longest.clone(), bytes));
        }
        let shared = (known.0 == end).then(|| known.1.clone());
        drop(known);
        let logged = match shared {
            Some(logged) => logged,
            None => laid_over(&Net::default(), self.read(start, reader).await?),
        };
        Ok(if self.own.is_empty() { logged } else { laid_over(&logged, self.own.clone()) })
    }
}

/// Which of some rows, whose `keys` are in order, have not changed. `None` if none has.
fn unchanged(keys: &Cells, rows: usize, changes: &[Change]) -> Option<BooleanArray> {
    let mut buffer = Vec::new();
    let first = keys.row(0, &mut buffer);
    let changes = &changes[changes.partition_point(|(key, _)| &key[..] < first)..];
    let last = keys.row(rows - 1, &mut buffer);
    let changes = &changes[..changes.partition_point(|(key, _)| &key[..] <= last)];
    changes.first()?;
    let (mut kept, mut next) = (BooleanBufferBuilder::new(rows), 0);
    kept.append_n(rows, true);
    for (key, _) in changes {
        let found = keys.find(key, next, &mut buffer).inspect(|row| kept.set_bit(*row, false));
        next = found.unwrap_or_else(|place| place);
    }
    Some(kept.finish().into())
}

impl Merged {
    /// `wanted` are positions among the dataframe's columns, in order.
    pub fn batches(
        self,
        wanted: Vec<usize>,
        batch_rows: usize,
        reader: Reader,
    ) -> BoxStream<'static, Result<Decoded, Error>> {
        let open = async move {
            let shape =
                Shape::new(ipc::decode_schema(&self.overlay.schema)?, &self.overlay.mutable);
            let changes = self.overlay.changes(&reader).await?;
            let Some((groups, columns)) = self.groups else {
                let count = changes.len();
                let some = move |start: usize| {
                    let some = changes[start..].iter().take(batch_rows);
                    let rows =
                        shape.decode(some.filter_map(|(_, row)| row.as_ref()))?.project(&wanted)?;
                    Ok((rows.columns().to_vec(), rows.num_rows()).into())
                };
                let starts = (0..count).step_by(batch_rows);
                return Ok::<_, Error>(stream::iter(starts).map(some).boxed());
            };
            let key = if changes.is_empty() { Vec::new() } else { shape.key.clone() };
            let read =
                key.iter().chain(wanted.iter().filter(|it| **it < columns)).copied().collect();
            let sift = move |Decoded { mut arrays, mut rows, .. }| {
                let mut values = arrays.split_off(key.len());
                let keys = Cells::of(&shape.widen(key.iter().copied(), arrays, rows)?);
                if let Some(kept) = (!key.is_empty() && rows > 0)
                    .then(|| unchanged(&keys, rows, &changes))
                    .flatten()
                {
                    let filter = FilterBuilder::new(&kept).optimize().build();
                    values = values.iter().map(|it| filter.filter(it)).collect::<Result<_, _>>()?;
                    rows = filter.count();
                }
                Ok((shape.widen(wanted.iter().copied(), values, rows)?, rows).into())
            };
            Ok(groups
                .batches(read, batch_rows, reader, Pace::Ahead)
                .map(move |it| sift(it?))
                .boxed())
        };
        open.try_flatten_stream().boxed()
    }
}
