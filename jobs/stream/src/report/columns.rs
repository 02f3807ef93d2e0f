//! Making a report's rows of its columns.

use std::{sync::Arc, time::Duration};

use arrow::{
    array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray},
    datatypes::{Field, Schema},
};

use crate::Result;

pub fn texts<T: AsRef<str>>(values: impl Iterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values))
}

pub fn counts(values: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values.map(|it| it as i64)))
}

pub fn flags(values: impl Iterator<Item = bool>) -> ArrayRef {
    Arc::new(BooleanArray::from_iter(values.map(Some)))
}

pub fn seconds(values: impl Iterator<Item = Duration>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(values.map(|it| it.as_millis() as f64 / 1000.0)))
}

pub fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    let fields =
        columns.each_ref().map(|(name, it)| Field::new(*name, it.data_type().clone(), true));
    Ok(RecordBatch::try_new(
        Schema::new(fields.to_vec()).into(),
        columns.map(|(_, it)| it).to_vec(),
    )?)
}
