//! Numbers as people write them: `-1234.5`, `1,234.5`, `1.234,5`, `1 234,5` or `1,2E+03`.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::Spelling;

/// What stands before the fraction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    Point,
    Comma,
}

const BETWEEN_THOUSANDS: [char; 7] = ['.', ',', '\'', '’', ' ', '\u{a0}', '\u{202f}'];
const CURRENCIES: [char; 5] = ['$', '€', '£', '¥', '₹'];

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_grouped(whole: &str, mark: char) -> bool {
    let between = whole.chars().find(|c| !c.is_ascii_digit());
    let Some(between) = between.filter(|c| *c != mark && BETWEEN_THOUSANDS.contains(c)) else {
        return false;
    };
    let mut groups = whole.split(between);
    let first = groups.next().unwrap_or_default();
    let is_address = whole.parse::<std::net::Ipv4Addr>().is_ok();
    (1..=3).contains(&first.len())
        && is_digits(first)
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && is_digits(group))
        && !is_address
}

/// `text` as Rust would write it, if it is a number with that mark.
pub fn plain(text: &str, mark: Mark) -> Option<Cow<'_, str>> {
    let mark = if mark == Mark::Point { '.' } else { ',' };
    let unsigned = text.strip_prefix(['-', '+', '−']).unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let exponent = exponent.strip_prefix(['-', '+']).unwrap_or(exponent);
    let (whole, fraction) = mantissa.split_once(mark).unwrap_or((mantissa, ""));
    let is_number = whole.len() + fraction.len() > 0
        && !exponent.is_empty()
        && is_digits(fraction)
        && is_digits(exponent);
    if !is_number {
        return None;
    } else if is_digits(whole) && text.is_ascii() && !text.contains(',') {
        return Some(text.into());
    }
    let rewritten = text.chars().filter_map(|c| match c {
        '−' => Some('-'),
        _ if c == mark => Some('.'),
        _ => (!BETWEEN_THOUSANDS.contains(&c)).then_some(c),
    });
    (is_digits(whole) || is_grouped(whole, mark)).then(|| rewritten.collect())
}

/// An amount without its currency sign, and with a minus in front if accountants would have put it behind
/// or used brackets. `None` if it has none of those.
pub fn of_money(text: &str) -> Option<String> {
    let (before, after) = text.split_once(CURRENCIES).unwrap_or((text, ""));
    // As in `12€50`.
    if [before, after].iter().all(|it| it.contains(char::is_numeric)) {
        return None;
    }
    let bare = [before, after].concat();
    let bare = bare.trim();
    let bracketed = bare.strip_prefix('(').and_then(|it| it.strip_suffix(')'));
    match bracketed.or(bare.strip_suffix('-')).or(bare.strip_prefix('-')) {
        Some(owed) => Some(format!("-{}", owed.trim())),
        None => Some(bare.into()),
    }
    .filter(|amount| amount != text)
}

/// `None` if it is no number, and an error if it could be two.
pub fn read(text: &str, spelling: Spelling) -> Result<Option<Cow<'_, str>>, &'static str> {
    match read_plain(text, spelling)? {
        None if spelling.reads_money
            && let Some(amount) = of_money(text) =>
        {
            Ok(read_plain(&amount, spelling)?.map(|it| it.into_owned().into()))
        }
        number => Ok(number),
    }
}

fn read_plain(text: &str, spelling: Spelling) -> Result<Option<Cow<'_, str>>, &'static str> {
    if let Some(mark) = spelling.mark {
        return Ok(plain(text, mark));
    }
    match (plain(text, Mark::Point), plain(text, Mark::Comma)) {
        (Some(one), Some(other))
            if one != other && (spelling.doubts_points || text.contains(',')) =>
        {
            Err(
                "could have a fraction or thousands: give the extractor (decimal = '.') or (decimal = ','), or write it like 1234.5",
            )
        }
        (one, other) => Ok(one.or(other)),
    }
}

/// Whether making a number of it would lose something, as with `007`, `+4930123` or `12E3`.
pub fn is_code(text: &str) -> bool {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9', ..])
        || text.strip_prefix('+').is_some_and(|rest| !rest.contains(['.', ',']))
        || unsigned.split_once(['e', 'E']).is_some_and(|(a, b)| is_digits(a) && is_digits(b))
}

pub fn not_finite(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| !text.contains(|c: char| c.is_ascii_digit()))
}

/// `None` if it is out of range, or a whole number that would be rounded.
pub fn float(plain: &str) -> Option<f64> {
    const EXACT_DIGITS: usize = 15;
    let number: f64 = plain.parse().ok()?;
    let digits = plain.trim_start_matches(['-', '+', '0']);
    let is_rounded = digits.len() > EXACT_DIGITS
        && is_digits(digits)
        && format!("{:.0}", number.abs()) != digits;
    (number.is_finite() && !is_rounded).then_some(number)
}

/// `12`, `12.00` and `1e+05` are whole numbers.
pub fn whole(plain: &str) -> Option<i64> {
    const EXACT: f64 = (1_u64 << 53) as f64;
    if plain.contains(['e', 'E']) {
        return float(plain).filter(|it| it.fract() == 0.0 && it.abs() < EXACT).map(|it| it as i64);
    }
    let (digits, fraction) = plain.split_once('.').unwrap_or((plain, ""));
    digits.parse().ok().filter(|_| fraction.bytes().all(|byte| byte == b'0'))
}
