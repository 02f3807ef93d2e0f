//! What one aggregate function remembers of one group, in a few numbers.

use arrow::{array::ArrayData, datatypes::i256};
use bytes::Bytes;
use dunlin_query::stream::cells;
use serde::{Deserialize, Serialize};

use super::exact::Exact;
use crate::plan::Function;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Accumulator {
    /// Of the values that are not NULL.
    count: i64,
    /// It wraps, as DataFusion's does, and so comes back.
    whole: i128,
    /// Of the values, and of their squares.
    floats: Option<Box<[Exact; 2]>>,
    /// The key of the first row's entry, and its value's cell.
    pub first: Option<(Bytes, Bytes)>,
}

/// The cell of a number whose bytes, most significant first, are given.
fn write_number(bytes: &[u8], is_signed: bool, to: &mut Vec<u8>) {
    to.extend([cells::PRESENT, if is_signed { bytes[0] ^ 0x80 } else { bytes[0] }]);
    to.extend(&bytes[1..]);
}

impl Accumulator {
    /// The value is not NULL, and is of the type that the function sums in.
    pub fn add(&mut self, function: &Function, values: &ArrayData, row: usize, sign: i64) {
        self.count += sign;
        let whole = match function {
            Function::Count | Function::First { .. } => return,
            Function::SumOfWholes(_) => values.buffer::<i64>(0)[row].into(),
            Function::SumOfDecimals | Function::MeanOfDecimals(_) => values.buffer::<i128>(0)[row],
            Function::SumOfFloats | Function::MeanOfFloats | Function::Variance { .. } => {
                let (value, [sum, squares]) =
                    (values.buffer::<f64>(0)[row], &mut **self.floats.get_or_insert_default());
                sum.add(value, sign);
                if matches!(function, Function::Variance { .. }) {
                    squares.add_product(value, value, sign);
                }
                return;
            }
        };
        self.whole = self.whole.wrapping_add(whole.wrapping_mul(sign.into()));
    }

    fn float(&self, function: &Function) -> Option<f64> {
        let ([sum, squares], count) = (self.floats.as_deref()?, self.count as f64);
        Some(match *function {
            Function::MeanOfFloats => sum.value() / count,
            Function::Variance { is_of_sample: true, .. } if self.count == 1 => return None,
            Function::Variance { is_of_sample, is_rooted } => {
                let divisor = count * (count - f64::from(u8::from(is_of_sample)));
                let variance = Exact::scatter(self.count, sum, squares) / divisor;
                if is_rooted { variance.sqrt() } else { variance }
            }
            _ => sum.value(),
        })
    }

    /// Its result, as a cell.
    pub fn write(&self, function: &Function, to: &mut Vec<u8>) {
        match (function, &self.first) {
            (Function::Count, _) => write_number(&self.count.to_be_bytes(), true, to),
            (Function::First { .. }, Some((_, cell))) => to.extend(cell),
            _ if self.count <= 0 => to.push(cells::NULL),
            (Function::SumOfWholes(is_signed), _) => {
                write_number(&(self.whole as i64).to_be_bytes(), *is_signed, to)
            }
            (Function::SumOfDecimals, _) => write_number(&self.whole.to_be_bytes(), true, to),
            (Function::MeanOfDecimals(digits), _) => {
                let scaled =
                    i256::from_i128(self.whole).wrapping_mul(i256::from(10).wrapping_pow(*digits));
                write_number(
                    &scaled.wrapping_div(self.count.into()).as_i128().to_be_bytes(),
                    true,
                    to,
                )
            }
            _ => match self.float(function) {
                Some(value) => write_number(&value.to_be_bytes(), true, to),
                None => to.push(cells::NULL),
            },
        }
    }
}
