//! Joins. Each side's rows are entries, by key and then by time, so a row's matches are one range of
//! the other side. A row may have any number, and they are gone through a page at a time.

use std::{collections::VecDeque, sync::Arc};

use arrow::{
    array::{AsArray, RecordBatch},
    datatypes::{DataType, Int64Type},
};
use async_trait::async_trait;
use bytes::Bytes;
use dunlin_query::stream::{Evaluator, batch_of, cells, decode_schema};
use serde::{Deserialize, Serialize};

use super::{Deltas, Operator, PAGE, Share, Steps, Tag, side::Side};
use crate::{
    Result,
    book::{Book, Entry, RECORD_BYTES, garbled, number_in, past, sortable},
    plan::{Join, Step},
    row::{self, Columns},
};

/// Of the left side's entries and the right's. A value is how many matches the row has, and its cells.
const SIDES: [u8; 2] = [b'a', b'b'];
const COUNT_BYTES: usize = size_of::<i64>();

/// A row that has come or gone.
#[derive(Serialize, Deserialize)]
struct Probe {
    side: usize,
    is_added: bool,
    key: Bytes,
    /// Its entry's key goes on with these two.
    time: Option<i64>,
    id: Bytes,
    cells: Bytes,
    can_match: bool,
    /// So far: its matches, and where the search goes on.
    matches: i64,
    next: Option<Bytes>,
}

pub struct Joining {
    join: Join,
    share: Share,
    types: [Vec<DataType>; 2],
    filter: Option<Steps>,
    agenda: VecDeque<Probe>,
    sides: [Side; 2],
    decision: Option<String>,
}

impl Probe {
    fn entry_key(&self) -> Vec<u8> {
        let time = self.time.map(sortable);
        [&[SIDES[self.side]][..], &self.key, time.as_ref().map_or(&[], |it| it), &self.id].concat()
    }

    /// Of the other side's entries.
    fn range(&self, band: Option<(i64, i64)>) -> (Bytes, Bytes) {
        let key = [&[SIDES[1 - self.side]][..], &self.key].concat();
        let at = |time: i64| [&key[..], &sortable(time)].concat();
        let (from, to) = match self.time.zip(band) {
            None => (key.clone(), key),
            Some((time, (least, most))) if self.side == 0 => {
                (at(time.saturating_add(least)), at(time.saturating_add(most)))
            }
            Some((time, (least, most))) => {
                (at(time.saturating_sub(most)), at(time.saturating_sub(least)))
            }
        };
        (self.next.clone().unwrap_or(from.into()), past(&to))
    }
}

impl Joining {
    pub fn resume(
        join: Join,
        share: Share,
        evaluator: &Arc<Evaluator>,
        book: &Book,
    ) -> Result<Self> {
        let types = [
            row::types_of(&*decode_schema(&join.rows[0])?),
            row::types_of(&*decode_schema(&join.rows[1])?),
        ];
        let filter = join
            .filter
            .clone()
            .map(|it| Steps::new(&[Step::Filter(it)], &row::schema_of(types.concat()), evaluator));
        let (bytes, agenda) = book.header.agenda::<[u64; 2], Probe>()?;
        let sides = [0, 1].map(|it| Side::new(SIDES[it], bytes[it]));
        Ok(Self { join, share, types, filter: filter.transpose()?, agenda, sides, decision: None })
    }

    /// Which of some candidates pass the filter. Each is with its probe's place in the agenda.
    fn passing(&mut self, book: &mut Book, found: &[(usize, Entry)]) -> Result<Vec<bool>> {
        let Some(filter) = &mut self.filter else { return Ok(vec![true; found.len()]) };
        let side = |side: usize| {
            let cells = found.iter().map(|(place, (_, value))| match &self.agenda[*place] {
                probe if probe.side == side => &probe.cells[..],
                _ => &value[COUNT_BYTES..],
            });
            row::decode(&self.types[side], &[], cells)
        };
        let tag = |(number, (place, _)): (usize, &(usize, Entry))| Tag {
            id: Bytes::copy_from_slice(&sortable(number as i64)),
            is_added: self.agenda[*place].is_added,
        };
        let rows: RecordBatch = batch_of([side(0)?, side(1)?].concat(), found.len())?;
        let (deltas, mut passes) = (
            Deltas { rows, tags: found.iter().enumerate().map(tag).collect() },
            vec![false; found.len()],
        );
        for Tag { id, .. } in
            filter.apply(&deltas, &mut book.header.faults)?.into_iter().flat_map(|it| it.tags)
        {
            passes[number_in(&id)? as usize] = true;
        }
        Ok(passes)
    }

    /// The row of an entry without a partner, if such a row of its side is yielded.
    fn yield_alone(
        &self,
        book: &mut Book,
        (key, cells): (&[u8], &[u8]),
        side: usize,
        has_match: bool,
        is_added: bool,
    ) {
        if self.join.yields_alone[side] == Some(has_match) {
            let nulls = vec![
                cells::NULL;
                if self.join.yields_pairs { self.types[1 - side].len() } else { 0 }
            ];
            let row = if side == 0 { [cells, &nulls] } else { [&nulls, cells] }.concat();
            book.pass_on(&[key], (!is_added).then_some(&row), is_added.then_some(&row));
        }
    }

