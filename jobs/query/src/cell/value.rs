//! Rows as user code sees them, in Lua and in Rust.

use std::{fmt, ops::Index, sync::Arc};

use arrow::{
    array::{Array, ArrayRef, AsArray},
    compute::cast,
    datatypes::{DataType, Float64Type, Int64Type, TimeUnit},
    error::ArrowError,
    util::display::array_value_to_string,
};

/// One value of a [`Row`].
///
/// A timestamp is a `Float` of seconds since 1970. A date, and whatever has no variant, is its text.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub enum Value {
    /// SQL's NULL.
    #[default]
    Null,
    /// A `bool`.
    Bool(bool),
    /// A whole number of any width.
    Int(i64),
    /// A `float`, a `double`, or a decimal of up to 15 digits.
    Float(f64),
    /// A `string`.
    Text(String),
    /// A list.
    List(Vec<Value>),
    /// A struct, or a map.
    Row(Row),
}

/// Values by column name. `row["name"]` matches in any letter case, and is NULL if there is none.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Row(pub(crate) Vec<(Arc<str>, Value)>);

impl Row {
    /// This row with `name` set to `value`.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        match self.position(name) {
            Some(position) => self.0[position].1 = value.into(),
            None => self.0.push((name.into(), value.into())),
        }
        self
    }

    /// Its names and values, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    fn position(&self, name: &str) -> Option<usize> {
        let names = || self.0.iter().map(|(name, _)| &**name);
        names().position(|it| it == name).or_else(|| {
            let name = name.to_lowercase();
            names().position(|it| it.to_lowercase() == name)
        })
    }
}

impl Index<&str> for Row {
    type Output = Value;

    fn index(&self, name: &str) -> &Value {
        self.position(name).map_or(&Value::Null, |position| &self.0[position].1)
    }
}

impl Value {
    /// The text, if it is one.
    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// The `bool`, if it is one.
    pub fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(truth) = self { Some(*truth) } else { None }
    }

    /// The number, if it is a whole one.
    pub fn as_i64(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    /// The number, if it is one.
    pub fn as_f64(&self) -> Option<f64> {
        if let Self::Float(number) = self { Some(*number) } else { Some(self.as_i64()? as f64) }
    }

    /// About what it takes in memory.
    pub(crate) fn bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Text(text) => text.len(),
                Self::List(list) => list.iter().map(Self::bytes).sum(),
                Self::Row(row) => row.bytes(),
                _ => 0,
            }
    }

    pub(crate) fn all_of(array: &dyn Array) -> Result<Vec<Self>, ArrowError> {
        fn each<T: Into<Value>>(values: impl IntoIterator<Item = Option<T>>) -> Vec<Value> {
            values.into_iter().map(Value::from).collect()
        }
        let present = |value: &dyn Fn(usize) -> Result<Self, ArrowError>| {
            (0..array.len())
                .map(|it| if array.is_null(it) { Ok(Self::Null) } else { value(it) })
                .collect::<Result<Vec<_>, _>>()
        };
        Ok(match array.data_type() {
            DataType::Null => vec![Self::Null; array.len()],
            DataType::Boolean => each(array.as_boolean()),
            DataType::Int64 => each(array.as_primitive::<Int64Type>()),
            DataType::Float64 => each(array.as_primitive::<Float64Type>()),
            DataType::Utf8 => each(array.as_string::<i32>()),
            DataType::Utf8View => each(array.as_string_view()),
            DataType::Dictionary(_, values) => Self::all_of(&cast(array, values)?)?,
            kind if kind.is_integer() && *kind != DataType::UInt64 => {
                Self::all_of(&cast(array, &DataType::Int64)?)?
            }
            kind if kind.is_numeric() => {
                present(&|it| Ok(Self::number(array_value_to_string(array, it)?)))?
            }
            DataType::Timestamp(_, zone) => {
                let micros =
                    cast(array, &DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))?;
                let seconds = |micros: i64| Self::Float(micros as f64 / 1e6);
                each(
                    cast(&micros, &DataType::Int64)?
                        .as_primitive::<Int64Type>()
                        .iter()
                        .map(|it| it.map(seconds)),
                )
            }
            DataType::List(_) => {
                present(&|it| Self::all_of(&array.as_list::<i32>().value(it)).map(Self::List))?
            }
            DataType::LargeList(item) | DataType::FixedSizeList(item, _) => {
                Self::all_of(&cast(array, &DataType::List(item.clone()))?)?
            }
            DataType::Struct(fields) => {
                let names = fields.iter().map(|field| field.name().as_str());
                let rows = Rows::of(names, array.as_struct().columns(), array.len())?;
                each(rows.enumerate().map(|(it, row)| array.is_valid(it).then_some(Self::Row(row))))
            }
            DataType::Map(..) => present(&|it| {
                let entries = array.as_map().value(it);
                let keys =
                    Self::all_of(entries.column(0))?.into_iter().map(|key| key.to_string().into());
                Ok(Self::Row(Row(keys.zip(Self::all_of(entries.column(1))?).collect())))
            })?,
            _ => present(&|it| array_value_to_string(array, it).map(Self::Text))?,
        })
    }

    /// It stays text if no other variant holds all its digits.
    fn number(text: String) -> Self {
        const EXACT_DIGITS: usize = 15;
        let digits = text.trim_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
        let float = text.parse().ok().filter(|_| digits <= EXACT_DIGITS).map(Self::Float);
        text.parse().ok().map(Self::Int).or(float).unwrap_or(Self::Text(text))
    }
}

