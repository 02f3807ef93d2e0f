//! Calling a processor for each row, and a reducer or a combiner for each key.

use std::{
    cell::{Cell, RefCell},
    iter::Peekable,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    datatypes::SchemaRef,
    row::{OwnedRow, RowConverter, SortField},
};
use bytesize::ByteSize;
use datafusion::{error::Result, execution::SendableRecordBatchStream};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use super::{Argument, Receiver, Role, Routine, UserCode, collector::Collector, on_row};
use crate::{
    Error,
    cell::{Row, Rows, Value},
    host::Host,
};

const BATCH_ROWS: usize = 4096;
const BATCH_BYTES: usize = 4 << 20;

/// How the input's columns are laid out: the keys, and then each side's own. A combiner has two
/// sides, and between the keys and those a column that is true in the rows of the second.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Grouping {
    pub keys: Vec<String>,
    pub sides: Vec<Vec<String>>,
}

impl Grouping {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let marker = (self.sides.len() > 1).then_some("");
        self.keys
            .iter()
            .map(String::as_str)
            .chain(marker)
            .chain(self.sides.iter().flatten().map(String::as_str))
    }

    fn split(&self, Row(mut values): Row, is_first: bool) -> Entry {
        let mut own = values.split_off(self.keys.len());
        let mut is_second = false;
        if let [first, _] = &self.sides[..] {
            is_second = own.remove(0).1 == Value::Bool(true);
            own.drain(if is_second { 0..first.len() } else { first.len()..own.len() });
        }
        Entry { is_first, is_second, key: Row(values), row: Row(own) }
    }
}

struct Entry {
    /// Of its key.
    is_first: bool,
    is_second: bool,
    key: Row,
    row: Row,
}

/// The input's rows, for a thread that may wait.
struct Entries<'a> {
    batches: SendableRecordBatchStream,
    grouping: &'a Grouping,
    host: &'a Host,
    /// Keys are compared as the sort has compared them.
    converter: RowConverter,
    last_key: Option<OwnedRow>,
    rows: std::iter::Zip<Rows, std::vec::IntoIter<bool>>,
    /// An iterator can only end, so its error is left here.
    failure: &'a Cell<Result<()>>,
}

impl Entries<'_> {
    fn fetch(&mut self) -> Result<bool> {
        if self.host.is_cancelled.load(Relaxed) {
            return Err(Error::Failed("the job has ended".into()).into());
        }
        let Some(batch) = Handle::current().block_on(self.batches.try_next())? else {
            return Ok(false);
        };
        let mut firsts = vec![false; batch.num_rows()];
        if !self.grouping.keys.is_empty() {
            let keys =
                self.converter.convert_columns(&batch.columns()[..self.grouping.keys.len()])?;
            for (is_first, key) in firsts.iter_mut().zip(&keys) {
                *is_first = self.last_key.as_ref().is_none_or(|last| last.row() != key);
                self.last_key = if *is_first { Some(key.owned()) } else { self.last_key.take() };
            }
        }
        self.rows = Rows::of(self.grouping.names(), batch.columns(), batch.num_rows())?.zip(firsts);
        Ok(true)
    }
}

impl Iterator for Entries<'_> {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        loop {
            if let Some((row, is_first)) = self.rows.next() {
                return Some(self.grouping.split(row, is_first));
            } else if !self.fetch().map_err(|error| self.failure.set(Err(error))).ok()? {
                return None;
            }
        }
    }
}

/// Runs `code` over all of `batches`, and sends on what it emits.
pub fn run(
    code: &UserCode,
    grouping: &Grouping,
    batches: SendableRecordBatchStream,
    schema: SchemaRef,
    host: &Arc<Host>,
    send: &dyn Fn(RecordBatch) -> bool,
) -> Result<()> {
    let (routine, failure) = (Routine::new(code, host)?, Cell::new(Ok(())));
    let keys = batches.schema().fields()[..grouping.keys.len()]
        .iter()
        .map(|it| SortField::new(it.data_type().clone()))
        .collect();
    let (converter, rows) = (RowConverter::new(keys)?, Rows::default().zip(Vec::new()));
    let entries =
        Entries { batches, grouping, host, converter, last_key: None, rows, failure: &failure };
    let mut entries = entries.fuse().peekable();

    let mut collector =
        Collector::new(schema.fields(), grouping.names().map(String::from).collect());
    let flush = |collector: &mut Collector| {
        let (columns, rows) = collector.finish()?;
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok::<_, Error>(send(RecordBatch::try_new_with_options(schema.clone(), columns, &options)?))
    };
    let mut receive = |row| {
        collector.push(row)?;
        let is_full = collector.rows >= BATCH_ROWS || collector.bytes >= BATCH_BYTES;
        match is_full.then(|| flush(&mut collector)) {
            None | Some(Ok(true)) => Ok(()),
            Some(Ok(false)) => Err("no more rows are wanted".into()),
            Some(Err(error)) => Err(error.to_string()),
        }
    };
    while let Some(first) = entries.next() {
        let called = match code.role {
            Role::Processor => {
                let called = routine
                    .call(vec![Argument::Value(Value::Row(first.row.clone()))], Some(&mut receive));
                called.map(drop).map_err(|cause| on_row(cause, &first.row))
            }
            _ => group(&routine, code.role, first, &mut entries, &mut receive, host),
        };
        failure.replace(Ok(()))?;
        called?;
    }
    failure.replace(Ok(()))?;
    Ok(flush(&mut collector).map(drop)?)
}

fn group(
    routine: &Routine,
    role: Role,
    first: Entry,
    entries: &mut Peekable<impl Iterator<Item = Entry>>,
    receive: Receiver,
    host: &Host,
) -> Result<(), Error> {
    let (key, side) = (first.key.clone(), first.is_second);
    // As in a join, NULL matches nothing.
    let is_apart = key.iter().any(|(_, value)| *value == Value::Null);
    let rest = std::iter::from_fn(|| {
        entries.next_if(|it| !it.is_first && (!is_apart || it.is_second == side))
    });
    let mut members = std::iter::once(first).chain(rest).peekable();

    // Both sides of a combiner come in one stream, so the first must be held.
    let (mut held, mut room) = (Vec::new(), host.facilities.vertex_memory_bytes / 2);
    while let Some(Entry { row, .. }) =
        members.next_if(|it| role == Role::Combiner && !it.is_second)
    {
        room = room.checked_sub(row.bytes()).ok_or_else(|| {
            let limit = ByteSize(host.facilities.vertex_memory_bytes as u64 / 2);
            on_row(routine.blame(&format!("one key has more than {limit} of rows before WITH; put the larger side after it")), &key)
        })?;
        held.push(row);
    }
    let last = RefCell::new(key.clone());
    let note = |row: &Row| last.borrow_mut().clone_from(row);
    let (mut held, mut streamed) =
        (held.into_iter().inspect(note), members.map(|it| it.row).inspect(note));
    let mut arguments = vec![Argument::Value(Value::Row(key))];
    arguments.extend((role == Role::Combiner).then_some(Argument::Rows(&mut held)));
    arguments.push(Argument::Rows(&mut streamed));
    routine.call(arguments, Some(receive)).map_err(|cause| on_row(cause, &last.borrow()))?;
    streamed.for_each(drop);
    Ok(())
}
