//! Text formats. Bytes pass a [`Layout`] (compression, encoding), are cut into records by a
//! [`Grammar`], and are made columns by their format's [`Decoder`].

mod access_log;
mod csv;
mod framing;
mod json;
mod layout;
mod logfmt;
mod pattern;
mod sample;
mod scan;
mod syslog;

use std::sync::Arc;

use arrow::{
    array::ArrayRef,
    datatypes::{DataType, Field, Schema},
};
use serde::{Deserialize, Serialize};

use self::layout::Layout;
pub use self::{
    csv::CsvOptions,
    framing::{Framer, Grammar, Passage, State},
    json::{JsonRows, rows_of_json},
    pattern::Pattern,
    sample::Sample,
    scan::Span,
};
use super::{Attribute, Extractor, File, Wanted, extractor::Kind};
use crate::{
    Error,
    cell::{Columns, Guess, Spelling},
    error::excerpt,
    host::Host,
    user::{UserCode, UserExtractor},
};

/// How one text file is read.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Text {
    layout: Layout,
    syntax: Syntax,
    skips_bad_lines: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
enum Syntax {
    AccessLog,
    Syslog(syslog::Calendar),
    Line,
    Csv(csv::Dialect),
    Json(Grammar),
    Logfmt,
    Regex(Pattern),
    User(UserCode),
}

/// Builds the columns that a query asked for, a record at a time.
pub trait Decoder: Send {
    /// On an error the record has made no row.
    fn push(&mut self, record: &str) -> Result<(), String>;
    fn finish(&mut self) -> Result<Decoded, Error>;
}

pub struct Decoded {
    pub arrays: Vec<ArrayRef>,
    pub rows: usize,
    /// The records that were taken and have turned out bad, each by how many were taken before it.
    pub refused: Vec<(usize, String)>,
}

impl From<(Vec<ArrayRef>, usize)> for Decoded {
    fn from((arrays, rows): (Vec<ArrayRef>, usize)) -> Self {
        Self { arrays, rows, refused: Vec::new() }
    }
}

/// What to do about a key that no line of the sample had.
#[derive(Clone)]
pub enum NewKeys {
    Ignore,
    /// Within a struct whose fields the script has named: ignored, unless it is one of those in
    /// another letter case.
    Unwanted,
    Warn(Arc<Host>),
    Refuse,
}

impl NewKeys {
    fn meet(&self, key: &str) -> Result<(), String> {
        let cause = || {
            format!(
                "the key `{}` is in none of the first lines: name the columns with EXTRACT",
                excerpt(key)
            )
        };
        match self {
            Self::Ignore | Self::Unwanted => {}
            Self::Warn(host) => host.remark(cause()),
            Self::Refuse => return Err(cause()),
        }
        Ok(())
    }
}

fn columns(wanted: &[Wanted]) -> Columns {
    Columns::new(wanted.iter().map(|it| (&it.field, it.spelling)))
}

fn guessed<'a>(
    names: impl IntoIterator<Item = &'a str>,
    guesses: &[Guess],
    given: Spelling,
) -> Vec<Attribute> {
    let habit = Guess::habit(given, guesses.iter());
    let attribute = |(name, guess): (_, &Guess)| {
        Attribute::new(name, guess.data_type(habit), guess.spelling(habit), guess.doubt())
    };
    names.into_iter().zip(guesses).map(attribute).collect()
}

/// Every line as it is.
struct LineColumn(Columns);

impl Decoder for LineColumn {
    fn push(&mut self, line: &str) -> Result<(), String> {
        self.0.push(|_, column| column.push_text(line))
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        Ok(self.0.finish()?.into())
    }
}

