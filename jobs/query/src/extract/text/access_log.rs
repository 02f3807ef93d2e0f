//! The common and combined log formats of Apache and nginx:
//!
//! ```text
//! client ident user [time] "method target protocol" status bytes "referrer" "agent"
//! ```
//!
//! Text is kept as it was logged, escapes included: decoded, it need not be UTF-8. Fields that a
//! server was set to add at the end are ignored.

use std::sync::Arc;

use arrow::{
    array::{ArrayRef, Int32Builder, Int64Builder, StringBuilder, TimestampMicrosecondBuilder},
    datatypes::{DataType, Field, Schema, TimeUnit},
};

use super::{Decoded, Decoder};
use crate::{
    Error,
    cell::{UTC, micros_in_utc},
};

#[derive(Debug, Default, PartialEq, Eq)]
struct Hit<'a> {
    client: Option<&'a str>,
    ident: Option<&'a str>,
    user: Option<&'a str>,
    time: &'a str,
    method: Option<&'a str>,
    target: Option<&'a str>,
    protocol: Option<&'a str>,
    status: Option<i32>,
    bytes: Option<i64>,
    referrer: Option<&'a str>,
    agent: Option<&'a str>,
}

type Text = for<'a> fn(&Hit<'a>) -> Option<&'a str>;

#[derive(Clone, Copy)]
enum Value {
    Text(Text),
    Time,
    Status,
    Bytes,
}

const COLUMNS: [(&str, Value); 13] = [
    ("client", Value::Text(|hit| hit.client)),
    ("ident", Value::Text(|hit| hit.ident)),
    ("user", Value::Text(|hit| hit.user)),
    ("time", Value::Time),
    ("method", Value::Text(|hit| hit.method)),
    ("target", Value::Text(|hit| hit.target)),
    ("path", Value::Text(|hit| hit.target.map(|it| cut_at(it, b'?').map_or(it, |(path, _)| path)))),
    ("query", Value::Text(|hit| Some(cut_at(hit.target?, b'?')?.1))),
    ("protocol", Value::Text(|hit| hit.protocol)),
    ("status", Value::Status),
    ("bytes", Value::Bytes),
    ("referrer", Value::Text(|hit| hit.referrer)),
    ("agent", Value::Text(|hit| hit.agent)),
];

pub fn schema() -> Schema {
    let field = |(name, value)| match value {
        Value::Text(_) => Field::new(name, DataType::Utf8, true),
        Value::Time => {
            Field::new(name, DataType::Timestamp(TimeUnit::Microsecond, Some(UTC.into())), true)
        }
        Value::Status => Field::new(name, DataType::Int32, true),
        Value::Bytes => Field::new(name, DataType::Int64, true),
    };
    Schema::new(COLUMNS.map(field).to_vec())
}

fn present(field: &str) -> Option<&str> {
    (field != "-").then_some(field)
}

/// As `split_once`, whose set-up costs more than searching a field this short. `byte` is ASCII.
fn cut_at(text: &str, byte: u8) -> Option<(&str, &str)> {
    let at = text.bytes().position(|it| it == byte)?;
    Some((&text[..at], &text[at + 1..]))
}

/// Takes the next field that ends at white space.
fn word<'a>(rest: &mut &'a str) -> &'a str {
    let text = rest.trim_ascii_start();
    let word;
    (word, *rest) =
        text.split_at(text.bytes().position(|it| it == b' ' || it == b'\t').unwrap_or(text.len()));
    word
}

/// Takes the next field if it is quoted. One that was cut short keeps what it has.
fn quoted<'a>(rest: &mut &'a str) -> Option<&'a str> {
    let text = rest.trim_ascii_start().strip_prefix('"')?;
    let mut end = 0;
    while let Some(found) =
        text.as_bytes().get(end..).and_then(|tail| memchr::memchr2(b'"', b'\\', tail))
    {
        end += found;
        if text.as_bytes()[end] == b'"' {
            *rest = &text[end + 1..];
            return Some(&text[..end]);
        }
        end += 2;
    }
    *rest = "";
    Some(text)
}

fn number<T: std::str::FromStr>(
    rest: &mut &str,
    mistake: &'static str,
) -> Result<Option<T>, &'static str> {
    present(word(rest)).map(|digits| digits.parse().map_err(|_| mistake)).transpose()
}

