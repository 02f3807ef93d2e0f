use std::{fmt::Display, io};

use dunlin_placement::Error as Cause;

/// The result of anything that a [`crate::Peer`] does.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What a caller may conclude from an [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The call itself is wrong, such as a path over the limit.
    Invalid,
    /// There is no such file, dataframe, job or key.
    NotFound,
    /// A write's condition was not met, a job has lost an output to another writer, or a
    /// transaction has kept meeting conflicts.
    ConditionFailed,
    /// The file is sealed, and takes no appends.
    Sealed,
    /// Too few nodes answered, and nothing was changed.
    Unavailable,
    /// The write may have landed, or may yet land.
    Unknown,
    /// No node has a good copy of something that was needed.
    Damaged,
    /// A node refused the swarm secret.
    WrongSecret,
    /// It is beyond the limits of an access key.
    Denied,
    /// The script has a mistake. The message shows its line.
    Script,
    /// The job was cancelled.
    Cancelled,
    /// This node has been removed from its swarm.
    Removed,
    /// This peer has been stopped, and a retry cannot succeed.
    Stopped,
    /// Anything else.
    Other,
}

/// Names what was being done, the cause and, where there is one, the way out.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// For a program's stand-ins and tests.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// Reads "cannot `action`: cause".
    pub(crate) fn of(cause: Cause, action: impl Display) -> Self {
        let (kind, advice) = match cause {
            Cause::NotFound | Cause::Closed => (ErrorKind::NotFound, ""),
            Cause::Denied(_) => (ErrorKind::Denied, ""),
            Cause::Exists | Cause::WrongVersion { .. } => (ErrorKind::ConditionFailed, ""),
            Cause::Sealed => (ErrorKind::Sealed, ""),
            Cause::Unavailable(_) => {
                (ErrorKind::Unavailable, "\n  nothing was changed; it is safe to retry")
            }
            Cause::Unknown(_) => (
                ErrorKind::Unknown,
                "\n  it may have taken effect, or may yet; an append with an id is safe to retry",
            ),
            Cause::Damaged(_) => (ErrorKind::Damaged, ""),
            Cause::Invalid(_) => (ErrorKind::Invalid, ""),
            Cause::WrongSecret(_) => (ErrorKind::WrongSecret, ""),
            Cause::Removed(_) => (ErrorKind::Removed, ""),
            Cause::TooManyIds(_) | Cause::Failed(_) => (ErrorKind::Other, ""),
        };
        Self::new(kind, format!("cannot {action}: {cause}{advice}"))
    }

    /// What the caller may conclude.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Turns the errors of the layers below into the public one, which must not name their types.
pub(crate) trait Doing<T> {
    fn doing(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<Cause>> Doing<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| Error::of(cause.into(), action))
    }
}
