//! Lines of `key=value` pairs, as in `level=info msg="disk \"a\" is full" took=0.2 retried`.
//!
//! A key that stands alone is true, and an empty value is NULL. Of a key that comes twice the last
//! value counts.

use std::borrow::Cow;

use super::{Decoded, Decoder, NewKeys, Sample, columns, guessed};
use crate::{
    Error,
    cell::{Columns, Guess, Spelling},
    extract::{Attribute, Wanted},
};

const MAX_KEYS: usize = 1000;

type Pair<'a> = (&'a str, Option<Cow<'a, str>>);

/// Takes a value in quotes. Its escapes are those of JSON; with any other it is kept as written.
fn quoted<'a>(rest: &mut &'a str) -> Option<Cow<'a, str>> {
    let mut bytes = rest.bytes().enumerate().skip(1);
    let end = loop {
        match bytes.next()? {
            (_, b'\\') => drop(bytes.next()),
            (at, b'"') => break at,
            _ => {}
        }
    };
    let (literal, written);
    (literal, *rest) = rest.split_at(end + 1);
    written = &literal[1..end];
    let unescaped =
        written.contains('\\').then(|| serde_json::from_str::<String>(literal).ok()).flatten();
    Some(unescaped.map_or(written.into(), Cow::Owned))
}

/// With how many of its keys have an `=`.
fn pairs(line: &str) -> Result<(Vec<Pair<'_>>, usize), &'static str> {
    let (mut pairs, mut assigned, mut rest) = (Vec::new(), 0, line.trim_ascii());
    while !rest.is_empty() {
        let key;
        (key, rest) = rest.split_at(rest.find([' ', '\t', '=', '"']).unwrap_or(rest.len()));
        if key.is_empty() {
            return Err("it has a value without a key");
        }
        let mut value = Some(Cow::from("true"));
        if let Some(after) = rest.strip_prefix('=') {
            (rest, assigned) = (after, assigned + 1);
            value = if rest.starts_with('"') {
                Some(quoted(&mut rest).ok_or("a quote is not closed")?)
            } else {
                let bare;
                (bare, rest) = rest.split_at(rest.find([' ', '\t']).unwrap_or(rest.len()));
                (!bare.is_empty()).then_some(bare.into())
            };
        }
        pairs.push((key, value));
        rest = rest.trim_ascii_start();
    }
    // Else every word of a stack trace would be a key.
    if 2 * assigned < pairs.len() {
        Err("it is not made of key=value pairs")
    } else {
        Ok((pairs, assigned))
    }
}

pub fn is_entry(line: &str) -> bool {
    let is_key = |(key, _): &Pair| key.chars().all(|c| c.is_alphanumeric() || "_-./@#".contains(c));
    pairs(line).is_ok_and(|(pairs, assigned)| assigned >= 2 && pairs.iter().all(is_key))
}

pub fn attributes(sample: &Sample, given: Spelling) -> Vec<Attribute> {
    let (mut keys, mut guesses) = (Vec::<String>::new(), Vec::new());
    for line in sample.lines() {
        for (key, value) in pairs(&line).unwrap_or_default().0 {
            let position = keys.iter().position(|it| it == key).unwrap_or(keys.len());
            if position == keys.len() && position < MAX_KEYS {
                keys.push(key.into());
                guesses.push(Guess::new(given));
            }
            if let Some((guess, value)) = guesses.get_mut(position).zip(value) {
                guess.see(&value);
            }
        }
    }
    guessed(keys.iter().map(String::as_str), &guesses, given)
}

pub struct LogfmtColumns {
    keys: Vec<String>,
    new_keys: NewKeys,
    columns: Columns,
}

impl LogfmtColumns {
    pub fn new(wanted: &[Wanted], new_keys: NewKeys) -> Self {
        Self {
            keys: wanted.iter().map(|it| it.field.name().clone()).collect(),
            new_keys,
            columns: columns(wanted),
        }
    }
}

impl Decoder for LogfmtColumns {
    fn push(&mut self, line: &str) -> Result<(), String> {
        let mut values = vec![None; self.keys.len()];
        for (key, value) in pairs(line)?.0 {
            match self.keys.iter().position(|it| it == key) {
                Some(position) => values[position] = value,
                None => self.new_keys.meet(key)?,
            }
        }
        self.columns.push(|position, column| column.push_option(values[position].as_deref()))
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        Ok(self.columns.finish()?.into())
    }
}
