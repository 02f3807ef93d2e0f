//! `GROUP BY`. A group is one entry. `MIN`, `MAX` and `DISTINCT` also have an entry for each value,
//! so that when one is taken back the next is a seek away.

use std::collections::HashMap;

use arrow::array::{ArrayData, AsArray};
use async_trait::async_trait;
use bytes::Bytes;
use dunlin_gossip::codec;
use dunlin_query::stream::cells;
use serde::{Deserialize, Serialize};

use super::{Deltas, Operator, Share, Tag, accumulator::Accumulator};
use crate::{
    Result,
    book::{Book, number_in, past, sortable},
    plan::{Call, Function, Order},
    row::Columns,
};

const GROUP: u8 = b'g';
/// By group and call: distinct values with their counts, or rows in order with their values.
const VALUES: u8 = b'v';
/// About what a group adds to a record, for each call and once more, beside three times its key.
const GROUP_BYTES: usize = 64;

#[derive(Default, Serialize, Deserialize)]
struct Group {
    rows: i64,
    accumulators: Vec<Accumulator>,
}

/// A group that the next record revises.
struct Touched {
    /// Of its entry.
    key: Vec<u8>,
    group: Group,
    old: Option<Vec<u8>>,
}

pub struct Aggregate {
    keys: usize,
    calls: Vec<Call>,
    share: Share,
    touched: Vec<Touched>,
    places: HashMap<Vec<u8>, usize>,
    held_bytes: usize,
}

/// Bytes that sort as the rows do. A cell does, but for a negative float.
fn write_order(order: Order, column: &ArrayData, row: usize, to: &mut Vec<u8>) {
    let start = to.len();
    cells::write(column, row, to);
    let Some((presence, body)) = to[start..].split_first_mut() else { return };
    *presence = u8::from((*presence == cells::NULL) != order.has_nulls_first);
    if column.data_type().is_floating() && body.first().is_some_and(|it| *it < 0x80) {
        body.iter_mut().for_each(|it| *it = !*it);
        body[0] &= 0x7f;
    }
    body.iter_mut().filter(|_| order.descends).for_each(|it| *it = !*it);
}

impl Aggregate {
    pub fn new(keys: usize, calls: Vec<Call>, share: Share) -> Self {
        Self { keys, calls, share, touched: Vec::new(), places: HashMap::new(), held_bytes: 0 }
    }

    /// With no keys there is a row even for no input.
    fn row(&self, key: &[u8], group: &Group) -> Option<Vec<u8>> {
        let mut row = (group.rows > 0 || self.keys == 0).then(|| key[1..].to_vec())?;
        self.calls
            .iter()
            .zip(&group.accumulators)
            .for_each(|(call, it)| it.write(&call.function, &mut row));
        Some(row)
    }

    async fn touch(&mut self, book: &Book, key: &[u8]) -> Result<usize> {
        let stored: Option<Group> =
            book.get(key).await?.map(|it| codec::decode(&it)).transpose()?;
        let old = stored.as_ref().and_then(|group| self.row(key, group));
        let group = stored.unwrap_or_else(|| Group {
            rows: 0,
            accumulators: vec![Accumulator::default(); self.calls.len()],
        });
        self.held_bytes += 3 * key.len() + GROUP_BYTES * (1 + self.calls.len());
        self.places.insert(key.into(), self.touched.len());
        self.touched.push(Touched { key: key.into(), group, old });
        Ok(self.touched.len() - 1)
    }
}

/// Returns whether the value has come or gone.
async fn count_distinct(book: &mut Book, key: &[u8], sign: i64) -> Result<bool> {
    let before = book.get(key).await?.map_or(Ok(0), |it| number_in(&it))?;
    match before + sign {
        ..=0 => book.delete(key),
        count => book.put(key, &sortable(count)),
    }
    Ok((before > 0) != (before + sign > 0))
}

