//! Finding rows in a base by their keys.

use std::{collections::BTreeMap, sync::Arc};

use arrow::array::{ArrayRef, RecordBatch};
use bytes::Bytes;
use dunlin_dag::threads;
use dunlin_placement::{Error as Cause, Piece, Store};
use quick_cache::{Weighter, sync::Cache};

use super::{Key, Segment, Shape, conform, log, segment::owner, shape::Cells};
use crate::{Error, catalog::Table, extract::Reader};

const CACHE_BYTES: u64 = 16 << 20;
const INDEXES_CACHED: usize = 256;
/// Of the rows in one answer to a lookup.
const MAX_FOUND_BYTES: usize = 2 << 20;

#[derive(Clone)]
struct BySize;

/// A segment's first piece, and a row group's number.
type GroupKey = (Piece, usize);

impl Weighter<GroupKey, RecordBatch> for BySize {
    fn weight(&self, _: &GroupKey, rows: &RecordBatch) -> u64 {
        rows.get_array_memory_size() as u64
    }
}

/// What a node's lookups have lately read.
pub struct GroupCache {
    first_keys: Cache<Piece, Arc<[Key]>>,
    groups: Cache<GroupKey, RecordBatch, BySize>,
}

impl Default for GroupCache {
    fn default() -> Self {
        let groups = Cache::with_weighter(64, CACHE_BYTES, BySize);
        Self { first_keys: Cache::new(INDEXES_CACHED), groups }
    }
}

impl GroupCache {
    async fn group_of(
        &self,
        key: &Key,
        segment: &Segment,
        shape: &Shape,
        reader: &Reader,
    ) -> Result<RecordBatch, Error> {
        let (_, piece) = segment.pieces[0];
        let listing = async { segment.first_keys(reader).await.map(Arc::from) };
        let number =
            owner(&self.first_keys.get_or_insert_async(&piece, listing).await?, |it| it, key);
        let reading = async {
            let stored = segment.stored_group(number, reader).await?;
            // Its keys are searched, and of its other columns only single rows are wanted.
            let column =
                |(position, values): (usize, &ArrayRef)| match shape.key.contains(&position) {
                    true => Ok(("", conform(values, shape.schema.field(position))?)),
                    false => Ok(("", values.clone())),
                };
            let columns = stored.columns().iter().enumerate().map(column);
            Ok(RecordBatch::try_from_iter(columns.collect::<Result<Vec<_>, Error>>()?)?)
        };
        self.groups.get_or_insert_async(&(piece, number), reading).await
    }

    /// The rows of the first `keys`. For each, `changed` has what the log says, if it says anything.
    pub async fn rows(
        self: &Arc<Self>,
        store: &Store,
        table: &Arc<Table>,
        keys: &[Key],
        changed: Vec<Option<Option<Bytes>>>,
    ) -> Result<Vec<Option<Bytes>>, Cause> {
        const FEW: usize = 4;
        let (cache, table, keys) = (self.clone(), table.clone(), keys.to_vec());
        let (reader, is_quick) = (Reader::Client(store.files().clone().into()), keys.len() <= FEW);
        let finding = async move {
            let (shape, segments) = (table.shape()?, &table.base()?.segments);
            let (mut found, mut bytes, mut buffer) = (Vec::new(), 0, Vec::new());
            for (key, changed) in keys.iter().zip(changed) {
                let row = match (changed, segments.get(owner(segments, |it| &it.first_key, key))) {
                    (None, Some(segment)) => {
                        let rows = cache.group_of(key, segment, &shape, &reader).await?;
                        let row = shape.key_cells(&rows).find(key, 0, &mut buffer).ok();
                        let row =
                            row.map(|row| shape.of_stored(&rows.slice(row, 1))).transpose()?;
                        row.map(|row| Cells::of(row.columns()).row(0, &mut buffer).to_vec().into())
                    }
                    (changed, _) => changed.flatten(),
                };
                bytes += row.as_ref().map_or(0, Bytes::len);
                found.push(row);
                if bytes > MAX_FOUND_BYTES {
                    break;
                }
            }
            Ok(found)
        };
        let found = if is_quick {
            finding.await
        } else {
            threads::run(finding).await.map_err(Cause::Failed)?
        };
        found.map_err(Error::into_cause)
    }
}

/// Of a dataframe that is known to be small.
pub async fn all_rows(store: &Store, table: &Table) -> Result<RecordBatch, Error> {
    let (shape, base, mut rows) = (table.shape()?, table.base()?, BTreeMap::new());
    let reader = Reader::Client(store.files().clone().into());
    for segment in &base.segments {
        for number in 0..segment.first_keys(&reader).await?.len() {
            let group = shape.encode(&segment.group(number, &shape, &reader).await?)?;
            rows.extend(group.into_iter().map(|(key, row)| (key, Some(row))));
        }
    }
    rows.extend(log::net(log::read(store.files(), &table.file, base.position..table.end()).await?));
    shape.decode(rows.values().flatten())
}
