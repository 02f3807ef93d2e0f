//! Dates and times as people write them: `2026-01-31T23:30:00+01:00`, `31.01.2026 23:30`,
//! `1/31/2026 11:30 PM`, `31/Jan/2026:23:30:00 +0100` or `January 31, 2026`.

use chrono::{Month, NaiveDate, NaiveDateTime, NaiveTime, TimeDelta};
use serde::{Deserialize, Serialize};

use super::Spelling;

pub const UTC: &str = "UTC";

/// Which part of a date comes first, where a year of four digits does not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    Day,
    Month,
    Year,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Moment {
    /// In UTC, if it has a zone.
    pub at: NaiveDateTime,
    pub has_clock: bool,
    pub has_zone: bool,
    pub has_short_year: bool,
}

fn digits(text: &str, lengths: std::ops::RangeInclusive<usize>) -> Option<u32> {
    let digit =
        |sum: u32, byte: u8| byte.is_ascii_digit().then(|| 10 * sum + u32::from(byte - b'0'));
    lengths.contains(&text.len()).then(|| text.bytes().try_fold(0, digit))?
}

/// With whether its year has two digits.
fn date(text: &str, order: Order) -> Option<(NaiveDate, bool)> {
    let mut parts = text.split(['-', '/', '.', ' ', ',']).filter(|part| !part.is_empty());
    let (a, b, c) = (parts.next()?, parts.next()?, parts.next()?);
    let is_name = |part: &str| part.starts_with(char::is_alphabetic);
    let is_joined_by = |by: char| text.matches(by).count() == 2;
    // Version numbers have dots too, and no padding.
    let is_dotted =
        is_joined_by('.') && (c.len() == 4 || a.len() >= 2 && b.len() == 2 && c.len() == 2);
    let is_joined =
        is_joined_by('/') || is_joined_by('-') && a.len().max(c.len()) == 4 || is_dotted;
    let (year, month, day) = match order {
        _ if parts.next().is_some() || !(is_joined || is_name(a) || is_name(b)) => return None,
        _ if a.len() == 4 && !is_name(a) => (a, b, c),
        _ if is_name(a) => (c, a, b),
        Order::Year => (a, b, c),
        Order::Month if !is_dotted && !is_name(b) => (c, a, b),
        Order::Month | Order::Day => (c, b, a),
    };
    let month =
        digits(month, 1..=2).or_else(|| Some(month.parse::<Month>().ok()?.number_from_month()))?;
    // As POSIX has it.
    let short = digits(year, 2..=2).map(|year| year + if year < 69 { 2000 } else { 1900 });
    let year = short.or_else(|| digits(year, 4..=4))?;
    Some((NaiveDate::from_ymd_opt(year as i32, month, digits(day, 1..=2)?)?, short.is_some()))
}

/// Seconds east of UTC.
fn offset(zone: &str) -> Option<i64> {
    if ["Z", "UTC", "GMT"].iter().any(|name| zone.eq_ignore_ascii_case(name)) {
        return Some(0);
    }
    let (hours, minutes) = zone.strip_prefix(['+', '-'])?.split_at_checked(2)?;
    let minutes =
        if minutes.is_empty() { "00" } else { minutes.strip_prefix(':').unwrap_or(minutes) };
    let (hours, minutes) = (digits(hours, 2..=2)?, digits(minutes, 2..=2)?);
    let sign = if zone.starts_with('-') { -60 } else { 60 };
    (hours < 24 && minutes < 60).then(|| sign * i64::from(60 * hours + minutes))
}

fn clock(text: &str) -> Option<(NaiveTime, Option<i64>)> {
    let end = text.find(|c| !matches!(c, '0'..='9' | ':' | '.' | ',')).unwrap_or(text.len());
    let (face, rest) = (&text[..end], text[end..].trim_start());
    let (face, fraction) = face.split_once(['.', ',']).unwrap_or((face, "0"));
    let mut parts = face.splitn(3, ':');
    let (hour, minute) = (digits(parts.next()?, 1..=2)?, digits(parts.next()?, 2..=2)?);
    let second = digits(parts.next().unwrap_or("00"), 2..=2)?;
    let nanos = digits(fraction, 1..=9)? * 10_u32.pow(9 - fraction.len() as u32);
    let half = |name| rest.get(..2).is_some_and(|it| it.eq_ignore_ascii_case(name)) && hour <= 12;
    let (hour, zone) = match (half("AM"), half("PM")) {
        (false, false) => (hour, rest),
        (_, is_late) => (hour % 12 + 12 * u32::from(is_late), rest[2..].trim_start()),
    };
    let east = if zone.is_empty() { None } else { Some(offset(zone)?) };
    Some((NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)?, east))
}

pub fn moment(text: &str, order: Order) -> Option<Moment> {
    let (day, time) = match text.split_once(':') {
        None => (text, None),
        Some((before, after)) => match before.trim_end_matches(|c: char| c.is_ascii_digit()) {
            // An access log has a colon after the year.
            day if before.len() - day.len() == 4 => (before, Some(after)),
            day => (day.strip_suffix('T').unwrap_or(day), Some(&text[day.len()..])),
        },
    };
    let (date, has_short_year) = date(day, order)?;
    let (clock, east) = time.map_or(Some((NaiveTime::MIN, None)), clock)?;
    let at = date.and_time(clock).checked_sub_signed(TimeDelta::seconds(east.unwrap_or(0)))?;
    Some(Moment { at, has_clock: time.is_some(), has_zone: east.is_some(), has_short_year })
}

/// `None` if it is no date, and an error if it could be two.
pub fn read(text: &str, spelling: Spelling) -> Result<Option<Moment>, &'static str> {
    let found = moment(text, spelling.order.unwrap_or(Order::Day));
    let other = if spelling.order.is_none() { moment(text, Order::Month) } else { None };
    match found.or(other) {
        Some(one) if one.has_short_year && !spelling.has_short_years => {
            Err("has a year of two digits: give the extractor (dates = 'dmy'), 'mdy' or 'ymd'")
        }
        Some(one) if other.is_some_and(|other| other != one) => Err(
            "could begin with its day or its month: give the extractor (dates = 'dmy') or (dates = 'mdy'), or write it like 2026-01-31",
        ),
        found => Ok(found),
    }
}

/// Since 1970, for the time of a log line. That must tell its zone.
pub fn micros_in_utc(text: &str) -> Option<i64> {
    let found = moment(text, Order::Day).filter(|it| it.has_zone && !it.has_short_year)?;
    Some(found.at.and_utc().timestamp_micros())
}
