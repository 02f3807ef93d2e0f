//! JSON objects: one a line, the elements of one array, or one after another over many lines.
//!
//! Arrow's reader parses them and builds lists and structs. The values at the leaves are read as
//! in any other format, since Arrow's own decoders would make 1 of `1.5` and 7 of `"007"`.

mod leaves;
mod shape;
mod strict;

use std::{ops::Range, sync::Arc};

use arrow::{
    array::{AsArray, RecordBatch},
    compute::concat_batches,
    datatypes::{DataType, Field, Fields, Schema},
    error::ArrowError,
    json::{ReaderBuilder, reader::DecoderFactory},
};

use self::leaves::Leaves;
pub use self::{shape::examine, strict::rows_of_json};
use super::{Decoded, Decoder, NewKeys};
use crate::{Error, cell::Spelling, error::excerpt, extract::Wanted};

/// Arrow recurses when it words an error, so a deeper value could overflow the stack.
const MAX_DEPTH: usize = 256;

pub fn begins(text: &[u8]) -> bool {
    match text {
        [b'{', rest @ ..] => rest.trim_ascii_start().starts_with(b"\"") || rest.starts_with(b"}"),
        [b'[', rest @ ..] => rest.trim_ascii_start().starts_with(b"{") || rest.trim_ascii() == b"]",
        _ => false,
    }
}

fn is_too_deep(record: &[u8]) -> bool {
    let (mut depth, mut is_quoted, mut bytes) = (0, false, record.iter());
    if memchr::memchr2_iter(b'[', b'{', record).nth(MAX_DEPTH).is_none() {
        return false;
    }
    while let Some(byte) = bytes.next().filter(|_| depth <= MAX_DEPTH) {
        match byte {
            b'\\' => drop(bytes.next()),
            b'"' => is_quoted = !is_quoted,
            b'[' | b'{' if !is_quoted => depth += 1,
            b']' | b'}' if !is_quoted => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    depth > MAX_DEPTH
}

/// Parses `records`, each one whole value, into one column of that type.
fn parse<'a>(
    records: impl ExactSizeIterator<Item = &'a str>,
    data_type: DataType,
    factory: Arc<dyn DecoderFactory>,
) -> Result<Option<RecordBatch>, String> {
    let cause = |error| match error {
        ArrowError::JsonError(cause) => {
            let cause = cause
                .replace("whilst decoding field", "in")
                .replace("Encountered", "it is not JSON, with an");
            cause.chars().take(300).filter(|c| !c.is_control()).collect()
        }
        other => other.to_string(),
    };
    let builder = ReaderBuilder::new_with_field(Field::new("", data_type, true))
        .with_decoder_factory(factory);
    // Python writes NaN and Infinity.
    let builder = builder.with_allow_non_finite_floats(true).with_batch_size(records.len() + 1);
    let mut decoder = builder.build_decoder().map_err(cause)?;
    for (before, record) in records.enumerate() {
        let taken = decoder.decode(record.as_bytes()).map_err(cause)?;
        if decoder.has_partial_record() || taken < record.len() || decoder.len() != before + 1 {
            return Err("it is not one whole JSON object".into());
        }
    }
    decoder.flush().map_err(cause)
}

pub struct JsonRows {
    fields: Fields,
    leaves: Arc<Leaves>,
    finds_every_bad_line: bool,
    /// The records of the next batch.
    text: String,
    records: Vec<Range<usize>>,
}

impl JsonRows {
    pub fn new(wanted: &[Wanted], new_keys: NewKeys, finds_every_bad_line: bool) -> Self {
        let spellings: Vec<(String, Spelling)> =
            wanted.iter().map(|it| (it.field.name().clone(), it.spelling)).collect();
        Self {
            fields: wanted.iter().map(|it| it.field.clone()).collect(),
            leaves: Arc::new(Leaves { spellings, new_keys }),
            finds_every_bad_line,
            text: String::new(),
            records: Vec::new(),
        }
    }

    /// Arrow does not say which record is bad, so the ones that fail are halved until it shows.
    fn decode(
        &self,
        numbers: Range<usize>,
        good: &mut Vec<RecordBatch>,
        bad: &mut Vec<(usize, String)>,
    ) {
        if !bad.is_empty() && !self.finds_every_bad_line {
            return;
        }
        let text = |range: &Range<usize>| &self.text[range.clone()];
        let (records, middle) =
            (&self.records[numbers.clone()], numbers.start.midpoint(numbers.end));
        match (
            parse(
                records.iter().map(text),
                DataType::Struct(self.fields.clone()),
                self.leaves.clone(),
            ),
            records,
        ) {
            (Ok(batch), _) => good.extend(batch),
            (Err(cause), [only]) => {
                bad.push((numbers.start, format!("{cause}: {}", excerpt(text(only)))))
            }
            (Err(_), []) => {}
            (Err(_), _) => {
                self.decode(numbers.start..middle, good, bad);
                self.decode(middle..numbers.end, good, bad);
            }
        }
    }
}

fn object(record: &str) -> Result<&str, &'static str> {
    match record.trim_ascii() {
        text if !text.starts_with('{') => Err("it is not a JSON object"),
        text if is_too_deep(text.as_bytes()) => Err("it is nested more than 256 deep"),
        text => Ok(text),
    }
}

impl Decoder for JsonRows {
    fn push(&mut self, record: &str) -> Result<(), String> {
        let start = self.text.len();
        self.text += object(record)?;
        self.records.push(start..self.text.len());
        Ok(())
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        let (mut good, mut refused) = (Vec::new(), Vec::new());
        self.decode(0..self.records.len(), &mut good, &mut refused);
        self.text.clear();
        self.records.clear();
        let schema = Schema::new(vec![Field::new("", DataType::Struct(self.fields.clone()), true)]);
        let all = concat_batches(&schema.into(), &good)?;
        Ok(Decoded {
            arrays: all.column(0).as_struct().columns().to_vec(),
            rows: all.num_rows(),
            refused,
        })
    }
}
