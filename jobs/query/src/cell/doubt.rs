//! Why a column that looks like numbers or dates has been taken for text.

use super::{Mark, Order, number, time};
use crate::error::excerpt;

/// Enough to tell what most of a column is like.
const COUNTED_VALUES: usize = 200;

#[derive(Debug, Clone)]
pub struct Doubt {
    /// Follows the column's name.
    pub cause: String,
    /// Whether a few values have spoiled it, which is worth a warning unasked.
    pub is_grave: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Evidence {
    /// Numbers, dates, money and percentages.
    typed: usize,
    others: usize,
    has_dates: bool,
    /// The first value that is neither a number nor a date.
    misfit: Option<String>,
    /// The value at which no type but text was left.
    decisive: Option<String>,
}

impl Evidence {
    /// `is_text` is what the column is, now that it has `text`.
    pub fn see(&mut self, text: &str, is_text: bool) {
        let is_decisive = is_text && self.decisive.is_none();
        if is_decisive {
            self.decisive = Some(excerpt(text));
        } else if self.typed + self.others >= COUNTED_VALUES {
            return;
        }
        // Until then the values are all of a kind, so the first stands for them.
        if !is_text && self.typed > 0 {
            self.typed += 1;
            return;
        }
        let is_number = |text: &str| {
            [Mark::Point, Mark::Comma].into_iter().any(|mark| number::plain(text, mark).is_some())
        };
        let is_date =
            || [Order::Day, Order::Month].into_iter().any(|it| time::moment(text, it).is_some());
        let is_amount = || {
            let bare = text.strip_suffix('%').map(|it| it.trim().into()).or(number::of_money(text));
            bare.is_some_and(|it: String| is_number(&it))
        };
        if is_number(text) {
            self.typed += 1;
        } else if is_date() {
            (self.typed, self.has_dates) = (self.typed + 1, true);
        } else if !is_text {
            self.typed += 1;
        } else {
            *(if is_amount() { &mut self.typed } else { &mut self.others }) += 1;
            self.misfit.get_or_insert_with(|| excerpt(text));
        }
    }

    /// `None` if it is not text.
    pub fn doubt(&self) -> Option<Doubt> {
        let cause = match self.misfit.as_ref().or(self.decisive.as_ref()) {
            Some(value) if value.ends_with('%') => {
                format!(
                    "is read as text, since it has `{value}` (`rtrim(…, '%')::double` is its number)"
                )
            }
            Some(value) => format!("is read as text, since it has `{value}`"),
            None if self.typed == 0 => {
                "is read as text, since its first lines have no value for it".into()
            }
            None => return None,
        };
        // Numbers alone are text only if they are codes, such as `007`.
        let is_spoiled = self.misfit.is_some() || self.has_dates;
        Some(Doubt { cause, is_grave: is_spoiled && self.typed > self.others })
    }
}