    async fn pair(&mut self, book: &mut Book, probe: &Probe, (key, value): &Entry) -> Result<()> {
        let (other, own_key, cells) = (1 - probe.side, probe.entry_key(), &value[COUNT_BYTES..]);
        if self.join.yields_pairs {
            let mut sides = [(&own_key[..], &probe.cells[..]), (key, cells)];
            sides.rotate_left(probe.side);
            let (row, length) =
                ([sides[0].1, sides[1].1].concat(), (sides[0].0.len() as u32).to_be_bytes());
            let id = [b"=", sides[0].0, sides[1].0, &length];
            book.pass_on(&id, (!probe.is_added).then_some(&row), probe.is_added.then_some(&row));
        }
        if self.join.yields_alone[other].is_some() {
            // An earlier probe of this page may have changed it.
            let before = number_in(&book.get(key).await?.ok_or_else(garbled)?)?;
            let after = before + if probe.is_added { 1 } else { -1 };
            self.sides[other].update(book, key, &[&sortable(after)[..], cells].concat());
            if (before > 0) != (after > 0) {
                self.yield_alone(book, (key, cells), other, before > 0, false);
                self.yield_alone(book, (key, cells), other, after > 0, true);
            }
        }
        Ok(())
    }

    /// A page of candidates for the first probes, which are all of one side, so that none of them
    /// changes what another finds. Also returns how many have been searched to their end.
    async fn search(&mut self, book: &Book) -> Result<(Vec<(usize, Entry)>, usize)> {
        let (mut found, mut bytes, mut ended) = (Vec::new(), 0, 0);
        for probe in &mut self.agenda {
            if found.len() >= PAGE || ended >= PAGE || bytes >= RECORD_BYTES {
                break;
            }
            let ((from, to), room) = (
                probe.range(self.join.band),
                (PAGE - found.len()).min(1 + RECORD_BYTES / (1 + probe.cells.len())),
            );
            let page;
            (page, probe.next) = if probe.can_match {
                self.sides[1 - probe.side].leaf(book, (&from, &to), room).await?
            } else {
                Default::default()
            };
            bytes += page.iter().map(|(_, value)| value.len() + probe.cells.len()).sum::<usize>();
            found.extend(page.into_iter().map(|it| (ended, it)));
            if probe.next.is_some() {
                break;
            }
            ended += 1;
        }
        Ok((found, ended))
    }
}

#[async_trait]
impl Operator for Joining {
    async fn take(
        &mut self,
        _: &mut Book,
        Deltas { rows, tags }: Deltas,
        is_right: bool,
    ) -> Result<()> {
        let (keys, rest) = rows.columns().split_at(self.join.keys);
        let (time, columns) = rest.split_at(self.join.band.iter().len());
        let times = time.first().map(|it| it.as_primitive::<Int64Type>());
        let (keys, time, columns) =
            (Columns::of_keys(keys)?, Columns::of(time)?, Columns::of(columns)?);
        for (row, Tag { id, is_added }) in tags.into_iter().enumerate() {
            let key = keys.cells(row);
            if self.share.has(&key) {
                let can_match =
                    (self.join.matches_nulls || !keys.has_null(row)) && !time.has_null(row);
                let (time, cells) =
                    (times.map(|it| if can_match { it.value(row) } else { 0 }), columns.cells(row));
                self.agenda.push_back(Probe {
                    side: is_right.into(),
                    is_added,
                    key,
                    time,
                    id,
                    cells,
                    can_match,
                    matches: 0,
                    next: None,
                });
            }
        }
        Ok(())
    }

    fn is_busy(&self) -> bool {
        !self.agenda.is_empty()
    }

    async fn work(&mut self, book: &mut Book) -> Result<()> {
        let (found, ended) = self.search(book).await?;
        let passes = self.passing(book, &found)?;
        let matches = found.into_iter().zip(passes).filter_map(|(it, passes)| passes.then_some(it));
        let mut matches = Vec::from_iter(matches).into_iter().peekable();
        for place in 0..=ended {
            let Some(mut probe) = self.agenda.pop_front() else { break };
            while let Some((_, entry)) = matches.next_if(|(own, _)| *own == place) {
                probe.matches += 1;
                self.pair(book, &probe, &entry).await?;
            }
            if place == ended {
                self.agenda.push_front(probe);
                break;
            }
            let key = probe.entry_key();
            self.yield_alone(
                book,
                (&key, &probe.cells),
                probe.side,
                probe.matches > 0,
                probe.is_added,
            );
            let value = [&sortable(probe.matches)[..], &probe.cells].concat();
            match (probe.can_match, probe.is_added) {
                (true, true) => self.sides[probe.side].insert(book, &key, &value),
                (true, false) => self.sides[probe.side].remove(book, &key, &value),
                (false, _) => {}
            }
        }
        // Last, since no more rows may come.
        for (side, name) in self.sides.iter_mut().zip(["left", "right"]) {
            if let Some(way) = side.review(book).await? {
                self.decision = Some(format!("searches the join's {name} side {way}"));
            }
        }
        Ok(())
    }

    fn decision(&mut self) -> Option<String> {
        self.decision.take()
    }

    async fn close(&mut self, book: &mut Book) -> Result<()> {
        let bytes: [u64; 2] = self.sides.each_ref().map(|it| it.bytes);
        book.header.set_agenda(&bytes, &self.agenda)
    }
}
