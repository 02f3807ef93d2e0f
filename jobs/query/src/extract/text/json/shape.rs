//! The columns of a JSON file, from a sample of its objects.

use std::{fmt, sync::Arc};

use arrow::{
    array::{ArrayRef, NullArray},
    datatypes::{DataType, Field, FieldRef},
    error::ArrowError,
    json::reader::{ArrayDecoder, DecoderContext, DecoderFactory, Tape, TapeElement},
};
use parking_lot::Mutex;

use super::{
    leaves::{children, members},
    object, parse,
};
use crate::{
    Error,
    cell::{Doubt, Guess, Mark, Spelling},
    extract::{
        Attribute,
        text::{Framer, Grammar, Sample},
    },
};

/// Past these a value is kept as its JSON text: an object with so many keys is a map, not columns.
const MAX_KEYS: usize = 1000;
const MAX_DEPTH: usize = 20;

#[derive(Default)]
enum Shape {
    #[default]
    Unseen,
    /// Numbers, or truth values.
    Bare(Guess),
    Strings(Guess),
    List(Box<Shape>),
    Object(Vec<(String, Shape)>),
    Mixed,
}

impl Shape {
    fn see(&mut self, tape: &Tape, at: u32, depth: usize, given: Spelling) {
        let element = tape.get(at);
        if let Self::Unseen = self {
            *self = match element {
                TapeElement::Null => return,
                _ if depth > MAX_DEPTH => Self::Mixed,
                TapeElement::StartObject(_) => Self::Object(Vec::new()),
                TapeElement::StartList(_) => Self::List(Box::default()),
                TapeElement::String(_) => Self::Strings(Guess::of_strings(given)),
                _ => Self::Bare(Guess::new(Spelling { mark: Some(Mark::Point), ..given })),
            };
        }
        match (&mut *self, element) {
            (_, TapeElement::Null) => {}
            (Self::Bare(guess), TapeElement::Number(text)) => match tape.get_string(text) {
                // In CSV `12E3` might be a product's code. Here it is surely a number.
                text if text.contains(['e', 'E']) => guess.see("1e+0"),
                text => guess.see(text),
            },
            (Self::Bare(guess), TapeElement::True | TapeElement::False) => guess.see("true"),
            (Self::Strings(guess), TapeElement::String(text)) => guess.see(tape.get_string(text)),
            (Self::List(item), TapeElement::StartList(end)) => {
                children(tape, at, end).for_each(|at| item.see(tape, at, depth + 1, given));
            }
            (Self::Object(known), TapeElement::StartObject(end))
                if known.len() <= MAX_KEYS || depth == 0 =>
            {
                for (number, (key, at)) in members(tape, at, end).enumerate() {
                    let in_place = known.get(number).filter(|(it, _)| it == key).map(|_| number);
                    let position = in_place.or_else(|| known.iter().position(|(it, _)| it == key));
                    if position.is_none() && known.len() <= MAX_KEYS {
                        known.push((key.into(), Self::Unseen));
                    } else if position.is_none() {
                        continue;
                    }
                    let position = position.unwrap_or(known.len() - 1);
                    known[position].1.see(tape, at, depth + 1, given);
                }
            }
            _ => *self = Self::Mixed,
        }
    }

    fn guesses<'a>(&'a self, all: &mut Vec<&'a Guess>) {
        match self {
            Self::Strings(guess) => all.push(guess),
            Self::List(item) => item.guesses(all),
            Self::Object(members) => members.iter().for_each(|(_, shape)| shape.guesses(all)),
            _ => {}
        }
    }

    fn doubt(&self) -> Option<Doubt> {
        let cause = |cause: &str| {
            Some(Doubt { cause: format!("is read as text, since {cause}"), is_grave: false })
        };
        match self {
            Self::Bare(guess) => guess.doubt(),
            Self::Strings(_) => cause("its values are in quotes"),
            Self::Mixed => cause("it has values of several kinds, such as numbers and strings"),
            Self::Unseen => cause("its first lines have no value for it"),
            Self::List(_) | Self::Object(_) => None,
        }
    }

    fn data_type(&self, habit: Spelling) -> DataType {
        let field = |(key, shape): &(String, Self)| Field::new(key, shape.data_type(habit), true);
        match self {
            Self::Unseen => DataType::Null,
            Self::Bare(guess) => guess.data_type(habit),
            Self::Strings(guess) => {
                Some(guess.data_type(habit)).filter(DataType::is_temporal).unwrap_or(DataType::Utf8)
            }
            Self::List(item) => DataType::new_list(item.data_type(habit), true),
            Self::Object(members) if members.len() <= MAX_KEYS => {
                DataType::Struct(members.iter().map(field).collect())
            }
            Self::Object(_) | Self::Mixed => DataType::Utf8,
        }
    }
}

/// Stands in for a decoder, to be shown what Arrow has parsed.
#[derive(Clone)]
struct Observer(Arc<Mutex<Shape>>, Spelling);

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

impl DecoderFactory for Observer {
    fn make_default_decoder(
        &self,
        _: &DecoderContext,
        _: &FieldRef,
        _: bool,
    ) -> Result<Option<Box<dyn ArrayDecoder>>, ArrowError> {
        Ok(Some(Box::new(self.clone())))
    }
}

impl ArrayDecoder for Observer {
    fn decode(&mut self, tape: &Tape<'_>, positions: &[u32]) -> Result<ArrayRef, ArrowError> {
        positions.iter().for_each(|at| self.0.lock().see(tape, *at, 0, self.1));
        Ok(Arc::new(NullArray::new(positions.len())))
    }
}

fn grammar(sample: &Sample) -> Grammar {
    let nested = Grammar::Nested { is_array: sample.beginning().starts_with(b"[") };
    let mut lines = sample.lines();
    let is_open = |line: String| {
        let framer = Framer::new(nested, b'\n');
        Framer { state: framer.after(line.as_bytes()), ..framer }.has_open_brackets()
    };
    // A first line that is cut short is followed by the next object.
    let goes_on = lines.next().is_some_and(is_open)
        && lines.next().is_some_and(|line| !line.starts_with('{'));
    if goes_on || sample.beginning().starts_with(b"[") { nested } else { Grammar::Lines }
}

pub fn examine(sample: &Sample, given: Spelling) -> Result<(Grammar, Vec<Attribute>), Error> {
    const AT_ONCE: usize = 64;
    let (grammar, observer) = (grammar(sample), Arc::new(Observer(Arc::default(), given)));
    let records: Vec<_> = sample.records(grammar).collect();
    let objects: Vec<_> = records.iter().filter_map(|record| object(&record.text).ok()).collect();
    let observe =
        |some: &[&str]| parse(some.iter().copied(), DataType::Null, observer.clone()).is_ok();
    for some in objects.chunks(AT_ONCE).filter(|some| !observe(some)) {
        some.chunks(1).for_each(|one| _ = observe(one));
    }
    let shape = observer.0.lock();
    let Shape::Object(members) = &*shape else {
        return match records.iter().find(|it| !it.text.trim().is_empty()) {
            None if sample.is_whole && sample.beginning().len() < 1 << 10 => Ok((grammar, Vec::new())),
            _ => Err(Error::Failed("it does not begin with JSON objects of up to 1 MiB, one after another or in an array".into())),
        };
    };
    let mut guesses = Vec::new();
    shape.guesses(&mut guesses);
    let habit = Guess::habit(given, guesses.iter().copied());
    Ok((
        grammar,
        members
            .iter()
            .map(|(key, shape)| Attribute::new(key, shape.data_type(habit), habit, shape.doubt()))
            .collect(),
    ))
}
