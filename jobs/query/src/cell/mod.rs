//! Single values: as files spell them, as user code sees them, and on their way into arrays.
//!
//! One rule holds throughout: a value is read exactly, or refused with a cause. What could be
//! read in two ways, such as `1,234` or `01/02/2026`, is refused until its file or an option tells.

mod column;
mod doubt;
mod guess;
mod number;
mod script_type;
mod time;
mod value;

use serde::{Deserialize, Serialize};

pub use self::{
    column::{Column, Columns},
    doubt::Doubt,
    guess::Guess,
    number::Mark,
    script_type::{map_of, type_name},
    time::{Order, UTC, micros_in_utc},
    value::{Row, Rows, Value},
};

/// How a column's numbers and dates are written, as far as that is known.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spelling {
    pub mark: Option<Mark>,
    /// Whether `1.234` is ambiguous too, as in a CSV file with semicolons.
    pub doubts_points: bool,
    pub order: Option<Order>,
    /// A year of two digits is read only if the script has given the order.
    pub has_short_years: bool,
    /// Where the type was only guessed, `007` is refused rather than made 7.
    pub keeps_codes: bool,
    /// Only where a script has named a column's type, since the currency is lost.
    pub reads_money: bool,
}

/// What stands for a missing value in a column that is not text.
fn is_missing(text: &str) -> bool {
    ["", "NA", "N/A", "#N/A", "NULL", "\\N", "-"].iter().any(|it| text.eq_ignore_ascii_case(it))
}

fn truth(text: &str) -> Option<bool> {
    [true, false]
        .into_iter()
        .find(|it| text.eq_ignore_ascii_case(if *it { "true" } else { "false" }))
}
