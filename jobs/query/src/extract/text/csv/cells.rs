//! One record into its cells.
//!
//! Arrow's reader is not used, since it tells neither which cells were quoted, on which `NA` and
//! the empty string depend, nor that a quote is misplaced, and cannot go on after a bad line.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Punctuation {
    pub delimiter: u8,
    pub quote: Option<u8>,
}

#[derive(Debug, Clone)]
pub struct Cell<'a> {
    pub text: Cow<'a, str>,
    pub is_quoted: bool,
}

impl Cell<'_> {
    pub fn is_blank(&self) -> bool {
        self.text.trim_start().is_empty()
    }
}

/// The text up to the closing quote, and what follows that.
fn quoted(inside: &str, quote: u8) -> Option<(Cow<'_, str>, &str)> {
    let (mut end, mut has_quotes) = (0, false);
    loop {
        end += memchr::memchr(quote, &inside.as_bytes()[end..])?;
        if inside.as_bytes().get(end + 1) != Some(&quote) {
            break;
        }
        (end, has_quotes) = (end + 2, true);
    }
    let (text, one) = (&inside[..end], &inside[end..=end]);
    Some((
        if has_quotes { text.replace(&one.repeat(2), one).into() } else { text.into() },
        &inside[end + 1..],
    ))
}

impl Punctuation {
    pub fn split(self, mut rest: &str, expected: usize) -> Result<Vec<Cell<'_>>, &'static str> {
        let (mut cells, delimiter) = (Vec::with_capacity(expected), char::from(self.delimiter));
        let is_padding = |c| c == ' ' && c != delimiter;
        loop {
            let opened = self.quote.and_then(|quote| {
                Some((rest.trim_start_matches(is_padding).strip_prefix(char::from(quote))?, quote))
            });
            let (text, after) = match opened {
                Some((inside, quote)) => {
                    let (text, after) = quoted(inside, quote).ok_or("a quote is not closed")?;
                    (text, after.trim_start_matches(is_padding))
                }
                None => {
                    let end =
                        rest.bytes().position(|byte| byte == self.delimiter).unwrap_or(rest.len());
                    (rest[..end].into(), &rest[end..])
                }
            };
            cells.push(Cell { text, is_quoted: opened.is_some() });
            match after.strip_prefix(delimiter) {
                Some(next) => rest = next,
                None if after.is_empty() => return Ok(cells),
                None => {
                    return Err(
                        "text follows a closing quote; if quotes are text in this file, give the extractor (quote = '')",
                    );
                }
            }
        }
    }
}
