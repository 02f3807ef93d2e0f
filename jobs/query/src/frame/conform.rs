//! Which types a column may have, and which values may go into it.

use std::sync::Arc;

use arrow::{
    array::{Array, ArrayRef, AsArray},
    compute::{CastOptions, cast, kernels::cmp::distinct},
    datatypes::{DataType, Field, FieldRef, Fields, TimeUnit},
    util::display::array_value_to_string,
};
use datafusion::common::nested_struct::cast_column;

use crate::{Error, cell::type_name, error::excerpt};

/// The type that a column has for values of `data_type`, if it can have any.
pub fn storable(data_type: &DataType) -> Option<DataType> {
    use DataType::*;
    let field = |it: &FieldRef| Some(Field::new(it.name(), storable(it.data_type())?, true));
    Some(match data_type {
        Null | Utf8 | Utf8View | LargeUtf8 => Utf8,
        Binary | BinaryView | LargeBinary | FixedSizeBinary(_) => Binary,
        Dictionary(_, values) => storable(values)?,
        List(item) | LargeList(item) | FixedSizeList(item, _) => {
            DataType::new_list(storable(item.data_type())?, true)
        }
        Struct(fields) if !fields.is_empty() => {
            Struct(fields.iter().map(field).collect::<Option<_>>()?)
        }
        Map(entries, _) => {
            let Struct(pair) = entries.data_type() else { return None };
            crate::cell::map_of(storable(pair[0].data_type())?, storable(pair[1].data_type())?)
        }
        Date32 | Date64 => Date32,
        Time32(_) | Time64(_) => Time64(TimeUnit::Microsecond),
        Timestamp(TimeUnit::Second, zone) => Timestamp(TimeUnit::Microsecond, zone.clone()),
        Boolean | Timestamp(..) | Float32 | Float64 | Decimal128(..) => data_type.clone(),
        whole if whole.is_integer() => whole.clone(),
        _ => return None,
    })
}

/// Arrow would also make a date of a number, a list of a single value, and drop a struct's field.
fn may_become(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let has_place = |from: &FieldRef, to: &Fields| {
        to.find(from.name()).is_some_and(|(_, to)| may_become(from.data_type(), to.data_type()))
    };
    match (from, to) {
        (Null, _) => true,
        (Dictionary(_, values), _) => may_become(values, to),
        (List(from) | LargeList(from) | FixedSizeList(from, _), List(to)) => {
            may_become(from.data_type(), to.data_type())
        }
        (Struct(from), Struct(to)) => from.iter().all(|field| has_place(field, to)),
        (Map(from, _), Map(to, _)) => match (from.data_type(), to.data_type()) {
            (Struct(from), Struct(to)) => {
                from.iter().zip(to).all(|(from, to)| may_become(from.data_type(), to.data_type()))
            }
            _ => false,
        },
        _ if from.is_nested() || to.is_nested() => false,
        _ if from.is_string() || to.is_string() => true,
        _ if from.is_numeric() || to.is_numeric() => from.is_numeric() && to.is_numeric(),
        _ => {
            from == to
                || from.is_temporal() && to.is_temporal()
                || from.is_binary() && to.is_binary()
        }
    }
}

/// The first value, at any depth, that has lost a fraction or a time of day in becoming `after`.
fn first_cut(before: &dyn Array, after: &dyn Array) -> Result<Option<String>, Error> {
    let (from, to) = (before.data_type(), after.data_type());
    match (from, to) {
        (DataType::List(_), DataType::List(_)) => {
            let items = |list: &dyn Array| {
                let list = list.as_list::<i32>();
                let (first, last) = (list.offsets()[0], list.offsets()[list.len()]);
                list.values().slice(first as usize, (last - first) as usize)
            };
            first_cut(&items(before), &items(after))
        }
        (DataType::Map(..), DataType::Map(..))
            if before.as_map().values().len() == after.as_map().values().len() =>
        {
            first_cut(before.as_map().values(), after.as_map().values())
        }
        (DataType::Struct(fields), DataType::Struct(_)) => {
            let pairs = fields.iter().zip(before.as_struct().columns());
            let mut cuts = pairs.filter_map(|(field, before)| {
                first_cut(before, after.as_struct().column_by_name(field.name())?).transpose()
            });
            cuts.next().transpose()
        }
        _ if to.is_integer() && from.is_numeric() && !from.is_integer()
            || *to == DataType::Date32 && matches!(from, DataType::Timestamp(..)) =>
        {
            let changed = distinct(&before, &cast(after, from)?)?;
            let row = changed.values().set_indices().next();
            Ok(row.map(|row| array_value_to_string(before, row)).transpose()?)
        }
        _ => Ok(None),
    }
}

/// `values` as those of `column`, or why they are not.
pub fn conform(values: &ArrayRef, column: &Field) -> Result<ArrayRef, Error> {
    let (from, to) = (values.data_type(), column.data_type());
    let refusal = |cause: String| {
        Error::Failed(format!("`{}` is of type {}, {cause}", column.name(), type_name(to)))
    };
    if !column.is_nullable() && values.logical_null_count() > 0 {
        return Err(format!("`{}` cannot be NULL", column.name()).into());
    } else if from == to {
        return Ok(Arc::clone(values));
    } else if !may_become(from, to) {
        return Err(refusal(format!("and takes no {}", type_name(from))));
    }
    let strictly = CastOptions { safe: false, ..Default::default() };
    let misfit = |value: String| refusal(format!("which `{}` is not", excerpt(&value)));
    match cast_column(values, to, &strictly) {
        Ok(cast) => first_cut(values, &cast)?.map_or(Ok(cast), |value| Err(misfit(value))),
        Err(error) => {
            let fails = |row: &usize| cast_column(&values.slice(*row, 1), to, &strictly).is_err();
            match (0..values.len()).find(fails) {
                Some(row) => Err(misfit(array_value_to_string(values, row)?)),
                None => Err(refusal(format!("and {}", Error::from(error)))),
            }
        }
    }
}
