//! A job's one file, `/.dunlin/jobs/ID`.
//!
//! While the job runs it is a journal: encoded entries, end to end. Every write is on condition of
//! the version that its writer last saw, so a leader that has been replaced can write nothing
//! more. At the end a last such write replaces it by the job's report, which expires.

use std::{sync::Arc, time::Duration};

use dunlin_gossip::{Contact, codec};
use dunlin_placement::{
    Attributes, Condition, Error, FilePath, Files, Intent, Payload, Result, Snapshot, Summary,
    Version,
};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::{
    Graph, JobId, Report,
    task::{Completion, Digest},
};

pub const FOLDER: &str = "/.dunlin/jobs/";

#[derive(Serialize, Deserialize)]
pub enum Entry {
    Submitted(Submission),
    Term(u64, Contact),
    Completed(Vec<Completion>),
    Committed(Commit),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Submission {
    pub graph: Arc<Graph>,
    pub time: dunlin_gossip::seam::Timestamp,
}

/// With the identity of the write, and the version that it is to replace.
pub type Write = (FilePath, (Intent, Condition), Payload);

/// From here on the job's answer is fixed, and whoever leads only repeats these writes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Commit {
    /// The graph's outputs, the files that vertices have named, and its remarks.
    pub writes: Vec<Write>,
    pub results: Digest,
}

/// How far one member has read or written a journal.
#[derive(Clone)]
pub struct Journal {
    files: Files,
    path: FilePath,
    /// `None` until it exists.
    pub version: Option<Version>,
    length: u64,
}

impl JobId {
    /// Its homes rank the job's managers, so a leader mostly writes its journal without a hop.
    pub(crate) fn path(self) -> FilePath {
        format!("{FOLDER}{self}").parse().expect("it is short, and not empty")
    }

    pub(crate) fn of_path(path: &FilePath) -> Option<Self> {
        path.as_str().strip_prefix(FOLDER)?.parse().ok()
    }
}

/// Whether a job's file is still its journal.
pub fn is_open(file: &Summary) -> bool {
    file.expires.is_none()
}

async fn read_from(files: &Files, snapshot: &Snapshot, offset: u64) -> Result<Vec<u8>> {
    Ok(files.read(snapshot, offset..u64::MAX).try_collect::<Vec<_>>().await?.concat())
}

fn unreadable(error: codec::DecodeError) -> Error {
    Error::Damaged(format!("the job's file cannot be read: {error}"))
}

pub async fn read_report(files: &Files, ended: &Snapshot) -> Result<Report> {
    codec::decode(&read_from(files, ended, 0).await?).map_err(unreadable)
}

impl Journal {
    pub fn new(files: &Files, job: JobId) -> Self {
        Self { files: files.clone(), path: job.path(), version: None, length: 0 }
    }

    /// The entries since the last call, or `None` if the job has ended or was never accepted.
    pub async fn catch_up(&mut self) -> Result<Option<Vec<Entry>>> {
        let snapshot = self.files.snapshot(&self.path).await?;
        let Some(snapshot) = snapshot.filter(|snapshot| is_open(&snapshot.summary)) else {
            return Ok(None);
        };
        let bytes = read_from(&self.files, &snapshot, self.length).await?;
        let (mut rest, mut entries) = (&bytes[..], Vec::new());
        while !rest.is_empty() {
            let entry;
            (entry, rest) = codec::decode_front(rest).map_err(unreadable)?;
            entries.push(entry);
        }
        (self.version, self.length) = (Some(snapshot.summary.version), snapshot.summary.size);
        Ok(Some(entries))
    }

    pub async fn append(&mut self, entries: &[Entry]) -> Result<()> {
        let bytes = entries.iter().map(codec::encode).collect::<Vec<_>>().concat();
        let payload = self.files.payload(&self.path, &bytes, Attributes::default()).await?;
        let written = match self.version.map(Condition::IfVersion) {
            None => self.files.put(&self.path, payload, Condition::IfAbsent).await?,
            Some(unchanged) => self.files.append_if(&self.path, payload, unchanged).await?,
        };
        (self.version, self.length) = (Some(written.version), written.offset + written.length);
        Ok(())
    }

    pub async fn close(&self, report: &Report, retention: Duration) -> Result<()> {
        let attributes = Attributes { ttl: Some(retention), ..Attributes::default() };
        let payload = self.files.payload(&self.path, &codec::encode(report), attributes).await?;
        let condition = self.version.map_or(Condition::IfAbsent, Condition::IfVersion);
        self.files.put(&self.path, payload, condition).await.map(drop)
    }
}
