//! A dataframe as a stream.
//!
//! Its own log has no old rows, and is trimmed behind whoever follows it. So one fragment keeps a book
//! with the same rows. When it has no log to go on from, it goes through the dataframe in order of
//! key and writes the differences, and meanwhile follows the log for the keys that it has passed.

use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::{
    Table,
    stream::{self, Key, Position as Offset, Reader, frame_log},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Liaison, Site};
use crate::{
    Result,
    book::{Book, Bookmark, Cursor, Marks, Position, RECORD_BYTES, past, sortable, space},
    folder,
    history::History,
    row::{self, Columns},
};

/// For watchers. Queries keep what they have yet to read.
const HISTORY: Duration = Duration::from_secs(24 * 3600);
/// With more to read, that a base has too, the rows are compared instead.
const MAX_LOG_BYTES: u64 = 8 << 20;
const AT_ONCE: usize = 8192;

#[derive(Default, Serialize, Deserialize)]
enum Progress {
    #[default]
    Unbegun,
    /// The rows before this key are right as of the bookmark.
    Comparing(Key),
    Following,
    /// Of an immutable dataframe: the next row group, and its next row.
    Loading(usize, usize),
}

struct Mirror {
    book: Book,
    progress: Progress,
    /// While it compares: the net changes of a stretch of the log, from the base on.
    logged: (std::ops::Range<Offset>, BTreeMap<Key, Option<Bytes>>),
}

fn row_key(key: &[u8]) -> Vec<u8> {
    [&[space::ROW], key].concat()
}

impl Mirror {
    async fn set(&mut self, key: &[u8], cells: Option<&[u8]>) -> Result<()> {
        let (key, new) = (row_key(key), cells.map(|it| (it, 0)));
        let old = self.book.get(&key).await?;
        if old.as_deref().map(row::content) != new {
            self.book.revise(Marks::NONE, &key, old.as_deref(), new);
            self.book.header.pushed = self.book.store().rpc().env.now();
        }
        Ok(())
    }

    /// The dataframe's rows from `first` on, as far as one row group goes, and the key that the next begin with.
    async fn rows_from(
        &mut self,
        table: &Table,
        first: &Key,
    ) -> Result<(BTreeMap<Key, Option<Bytes>>, Option<Key>)> {
        let (base, files) = (table.base()?, self.book.store().files().clone());
        let (reader, (stretch, logged)) = (Reader::Client(files.clone().into()), &mut self.logged);
        if stretch.start != base.position {
            (*stretch, *logged) = (base.position..base.position, BTreeMap::new());
        }
        logged.extend(frame_log::net(
            frame_log::read(&files, &table.file, stretch.end..table.end()).await?,
        ));
        stretch.end = table.end();

        let (mut rows, mut next) = (BTreeMap::new(), None);
        let number = base.segments.partition_point(|it| it.first_key <= *first).saturating_sub(1);
        if let Some(segment) = base.segments.get(number) {
            let (keys, shape) = (segment.first_keys(&reader).await?, table.shape()?);
            let group = keys.partition_point(|it| it <= first).saturating_sub(1);
            next = keys
                .get(group + 1)
                .or(base.segments.get(number + 1).map(|it| &it.first_key))
                .cloned();
            let stored = shape.encode(&segment.group(group, &shape, &reader).await?)?.into_iter();
            rows.extend(stored.filter(|(key, _)| key >= first).map(|(key, row)| (key, Some(row))));
        }
        let changes = logged.range::<Key, _>((
            Bound::Included(first),
            next.as_ref().map_or(Bound::Unbounded, Bound::Excluded),
        ));
        rows.extend(changes.take(2 * AT_ONCE).map(|(key, row)| (key.clone(), row.clone())));
        let cut = rows.keys().nth(AT_ONCE).cloned();
        cut.iter().for_each(|key| drop(rows.split_off(key)));
        Ok((rows, cut.or(next)))
    }

