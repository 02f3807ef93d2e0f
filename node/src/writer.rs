use dunlin_placement::{Condition, Cut, FilePath, Upload, Version};
use serde::Serialize;

use crate::{Files, Result, error::Doing};

/// How a put differs from a plain one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct PutOptions {
    condition: Condition,
}

impl PutOptions {
    /// Fails if the file exists. Of any number of racing puts, exactly one wins.
    pub fn if_absent(self) -> Self {
        Self { condition: Condition::IfAbsent }
    }

    /// Fails unless the file is at this [`crate::FileInfo::version`].
    pub fn if_version(self, version: u64) -> Self {
        Self { condition: Condition::IfVersion(Version(version)) }
    }
}

/// How an append differs from a plain one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct AppendOptions {
    id: Option<String>,
}

impl AppendOptions {
    /// Appends to one file with the same id land once, and all return the first one's receipt,
    /// for as long as the setting `id_retention` says.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()) }
    }
}

/// The receipt of a write. It serializes as `dunlin append --json` prints it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Written {
    /// Where its first byte lies in the file. A deferred append has no place yet.
    pub offset: Option<u64>,
    /// In bytes.
    pub length: u64,
    /// On how many nodes its bytes are fsynced.
    pub copies: u8,
    /// It is stored, and will join its file when a majority can be reached.
    pub deferred: bool,
    /// The file's generation after it.
    pub generation: Option<u64>,
    /// The file's version after it.
    pub version: Option<u64>,
}

enum Purpose {
    Put(PutOptions),
    Append(AppendOptions),
}

/// Bytes on their way to a file, in bounded memory. Nobody sees any until [`Writer::finish`],
/// so dropping a writer changes nothing.
#[must_use]
pub struct Writer {
    files: Files,
    path: FilePath,
    purpose: Purpose,
    upload: Upload,
}

impl Writer {
    fn new(files: Files, path: FilePath, purpose: Purpose) -> Self {
        // Text is then cut after line ends, so that each line can be read on one node.
        Self { upload: files.inner().upload(&path, Cut::After(b'\n')), files, path, purpose }
    }

    pub(crate) async fn put(files: Files, path: FilePath, options: PutOptions) -> Result<Self> {
        if options.condition != Condition::Always {
            files
                .inner()
                .check(&path, options.condition)
                .await
                .doing(format_args!("put {path}"))?;
        }
        Ok(Self::new(files, path, Purpose::Put(options)))
    }

    pub(crate) fn append(files: Files, path: FilePath, options: AppendOptions) -> Self {
        Self::new(files, path, Purpose::Append(options))
    }

    fn action(&self) -> String {
        match self.purpose {
            Purpose::Put(_) => format!("put {}", self.path),
            Purpose::Append(_) => format!("append to {}", self.path),
        }
    }

    /// Adds bytes. It waits only while earlier ones are still being stored.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self.upload.write(bytes).await {
            Ok(()) => Ok(()),
            failed => failed.doing(self.action()),
        }
    }

    /// Makes all the bytes appear, in one step.
    pub async fn finish(self) -> Result<Written> {
        let action = self.action();
        let (files, payload) = (self.files.inner(), self.upload.finish().await.doing(&action)?);
        let written = match &self.purpose {
            Purpose::Put(options) => files.put(&self.path, payload, options.condition).await,
            Purpose::Append(options) => {
                files.append(&self.path, payload, options.id.as_deref()).await
            }
        };
        let written = written.doing(action)?;
        Ok(Written {
            offset: Some(written.offset),
            length: written.length,
            copies: written.copies,
            deferred: false,
            generation: Some(written.generation.0),
            version: Some(written.version.0),
        })
    }
}
