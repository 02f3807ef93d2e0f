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
    typed: usize,
    others: usize,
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
        let is_typed = !is_text
            || [Mark::Point, Mark::Comma]
                .into_iter()
                .any(|mark| number::plain(text, mark).is_some())
            || [Order::Day, Order::Month]
                .into_iter()
                .any(|order| time::moment(text, order).is_some());
        *(if is_typed { &mut self.typed } else { &mut self.others }) += 1;
        if !is_typed && self.misfit.is_none() {
            self.misfit = Some(excerpt(text));
        }
    }

    /// `None` if it is not text.
    pub fn doubt(&self) -> Option<Doubt> {
        let cause = match self.misfit.as_ref().or(self.decisive.as_ref()) {
            Some(value) => format!("is read as text, since it has `{value}`"),
            None if self.typed == 0 => {
                "is read as text, since its first lines have no value for it".into()
            }
            None => return None,
        };
        Some(Doubt { cause, is_grave: self.misfit.is_some() && self.typed > self.others })
    }
}
