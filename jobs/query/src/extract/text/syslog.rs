//! Syslog, as it is sent and as daemons write it to files:
//!
//! ```text
//! <34>1 2026-01-31T23:30:00.003Z host app 4711 ID47 [id key="value"] message     RFC 5424
//! <34>Jan 31 23:30:00 host app[4711]: message                                    RFC 3164
//! 2026-01-31T23:30:00.003+01:00 host app[4711]: message                          rsyslog
//! ```
//!
//! The priority in angle brackets may be missing.

use arrow::{
    array::timezone::Tz,
    datatypes::{DataType, Field, Schema, TimeUnit},
};
use chrono::{DateTime, Datelike, Month, NaiveDate, NaiveTime, TimeZone};
use dunlin_gossip::seam::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Decoded, Decoder};
use crate::{
    Error,
    cell::{Columns, Spelling, UTC, Value, micros_in_utc},
    extract::Extractor,
};

const DAY_SECONDS: i64 = 24 * 3600;

pub fn schema() -> Schema {
    let field = |name| match name {
        "time" => {
            Field::new(name, DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())), true)
        }
        "facility" | "severity" => Field::new(name, DataType::Int32, true),
        _ => Field::new(name, DataType::Utf8, true),
    };
    Schema::new(
        ["time", "facility", "severity", "host", "app", "pid", "msgid", "data", "message"]
            .map(field)
            .to_vec(),
    )
}

/// What RFC 3164 leaves out of a time.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Calendar {
    year: Option<i32>,
    /// Without a year, a line is from the last such day up to this one, in days since 1970.
    last_day: i64,
    zone: String,
}

impl Calendar {
    pub fn new(extractor: &Extractor, modified: Timestamp) -> Self {
        // The writer's clock and zone may be ahead.
        let last_day = modified.0 as i64 / 1000 / DAY_SECONDS + 2;
        Self {
            year: extractor.year,
            last_day,
            zone: extractor.timezone.clone().unwrap_or("+00:00".into()),
        }
    }

    fn date(&self, month: u32, day: u32) -> Option<NaiveDate> {
        const BETWEEN_LEAP_YEARS: usize = 8;
        let last = DateTime::from_timestamp(self.last_day * DAY_SECONDS, 0)?.date_naive();
        let on = |year| NaiveDate::from_ymd_opt(year, month, day);
        match self.year {
            Some(year) => on(year),
            None => (0..=last.year())
                .rev()
                .take(BETWEEN_LEAP_YEARS + 1)
                .filter_map(on)
                .find(|date| *date <= last),
        }
    }
}

enum Stamp {
    Absent,
    Micros(i64),
    Yearless(u32, u32, NaiveTime),
}

struct Entry<'a> {
    priority: Option<u8>,
    stamp: Stamp,
    /// From `host` to `message`.
    texts: [Option<&'a str>; 6],
}

fn word<'a>(rest: &mut &'a str) -> &'a str {
    let word;
    (word, *rest) =
        rest.trim_ascii_start().split_once(' ').unwrap_or((rest.trim_ascii_start(), ""));
    word
}

fn present(field: &str) -> Option<&str> {
    (!matches!(field, "-" | "")).then_some(field)
}

/// Takes `-`, or the elements in brackets.
fn structured_data<'a>(rest: &mut &'a str) -> Option<&'a str> {
    if !rest.starts_with('[') {
        return Some(word(rest)).filter(|it| *it == "-");
    }
    let (mut bytes, mut is_quoted) = (rest.bytes().enumerate(), false);
    loop {
        match bytes.next()? {
            (_, b'\\') => drop(bytes.next()),
            (_, b'"') => is_quoted = !is_quoted,
            (at, b']') if !is_quoted && !rest[at + 1..].starts_with('[') => {
                let (data, after) = rest.split_at(at + 1);
                *rest = after.strip_prefix(' ').unwrap_or(after);
                return Some(data);
            }
            _ => {}
        }
    }
}

