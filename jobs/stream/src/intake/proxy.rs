//! Sifting events where they come from.
//!
//! Only inserts are left out: a revision may take back a row that was sent. Each run of them leaves a
//! [`Gap`], so the stream still counts every event once, and knows how far its source has got.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, AsArray, new_null_array},
    datatypes::SchemaRef,
};
use bytes::{Buf, Bytes};
use datafusion::physical_expr::PhysicalExpr;
use dunlin_placement::Store;
use dunlin_query::{
    Table,
    stream::{Evaluator, EventKind, batch_of, decode_schema},
};

use super::{
    events::kind_of,
    sieve::{Gate, Sieve, SieveId},
};
use crate::{
    Result,
    book::{Event, Marks},
    operator::evaluate,
    policy::triage::scattered,
    row::{self, Columns},
};

/// In the place of an event's kind.
const GAP: Marks = Marks(0x80);

/// Inserts that were not sent. It travels as an event, with the time of the last.
#[derive(Clone, Copy, Default)]
pub struct Gap {
    pub filtered: u32,
    pub sampled: u32,
}

impl Gap {
    pub fn of(event: &Event) -> Option<Self> {
        let mut id = Some(event.id).filter(|_| event.marks == GAP)?;
        Some(Self { filtered: id.try_get_u32().ok()?, sampled: id.try_get_u32().ok()? })
    }

    pub fn events(self) -> usize {
        self.filtered as usize + self.sampled as usize
    }

    fn end(&mut self, time: &[u8], to: &mut Vec<u8>) {
        let gap = std::mem::take(self);
        if gap.events() > 0 {
            let id = [gap.filtered, gap.sampled].map(u32::to_be_bytes);
            Event { marks: GAP, id: id.as_flattened(), old: time, new: &[] }.write(to);
        }
    }
}

/// The places of its columns, and its filters.
type OpenGate = (Vec<usize>, Vec<Arc<dyn PhysicalExpr>>);

pub struct Proxy {
    pub sieve: SieveId,
    /// The share of the inserts that pass which it sends.
    pub sampling: f64,
    schema: SchemaRef,
    gates: Vec<OpenGate>,
    blanked: Vec<usize>,
}

impl Proxy {
    pub fn new(store: &Store, table: &Table, sieve: &Sieve) -> Result<Self> {
        let evaluator = Evaluator::new(store, Arc::default());
        let open = |Gate { columns, filters }: &Gate| {
            let columns = decode_schema(columns)?;
            let places = columns.fields().iter().map(|it| table.schema.index_of(it.name()));
            let filters = filters.iter().map(|it| evaluator.decode(&it.expr, &columns));
            Ok((places.collect::<Result<_, _>>()?, filters.collect::<Result<_>>()?))
        };
        let (gates, blanked) =
            (sieve.gates.iter().map(open).collect::<Result<_>>()?, sieve.blanked.clone());
        Ok(Self { sieve: sieve.id(), sampling: 1.0, schema: table.schema.clone(), gates, blanked })
    }

    /// A filter that fails takes nothing out. Its query will count the row that it fails on.
    fn needed(&self, columns: &[ArrayRef], rows: usize) -> Result<Vec<bool>> {
        let mut needed = vec![self.gates.is_empty(); rows];
        for (places, filters) in &self.gates {
            let batch = batch_of(places.iter().map(|it| columns[*it].clone()).collect(), rows)?;
            let mut passes = vec![true; rows];
            for verdicts in filters.iter().filter_map(|it| evaluate(it, &batch).ok()) {
                passes
                    .iter_mut()
                    .zip(verdicts.as_boolean())
                    .for_each(|(all, it)| *all &= it == Some(true));
            }
            needed.iter_mut().zip(passes).for_each(|(any, it)| *any |= it);
        }
        Ok(needed)
    }

    /// They are the pusher's from the number `first` on.
    pub fn sift(&self, events: &[u8], first: u64) -> Result<Bytes> {
        let rows = Vec::from_iter(Event::all(events).map(|it| it.new).filter(|it| !it.is_empty()));
        let mut columns = row::decode(&row::types_of(&self.schema), &[], rows.iter().copied())?;
        let mut needed = self.needed(&columns, rows.len())?.into_iter().enumerate();
        for column in &self.blanked {
            columns[*column] = new_null_array(columns[*column].data_type(), rows.len());
        }
        let (columns, mut sent, mut cells) = (Columns::of(&columns)?, Vec::new(), Vec::new());
        let (mut gap, mut time) = (Gap::default(), &[][..]);
        for (number, event) in (first..).zip(Event::all(events)) {
            let row = if event.new.is_empty() { None } else { needed.next() };
            match row.filter(|_| kind_of(&event) == Some(EventKind::Insert)) {
                Some((_, false)) => gap.filtered += 1,
                Some(_) if scattered(number) as f64 > self.sampling * u64::MAX as f64 => {
                    gap.sampled += 1
                }
                _ => {
                    gap.end(time, &mut sent);
                    cells.clear();
                    row.inspect(|(row, _)| columns.write(*row, &mut cells));
                    Event { new: &cells, ..event }.write(&mut sent);
                }
            }
            time = event.old;
        }
        gap.end(time, &mut sent);
        Ok(sent.into())
    }
}