    async fn compare(&mut self, table: &Table, first: &Key) -> Result<Progress> {
        let (mut rows, mut next) = self.rows_from(table, first).await?;
        let to = next.as_ref().map_or(past(&[space::ROW]), |it| row_key(it).into());
        let (own, cut) = self.book.leaf(&row_key(first), &to, 2 * AT_ONCE).await?;
        if let Some(cut) = cut {
            drop(rows.split_off(next.insert(cut.slice(1..))));
        }
        own.iter().for_each(|(key, _)| _ = rows.entry(key.slice(1..)).or_default());
        for (key, cells) in rows {
            self.set(&key, cells.as_deref()).await?;
        }
        Ok(next.map_or(Progress::Following, Progress::Comparing))
    }

    /// Of a mutable dataframe.
    async fn follow(&mut self, table: &Table) -> Result<()> {
        let (read, end) =
            (Offset(self.book.header.inputs.first().map_or(0, |it| it.cursor.offset)), table.end());
        let is_far_behind = end.0 - read.0 > MAX_LOG_BYTES && read < table.base()?.position;
        if matches!(self.progress, Progress::Unbegun)
            || read.0 < table.file.summary.start
            || is_far_behind
        {
            self.progress = Progress::Comparing(Key::new());
        } else {
            for (_, commit) in
                frame_log::read(self.book.store().files(), &table.file, read..end).await?
            {
                for (key, cells) in commit.changes {
                    if !matches!(&self.progress, Progress::Comparing(first) if key >= *first) {
                        self.set(&key, cells.as_deref()).await?;
                    }
                }
            }
        }
        self.book.header.inputs = vec![Bookmark {
            cursor: Cursor { position: Position(end.0), offset: end.0 },
            ..Bookmark::default()
        }];
        match &self.progress {
            Progress::Comparing(first) => {
                self.progress = self.compare(table, &first.clone()).await?
            }
            _ => self.logged = Default::default(),
        }
        Ok(())
    }

    /// Of an immutable one, whose rows are known by their places.
    async fn load(
        &mut self,
        site: &Site,
        table: &Table,
        group: usize,
        mut next: usize,
    ) -> Result<()> {
        let Some(rows) = stream::row_group(&site.client.catalog, table, group).await? else {
            self.progress = Progress::Following;
            return Ok(());
        };
        let columns = rows
            .columns()
            .iter()
            .zip(table.schema.fields())
            .map(|(it, field)| row::converted(it, field.data_type()));
        let columns = Columns::of(&columns.collect::<Result<Vec<_>>>()?)?;
        while next < rows.num_rows() {
            self.set(
                &[group, next].map(|it| sortable(it as i64)).concat(),
                Some(&columns.cells(next)),
            )
            .await?;
            next += 1;
            if self.book.pending_bytes() > RECORD_BYTES {
                self.progress = Progress::Loading(group, next);
                self.commit().await?;
            }
        }
        self.progress = Progress::Loading(group + 1, 0);
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let header = &mut self.book.header;
        header.is_busy = !matches!(self.progress, Progress::Following);
        (header.own, header.has_caught_up) = (codec::encode(&self.progress), !header.is_busy);
        self.book.commit().await
    }
}

pub async fn run(site: Site, mut table: Arc<Table>, liaison: Arc<Mutex<Liaison>>) -> Result<()> {
    let (catalog, book) =
        (&site.client.catalog, Book::open(&site.library, folder::log(&table)?).await?);
    let progress = if book.header.own.is_empty() {
        Progress::default()
    } else {
        codec::decode(&book.header.own)?
    };
    let (mut mirror, mut history) =
        (Mirror { book, progress, logged: Default::default() }, History::default());
    let mut ear = site.client.bell.listen(&table.file.path);
    // Read after the book, so that it is not older than the bookmark.
    while let Some(now) = catalog.find(&table.name).await?.filter(|it| it.id == table.id) {
        table = now;
        match (table.mutable(), &mirror.progress) {
            (Some(_), _) => mirror.follow(&table).await?,
            (None, Progress::Unbegun) => mirror.load(&site, &table, 0, 0).await?,
            (None, &Progress::Loading(group, next)) => {
                mirror.load(&site, &table, group, next).await?
            }
            (None, _) => {}
        }
        mirror.commit().await?;
        liaison.lock().is_working = true;
        history.tend(&mut mirror.book, catalog, &table, HISTORY).await?;
        if !mirror.book.header.is_busy {
            ear.wait_past(table.file.summary.version).await;
        }
    }
    Ok(())
}