fn parse(line: &str) -> Result<Entry<'_>, &'static str> {
    const NO_TIME: &str =
        "it does not begin with a time like Jan 31 23:30:00 or 2026-01-31T23:30:00Z";
    let (priority, mut rest) = match line.strip_prefix('<').and_then(|rest| rest.split_once('>')) {
        Some((number, rest)) => (
            Some(
                number
                    .parse()
                    .ok()
                    .filter(|it| *it < 192)
                    .ok_or("its priority is not from 0 to 191")?,
            ),
            rest,
        ),
        None => (None, line),
    };
    let first = word(&mut rest);
    if first == "1" {
        let stamp = present(word(&mut rest))
            .map_or(Some(Stamp::Absent), |it| micros_in_utc(it).map(Stamp::Micros));
        let [host, app, pid, id] = [(); 4].map(|()| present(word(&mut rest)));
        let data = structured_data(&mut rest)
            .ok_or("it has neither `-` nor structured data after its message id")?;
        let message =
            Some(rest.strip_prefix('\u{feff}').unwrap_or(rest)).filter(|it| !it.is_empty());
        return Ok(Entry {
            priority,
            stamp: stamp.ok_or(NO_TIME)?,
            texts: [host, app, pid, id, present(data), message],
        });
    }
    let stamp = match first.parse::<Month>() {
        Ok(month) => {
            let (day, clock) = (word(&mut rest).parse().ok(), word(&mut rest).parse().ok());
            day.zip(clock)
                .map(|(day, clock)| Stamp::Yearless(month.number_from_month(), day, clock))
        }
        Err(_) => micros_in_utc(first).map(Stamp::Micros),
    };
    let is_tag = |word: &&str| word.ends_with([':', ']']) && !word.ends_with("::");
    let mut take_if = |wanted: &dyn Fn(&&str) -> bool| {
        let mut after = rest;
        Some(word(&mut after)).filter(wanted).inspect(|_| rest = after)
    };
    let (host, tag) = (take_if(&|it| !is_tag(it)).and_then(present), take_if(&is_tag));
    let tag = tag.map(|tag| tag.trim_end_matches([':', ']']));
    let (app, pid) = tag
        .and_then(|tag| tag.rsplit_once('['))
        .map_or((tag, None), |(app, pid)| (Some(app), Some(pid)));
    Ok(Entry {
        priority,
        stamp: stamp.ok_or(NO_TIME)?,
        texts: [host, app, pid, None, None, Some(rest)],
    })
}

/// Many an application's log begins with a time too, and has no program's name after it.
pub fn is_entry(line: &str) -> bool {
    let is_level = |word: &str| {
        word.starts_with('[')
            || !word.contains(char::is_lowercase) && !word.contains(char::is_numeric)
    };
    parse(line).is_ok_and(|Entry { priority, stamp, texts: [host, app, ..] }| {
        priority.is_some()
            || app.is_some() && (matches!(stamp, Stamp::Yearless(..)) || !host.is_none_or(is_level))
    })
}

pub struct SyslogColumns {
    calendar: Calendar,
    zone: Tz,
    positions: Vec<usize>,
    columns: Columns,
}

impl SyslogColumns {
    pub fn new(calendar: &Calendar, positions: &[usize]) -> Result<Self, Error> {
        let schema = schema().project(positions)?;
        let columns =
            Columns::new(schema.fields().iter().map(|field| (&**field, Spelling::default())));
        Ok(Self {
            zone: calendar.zone.parse()?,
            calendar: calendar.clone(),
            positions: positions.into(),
            columns,
        })
    }
}

impl Decoder for SyslogColumns {
    fn push(&mut self, line: &str) -> Result<(), String> {
        let Entry { priority, stamp, texts } = parse(line)?;
        let micros = match stamp {
            Stamp::Absent => None,
            Stamp::Micros(micros) => Some(micros),
            Stamp::Yearless(month, day, clock) => {
                let local = self.calendar.date(month, day).map(|date| date.and_time(clock));
                let time = local.and_then(|local| self.zone.from_local_datetime(&local).earliest());
                Some(
                    time.ok_or("there is no such day, or no such hour in its zone")?
                        .timestamp_micros(),
                )
            }
        };
        self.columns.push(|number, column| match self.positions[number] {
            0 => column.push_value(&Value::from(micros.map(|it| it as f64 / 1e6))),
            1 => column.push_value(&priority.map(|it| i32::from(it / 8)).into()),
            2 => column.push_value(&priority.map(|it| i32::from(it % 8)).into()),
            position => column.push_option(texts[position - 3]),
        })
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        Ok(self.columns.finish()?.into())
    }
}