impl Text {
    pub(super) fn examine(
        kind: Kind,
        extractor: &Extractor,
        declared: &[Field],
        file: &File,
        sample: &mut Sample,
    ) -> Result<(Self, Vec<Attribute>), Error> {
        let given = Spelling { keeps_codes: true, ..extractor.spelling };
        let fixed = |syntax, schema: Schema| (syntax, Attribute::all_of(&schema));
        let (syntax, attributes) = match (kind, extractor.pattern.clone(), extractor.code.clone()) {
            (_, Some(pattern), _) => {
                (Syntax::Regex(pattern.clone()), pattern.attributes(sample, given)?)
            }
            (_, _, Some(code)) => fixed(Syntax::User(code), Schema::new(declared.to_vec())),
            (Kind::Log, ..) => fixed(Syntax::AccessLog, access_log::schema()),
            (Kind::Syslog, ..) => fixed(
                Syntax::Syslog(syslog::Calendar::new(extractor, file.modified)),
                syslog::schema(),
            ),
            (Kind::Logfmt, ..) => (Syntax::Logfmt, logfmt::attributes(sample, given)),
            (Kind::Csv, ..) => {
                let (dialect, attributes) = csv::examine(sample, &extractor.csv, declared, given)?;
                (Syntax::Csv(dialect), attributes)
            }
            (Kind::Json, ..) => {
                let (grammar, attributes) = json::examine(sample, given)?;
                (Syntax::Json(grammar), attributes)
            }
            _ => fixed(Syntax::Line, Schema::new(vec![Field::new("line", DataType::Utf8, false)])),
        };
        let skips_bad_lines = extractor.skips_bad_lines.unwrap_or(kind.skips_by_default());
        Ok((Self { layout: sample.layout.clone(), syntax, skips_bad_lines }, attributes))
    }

    pub fn framer(&self) -> Framer {
        let grammar = match &self.syntax {
            Syntax::Csv(dialect) => dialect.grammar(),
            Syntax::Json(grammar) => *grammar,
            _ => Grammar::Lines,
        };
        Framer::new(grammar, self.layout.line_end)
    }

    /// Whether a vertex can begin in the middle of it.
    pub fn is_splittable(&self) -> bool {
        !self.layout.is_streamed()
    }

    /// About how much text so many stored bytes hold.
    pub fn weight(&self, bytes: u64) -> u64 {
        const USUAL_INFLATION: u64 = 8;
        if self.layout.packing.is_some() { USUAL_INFLATION * bytes } else { bytes }
    }

    /// Whether every line's time is parsed, wanted or not, so that noting its bounds costs nothing.
    pub fn is_log(&self) -> bool {
        matches!(self.syntax, Syntax::AccessLog | Syntax::Syslog(_))
    }

    /// Whether the same bytes are sure to give the same rows tomorrow, which users' code is not.
    pub fn is_steady(&self) -> bool {
        !matches!(self.syntax, Syntax::User(_))
    }

    /// Whether its columns may be given other names, in their order.
    pub fn has_positions(&self) -> bool {
        matches!(self.syntax, Syntax::Csv(_) | Syntax::Line)
    }

    /// Whether its lines name their values, so that any line may bring any column.
    pub fn is_keyed(&self) -> bool {
        matches!(self.syntax, Syntax::Json(_) | Syntax::Logfmt)
    }

    /// Whether a column that the query does not want can still decide what rows there are.
    pub fn needs_every_column(&self) -> bool {
        match self.syntax {
            Syntax::AccessLog | Syntax::Syslog(_) | Syntax::Line => false,
            Syntax::User(_) => true,
            _ => self.skips_bad_lines,
        }
    }

    fn decoder(
        &self,
        wanted: &[Wanted],
        wants_all: bool,
        host: &Arc<Host>,
    ) -> Result<Box<dyn Decoder>, Error> {
        let new_keys = match (wants_all, self.skips_bad_lines) {
            (false, _) => NewKeys::Ignore,
            (true, true) => NewKeys::Warn(host.clone()),
            (true, false) => NewKeys::Refuse,
        };
        let positions: Vec<_> = wanted.iter().map(|it| it.position).collect();
        Ok(match &self.syntax {
            Syntax::AccessLog => Box::new(access_log::LogColumns::new(&positions)),
            Syntax::Syslog(calendar) => Box::new(syslog::SyslogColumns::new(calendar, &positions)?),
            Syntax::Line => Box::new(LineColumn(columns(wanted))),
            Syntax::Csv(dialect) => Box::new(csv::CsvColumns::new(dialect, wanted)),
            Syntax::Json(_) => Box::new(JsonRows::new(wanted, new_keys, self.skips_bad_lines)),
            Syntax::Logfmt => Box::new(logfmt::LogfmtColumns::new(wanted, new_keys)),
            Syntax::Regex(pattern) => Box::new(pattern.columns(wanted)?),
            Syntax::User(code) => Box::new(UserExtractor::new(code, wanted, host)?),
        })
    }
}
