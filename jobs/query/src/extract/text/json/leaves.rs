//! What Arrow's JSON reader is told to do differently: exact values, and no key dropped unseen.

use std::{collections::BTreeSet, fmt};

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, FieldRef},
    error::ArrowError,
    json::reader::{ArrayDecoder, DecoderContext, DecoderFactory, Tape, TapeElement},
};

use crate::{
    cell::{Column, Mark, Spelling},
    extract::text::NewKeys,
};

/// The positions of what lies between `start` and `end`. In an object, keys and values take turns.
pub fn children<'a>(tape: &'a Tape, start: u32, end: u32) -> impl Iterator<Item = u32> + 'a {
    std::iter::successors(Some(start + 1), |at| tape.next(*at, "a value").ok())
        .take_while(move |at| *at < end)
}

/// The keys of an object, each with the position of its value.
pub fn members<'a>(
    tape: &'a Tape,
    start: u32,
    end: u32,
) -> impl Iterator<Item = (&'a str, u32)> + 'a {
    children(tape, start, end).step_by(2).filter_map(|at| match tape.get(at) {
        TapeElement::String(key) => Some((tape.get_string(key), at + 1)),
        _ => None,
    })
}

fn as_json(tape: &Tape, at: u32) -> String {
    let quoted = |text: &str| serde_json::Value::from(text).to_string();
    match tape.get(at) {
        TapeElement::StartObject(end) => {
            let member = |(key, at)| format!("{}:{}", quoted(key), as_json(tape, at));
            format!("{{{}}}", members(tape, at, end).map(member).collect::<Vec<_>>().join(","))
        }
        TapeElement::StartList(end) => {
            format!(
                "[{}]",
                children(tape, at, end).map(|at| as_json(tape, at)).collect::<Vec<_>>().join(",")
            )
        }
        TapeElement::String(text) => quoted(tape.get_string(text)),
        TapeElement::Number(text) => tape.get_string(text).into(),
        TapeElement::True => "true".into(),
        TapeElement::False => "false".into(),
        _ => "null".into(),
    }
}

pub struct Leaves {
    /// By column. What is nested takes the first, since a file's dates are all in one order.
    pub spellings: Vec<(String, Spelling)>,
    pub new_keys: NewKeys,
}

impl fmt::Debug for Leaves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Leaves")
    }
}

impl DecoderFactory for Leaves {
    fn make_default_decoder(
        &self,
        context: &DecoderContext,
        field: &FieldRef,
        is_nullable: bool,
    ) -> Result<Option<Box<dyn ArrayDecoder>>, ArrowError> {
        Ok(match field.data_type() {
            DataType::Struct(fields) => Some(Box::new(Object {
                keys: fields.iter().map(|it| it.name().clone()).collect(),
                new_keys: if field.name().is_empty() {
                    self.new_keys.clone()
                } else if self.spellings.iter().any(|(_, it)| it.keeps_codes) {
                    NewKeys::Refuse
                } else {
                    NewKeys::Unwanted
                },
                inner: context.make_builtin_decoder(field, is_nullable)?,
            })),
            nested if nested.is_nested() => None,
            data_type => {
                let own = self.spellings.iter().find(|(name, _)| name == field.name());
                let spelling =
                    own.or(self.spellings.first()).map(|(_, it)| *it).unwrap_or_default();
                Some(Box::new(Leaf(data_type.clone(), spelling)))
            }
        })
    }
}

struct Object {
    keys: BTreeSet<String>,
    new_keys: NewKeys,
    inner: Box<dyn ArrayDecoder>,
}

impl ArrayDecoder for Object {
    fn decode(&mut self, tape: &Tape<'_>, positions: &[u32]) -> Result<ArrayRef, ArrowError> {
        for &at in positions.iter().filter(|_| !matches!(self.new_keys, NewKeys::Ignore)) {
            let TapeElement::StartObject(end) = tape.get(at) else { continue };
            for (key, _) in members(tape, at, end).filter(|(key, _)| !self.keys.contains(*key)) {
                let mut alike = self.keys.iter().filter(|it| it.eq_ignore_ascii_case(key));
                if let (NewKeys::Unwanted, Some(declared)) = (&self.new_keys, alike.next()) {
                    return Err(ArrowError::JsonError(format!(
                        "`{declared}` is spelled `{key}` here"
                    )));
                }
                self.new_keys.meet(key).map_err(ArrowError::JsonError)?;
            }
        }
        self.inner.decode(tape, positions)
    }
}

struct Leaf(DataType, Spelling);

impl ArrayDecoder for Leaf {
    fn decode(&mut self, tape: &Tape<'_>, positions: &[u32]) -> Result<ArrayRef, ArrowError> {
        let mut column = Column::new(
            &self.0,
            Spelling { mark: Some(Mark::Point), keeps_codes: false, ..self.1 },
        );
        // A string is a number only if the script has declared it so.
        let takes_strings = !self.1.keeps_codes || column.is_text() || self.0.is_temporal();
        for &at in positions {
            let pushed = match tape.get(at) {
                TapeElement::Null => column.push_option(None),
                TapeElement::Number(text) => column.push_text(tape.get_string(text)),
                TapeElement::String(text) if takes_strings => {
                    column.push_text(tape.get_string(text))
                }
                _ => column.push_text(&as_json(tape, at)),
            };
            pushed.map_err(ArrowError::JsonError)?;
        }
        column.finish()
    }
}
