//! Values as bytes. The log holds these, so the layout is fixed:
//!
//! ```text
//! cell   = 00 (NULL) | 01 body
//! body   = a bool as 00 or 01
//!        | a number, date or time, big-endian, with its top bit flipped unless it is unsigned
//!        | text or binary, with 00 written as 00 FF, and then 00 00
//!        | a struct's cells
//!        | a list's cells, or a map's as structs of a key and a value, and then 02
//! ```
//!
//! A key or a row is its cells, end to end. Keys sort as their bytes do.

use arrow::{
    array::{ArrayData, BooleanBufferBuilder},
    buffer::Buffer,
    datatypes::DataType,
    error::ArrowError,
    util::bit_util::get_bit,
};

pub const NULL: u8 = 0;
pub const PRESENT: u8 = 1;
const END_OF_LIST: u8 = 2;

fn sign_mask(data_type: &DataType) -> u8 {
    if data_type.is_unsigned_integer() { 0 } else { 0x80 }
}

fn span(data: &ArrayData, row: usize) -> std::ops::Range<usize> {
    let offsets = data.buffer::<i32>(0);
    offsets[row] as usize..offsets[row + 1] as usize
}

/// `data` is of a [storable](super::storable) type.
pub fn write(data: &ArrayData, row: usize, to: &mut Vec<u8>) {
    if data.is_null(row) {
        return to.push(NULL);
    }
    to.push(PRESENT);
    let at = data.offset() + row;
    match data.data_type() {
        DataType::Boolean => to.push(get_bit(&data.buffers()[0], at).into()),
        DataType::Utf8 | DataType::Binary => {
            for run in data.buffers()[1][span(data, row)].split_inclusive(|byte| *byte == 0) {
                to.extend_from_slice(run);
                to.extend(run.ends_with(&[0]).then_some(0xff));
            }
            to.extend([0, 0]);
        }
        DataType::Struct(_) => data.child_data().iter().for_each(|field| write(field, at, to)),
        DataType::List(_) | DataType::Map(..) => {
            span(data, row).for_each(|item| write(&data.child_data()[0], item, to));
            to.push(END_OF_LIST);
        }
        fixed => {
            let (width, first) = (fixed.primitive_width().unwrap_or(1), to.len());
            to.extend(data.buffers()[0][at * width..][..width].iter().rev());
            to[first] ^= sign_mask(fixed);
        }
    }
}

/// The number, if `cell` is that of a `long`.
pub fn as_long(cell: &[u8]) -> Option<i64> {
    Some(i64::from_be_bytes(cell.strip_prefix(&[PRESENT])?.try_into().ok()?) ^ i64::MIN)
}

/// Builds an array of cells.
pub struct Reader {
    data_type: DataType,
    present: BooleanBufferBuilder,
    values: Vec<u8>,
    offsets: Vec<i32>,
    children: Vec<Self>,
}

impl Reader {
    pub fn new(data_type: &DataType) -> Self {
        let children = match data_type {
            DataType::Struct(fields) => fields.iter().map(|it| Self::new(it.data_type())).collect(),
            DataType::List(item) | DataType::Map(item, _) => vec![Self::new(item.data_type())],
            _ => Vec::new(),
        };
        let (data_type, present) = (data_type.clone(), BooleanBufferBuilder::new(0));
        Self { data_type, present, values: Vec::new(), offsets: vec![0], children }
    }

