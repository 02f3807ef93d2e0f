//! Schemas and batches in the types that every driver can read.

use arrow::{
    array::{RecordBatch, RecordBatchOptions},
    compute::cast,
    datatypes::{DataType, Field, FieldRef, Schema, SchemaRef},
    error::ArrowError,
};

/// Java's Arrow has no views, and a plan may learn more of nulls than was known when it was described.
fn portable(field: &FieldRef) -> FieldRef {
    let data_type = match field.data_type() {
        DataType::Utf8View => DataType::Utf8,
        DataType::BinaryView => DataType::Binary,
        DataType::Dictionary(_, values) => {
            return portable(&Field::new(field.name(), (**values).clone(), true).into());
        }
        DataType::List(item) => DataType::List(portable(item)),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(portable).collect()),
        other => other.clone(),
    };
    Field::new(field.name(), data_type, true).into()
}

pub fn portable_schema(schema: &Schema) -> SchemaRef {
    Schema::new(schema.fields().iter().map(portable).collect::<Vec<_>>()).into()
}

/// `batch`, cast to the [`portable_schema`] of its own.
pub fn converted(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch, ArrowError> {
    let columns = batch
        .columns()
        .iter()
        .zip(schema.fields())
        .map(|(column, field)| cast(column, field.data_type()));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_, _>>()?, &options)
}