fn parse(line: &str) -> Result<Hit<'_>, &'static str> {
    // Servers escape it, so it is a line end, and the hits after it would pass for extra fields.
    if memchr::memchr(b'\r', line.trim_ascii_end().as_bytes()).is_some() {
        return Err("it holds a bare carriage return, and the file's other lines end otherwise");
    }
    let mut rest = line;
    let (client, ident) = (word(&mut rest), word(&mut rest));
    let (user, after) = cut_at(rest, b'[').ok_or("it has no [time]")?;
    let user = user.trim_ascii();
    // A user's name may hold spaces. An extra field in front, such as a virtual host, looks the
    // same but for `ident`, and would shift every column.
    if user.is_empty() || (ident != "-" && user.contains([' ', '\t'])) {
        return Err("it does not have the three fields client, ident and user before its [time]");
    }
    let (time, mut rest) = cut_at(after, b']').ok_or("it has no [time]")?;
    let request = quoted(&mut rest).ok_or("it has no quoted request after its time")?;
    let status = number(&mut rest, "it has no status number after its request")?;
    let bytes = number(&mut rest, "it has no byte count after its status")?;
    let (referrer, agent) =
        (quoted(&mut rest).and_then(present), quoted(&mut rest).and_then(present));

    // Servers log whatever they were sent, so a request need not have three parts.
    let (method, target) =
        cut_at(request, b' ').map_or((None, request), |(method, rest)| (Some(method), rest));
    let versioned =
        target.bytes().rposition(|it| it == b' ').map(|at| (&target[..at], &target[at + 1..]));
    let versioned = versioned.filter(|(_, protocol)| protocol.starts_with("HTTP/"));
    let (target, protocol) =
        versioned.map_or((target, None), |(target, protocol)| (target, Some(protocol)));
    let (client, ident, user, target) =
        (present(client), present(ident), present(user), present(target));
    Ok(Hit { client, ident, user, time, method, target, protocol, status, bytes, referrer, agent })
}

/// Microseconds since 1970, from `17/May/2015:10:05:03 +0000` or nginx's `$time_iso8601`.
fn parse_time(text: &str) -> Result<i64, &'static str> {
    micros_in_utc(text).ok_or("its time is not like 17/May/2015:10:05:03 +0000")
}

pub fn is_hit(line: &str) -> bool {
    parse(line).is_ok_and(|hit| parse_time(hit.time).is_ok())
}

enum Column {
    Text(Text, StringBuilder),
    Time(TimestampMicrosecondBuilder),
    Status(Int32Builder),
    Bytes(Int64Builder),
}

pub struct LogColumns {
    columns: Vec<Column>,
    /// Neighbouring lines mostly share their second.
    last_time: (String, Option<i64>),
    rows: usize,
}

impl LogColumns {
    pub fn new(projection: &[usize]) -> Self {
        let column = |(_, value): &(&str, Value)| match value {
            Value::Text(text) => Column::Text(*text, StringBuilder::new()),
            Value::Time => Column::Time(TimestampMicrosecondBuilder::new().with_timezone(UTC)),
            Value::Status => Column::Status(Int32Builder::new()),
            Value::Bytes => Column::Bytes(Int64Builder::new()),
        };
        Self {
            columns: projection
                .iter()
                .filter_map(|position| COLUMNS.get(*position))
                .map(column)
                .collect(),
            last_time: Default::default(),
            rows: 0,
        }
    }
}