    /// Takes one cell off the front of `bytes`. `None` if there is none of this type.
    pub fn take(&mut self, bytes: &mut &[u8]) -> Option<()> {
        let is_present = *bytes.split_off_first()? == PRESENT;
        self.present.append(is_present);
        match &self.data_type {
            DataType::Boolean if is_present => self.values.push(*bytes.split_off_first()?),
            DataType::Boolean => self.values.push(0),
            DataType::Utf8 | DataType::Binary => {
                let mut goes_on = is_present;
                while goes_on {
                    self.values.extend_from_slice(bytes.split_off(..memchr::memchr(0, bytes)?)?);
                    goes_on = bytes.split_off(..2)?[1] != 0;
                    self.values.extend(goes_on.then_some(0));
                }
                self.offsets.push(self.values.len().try_into().ok()?);
            }
            DataType::Struct(_) => {
                for field in &mut self.children {
                    if is_present { field.take(bytes)? } else { field.take(&mut &[NULL][..])? }
                }
            }
            DataType::List(_) | DataType::Map(..) => {
                while is_present && *bytes.first()? != END_OF_LIST {
                    self.children[0].take(bytes)?;
                }
                bytes.split_off(..usize::from(is_present))?;
                self.offsets.push(self.children[0].present.len().try_into().ok()?);
            }
            fixed if is_present => {
                self.values.extend(bytes.split_off(..fixed.primitive_width()?)?.iter().rev());
                *self.values.last_mut()? ^= sign_mask(fixed);
            }
            fixed => self.values.resize(self.values.len() + fixed.primitive_width()?, 0),
        }
        Some(())
    }

    pub fn finish(mut self) -> Result<ArrayData, ArrowError> {
        let buffers = match self.data_type {
            DataType::Boolean => vec![self.values.iter().map(|it| *it != 0).collect()],
            DataType::Utf8 | DataType::Binary => {
                vec![Buffer::from_vec(self.offsets), Buffer::from_vec(self.values)]
            }
            DataType::Struct(_) => Vec::new(),
            DataType::List(_) | DataType::Map(..) => vec![Buffer::from_vec(self.offsets)],
            _ => vec![Buffer::from_vec(self.values)],
        };
        ArrayData::builder(self.data_type)
            .len(self.present.len())
            .nulls(Some(self.present.finish().into()))
            .buffers(buffers)
            .child_data(self.children.into_iter().map(Self::finish).collect::<Result<_, _>>()?)
            .align_buffers(true)
            .build()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::{
        array::*,
        datatypes::{Field, Int32Type},
    };
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn cell(array: &dyn Array, row: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&array.to_data(), row, &mut bytes);
        bytes
    }

    type Row = (i64, String, Option<bool>, Option<Vec<Option<i32>>>);

    fn structs(rows: &[Row]) -> StructArray {
        let columns: [ArrayRef; 4] = [
            Arc::new(Int64Array::from_iter_values(rows.iter().map(|it| it.0))),
            Arc::new(StringArray::from_iter_values(rows.iter().map(|it| &it.1))),
            Arc::new(BooleanArray::from_iter(rows.iter().map(|it| it.2))),
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
                rows.iter().map(|it| it.3.clone()),
            )),
        ];
        let fields = columns.iter().map(|it| Field::new("", it.data_type().clone(), true));
        StructArray::new(fields.collect(), columns.into(), None)
    }

    #[test]
    fn the_layout_is_fixed() {
        let row = structs(&[(-2, "a\0".into(), None, Some(vec![Some(1), None]))]);
        let expected = "01 017ffffffffffffffe 016100ff0000 00 0101800000010002";
        assert_eq!(as_long(&cell(row.column(0), 0)), Some(-2));
        assert_eq!(hex::encode(cell(&row, 0)), expected.replace(' ', ""));
    }

    proptest! {
        #[test]
        fn cells_sort_as_their_values_do_and_read_back(
            rows in vec((prop_oneof![-2..2_i64, any::<i64>()], "[\0aé]{0,3}", any::<Option<bool>>(), option::of(vec(any::<Option<i32>>(), 0..3))), 2..9),
        ) {
            let (array, rows) = (structs(&rows).slice(1, rows.len() - 1), &rows[1..]);
            let mut reader = Reader::new(array.data_type());
            for (number, row) in rows.iter().enumerate() {
                let (bytes, order) = (cell(&array, number), (row.0, &row.1).cmp(&(rows[0].0, &rows[0].1)));
                prop_assert!(order.is_eq() || bytes.cmp(&cell(&array, 0)) == order);
                prop_assert_eq!(Reader::new(array.data_type()).take(&mut &bytes[..bytes.len() - 1]), None);
                reader.take(&mut &bytes[..]).unwrap();
            }
            prop_assert_eq!(reader.finish().unwrap(), array.to_data());
        }
    }
}
