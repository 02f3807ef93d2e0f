//! A sum of doubles that rounds nothing, so that taking a value back leaves no trace of it: not of a
//! mistyped 1e30, and not of a NaN. It is one of Shewchuk's expansions ("Adaptive Precision
//! Floating-Point Arithmetic", 1997): a few doubles whose bits do not overlap.

use serde::{Deserialize, Serialize};

/// Values from here on are summed apart and scaled down, so that no partial sum overflows.
const HUGE: f64 = 1e280;
const SCALE: f64 = (1_u128 << 100) as f64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Exact {
    /// Both in rising order of magnitude.
    usual: Vec<f64>,
    huge: Vec<f64>,
    /// How many of the values are −∞, ∞ and NaN.
    endless: [i64; 3],
}

fn grow(parts: &mut Vec<f64>, mut value: f64) {
    parts.retain_mut(|part| {
        let (large, small) = if value.abs() < part.abs() { (*part, value) } else { (value, *part) };
        value = large + small;
        *part = small - (value - large);
        *part != 0.0
    });
    parts.extend((value != 0.0).then_some(value));
}

/// To the nearest double, and so the same however the sum was split into parts.
fn rounded(parts: &[f64]) -> f64 {
    let (mut rest, mut sum, mut error) = (parts.iter().rev(), 0.0, 0.0);
    while error == 0.0
        && let Some(part) = rest.next()
    {
        let next = sum + part;
        (error, sum) = (part - (next - sum), next);
    }
    // What looked like a tie is none if more follows on the same side.
    let beyond = sum + 2.0 * error;
    if rest.next().is_some_and(|it| it.signum() == error.signum()) && beyond - sum == 2.0 * error {
        beyond
    } else {
        sum
    }
}

impl Exact {
    /// `sign` is 1, or −1 to take it back.
    pub fn add(&mut self, value: f64, sign: i64) {
        match value.abs() {
            ..HUGE => grow(&mut self.usual, value * sign as f64),
            HUGE..f64::INFINITY => grow(&mut self.huge, value / SCALE * sign as f64),
            _ => self.endless[if value.is_nan() { 2 } else { usize::from(value > 0.0) }] += sign,
        }
    }

    pub fn add_product(&mut self, one: f64, other: f64, sign: i64) {
        let product = one * other;
        self.add(product, sign);
        if product.is_finite() {
            self.add(one.mul_add(other, -product), sign);
        }
    }

    fn parts(&self) -> impl Iterator<Item = f64> + Clone {
        self.usual.iter().copied().chain(self.huge.iter().map(|it| it * SCALE))
    }

    pub fn value(&self) -> f64 {
        match self.endless {
            [0, 0, 0] => rounded(&self.huge) * SCALE + rounded(&self.usual),
            [_, 0, 0] => f64::NEG_INFINITY,
            [0, _, 0] => f64::INFINITY,
            _ => f64::NAN,
        }
    }

    /// `count` times the sum of the squared distances from the mean, with nothing lost to cancellation.
    pub fn scatter(count: i64, sum: &Self, squares: &Self) -> f64 {
        let mut scatter = Self { endless: [0, 0, squares.endless.iter().sum()], ..Self::default() };
        squares.parts().for_each(|part| scatter.add_product(part, count as f64, 1));
        sum.parts()
            .for_each(|one| sum.parts().for_each(|other| scatter.add_product(one, other, -1)));
        scatter.value()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn what_is_taken_back_leaves_no_trace(
            kept in vec((-1_i64 << 52..1 << 52, 0..60_u32), 0..20),
            passing in vec(prop_oneof![any::<f64>(), Just(f64::NAN), Just(f64::INFINITY), Just(f64::MAX)], 0..20),
        ) {
            let (mut sum, kept) = (Exact::default(), Vec::from_iter(kept.iter().map(|(it, shift)| i128::from(*it) << shift)));
            passing.iter().for_each(|it| sum.add(*it, 1));
            kept.iter().for_each(|it| sum.add(*it as f64, 1));
            passing.iter().for_each(|it| sum.add(*it, -1));
            prop_assert_eq!(sum.value(), kept.iter().sum::<i128>() as f64);
        }
    }

    #[test]
    fn a_small_spread_of_large_values_is_not_cancelled_away() {
        let (mut sum, mut squares) = (Exact::default(), Exact::default());
        for value in [1e15 - 1.0, 1e15, 1e15 + 1.0] {
            sum.add(value, 1);
            squares.add_product(value, value, 1);
        }
        assert_eq!(Exact::scatter(3, &sum, &squares), 6.0);
    }
}
