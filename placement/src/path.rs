use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Error;

/// Room for a bucket and the longest S3 key.
pub const MAX_PATH_BYTES: usize = 1100;

pub const SYSTEM_FOLDER: &str = "/.dunlin/";
pub const PINS_FOLDER: &str = "/.dunlin/pins/";
pub const UNDELIVERED_FOLDER: &str = "/.dunlin/undelivered/";

/// A file's name. It gains a leading `/` if it has none, and is otherwise kept as given:
/// `a//b` and `../b` are names like any other, and none ever becomes a path on a disk.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct FilePath(Arc<str>);

impl FilePath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Its name in the log and in the catalog.
    pub(crate) fn name(&self) -> bytes::Bytes {
        bytes::Bytes::copy_from_slice(self.0.as_bytes())
    }

    pub(crate) fn of_name(name: &[u8]) -> Result<Self, Error> {
        match std::str::from_utf8(name) {
            Ok(text) if text.starts_with('/') => text.parse(),
            _ => Err(Error::Invalid("that is not the name of a file".into())),
        }
    }

    pub fn is_system(&self) -> bool {
        self.0.starts_with(SYSTEM_FOLDER)
    }

    /// Parses a path that a user wants to change.
    pub fn writable(text: &str) -> Result<Self, Error> {
        match text.parse::<Self>()? {
            path if path.is_system() => {
                Err(Error::Invalid(format!("paths under {SYSTEM_FOLDER} belong to the system")))
            }
            path => Ok(path),
        }
    }

    /// Parses a path that a user wants to delete. Undelivered appends are the user's to deal with.
    pub fn removable(text: &str) -> Result<Self, Error> {
        let path = text.parse::<Self>()?;
        if path.0.starts_with(UNDELIVERED_FOLDER) { Ok(path) } else { Self::writable(text) }
    }
}

impl FromStr for FilePath {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name = text.strip_prefix('/').unwrap_or(text);
        match name.len() + 1 {
            1 => {
                Err(Error::Invalid("the path is empty: name a file, such as /logs/app.log".into()))
            }
            bytes if bytes > MAX_PATH_BYTES => Err(Error::Invalid(format!(
                "the path is too long: it has {bytes} bytes, and the limit is {MAX_PATH_BYTES}"
            ))),
            _ => Ok(Self(format!("/{name}").into())),
        }
    }
}

impl TryFrom<String> for FilePath {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

impl fmt::Display for FilePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_leading_slash_is_normalized() {
        for (typed, kept) in [("a", "/a"), ("/a/", "/a/"), ("//a", "//a"), ("../Ü x", "/../Ü x")]
        {
            assert_eq!(typed.parse::<FilePath>().unwrap().as_str(), kept);
        }
    }

    #[test]
    fn the_limit_counts_bytes_and_the_leading_slash() {
        assert!("x".repeat(MAX_PATH_BYTES - 1).parse::<FilePath>().is_ok());
        assert!("x".repeat(MAX_PATH_BYTES).parse::<FilePath>().is_err());
        assert!("é".repeat(MAX_PATH_BYTES / 2).parse::<FilePath>().is_err());
        assert!("/".parse::<FilePath>().is_err());
    }
}