/// `key` is that of a row's entry, and its first `prefix` bytes are those of all in its group.
async fn rank(
    book: &mut Book,
    first: &mut Option<(Bytes, Bytes)>,
    key: &[u8],
    prefix: usize,
    value: Option<&[u8]>,
) -> Result<()> {
    let own = |key: &[u8], value: &[u8]| {
        (Bytes::copy_from_slice(&key[prefix..]), Bytes::copy_from_slice(value))
    };
    book.put(key, value.unwrap_or_default());
    match (value, &*first) {
        (Some(_), Some((least, _))) if least[..] < key[prefix..] => {}
        (Some(value), _) => *first = Some(own(key, value)),
        (None, Some((least, _))) if least[..] == key[prefix..] => {
            *first = book
                .page(key, &past(&key[..prefix]), 1)
                .await?
                .first()
                .map(|(key, value)| own(key, value))
        }
        (None, _) => {}
    }
    Ok(())
}

#[async_trait]
impl Operator for Aggregate {
    async fn take(
        &mut self,
        book: &mut Book,
        Deltas { rows, tags }: Deltas,
        _: bool,
    ) -> Result<()> {
        let (keys, columns) =
            (Columns::of_keys(&rows.columns()[..self.keys])?, Columns::of(rows.columns())?.0);
        let distinct = self
            .calls
            .iter()
            .any(|it| it.is_distinct)
            .then(|| Columns::of_keys(rows.columns()))
            .transpose()?;
        let nulls: Vec<_> = rows.columns().iter().map(|it| it.logical_nulls()).collect();
        let is_null = |column: usize, row| nulls[column].as_ref().is_some_and(|it| it.is_null(row));
        let (mut key, mut entry, mut cell) = (vec![GROUP], Vec::new(), Vec::new());
        for (row, Tag { id, is_added }) in tags.iter().enumerate() {
            key.truncate(1);
            keys.write(row, &mut key);
            if !self.share.has(&key[1..]) {
                continue;
            }
            let place = match self.places.get(&key) {
                Some(place) => *place,
                None => self.touch(book, &key).await?,
            };
            let (group, sign) = (&mut self.touched[place].group, if *is_added { 1 } else { -1 });
            group.rows += sign;
            for (number, (call, accumulator)) in
                (0_u16..).zip(self.calls.iter().zip(&mut group.accumulators))
            {
                let is_shut =
                    |gate: usize| is_null(gate, row) || !rows.column(gate).as_boolean().value(row);
                let counts_nulls =
                    matches!(call.function, Function::First { skips_nulls: false, .. });
                if call.gate.is_some_and(is_shut) || is_null(call.value, row) && !counts_nulls {
                    continue;
                } else if !call.is_distinct && !matches!(call.function, Function::First { .. }) {
                    accumulator.add(&call.function, &columns[call.value], row, sign);
                    continue;
                }
                entry.clear();
                [&[VALUES], &key[1..], &number.to_be_bytes()]
                    .iter()
                    .for_each(|it| entry.extend_from_slice(it));
                let prefix = entry.len();
                if let Function::First { order, .. } = &call.function {
                    order
                        .iter()
                        .for_each(|it| write_order(*it, &columns[it.column], row, &mut entry));
                    entry.extend_from_slice(id);
                    cell.clear();
                    cells::write(&columns[call.value], row, &mut cell);
                    rank(book, &mut accumulator.first, &entry, prefix, is_added.then_some(&cell))
                        .await?;
                } else if let Some(Columns(columns)) = &distinct {
                    cells::write(&columns[call.value], row, &mut entry);
                    if count_distinct(book, &entry, sign).await? {
                        accumulator.add(&call.function, &columns[call.value], row, sign);
                    }
                }
            }
        }
        Ok(())
    }

    fn needs_ids(&self) -> bool {
        self.calls.iter().any(|it| matches!(it.function, Function::First { .. }))
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    async fn close(&mut self, book: &mut Book) -> Result<()> {
        if self.keys == 0 && book.header.position.0 == 0 && self.touched.is_empty() {
            self.touch(book, &[GROUP]).await?;
        }
        for Touched { key, group, old } in std::mem::take(&mut self.touched) {
            let new = self.row(&key, &group);
            book.put(&key, &new.as_ref().map(|_| codec::encode(&group)).unwrap_or_default());
            if old != new {
                book.pass_on(&[&key[1..]], old.as_deref(), new.as_deref());
            }
        }
        self.places.clear();
        self.held_bytes = 0;
        Ok(())
    }
}
