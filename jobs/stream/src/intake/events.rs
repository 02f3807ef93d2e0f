//! Events as they travel to a keeper, made of JSON lines or of rows.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray, RecordBatch},
    compute::cast,
    datatypes::{DataType, Field, Fields, Int64Type},
};
use bytes::Bytes;
use dunlin_query::{
    Table,
    stream::{EventKind, Stream, cells, conform, rows_of_json},
};

use super::proxy::Gap;
use crate::{
    Result,
    book::{Event, Marks, sortable, space},
    row::{Columns, MAX_ROW_BYTES},
};

const MAX_KEY_BYTES: usize = 1 << 10;
const PARSED_AT_ONCE: usize = 2048;
const KINDS: [(&str, EventKind); 3] =
    [("insert", EventKind::Insert), ("replace", EventKind::Replace), ("delete", EventKind::Delete)];
/// What a line may have beside the columns. With the last three, what a watcher prints can be pushed.
const EXTRAS: [&str; 5] = ["_kind", "_id", "_tentative", "_position", "_expired"];

/// Each is laid out as an event of a book, with its kind for marks and its time for an old row. An
/// insert into a stream with no key has no id yet.
#[derive(Default)]
pub struct Events {
    pub(super) bytes: Bytes,
    /// Where each ends, and its line or row, from 1.
    pub(super) ends: Vec<(usize, u64)>,
}

/// `None` for a gap, and for a kind that this build does not know.
pub fn kind_of(event: &Event) -> Option<EventKind> {
    KINDS.get(usize::from(event.marks.0)).map(|it| it.1)
}

/// The first kind among `events` that this build does not know.
pub fn unknown_kind(events: &[u8]) -> Option<u8> {
    Event::all(events)
        .find(|it| kind_of(it).is_none() && Gap::of(it).is_none())
        .map(|it| it.marks.0)
}

/// The id of the event at that position, in a stream with no key.
pub fn numbered_id(position: i64) -> Vec<u8> {
    [&[space::ROW, cells::PRESENT][..], &sortable(position)].concat()
}

pub fn stream_of(table: &Table) -> Result<&Stream> {
    let other =
        || format!("`{}` is a {}, and only a stream takes events", table.name, table.kind().name());
    Ok(table.stream().ok_or_else(other)?)
}

struct Encoder<'a> {
    table: &'a Table,
    stream: &'a Stream,
    bytes: Vec<u8>,
    ends: Vec<(usize, u64)>,
}

impl<'a> Encoder<'a> {
    fn new(table: &'a Table) -> Result<Self> {
        Ok(Self { table, stream: stream_of(table)?, bytes: Vec::new(), ends: Vec::new() })
    }

    /// `each` gives a row's line, its kind, and with no key the id that it revises.
    fn add(
        &mut self,
        columns: &[ArrayRef],
        noun: &str,
        each: impl Fn(usize) -> (u64, Result<(EventKind, Option<i64>), String>),
    ) -> Result<()> {
        let (key, fields) = (&self.stream.key, self.table.schema.fields());
        let (keys, all) = (Columns::of(key.iter().map(|it| &columns[*it]))?, Columns::of(columns)?);
        let times = cast(&columns[self.stream.time], &DataType::Int64)?;
        let needed = |it: &usize| !fields[*it].is_nullable() && columns[*it].null_count() > 0;
        let (doubtful, mut id, mut cells) =
            (Vec::from_iter((0..fields.len()).filter(needed)), Vec::new(), Vec::new());
        for (row, time) in times.as_primitive::<Int64Type>().values().iter().enumerate() {
            let (line, verdict) = each(row);
            let wrong = |cause: String| format!("{noun} {line}: {cause}");
            let (kind, revised) = verdict.map_err(wrong)?;
            let is_missing = |it: &&usize| {
                columns[**it].is_null(row) && (kind != EventKind::Delete || key.contains(it))
            };
            if let Some(column) = doubtful.iter().find(is_missing) {
                return Err(
                    wrong(format!("it has no value for `{}`", fields[*column].name())).into()
                );
            }
            id.clear();
            cells.clear();
            match (key.is_empty(), kind, revised) {
                (false, ..) => {
                    id.push(space::ROW);
                    keys.write(row, &mut id);
                }
                (true, EventKind::Insert, _) => {}
                (true, _, Some(position)) => id = numbered_id(position),
                (true, _, None) => {
                    return Err(wrong(
                        "the stream has no KEY, so a revision needs the `_id` that its event got"
                            .into(),
                    )
                    .into());
                }
            }
            if kind != EventKind::Delete {
                all.write(row, &mut cells);
            }
            if id.len() > MAX_KEY_BYTES || cells.len() > MAX_ROW_BYTES {
                return Err(wrong("an event is at most 1 MiB, and its key 1 KiB".into()).into());
            }
            let marks = Marks(KINDS.iter().position(|it| it.1 == kind).unwrap_or(0) as u8);
            Event { marks, id: &id, old: &sortable(*time), new: &cells }.write(&mut self.bytes);
            self.ends.push((self.bytes.len(), line));
        }
        Ok(())
    }

