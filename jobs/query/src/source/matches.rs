//! The files that a glob has matched, wherever they were listed.

use serde::{Deserialize, Serialize};

use super::glob::{Glob, Label};
use crate::{Error, extract::FileName, outside::Site};

const MAX_FILES: usize = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Found {
    pub path: FileName,
    pub site: Site,
    pub bytes: u64,
    pub labels: Vec<Label>,
}

/// Each list stops one past the limit, which is enough for [`within_limit`] to refuse it.
#[derive(Default)]
pub struct Matches {
    files: Vec<Found>,
    /// The files of folders that match. They count only if no file matches.
    beneath: Vec<Found>,
}

impl Matches {
    /// `name` is `path` as the glob would spell it.
    pub fn offer(&mut self, glob: &Glob, name: &str, path: FileName, bytes: u64) {
        let Some(found) = glob.matches(name) else { return };
        let list = if found.is_beneath { &mut self.beneath } else { &mut self.files };
        if list.len() <= MAX_FILES {
            list.push(Found { path, site: Site::Script, bytes, labels: found.labels });
        }
    }

    pub fn has_files(&self) -> bool {
        !self.files.is_empty()
    }

    pub fn best(self) -> Vec<Found> {
        if self.has_files() { self.files } else { self.beneath }
    }
}

pub fn within_limit(found: Vec<Found>, name: &str) -> Result<Vec<Found>, Error> {
    match found.len() {
        ..=MAX_FILES => Ok(found),
        _ => Err(format!("{name} matches more than {MAX_FILES} files").into()),
    }
}
