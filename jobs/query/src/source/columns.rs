//! One set of columns for many files, matched by name.

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};
use datafusion::logical_expr::type_coercion::binary::type_union_coercion;

use crate::error::position_of;

/// A type that holds the values of both. Where there is none, it is text.
fn wider(one: &DataType, other: &DataType) -> DataType {
    use DataType::{Date32, Float64, List, Null, Struct, Timestamp, Utf8};
    match (one, other) {
        _ if one == other => one.clone(),
        (Null, known) | (known, Null) => known.clone(),
        (List(one), List(other)) => {
            DataType::new_list(wider(one.data_type(), other.data_type()), true)
        }
        (Struct(one), Struct(other)) => {
            let mut fields: Vec<_> = one.iter().map(|it| (**it).clone()).collect();
            merge(&mut fields, other.iter().map(|it| &**it), |name, fields| {
                fields.iter().position(|it| it.name() == name)
            });
            Struct(fields.into_iter().map(|it| it.with_nullable(true)).collect())
        }
        (Date32, time @ Timestamp(_, None)) | (time @ Timestamp(_, None), Date32) => time.clone(),
        (Timestamp(one, zone), Timestamp(other, other_zone))
            if zone.is_some() == other_zone.is_some() =>
        {
            Timestamp(TimeUnit::max(*one, *other), zone.clone())
        }
        _ if one.is_numeric()
            && other.is_numeric()
            && (one.is_floating() || other.is_floating()) =>
        {
            Float64
        }
        _ if one.is_numeric() && other.is_numeric() => {
            type_union_coercion(one, other).unwrap_or(Utf8)
        }
        _ => Utf8,
    }
}

fn merge<'a>(
    fields: &mut Vec<Field>,
    more: impl Iterator<Item = &'a Field>,
    find: impl Fn(&str, &[Field]) -> Option<usize>,
) {
    let known = fields.len();
    for field in more {
        match find(field.name(), &fields[..known]) {
            Some(position) => {
                let data_type = wider(fields[position].data_type(), field.data_type());
                fields[position].set_data_type(data_type);
            }
            None => fields.push(field.clone()),
        }
    }
}

/// Where `name`, which is one of `own`, stands among `others`. Letter case counts only where it
/// tells two of `own` apart.
pub fn counterpart<'a>(
    name: &str,
    mut own: impl Iterator<Item = &'a Field>,
    others: impl Iterator<Item = &'a Field> + Clone,
) -> Option<usize> {
    let position = position_of(name, others.clone().map(|it| it.name().as_str()))?;
    let found = others.clone().nth(position)?.name();
    (found == name || own.all(|it| it.name() != found)).then_some(position)
}

pub fn add(fields: &mut Vec<Field>, more: &[Field]) {
    merge(fields, more.iter(), |name, known| counterpart(name, more.iter(), known.iter()));
}

/// A column for which no sample had a value can hold any, as text.
pub fn settled(field: &Field) -> Field {
    let each = |fields: &Fields| fields.iter().map(|it: &FieldRef| settled(it)).collect();
    field.clone().with_data_type(match field.data_type() {
        DataType::Null => DataType::Utf8,
        DataType::List(item) => DataType::List(settled(item).into()),
        DataType::Struct(fields) if fields.is_empty() => DataType::Utf8,
        DataType::Struct(fields) => DataType::Struct(each(fields)),
        other => other.clone(),
    })
}

/// Numbers only if that loses nothing, as it would of `01`.
pub fn label_type<'a>(mut values: impl Iterator<Item = &'a str>) -> DataType {
    let is_number = |text: &str| text.parse::<i64>().is_ok_and(|number| number.to_string() == text);
    if values.all(is_number) { DataType::Int64 } else { DataType::Utf8 }
}