    fn add_json(&mut self, lines: &[(u64, &str)], fields: &Fields, usual: EventKind) -> Result<()> {
        let texts: Vec<_> = lines.iter().map(|(_, text)| *text).collect();
        let rows = match rows_of_json(fields, &texts) {
            Ok(rows) => rows,
            // A line before it may be wrong in another way.
            Err((number, cause)) => {
                return self.add_json(&lines[..number], fields, usual).and(Err(format!(
                    "line {}: {cause}",
                    lines[number].0
                )
                .into()));
            }
        };
        let (columns, extras) = rows.columns().split_at(self.table.schema.fields().len());
        let (kinds, ids) = (extras[0].as_string::<i32>(), extras[1].as_string::<i32>());
        let kind = |row: usize| match kinds.is_valid(row).then(|| kinds.value(row)) {
            None => Ok(usual),
            Some(text) => (KINDS.iter().find(|it| it.0.eq_ignore_ascii_case(text)).map(|it| it.1))
                .ok_or_else(|| "`_kind` is \"insert\", \"replace\" or \"delete\"".to_owned()),
        };
        self.add(columns, "line", |row| {
            (
                lines[row].0,
                kind(row).map(|kind| {
                    (kind, ids.is_valid(row).then(|| ids.value(row).parse().ok()).flatten())
                }),
            )
        })
    }

    fn finish(self) -> Events {
        Events { bytes: self.bytes.into(), ends: self.ends }
    }
}

impl Events {
    /// Fails on the first line that is no event. The lines count from `first_line`, and those with no
    /// `_kind` are of the `usual` one.
    pub fn of_json(table: &Table, usual: EventKind, text: &[u8], first_line: u64) -> Result<Self> {
        let mut encoder = Encoder::new(table)?;
        let text = str::from_utf8(text).map_err(|error| {
            let before = text[..error.valid_up_to()].iter().filter(|it| **it == b'\n').count();
            format!("line {}: it is not UTF-8", first_line + before as u64)
        })?;
        let columns = table.schema.fields().iter().map(|it| (**it).clone().with_nullable(true));
        let fields: Fields =
            columns.chain(EXTRAS.map(|it| Field::new(it, DataType::Utf8, true))).collect();
        let lines = (first_line..).zip(text.lines().map(|it| it.trim_start_matches('\u{feff}')));
        let lines: Vec<_> = lines.filter(|(_, it)| !it.trim_ascii().is_empty()).collect();
        lines.chunks(PARSED_AT_ONCE).try_for_each(|some| encoder.add_json(some, &fields, usual))?;
        Ok(encoder.finish())
    }

    /// `rows` have the stream's columns, in their order.
    pub fn of_rows(table: &Table, kind: EventKind, rows: &RecordBatch) -> Result<Self> {
        let mut encoder = Encoder::new(table)?;
        let column = |(values, field): (_, &Arc<Field>)| {
            conform(values, &(**field).clone().with_nullable(true))
        };
        let columns = rows.columns().iter().zip(table.schema.fields()).map(column);
        encoder.add(&columns.collect::<Result<Vec<_>>>()?, "row", |row| {
            (row as u64 + 1, Ok((kind, None)))
        })?;
        Ok(encoder.finish())
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The bytes of the events from `first` up to `end`.
    pub(super) fn slice(&self, first: usize, end: usize) -> Bytes {
        let offset = |count: usize| count.checked_sub(1).map_or(0, |last| self.ends[last].0);
        self.bytes.slice(offset(first)..offset(end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_that_is_neither_known_nor_a_gap_is_found() {
        let mut bytes: Vec<u8> = Vec::new();
        for (kind, unknown) in [(0, None), (2, None), (0x80, None), (3, Some(3))] {
            Event { marks: Marks(kind), id: &[0; 8], old: &[], new: &[] }.write(&mut bytes);
            assert_eq!(unknown_kind(&bytes), unknown);
        }
    }
}
