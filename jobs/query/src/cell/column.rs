//! Arrays of a given type, built from text or from the values of user code.

use std::sync::Arc;

use arrow::{
    array::{
        ArrayBuilder, ArrayRef, BooleanArray, BooleanBuilder, Decimal128Builder, Float64Builder,
        Int64Builder, ListArray, StringBuilder,
    },
    buffer::OffsetBuffer,
    compute::{CastOptions, cast_with_options, filter, kernels::cast_utils::parse_decimal},
    datatypes::{DataType, Decimal128Type, Field, FieldRef, TimeUnit},
    error::ArrowError,
};
use chrono::{NaiveTime, Timelike};

use super::{Spelling, Value, is_missing, number, time, truth, type_name};
use crate::error::excerpt;

enum Values {
    Truths(BooleanBuilder),
    /// Dates and times too.
    Wholes(Int64Builder),
    Floats(Float64Builder),
    Decimals(Decimal128Builder, u8, i8),
    /// Any other type too, which Arrow then makes of the text.
    Texts(StringBuilder),
    Lists(FieldRef, Vec<Option<usize>>, Box<Column>),
}

pub struct Column {
    data_type: DataType,
    spelling: Spelling,
    values: Values,
}

fn per_second(unit: TimeUnit) -> i64 {
    match unit {
        TimeUnit::Second => 1,
        TimeUnit::Millisecond => 1_000,
        TimeUnit::Microsecond => 1_000_000,
        TimeUnit::Nanosecond => 1_000_000_000,
    }
}

fn fits(number: i64, data_type: &DataType) -> bool {
    let bits = 8 * data_type.primitive_width().unwrap_or(8) as u32;
    match data_type.is_unsigned_integer() {
        true => (0..1_i128 << bits).contains(&number.into()),
        false => matches!(number >> (bits - 1), 0 | -1),
    }
}

/// What an array of that type holds for `text`.
fn whole(
    text: &str,
    data_type: &DataType,
    spelling: Spelling,
) -> Result<Option<i64>, &'static str> {
    Ok(match data_type {
        DataType::Date32 => time::read(text, spelling)?
            .filter(|it| it.at.time() == NaiveTime::MIN)
            .map(|it| it.at.date().to_epoch_days().into()),
        DataType::Timestamp(unit, _) => time::read(text, spelling)?.and_then(|moment| {
            let (at, ticks) = (moment.at.and_utc(), per_second(*unit));
            let (nanos, tick) = (i64::from(at.nanosecond()), 1_000_000_000 / ticks);
            at.timestamp()
                .checked_mul(ticks)?
                .checked_add(nanos / tick)
                .filter(|_| nanos % tick == 0)
        }),
        _ => match text.parse() {
            Ok(number) => Some(number),
            Err(_) => number::read(text, spelling)?.and_then(|plain| number::whole(&plain)),
        }
        .filter(|number| fits(*number, data_type)),
    })
}

impl Column {
    pub fn new(data_type: &DataType, spelling: Spelling) -> Self {
        let values = match data_type {
            DataType::Boolean => Values::Truths(BooleanBuilder::new()),
            DataType::Date32 | DataType::Timestamp(..) => Values::Wholes(Int64Builder::new()),
            _ if data_type.is_integer() => Values::Wholes(Int64Builder::new()),
            _ if data_type.is_floating() => Values::Floats(Float64Builder::new()),
            DataType::Decimal128(precision, scale) => {
                let values = Decimal128Builder::new().with_data_type(data_type.clone());
                Values::Decimals(values, *precision, *scale)
            }
            DataType::List(item) => Values::Lists(
                item.clone(),
                Vec::new(),
                Self::new(item.data_type(), spelling).into(),
            ),
            _ => Values::Texts(StringBuilder::new()),
        };
        Self { data_type: data_type.clone(), spelling, values }
    }

    pub fn is_text(&self) -> bool {
        matches!(self.values, Values::Texts(_))
    }

