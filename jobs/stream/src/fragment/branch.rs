//! From the events of an input to the rows that an operator is given.

use std::{sync::Arc, time::Duration};

use bytes::{BufMut, Bytes, BytesMut};
use dunlin_gossip::seam::Timestamp;
use dunlin_query::stream::{Evaluator, Query, decode_schema};

use super::{Site, score::Scorer};
use crate::{
    Result,
    book::{Event, Marks, Position},
    operator::{Deltas, SLICE_ROWS, Steps, Tag},
    plan::{self, Origin, is_endless},
    policy::triage::Triage,
    row::{self, Decoder, Layouts},
};

/// About so long, a fragment keeps a core that another may need more.
const SLICE_TIME: Duration = Duration::from_millis(5);
const FIRST_SLICE_ROWS: usize = 16;

pub struct Branch {
    decoder: Decoder,
    pub steps: Steps,
    pub is_right: bool,
    /// Put before each id if there are several branches, whose ids may be the same.
    mark: Option<u8>,
    /// It leaves out the rows that were pushed up to here.
    start: Position,
    /// Whether it takes no expiries. The id of an event that has expired may then be used again.
    keeps_expired: bool,
    /// Whether it reads a stream or a query. Only there are events shed.
    pub is_head: bool,
    scorer: Option<Scorer>,
    triage: Triage,
    /// That take about [`SLICE_TIME`].
    slice_rows: usize,
}

impl Branch {
    pub async fn new(
        site: &Site,
        query: &Query,
        branch: &plan::Branch,
        mark: Option<u8>,
        evaluator: &Arc<Evaluator>,
    ) -> Result<Self> {
        let columns = decode_schema(&branch.columns)?;
        let mut this = Self {
            decoder: Decoder::exactly(columns.clone()),
            steps: Steps::new(&branch.steps, &columns, evaluator)?,
            is_right: branch.is_right,
            mark,
            start: Position::default(),
            keeps_expired: false,
            is_head: false,
            scorer: None,
            triage: Triage::default(),
            slice_rows: FIRST_SLICE_ROWS,
        };
        if let Origin::Table { name, id, is_stream, start } = &branch.origin {
            let table = site.client.catalog.find(name).await?.filter(|it| it.id == *id);
            let table = table.ok_or_else(|| {
                format!("`{name}` has been dropped; ALTER QUERY gives it another input")
            })?;
            this.decoder = Layouts::of(&table).decoder(columns)?;
            this.start = start.unwrap_or_default().position;
            this.keeps_expired = *is_stream && query.keeps_expired;
            this.is_head = is_endless(table.kind());
            this.scorer = Scorer::of(branch, &table, evaluator)?;
        }
        Ok(this)
    }

    /// How many events to take at once, of which it keeps that share.
    pub fn appetite(&self, kept: f64) -> usize {
        ((self.slice_rows as f64 / kept) as usize).min(self.steps.slice_rows())
    }

    pub fn note_cost(&mut self, events: usize, spent: Duration) {
        if spent > SLICE_TIME || 2 * events > self.slice_rows {
            let fitting = events as f64 * SLICE_TIME.div_duration_f64(spent);
            let least = (self.slice_rows / 8).max(1);
            self.slice_rows = (fitting as usize).clamp(least, SLICE_ROWS.min(4 * self.slice_rows));
        }
    }

    /// It has not seen the rows that were written up to where it `began`, and so does not take them back.
    pub fn sees<'a>(&self, event: Event<'a>, began: Position) -> Option<Event<'a>> {
        let seen = |row: &'a [u8]| match row::born(row) > began && row::pushed_at(row) > self.start
        {
            true => row,
            false => &[],
        };
        let is_wanted =
            event.changes_its_row() && !(self.keeps_expired && event.marks.has(Marks::EXPIRED));
        is_wanted.then(|| Event { old: seen(event.old), new: seen(event.new), ..event })
    }

    /// For each of `rows`, whether it is in the share that runs now.
    pub fn admit(
        &mut self,
        rows: &[&[u8]],
        share: f64,
        pushed: Timestamp,
        now: Timestamp,
    ) -> Vec<bool> {
        let scores = self.scorer.as_ref().map(|it| it.scores(rows, pushed, now));
        self.triage.admit(&scores.unwrap_or_else(|| vec![f64::MIN; rows.len()]), share)
    }

    /// `events` lie in `bytes`.
    pub fn deltas(&self, bytes: &Bytes, events: &[Event], needs_ids: bool) -> Result<Deltas> {
        let (mut rows, mut tags, mut marked) = (Vec::new(), Vec::new(), BytesMut::new());
        for event in events {
            for (row, is_added) in [(event.old, false), (event.new, true)] {
                let id = if row.is_empty() {
                    continue;
                } else if !needs_ids {
                    Bytes::new()
                } else if self.mark.is_none() && !self.keeps_expired {
                    bytes.slice_ref(&event.id[1..])
                } else {
                    marked.reserve(event.id.len() + size_of::<u64>());
                    marked.extend(self.mark);
                    marked.put_slice(&event.id[1..]);
                    if self.keeps_expired {
                        marked.put_u64(row::pushed_at(row).0);
                    }
                    marked.split().freeze()
                };
                rows.push(row);
                tags.push(Tag { id, is_added });
            }
        }
        Ok(Deltas { rows: self.decoder.decode(&rows)?, tags })
    }
}
