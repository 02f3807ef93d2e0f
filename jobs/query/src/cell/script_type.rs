//! Arrow's types as scripts know them.

use arrow::datatypes::{DataType, Field, FieldRef};

/// A type as scripts write it.
pub fn type_name(data_type: &DataType) -> String {
    let field = |it: &FieldRef| format!("{}:{}", it.name(), type_name(it.data_type()));
    match data_type {
        DataType::Boolean => "bool".into(),
        DataType::Int8 => "byte".into(),
        DataType::Int16 => "short".into(),
        DataType::Int32 => "int".into(),
        DataType::Int64 => "long".into(),
        DataType::Float32 => "float".into(),
        DataType::Float64 => "double".into(),
        DataType::Decimal128(precision, scale) => format!("decimal({precision}, {scale})"),
        DataType::Utf8 | DataType::Utf8View | DataType::LargeUtf8 => "string".into(),
        DataType::Binary | DataType::BinaryView | DataType::LargeBinary => "binary".into(),
        DataType::Date32 => "date".into(),
        DataType::Timestamp(_, None) => "timestamp".into(),
        DataType::Timestamp(_, Some(_)) => "timestamptz".into(),
        DataType::List(item) | DataType::LargeList(item) => type_name(item.data_type()) + "[]",
        DataType::Struct(fields) => {
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", "))
        }
        DataType::Map(entries, _) if let DataType::Struct(pair) = entries.data_type() => {
            format!("map({}, {})", type_name(pair[0].data_type()), type_name(pair[1].data_type()))
        }
        DataType::Time64(_) => "time".into(),
        other => other.to_string(),
    }
}

/// What `map(key, value)` stands for.
pub fn map_of(key: DataType, value: DataType) -> DataType {
    let pair = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Field::new_struct("entries", pair, false).into(), false)
}