impl Row {
    pub(crate) fn bytes(&self) -> usize {
        self.0.iter().map(|(name, value)| size_of_val(name) + value.bytes()).sum()
    }
}

/// The rows of some arrays.
#[derive(Default)]
pub struct Rows {
    columns: Vec<(Arc<str>, std::vec::IntoIter<Value>)>,
    left: usize,
}

impl Rows {
    pub fn of<'a>(
        names: impl IntoIterator<Item = &'a str>,
        arrays: &[ArrayRef],
        rows: usize,
    ) -> Result<Self, ArrowError> {
        let column =
            |(name, array): (&str, &ArrayRef)| Ok((name.into(), Value::all_of(array)?.into_iter()));
        let columns =
            names.into_iter().zip(arrays).map(column).collect::<Result<_, ArrowError>>()?;
        Ok(Self { columns, left: rows })
    }
}

impl Iterator for Rows {
    type Item = Row;

    fn next(&mut self) -> Option<Row> {
        self.left = self.left.checked_sub(1)?;
        let values =
            self.columns.iter_mut().map(|(name, it)| (name.clone(), it.next().unwrap_or_default()));
        Some(Row(values.collect()))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("NULL"),
            Self::Bool(truth) => truth.fmt(f),
            Self::Int(number) => number.fmt(f),
            Self::Float(number) => number.fmt(f),
            Self::Text(text) => f.write_str(text),
            Self::List(list) => {
                write!(f, "[{}]", list.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Row(row) => row.fmt(f),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.iter().map(|(name, value)| format!("{name} = {value}")).collect();
        write!(f, "{{{}}}", pairs.join(", "))
    }
}

macro_rules! value_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for Value {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from!(bool => Bool, i32 => Int, u32 => Int, i64 => Int, f64 => Float);
value_from!(&str => Text, &String => Text, String => Text);

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        number.try_into().map_or_else(|_| Self::Text(number.to_string()), Self::Int)
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::TimestampMillisecondArray;

    use super::*;

    #[test]
    fn a_timestamp_is_a_float_on_the_second_too() {
        let values = Value::all_of(&TimestampMillisecondArray::from(vec![2000, 2500])).unwrap();
        assert_eq!(values, [Value::Float(2.0), Value::Float(2.5)]);
    }
}
