//! Objects whose columns are known beforehand, as a stream's events are.

use std::{fmt, sync::Arc};

use arrow::{
    array::{ArrayRef, AsArray, RecordBatch, StructArray},
    datatypes::{DataType, FieldRef, Fields},
    error::ArrowError,
    json::reader::{ArrayDecoder, DecoderContext, DecoderFactory, Tape, TapeElement},
};

use super::{
    leaves::{Leaves, members},
    object, parse,
};
use crate::{
    error::{excerpt, no_such, position_of},
    extract::text::NewKeys,
};

/// The position on Arrow's tape that always holds a null, and so stands for a missing key.
const ABSENT: u32 = 0;

/// Keys match in any letter case, and one that is no column is refused.
struct Strict(Leaves);

struct Object {
    fields: Fields,
    columns: Vec<Box<dyn ArrayDecoder>>,
}

impl fmt::Debug for Strict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Strict")
    }
}

impl DecoderFactory for Strict {
    fn make_default_decoder(
        &self,
        context: &DecoderContext,
        field: &FieldRef,
        is_nullable: bool,
    ) -> Result<Option<Box<dyn ArrayDecoder>>, ArrowError> {
        let DataType::Struct(fields) = field.data_type() else {
            return self.0.make_default_decoder(context, field, is_nullable);
        };
        let columns = fields.iter().map(|it| context.make_decoder(it, true));
        Ok(Some(Box::new(Object {
            fields: fields.clone(),
            columns: columns.collect::<Result<_, _>>()?,
        })))
    }
}

impl ArrayDecoder for Object {
    fn decode(&mut self, tape: &Tape<'_>, positions: &[u32]) -> Result<ArrayRef, ArrowError> {
        let (names, wrong) =
            (self.fields.iter().map(|it| it.name().as_str()), ArrowError::JsonError);
        let (mut places, mut present) =
            (vec![vec![ABSENT; positions.len()]; names.len()], Vec::new());
        for (row, &at) in positions.iter().enumerate() {
            present.push(tape.get(at) != TapeElement::Null);
            let end = match tape.get(at) {
                TapeElement::StartObject(end) => end,
                TapeElement::Null => continue,
                _ => return Err(wrong("it is no object".into())),
            };
            for (key, value) in members(tape, at, end) {
                let known = || names.clone().filter(|it| !it.starts_with('_'));
                let column = position_of(key, names.clone());
                let column = column.ok_or_else(|| wrong(no_such("column", key, known())))?;
                if std::mem::replace(&mut places[column][row], value) != ABSENT {
                    return Err(wrong(format!("`{}` is given twice", excerpt(key))));
                }
            }
        }
        let column = |((decoder, places), name): ((&mut Box<dyn ArrayDecoder>, Vec<u32>), &str)| {
            decoder.decode(tape, &places).map_err(|error| match error {
                ArrowError::JsonError(cause) => wrong(format!("in column `{name}`, {cause}")),
                other => other,
            })
        };
        let columns = self.columns.iter_mut().zip(places).zip(names).map(column);
        let columns = columns.collect::<Result<_, _>>()?;
        Ok(Arc::new(StructArray::try_new(self.fields.clone(), columns, Some(present.into()))?))
    }
}

/// A row for each of `records`, or the number of the first that is bad, and why. `fields` are nullable.
pub fn rows_of_json(fields: &Fields, records: &[&str]) -> Result<RecordBatch, (usize, String)> {
    let strict = Arc::new(Strict(Leaves { spellings: Vec::new(), new_keys: NewKeys::Refuse }));
    let whole = || {
        let objects = records.iter().map(|it| object(it)).collect::<Result<Vec<_>, _>>()?;
        parse(objects.into_iter(), DataType::Struct(fields.clone()), strict)
    };
    match (whole(), records) {
        (Ok(Some(rows)), _) => Ok(rows.column(0).as_struct().into()),
        (Ok(None), _) => {
            Ok(RecordBatch::new_empty(arrow::datatypes::Schema::new(fields.clone()).into()))
        }
        (Err(cause), [only]) => Err((0, format!("{cause}: {}", excerpt(only.trim())))),
        // Arrow does not say which is bad.
        (Err(cause), _) => {
            let (front, back) = records.split_at(records.len() / 2);
            rows_of_json(fields, front)?;
            rows_of_json(fields, back).map_err(|(number, cause)| (front.len() + number, cause))?;
            Err((0, cause))
        }
    }
}
