//! Reading a book as it grows.

use dunlin_placement::{Error as Cause, FilePath, Files, Snapshot};
use tokio::time::Instant;

use super::{READ_BYTES, Record};
use crate::{Client, Result, bell::Ear};

pub struct Follower {
    files: Files,
    path: FilePath,
    ear: Ear,
    file: Option<Snapshot>,
    offset: u64,
    /// When it got `file`.
    looked: Instant,
}

impl Follower {
    /// `offset` is that of a record, or the end.
    pub fn new(client: &Client, path: FilePath, file: Option<Snapshot>, offset: u64) -> Self {
        Self {
            files: client.store().files().clone(),
            ear: client.bell.listen(&path),
            path,
            file,
            offset,
            looked: Instant::now(),
        }
    }

    /// When the book had no more than it has returned, if it knows.
    pub fn was_level(&self) -> Option<Instant> {
        self.file.as_ref().filter(|it| self.offset >= it.summary.size).map(|_| self.looked)
    }

    /// The next records, once there are any. It may be cancelled, and called again after an error.
    /// [`Cause::NotFound`] says that the book has been removed.
    pub async fn next(&mut self) -> Result<Vec<Record>> {
        loop {
            match &self.file {
                Some(file) if self.offset < file.summary.start => {
                    return Err("the events that come next are no longer kept".to_owned().into());
                }
                Some(file) if self.offset < file.summary.size => {
                    let records = Record::read(&self.files, file, self.offset, READ_BYTES).await?;
                    self.offset = records.last().map_or(self.offset, |it| it.end);
                    return Ok(records);
                }
                Some(file) => self.ear.wait_past(file.summary.version).await,
                None => self.ear.wait().await,
            }
            let now = self.files.snapshot(&self.path).await?;
            let generation =
                |file: &Option<Snapshot>| file.as_ref().map(|it| it.summary.generation);
            if self.file.is_some() && generation(&now) != generation(&self.file) {
                return Err(Cause::NotFound.into());
            }
            (self.file, self.looked) = (now, Instant::now());
        }
    }
}
