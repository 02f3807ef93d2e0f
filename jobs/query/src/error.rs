//! What goes wrong, and the phrases that messages share.

use std::fmt;

use datafusion::{error::DataFusionError, parquet::errors::ParquetError};
use dunlin_gossip::codec::DecodeError;

use crate::ScriptError;

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Script(#[from] ScriptError),
    #[error(transparent)]
    Swarm(#[from] dunlin_placement::Error),
    /// Another writer came first, and nothing was changed.
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Failed(String),
}

/// The first `T` among `error` and its causes.
fn cause_of<'a, T: std::error::Error + 'static>(
    error: &'a (dyn std::error::Error + 'static),
) -> Option<&'a T> {
    std::iter::successors(Some(error), |it| it.source()).find_map(|it| it.downcast_ref::<T>())
}

impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        let error = error.iter().next().unwrap_or(&error).find_root();
        if let Some(own) = cause_of::<Self>(error) {
            return own.clone();
        }
        let failed = Self::Failed(error.message().trim().to_owned());
        // Such as a scratch disk that is full.
        let is_of_the_system =
            cause_of::<std::io::Error>(error).is_some_and(|it| it.raw_os_error().is_some());
        if is_of_the_system { failed.by_chance() } else { failed }
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

impl From<String> for Error {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}

impl Error {
    /// For a script that has changed something already, and so is not safe to run again as it is.
    pub fn after_changes(self) -> Self {
        const STAY: &str = "the statements before it have taken effect, and stay";
        match self {
            Self::Swarm(dunlin_placement::Error::Unavailable(cause)) => {
                Self::Failed(format!("a statement has failed: {cause}\n  {STAY}"))
            }
            Self::Conflict(cause) => Self::Conflict(format!("{cause}\n  {STAY}")),
            other => other,
        }
    }

    /// For a reply to another peer.
    pub(crate) fn into_cause(self) -> dunlin_placement::Error {
        match self {
            Self::Swarm(cause) => cause,
            other => dunlin_placement::Error::Failed(other.to_string()),
        }
    }

    /// For a failure that may be down to one node or one moment, so that a vertex is tried again.
    pub(crate) fn by_chance(self) -> Self {
        match self {
            Self::Failed(cause) => Self::Swarm(dunlin_placement::Error::Failed(cause)),
            other => other,
        }
    }

    /// Puts `subject` before a cause that names none.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        match self {
            Self::Failed(cause) => Self::Failed(format!("{subject}: {cause}")),
            Self::Swarm(dunlin_placement::Error::Failed(cause)) => {
                Self::Failed(cause).about(subject).by_chance()
            }
            other => other,
        }
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        cause_of::<Self>(&error).cloned().unwrap_or_else(|| Self::Failed(error.to_string()))
    }
}

impl From<ParquetError> for Error {
    fn from(error: ParquetError) -> Self {
        cause_of::<Self>(&error).cloned().unwrap_or_else(|| Self::Failed(error.to_string()))
    }
}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Failed(format!("part of the job cannot be read: {error}"))
    }
}

/// Text from a file, cut short and made safe for a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN_CHARS: usize = 100;
    let shown = |c: char| match c {
        '\t' | '\n' | '\r' => ' ',
        _ if c.is_control() => char::REPLACEMENT_CHARACTER,
        _ => c,
    };
    text.chars().take(SHOWN_CHARS).map(shown).collect()
}

/// Where `name` stands among `names`: exactly so, or else in another letter case if only one has it.
pub(crate) fn position_of<'a>(
    name: &str,
    names: impl Iterator<Item = &'a str> + Clone,
) -> Option<usize> {
    names.clone().position(|it| it == name).or_else(|| {
        let name = name.to_lowercase();
        let mut alike = names.enumerate().filter(|(_, it)| it.to_lowercase() == name);
        alike.next().filter(|_| alike.next().is_none()).map(|(position, _)| position)
    })
}

/// Reads "there is no `kind` `name`", and then the one that was likely meant, or else the first few.
pub(crate) fn no_such(
    kind: &str,
    name: &str,
    known: impl IntoIterator<Item = impl AsRef<str>>,
) -> String {
    const LISTED: usize = 20;
    const ALIKE: f64 = 0.5;
    let known: Vec<_> = known.into_iter().map(|it| excerpt(it.as_ref())).collect();
    let name = excerpt(name);
    let likeness =
        |it: &str| strsim::normalized_damerau_levenshtein(&name.to_lowercase(), &it.to_lowercase());
    let nearest = known.iter().rev().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let hint = match (nearest, known.len()) {
        (None, _) => String::new(),
        (Some(nearest), _) if likeness(nearest) >= ALIKE => format!("; did you mean `{nearest}`?"),
        (Some(only), 1) => format!("; there is {only}"),
        (_, ..=LISTED) => format!("; there are {}", known.join(", ")),
        _ => format!("; there are {} and more", known[..LISTED].join(", ")),
    };
    format!("there is no {kind} `{name}`{hint}")
}

#[cfg(test)]
mod tests {
    use dunlin_placement::Error as Cause;

    use super::*;

    #[test]
    fn an_error_keeps_its_kind_through_the_parquet_reader() {
        let away = Error::Swarm(Cause::Unavailable("no holder answers".into()));
        let error = Error::from(ParquetError::External(away.into()));
        assert!(matches!(error, Error::Swarm(Cause::Unavailable(_))), "{error:?}");
    }

    #[test]
    fn a_full_scratch_disk_is_no_fault_of_the_script() {
        let full = DataFusionError::IoError(std::io::Error::from_raw_os_error(28));
        let error = Error::from(full).about("cannot sort");
        assert!(matches!(error, Error::Swarm(Cause::Failed(_))), "{error:?}");
        assert!(error.to_string().starts_with("cannot sort: "), "{error}");
    }
}
