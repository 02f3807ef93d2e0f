//! Turning the rows of an `INSERT`, an `UPDATE` or a `DELETE` into a transaction's changes.

use std::{collections::BTreeSet, sync::Arc};

use arrow::{
    array::{ArrayRef, RecordBatch},
    compute::concat_batches,
};
use bytes::Bytes;
use dunlin_dag::{Job, Report};
use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};

use super::run::Run;
use crate::{
    Error,
    bind::{Action, Change, Delivery, Duplicate, Input, Purpose},
    catalog::{
        Table,
        lineage::{Lineage, Object},
        triples,
    },
    frame::{Freshness, Key, Shape, Transaction, conform},
    plan::{here::batch_of, session::Session},
};

/// Of the rows that one statement gives new keys, or adds to the catalog.
const MAX_HELD_BYTES: usize = 128 << 20;

type Batches = BoxStream<'static, Result<RecordBatch, Error>>;

/// The keys that a statement has come to, so that it has none twice. Of sorted ones the last is enough.
enum Met {
    InOrder(Option<Key>),
    All(BTreeSet<Key>),
}

impl Met {
    /// Returns whether it is new.
    fn insert(&mut self, key: Key) -> bool {
        match self {
            Self::InOrder(last) => last.replace(key) != *last,
            Self::All(all) => all.insert(key),
        }
    }
}

/// One statement's part of a transaction.
struct Applying<'a> {
    transaction: &'a mut Transaction,
    session: &'a Session,
    shape: Shape,
    met: Met,
    /// Rows with new keys. They go in last, since one may take a key that another gives up.
    moved: Vec<(Key, Bytes)>,
    moved_bytes: usize,
    count: u64,
}