impl Decoder for LogColumns {
    /// Checks every field, asked for or not, so that which lines count never depends on the query.
    fn push(&mut self, line: &str) -> Result<(), String> {
        let hit = parse(line)?;
        let time = match &mut self.last_time {
            (text, Some(time)) if text == hit.time => *time,
            (text, time) => {
                let parsed = parse_time(hit.time)?;
                hit.time.clone_into(text);
                *time.insert(parsed)
            }
        };
        self.rows += 1;
        for column in &mut self.columns {
            match column {
                Column::Text(text, values) => values.append_option(text(&hit)),
                Column::Time(values) => values.append_value(time),
                Column::Status(values) => values.append_option(hit.status),
                Column::Bytes(values) => values.append_option(hit.bytes),
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        let finish = |column: &mut Column| -> ArrayRef {
            match column {
                Column::Text(_, values) => Arc::new(values.finish()),
                Column::Time(values) => Arc::new(values.finish()),
                Column::Status(values) => Arc::new(values.finish()),
                Column::Bytes(values) => Arc::new(values.finish()),
            }
        };
        Ok((self.columns.iter_mut().map(finish).collect(), std::mem::take(&mut self.rows)).into())
    }
}

#[cfg(test)]
mod tests {
    use arrow::util::display::{ArrayFormatter, FormatOptions};
    use proptest::{prelude::*, sample::Index};

    use super::*;

    const FRONT: &str = "192.0.2.1 - - [31/Jan/2026:23:30:00 -0130]";

    /// The columns from `first` on, joined by `|`.
    fn row(line: &str, first: usize) -> Result<String, String> {
        let mut columns = LogColumns::new(&(first..COLUMNS.len()).collect::<Vec<_>>());
        columns.push(line)?;
        let options = FormatOptions::new().with_null("∅");
        let show = |column: &ArrayRef| {
            ArrayFormatter::try_new(column, &options).unwrap().value(0).to_string()
        };
        Ok(columns.finish().unwrap().arrays.iter().map(show).collect::<Vec<_>>().join("|"))
    }

    #[test]
    fn a_combined_line_fills_every_column_and_its_time_is_in_utc() {
        let line = r#"::1 - Jo Doe [31/Jan/2026:23:30:00 -0130] "GET /a?b=%20?c HTTP/1.1" 200 3000000000 "r" "a b" 0.2"#;
        let expected = "::1|∅|Jo Doe|2026-02-01T01:00:00Z|GET|/a?b=%20?c|/a|b=%20?c|HTTP/1.1|200|3000000000|r|a b";
        assert_eq!(row(line, 0).unwrap(), expected);
    }

    #[test]
    fn lines_as_servers_really_write_them_each_make_a_row() {
        for (rest, expected) in [
            (r#""GET /? HTTP/1.0" 304 -"#, "GET|/?|/||HTTP/1.0|304|∅|∅|∅"),
            (
                r#""GET / HTTP/2.0" 200 1 "-" "Tab 10\" v2""#,
                r#"GET|/|/|∅|HTTP/2.0|200|1|∅|Tab 10\" v2"#,
            ),
            (r#""GET / HTTP/1.1" 200 1 "a\\" "cut sh"#, r"GET|/|/|∅|HTTP/1.1|200|1|a\\|cut sh"),
            (r#""GET /a b" 400 0 "-" "-""#, "GET|/a b|/a b|∅|∅|400|0|∅|∅"),
            (r#""-" 408 0"#, "∅|∅|∅|∅|∅|408|0|∅|∅"),
            (r#""\x16\x03" 400 0"#, r"∅|\x16\x03|\x16\x03|∅|∅|400|0|∅|∅"),
        ] {
            assert_eq!(row(&format!("{FRONT} {rest}"), 4).unwrap(), expected);
        }
    }

    #[test]
    fn a_line_that_would_be_misread_is_refused_with_its_cause() {
        for (line, cause) in [
            (format!(r#"example.com:80 {FRONT} "GET / HTTP/1.1" 200 1"#), "three fields"),
            (format!(r#"{FRONT} "GET /cut"#), "no status"),
            (format!("{FRONT} \"-\" 200 1 \"-\" \"-\"\r").repeat(2), "carriage return"),
            (format!(r#"{FRONT} "GET / HTTP/1.1" 200 1.5"#), "no byte count"),
            (r#"a - - [31/Feb/2026:00:00:00 +0000] "-" 200 1"#.into(), "its time"),
            (r#"a - - [] "-" 200 1"#.into(), "its time"),
        ] {
            assert!(row(&line, 12).unwrap_err().contains(cause), "{line}");
        }
    }

    proptest! {
        #[test]
        fn a_mangled_line_makes_a_whole_row_or_none(place: Index, cut: Index, inserted in r#"[ "\\\[\]é-]{0,3}|.*"#) {
            let mut line = format!(r#"{FRONT} "GET /a?b HTTP/1.1" 200 1 "r" "a""#);
            line.insert_str(place.index(line.len()), &inserted);
            let line = &line[..line.ceil_char_boundary(2 * cut.index(line.len()))];
            let mut columns = LogColumns::new(&[0, 3, 7, 12]);
            let rows = usize::from(columns.push(line) == Ok(()));
            prop_assert!(columns.finish().unwrap().arrays.iter().all(|column| column.len() == rows));
        }
    }
}
