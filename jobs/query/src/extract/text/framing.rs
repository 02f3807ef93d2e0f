//! Where records end, for formats in which not every line end ends one.
//!
//! A vertex that begins in the middle of a file cannot see whether it is inside quotes, and a guess
//! would now and then be wrong. But there are only four [`Mode`]s. So each extent is *surveyed*
//! where it lies: what does it leave behind, for each mode that it may be entered in? Chaining those
//! [`Passage`]s gives the exact [`State`] at the start of every extent.

use dunlin_dag::text::Framing;
use memchr::{memchr, memchr2};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grammar {
    Lines,
    /// CSV. A quote opens a cell only at its start.
    Quoted {
        delimiter: u8,
        quote: u8,
    },
    /// JSON values over many lines: the elements of one array, or one after the other.
    Nested {
        is_array: bool,
    },
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
enum Mode {
    #[default]
    Start,
    /// Within a cell that has no quotes.
    Plain,
    Quoted,
    /// Within quotes, just after what may be an escape: a quote in CSV, a backslash in JSON.
    Escaped,
}

const MODES: [Mode; 4] = [Mode::Start, Mode::Plain, Mode::Quoted, Mode::Escaped];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    mode: Mode,
    /// Of brackets.
    depth: i64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Framer {
    pub grammar: Grammar,
    pub line_end: u8,
    pub state: State,
}

/// The state that some bytes leave behind, for each of [`MODES`] at depth 0.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Passage([State; 4]);

impl Default for Passage {
    fn default() -> Self {
        Self(MODES.map(|mode| State { mode, depth: 0 }))
    }
}

impl Passage {
    pub fn extend(&mut self, framer: Framer, bytes: &[u8]) {
        // The modes soon fall together, and each that is left is followed once.
        const STEP_BYTES: usize = 16 << 10;
        for step in bytes.chunks(STEP_BYTES) {
            let mut through = Self::default();
            for start in
                through.0.iter_mut().filter(|it| self.0.iter().any(|now| now.mode == it.mode))
            {
                *start = Framer { state: *start, ..framer }.after(step);
            }
            self.0 = self.0.map(|state| through.applied_to(state));
        }
    }

    /// The state after its bytes, if `state` is the one before them.
    pub fn applied_to(&self, state: State) -> State {
        let State { mode, depth } = self.0[state.mode as usize];
        State { mode, depth: state.depth + depth }
    }
}

impl Framer {
    pub fn new(grammar: Grammar, line_end: u8) -> Self {
        Self { grammar, line_end, state: State::default() }
    }

    pub fn after(mut self, mut bytes: &[u8]) -> State {
        while let Some(end) = self.next_end(bytes) {
            bytes = &bytes[end + 1..];
        }
        self.state
    }

    /// Whether `byte`, which has led to this state, ended a record.
    pub fn has_ended(&self, byte: u8) -> bool {
        match (self.grammar, self.state) {
            (_, State { mode: Mode::Quoted | Mode::Escaped, .. }) => false,
            (Grammar::Nested { is_array: true }, State { depth: 1, .. }) => {
                matches!(byte, b',' | b'[')
            }
            (Grammar::Nested { is_array: true }, State { depth: 0, .. }) if byte == b']' => true,
            (_, State { depth, .. }) => depth == 0 && byte == self.line_end,
        }
    }

    pub fn has_open_brackets(&self) -> bool {
        self.state.depth > 0
    }

    fn next_quoted_end(&mut self, bytes: &[u8], delimiter: u8, quote: u8) -> Option<usize> {
        // Spaces, and a byte order mark, may stand before the quote.
        let is_content = |byte: &&u8| **byte == delimiter || !b" \xef\xbb\xbf".contains(byte);
        let (mode, mut at) = (&mut self.state.mode, 0);
        loop {
            let rest = &bytes[at..];
            match *mode {
                Mode::Quoted => (at, *mode) = (at + memchr(quote, rest)? + 1, Mode::Escaped),
                Mode::Escaped if *rest.first()? == quote => (at, *mode) = (at + 1, Mode::Quoted),
                Mode::Escaped => *mode = Mode::Plain,
                Mode::Start | Mode::Plain => {
                    let found = memchr2(quote, self.line_end, rest);
                    if let Some(last) = rest[..found.unwrap_or(rest.len())].iter().rfind(is_content)
                    {
                        *mode = if *last == delimiter { Mode::Start } else { Mode::Plain };
                    }
                    at += found? + 1;
                    if bytes[at - 1] == self.line_end {
                        *mode = Mode::Start;
                        return Some(at - 1);
                    } else if *mode == Mode::Start {
                        *mode = Mode::Quoted;
                    }
                }
            }
        }
    }

    fn next_nested_end(&mut self, bytes: &[u8]) -> Option<usize> {
        bytes.iter().position(|&byte| {
            let State { mode, depth } = &mut self.state;
            match (*mode, byte) {
                (Mode::Quoted, b'"') => *mode = Mode::Start,
                (Mode::Quoted, b'\\') => *mode = Mode::Escaped,
                (Mode::Quoted | Mode::Escaped, _) | (_, b'"') => *mode = Mode::Quoted,
                (_, b'[' | b'{') => *depth += 1,
                (_, b']' | b'}') => *depth -= 1,
                _ => *mode = Mode::Start,
            }
            self.has_ended(byte)
        })
    }
}

impl Framing for Framer {
    fn next_end(&mut self, bytes: &[u8]) -> Option<usize> {
        match self.grammar {
            Grammar::Lines => memchr(self.line_end, bytes),
            Grammar::Quoted { delimiter, quote } => self.next_quoted_end(bytes, delimiter, quote),
            Grammar::Nested { .. } => self.next_nested_end(bytes),
        }
    }
}
