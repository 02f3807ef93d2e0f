//! One number for every layout that is stored or sent. `docs/formats.md` says how it may rise.

use std::{fmt, num::ParseIntError, str::FromStr};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Format(pub u8);

/// Those that a peer speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Formats {
    pub oldest: Format,
    pub newest: Format,
}

impl Formats {
    pub const OWN: Self = Self { oldest: Format(1), newest: Format(1) };

    /// The newest that both speak.
    pub fn agree(self, other: Self) -> Result<Format, Disagreement> {
        let agreed = self.newest.min(other.newest);
        let is_shared = agreed >= self.oldest.max(other.oldest);
        is_shared.then_some(agreed).ok_or(Disagreement { own: self, other })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("it speaks {other}, and this build {own}: upgrade {}", if own.newest < other.newest { "this one" } else { "it" })]
pub struct Disagreement {
    own: Formats,
    other: Formats,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Format {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.trim().parse().map(Self)
    }
}

impl fmt::Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.oldest == self.newest {
            true => write!(f, "format {}", self.newest),
            false => write!(f, "formats {} to {}", self.oldest, self.newest),
        }
    }
}
