use std::time::Duration;

use dunlin_placement::{
    Appended, Attributes, Condition, Copies, Cut, Error as Cause, FilePath, MAX_DEFERRED_BYTES,
    Name, Upload, Version,
};
use serde::Serialize;

use crate::{Consistency, Files, Result, error::Doing};

const MAX_TTL: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// What a write says of a file that it creates.
#[derive(Debug, Clone, Copy, Default)]
struct Creation {
    copies: Option<u8>,
    ttl: Option<Duration>,
}

impl Creation {
    fn attributes(self) -> Result<Attributes, Cause> {
        if self.ttl > Some(MAX_TTL) {
            return Err(Cause::Invalid("a time to live is at most 100 years".into()));
        }
        Ok(Attributes {
            copies: self.copies.map(Copies::new).transpose()?.unwrap_or_default(),
            ttl: self.ttl,
        })
    }
}

/// How a put differs from a plain one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct PutOptions {
    condition: Condition,
    creation: Creation,
}

impl PutOptions {
    /// Fails if the file exists. Of any number of racing puts, exactly one wins.
    pub fn if_absent(self) -> Self {
        self.on(Condition::IfAbsent)
    }

    pub(crate) fn on(self, condition: Condition) -> Self {
        Self { condition, ..self }
    }

    /// Fails unless the file is at this [`crate::FileInfo::version`].
    pub fn if_version(self, version: u64) -> Self {
        self.on(Condition::IfVersion(Version(version)))
    }

    /// Keeps the file, and what is appended to it, on 1 to 9 nodes instead of 3.
    pub fn copies(mut self, copies: u8) -> Self {
        self.creation.copies = Some(copies);
        self
    }

    /// Removes the file after this long.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.creation.ttl = Some(ttl);
        self
    }
}

/// How an append differs from a plain one.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct AppendOptions {
    name: Option<Name>,
    creation: Creation,
}

impl AppendOptions {
    /// Appends to one file with the same id land once, and all return the first one's receipt,
    /// for as long as the setting `id_retention` says.
    pub fn id(self, id: &str) -> Self {
        self.in_series(id, 0)
    }

    /// Like an id, for a writer that numbers its appends and sends each until it is acknowledged.
    /// It lands unless this number or a higher has. A whole series counts as one id.
    pub fn in_series(self, series: &str, number: u64) -> Self {
        Self { name: Some(Name::new(series, number)), ..self }
    }

    /// As [`PutOptions::copies`], if this append creates the file.
    pub fn copies(mut self, copies: u8) -> Self {
        self.creation.copies = Some(copies);
        self
    }

    /// As [`PutOptions::ttl`], if this append creates the file.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.creation.ttl = Some(ttl);
        self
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
    Put(Condition),
    Append(Option<Name>),
}

/// Bytes on their way to a file, in bounded memory. Nobody sees any until [`Writer::finish`],
/// so dropping a writer changes nothing.
#[must_use]
pub struct Writer {
    files: Files,
    path: FilePath,
    purpose: Purpose,
    attributes: Attributes,
    upload: Upload,
    /// The bytes so far, while the append could still be deferred.
    deferrable: Option<Vec<u8>>,
}

impl Writer {
    fn new(files: Files, path: FilePath, purpose: Purpose, creation: Creation) -> Result<Self> {
        let attributes = creation.attributes().doing(format_args!("write {path}"))?;
        // Text is then cut after line ends, so that each line can be read on one node.
        let upload = files.inner.upload(&path, Cut::After(b'\n')).creating(attributes);
        Ok(Self { files, path, purpose, attributes, upload, deferrable: None })
    }

    pub(crate) async fn put(files: Files, path: FilePath, options: PutOptions) -> Result<Self> {
        let writer = Self::new(files, path, Purpose::Put(options.condition), options.creation)?;
        if options.condition != Condition::Always {
            writer
                .files
                .inner
                .check(&writer.path, options.condition)
                .await
                .doing(writer.action())?;
        }
        Ok(writer)
    }

    pub(crate) fn append(files: Files, path: FilePath, options: AppendOptions) -> Result<Self> {
        let deferrable = (files.consistency == Consistency::Available).then(Vec::new);
        let writer = Self::new(files, path, Purpose::Append(options.name), options.creation)?;
        Ok(Self { upload: writer.upload.for_append(), deferrable, ..writer })
    }

    fn action(&self) -> String {
        match (&self.purpose, self.files.consistency, &self.deferrable) {
            (Purpose::Put(_), ..) => format!("put {}", self.path),
            (_, Consistency::Available, None) => {
                format!("append over 16 MiB, which cannot be deferred, to {}", self.path)
            }
            _ => format!("append to {}", self.path),
        }
    }

    /// Adds bytes. It waits only while earlier ones are still being stored. If it fails or is
    /// cancelled, the writer takes no more.
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.files.peer.check_running()?;
        let held = self.deferrable.take_if(|held| held.len() + bytes.len() > MAX_DEFERRED_BYTES);
        if let Some(held) = &mut self.deferrable {
            held.extend_from_slice(bytes);
            return Ok(());
        }
        for bytes in held.as_deref().into_iter().chain([bytes]) {
            if let Err(cause) = self.upload.write(bytes).await {
                return Err(cause).doing(self.action());
            }
        }
        Ok(())
    }

    /// Makes all the bytes appear, in one step.
    pub async fn finish(self) -> Result<Written> {
        self.files.peer.check_running()?;
        let action = self.action();
        self.commit().await.doing(action)
    }

    async fn commit(self) -> Result<Written, Cause> {
        let (files, path) = (&self.files.inner, &self.path);
        let written = match (self.purpose, self.deferrable) {
            (Purpose::Put(condition), _) => {
                files.put(path, self.upload.finish().await?, condition).await?
            }
            (Purpose::Append(name), None) => {
                files.append(path, self.upload.finish().await?, name).await?
            }
            (Purpose::Append(name), Some(bytes)) => {
                let length = bytes.len() as u64;
                match files.append_or_defer(path, bytes.into(), name, self.attributes).await? {
                    Appended::Landed(written) => written,
                    Appended::Deferred { copies } => {
                        return Ok(Written {
                            offset: None,
                            length,
                            copies,
                            deferred: true,
                            generation: None,
                            version: None,
                        });
                    }
                }
            }
        };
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