    fn len(&self) -> usize {
        match &self.values {
            Values::Truths(values) => values.len(),
            Values::Wholes(values) => values.len(),
            Values::Floats(values) => values.len(),
            Values::Decimals(values, ..) => values.len(),
            Values::Texts(values) => values.len(),
            Values::Lists(_, lengths, _) => lengths.len(),
        }
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Truths(values) => values.append_null(),
            Values::Wholes(values) => values.append_null(),
            Values::Floats(values) => values.append_null(),
            Values::Decimals(values, ..) => values.append_null(),
            Values::Texts(values) => values.append_null(),
            Values::Lists(_, lengths, _) => lengths.push(None),
        }
    }

    /// `None` if it is not of the type.
    fn push_typed(&mut self, text: &str) -> Result<Option<()>, &'static str> {
        let (data_type, spelling) = (&self.data_type, self.spelling);
        Ok(match &mut self.values {
            Values::Truths(values) => {
                let digit = ["0", "1"].iter().position(|it| *it == text).map(|it| it == 1);
                truth(text).or(digit).map(|it| values.append_value(it))
            }
            Values::Wholes(values) => {
                whole(text, data_type, spelling)?.map(|it| values.append_value(it))
            }
            Values::Floats(values) => number::read(text, spelling)?
                .map_or_else(|| number::not_finite(text), |plain| number::float(&plain))
                .map(|it| values.append_value(it)),
            Values::Decimals(values, precision, scale) => number::read(text, spelling)?
                .and_then(|plain| parse_decimal::<Decimal128Type>(&plain, *precision, *scale).ok())
                .map(|it| values.append_value(it)),
            Values::Texts(_) | Values::Lists(..) => None,
        })
    }

    pub fn push_text(&mut self, text: &str) -> Result<(), String> {
        if let Values::Texts(values) = &mut self.values {
            values.append_value(text);
            return Ok(());
        }
        let text = text.trim();
        let is_code =
            self.spelling.keeps_codes && self.data_type.is_numeric() && number::is_code(text);
        match if is_code { Ok(None) } else { self.push_typed(text) } {
            Ok(Some(())) => {}
            Ok(None) if is_missing(text) => self.push_null(),
            Ok(None) => return Err(self.misfit(&format!("`{}`", excerpt(text)))),
            Err(doubt) => return Err(format!("`{}` {doubt}", excerpt(text))),
        }
        Ok(())
    }

    pub fn push_option(&mut self, text: Option<&str>) -> Result<(), String> {
        match text {
            Some(text) => self.push_text(text)?,
            None => self.push_null(),
        }
        Ok(())
    }

    fn misfit(&self, what: &str) -> String {
        format!("{what} is no {}", type_name(&self.data_type))
    }

    pub fn push_value(&mut self, value: &Value) -> Result<(), String> {
        match (value, &mut self.values, &self.data_type) {
            (Value::Null, ..) => self.push_null(),
            (Value::Text(text), ..) => self.push_text(text)?,
            (Value::Bool(truth), Values::Truths(values), _) => values.append_value(*truth),
            (Value::Int(seconds), Values::Wholes(_), DataType::Timestamp(..)) => {
                self.push_value(&Value::Float(*seconds as f64))?
            }
            (Value::Float(seconds), Values::Wholes(values), DataType::Timestamp(unit, _)) => {
                match (seconds * per_second(*unit) as f64).round() {
                    ticks if ticks.abs() < i64::MAX as f64 => values.append_value(ticks as i64),
                    _ => return Err(self.misfit(&format!("{seconds:e} seconds after 1970"))),
                }
            }
            (Value::Int(number), Values::Wholes(values), DataType::Int64) => {
                values.append_value(*number)
            }
            (Value::Int(number), Values::Floats(values), _) => values.append_value(*number as f64),
            (Value::Float(number), Values::Floats(values), _) => values.append_value(*number),
            (Value::List(list), Values::Lists(_, lengths, items), _) => {
                let before = items.len();
                let pushed = list.iter().try_for_each(|item| items.push_value(item));
                lengths.push(Some(items.len() - before));
                pushed?
            }
            (Value::List(_) | Value::Row(_), ..) => return Err(self.misfit("a table")),
            // In Lua a long that has passed 2^53 has been rounded.
            (Value::Float(number), Values::Wholes(_), _) => {
                self.push_text(&format!("{number:e}"))?
            }
            (scalar, ..) => self.push_text(&scalar.to_string())?,
        }
        Ok(())
    }

    pub fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let array: ArrayRef = match &mut self.values {
            Values::Truths(values) => Arc::new(values.finish()),
            Values::Wholes(values) => Arc::new(values.finish()),
            Values::Floats(values) => Arc::new(values.finish()),
            Values::Decimals(values, ..) => Arc::new(values.finish()),
            Values::Texts(values) => Arc::new(values.finish()),
            Values::Lists(item, lengths, items) => {
                let lengths = std::mem::take(lengths);
                let offsets = OffsetBuffer::from_lengths(lengths.iter().map(|it| it.unwrap_or(0)));
                let present = lengths.iter().map(Option::is_some).collect();
                Arc::new(ListArray::try_new(item.clone(), offsets, items.finish()?, Some(present))?)
            }
        };
        cast_with_options(
            &array,
            &self.data_type,
            &CastOptions { safe: false, ..Default::default() },
        )
    }
}

/// Whole rows: one that has a bad value leaves nothing behind.
pub struct Columns {
    columns: Vec<(String, Column)>,
    kept: Vec<bool>,
}

impl Columns {
    pub fn new<'a>(fields: impl IntoIterator<Item = (&'a Field, Spelling)>) -> Self {
        let column = |(it, spelling): (&Field, _)| {
            (it.name().clone(), Column::new(it.data_type(), spelling))
        };
        Self { columns: fields.into_iter().map(column).collect(), kept: Vec::new() }
    }

    /// `fill` is called with each column's position, and gives it one value.
    pub fn push(
        &mut self,
        mut fill: impl FnMut(usize, &mut Column) -> Result<(), String>,
    ) -> Result<(), String> {
        let filled =
            self.columns.iter_mut().enumerate().try_for_each(|(position, (name, column))| {
                fill(position, column)
                    .map_err(|cause| format!("in column `{}`, {cause}", excerpt(name)))
            });
        self.kept.push(filled.is_ok());
        if filled.is_err() {
            let short =
                self.columns.iter_mut().filter(|(_, column)| column.len() < self.kept.len());
            short.for_each(|(_, column)| column.push_null());
        }
        filled
    }

    /// Takes back the last `rows` that were kept.
    pub fn retract(&mut self, rows: usize) {
        self.kept.iter_mut().rev().filter(|kept| **kept).take(rows).for_each(|kept| *kept = false);
    }

    /// With their number of rows.
    pub fn finish(&mut self) -> Result<(Vec<ArrayRef>, usize), ArrowError> {
        let kept = BooleanArray::from(std::mem::take(&mut self.kept));
        let arrays = self.columns.iter_mut().map(|(_, column)| filter(&column.finish()?, &kept));
        Ok((arrays.collect::<Result<_, _>>()?, kept.true_count()))
    }
}