impl Applying<'_> {
    fn refusal(&self, key: &Key, cause: &str) -> Error {
        format!(
            "duplicate key in `{}`: {cause} {}",
            self.transaction.table.name,
            self.shape.describe(key)
        )
        .into()
    }

    fn set(&mut self, key: Key, row: Option<Bytes>) -> Result<(), Error> {
        self.count += 1;
        self.transaction.set(key, row)
    }

    async fn apply(&mut self, action: &Action, rows: RecordBatch) -> Result<(), Error> {
        let (width, count) = (self.shape.schema.fields().len(), rows.num_rows());
        let at = |positions: &[usize], columns: &[ArrayRef]| {
            Vec::from_iter(positions.iter().copied().zip(columns.iter().cloned()))
        };
        match action {
            Action::Insert(columns, duplicate) => {
                let rows = self.shape.complete(&at(columns, rows.columns()), count)?;
                self.insert(self.shape.encode(&rows)?, duplicate).await
            }
            Action::Update(columns) => {
                let (old, new) = rows.columns().split_at(width);
                let keys = self.keys(self.shape.key.iter().map(|it| &old[*it]))?;
                let values = [at(columns, new), old.iter().cloned().enumerate().collect()].concat();
                for (old_key, (key, row)) in
                    keys.into_iter().zip(self.shape.encode(&self.shape.complete(&values, count)?)?)
                {
                    if !self.met.insert(old_key.clone()) {
                        return Err(format!(
                            "the statement has several new rows for {}",
                            self.shape.describe(&old_key)
                        )
                        .into());
                    } else if old_key == key {
                        self.set(key, Some(row))?;
                    } else {
                        self.set(old_key, None)?;
                        self.moved_bytes += key.len() + row.len();
                        self.moved.push((key, row));
                    }
                }
                match self.moved_bytes {
                    ..=MAX_HELD_BYTES => Ok(()),
                    _ => Err(Error::Failed(
                        "a statement gives new keys to at most 128 MiB of rows".into(),
                    )),
                }
            }
            Action::Delete { has_only_keys } => {
                let keys = if *has_only_keys { rows } else { rows.project(&self.shape.key)? };
                for key in self.keys(keys.columns())? {
                    if self.met.insert(key.clone()) {
                        self.set(key, None)?;
                    }
                }
                Ok(())
            }
        }
    }

    fn keys<'a>(&self, columns: impl IntoIterator<Item = &'a ArrayRef>) -> Result<Vec<Key>, Error> {
        let columns =
            columns.into_iter().zip(self.shape.key_fields()).map(|(it, field)| conform(it, field));
        Ok(self.shape.keys_of(&columns.collect::<Result<Vec<_>, _>>()?))
    }

    async fn insert(&mut self, all: Vec<(Key, Bytes)>, duplicate: &Duplicate) -> Result<(), Error> {
        let mut rows = Vec::new();
        for (key, row) in all {
            match (self.met.insert(key.clone()), duplicate) {
                (true, _) => rows.push((key, row)),
                (false, Duplicate::Skip) => {}
                (false, _) => return Err(self.refusal(&key, "the statement has several rows with")),
            }
        }
        let found =
            match matches!(duplicate, Duplicate::Replace) || self.transaction.table.is_loading() {
                true => vec![None; rows.len()],
                false => {
                    self.transaction
                        .get(&Vec::from_iter(rows.iter().map(|(key, _)| key.clone())))
                        .await?
                }
            };
        let (mut old, mut excluded) = (Vec::new(), Vec::new());
        for ((key, row), found) in rows.into_iter().zip(found) {
            match (found, duplicate) {
                (None, _) => self.set(key, Some(row))?,
                (Some(_), Duplicate::Refuse) => return Err(self.refusal(&key, "it has a row with")),
                (Some(found), _) => {
                    old.push(found);
                    excluded.push(row);
                }
            }
        }
        if let (Duplicate::Update { values, filter, schema }, false) = (duplicate, old.is_empty()) {
            let both =
                [self.shape.decode(&old)?.columns(), self.shape.decode(&excluded)?.columns()]
                    .concat();
            let both = filter.iter().try_fold(batch_of(both, old.len())?, |both, it| {
                self.session.sift(it, schema, &both)
            })?;
            let new = values
                .iter()
                .map(|(column, value)| Ok((*column, self.session.evaluate(value, schema, &both)?)));
            let given = new
                .chain(both.columns().iter().cloned().enumerate().map(Ok))
                .collect::<Result<Vec<_>, Error>>()?;
            for (key, row) in self.shape.encode(&self.shape.complete(&given, both.num_rows())?)? {
                self.set(key, Some(row))?;
            }
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<u64, Error> {
        let (count, moved) = (self.count, std::mem::take(&mut self.moved));
        self.met = Met::All(BTreeSet::new());
        self.insert(moved, &Duplicate::Refuse).await.map(|()| count)
    }
}

impl Run<'_> {
    /// With the job that has computed them, if any. It keeps them until it is dropped.
    pub(super) async fn rows(
        &mut self,
        input: Input,
    ) -> Result<(Batches, Option<Arc<(Job, Report)>>), Error> {
        let rowset = match input {
            Input::Job(rowset, _) => rowset,
            Input::Here(local, schema) => {
                let (_, batches) = local.run(&self.scope.session, &schema).await?;
                return Ok((stream::iter(batches).map(Ok).boxed(), None));
            }
        };
        self.origin.tables.confirm(false).await?;
        let bound = self.scope.just(vec![Delivery { rowset, purpose: Purpose::Rows(Vec::new()) }]);
        let (mut tables, job) =
            self.compute(bound).await?.ok_or(Error::Failed("its query has no job".into()))?;
        self.settled.warn(std::mem::take(&mut tables.warnings));
        let batches =
            Vec::from_iter(tables.rowsets.iter().map(|it| it.batches(&self.origin.store, None)));
        Ok((stream::iter(batches).flatten().boxed(), Some(job)))
    }

    pub(super) async fn change(
        &mut self,
        table: &Arc<Table>,
        Change { rows, action, sources }: Change,
    ) -> Result<(), Error> {
        let origin = self.origin.clone();
        origin.tables.will_write(table)?;
        if self.is_alone && matches!(rows, Input::Here(..)) {
            origin.tables.read_with(Freshness::Hopeful);
        }
        let is_sorted = matches!(rows, Input::Job(_, true));
        let (mut batches, job) = self.rows(rows).await?;
        let (transaction, moved) = (&mut *origin.tables.transaction(table).await?, Vec::new());
        let met = if is_sorted { Met::InOrder(None) } else { Met::All(BTreeSet::new()) };
        if !transaction.table.is_like(table) {
            return Err(table.conflict());
        }
        let (shape, session) = (transaction.shape.clone(), &self.scope.session);
        let mut applying =
            Applying { transaction, session, shape, met, moved, moved_bytes: 0, count: 0 };
        while let Some(rows) = batches.try_next().await? {
            applying.apply(&action, rows).await?;
            if is_sorted && self.is_alone {
                applying.transaction.spill().await?;
            }
        }
        let count = applying.finish().await?;
        let lineage = Lineage::new(Object::table(table), &sources, job.map(|it| it.0.id()));
        self.note_changes(count, lineage);
        Ok(())
    }

    pub(super) async fn change_triples(
        &mut self,
        Change { rows, action, .. }: Change,
        adds: bool,
    ) -> Result<(), Error> {
        if !self.is_alone {
            return Err(Error::Failed("triples are changed outside transactions".into()));
        }
        let ((mut batches, _job), mut all, mut bytes) = (self.rows(rows).await?, Vec::new(), 0);
        while let Some(rows) = batches.try_next().await? {
            bytes += rows.get_array_memory_size();
            if bytes > MAX_HELD_BYTES {
                return Err(Error::Failed("those are too many triples".into()));
            }
            all.push(rows);
        }
        self.origin.tables.confirm(false).await?;
        let count = all.iter().map(RecordBatch::num_rows).sum::<usize>();
        if let (Action::Insert(positions, _), Some(first)) = (action, all.first()) {
            let mut columns = Vec::from_iter(
                positions
                    .into_iter()
                    .zip(concat_batches(first.schema_ref(), &all)?.columns().to_vec()),
            );
            columns.sort_by_key(|(position, _)| *position);
            let columns = Vec::from_iter(columns.into_iter().map(|(_, it)| it));
            triples::change(&self.origin.tables.catalog, &self.origin.grant, &columns, adds)
                .await?;
        }
        *self.settled.changed_rows.get_or_insert(0) += count as u64;
        Ok(())
    }
}
