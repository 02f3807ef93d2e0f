//! Making one call through the public library, and putting its outcome as an [`Answer`].

use std::{ops::Range, time::Duration};

use dunlin::{AppendOptions, Consistency, Error, ErrorKind, FileInfo, Files, PutOptions};
use futures::TryStreamExt;

use crate::history::{Answer, Condition, Content, Disks, Receipt, Request, Sighting};

/// A peer that makes calls, in the simulator or among real processes.
pub trait Caller {
    fn files(&self) -> Files;

    /// Runs `call` in the caller's own process. `None` if that dies meanwhile.
    async fn host<T: Send + 'static>(
        &self,
        call: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        Some(call.await)
    }

    /// How many of its writes the network has repeated behind its back.
    fn repeats(&self) -> u64 {
        0
    }

    /// Which disks have `tag`, unless it is too soon to look again.
    async fn find_on_disks(&self, tag: &[u8]) -> Option<Disks>;
}

/// A call that is yet to be made.
#[derive(Clone)]
pub struct Errand {
    pub path: String,
    pub request: Request,
    pub bytes: Vec<u8>,
    pub consistency: Consistency,
    /// How long a writer dawdles between its bytes and their commit.
    pub delay: Duration,
    /// A read also reads the range between these by itself, each taken modulo the file's size.
    pub range_ends: [u64; 2],
}

pub struct Reply {
    pub answer: Answer,
    pub error: Option<String>,
    /// The copies that a receipt claims.
    pub copies: u8,
    /// What a read has read.
    pub bytes: Option<Vec<u8>>,
}

impl Reply {
    pub fn failed(answer: Answer, cause: impl ToString) -> Self {
        Self { error: Some(cause.to_string()), ..answer.into() }
    }
}

impl From<Answer> for Reply {
    fn from(answer: Answer) -> Self {
        Self { answer, error: None, copies: 0, bytes: None }
    }
}

fn sighting(info: &FileInfo, content: Option<Content>) -> Sighting {
    let FileInfo { generation, version, size, sealed, .. } = *info;
    Sighting { generation, version, size, sealed, content }
}

impl Errand {
    pub fn new(path: String, request: Request) -> Self {
        let (bytes, consistency, delay, range_ends) = Default::default();
        Self { path, request, bytes, consistency, delay, range_ends }
    }

    pub async fn run(self, files: Files) -> Reply {
        let (files, path) = (files.with_consistency(self.consistency), &self.path);
        let outcome = match self.request {
            Request::Put(..) | Request::Append(..) => self.write(&files).await,
            Request::Seal => files.seal(path).await.map(|()| Answer::Done.into()),
            Request::Remove => files.remove(path).await.map(|()| Answer::Done.into()),
            Request::Read => self.read(&files).await,
            Request::List => self.list(&files).await,
        };
        outcome.unwrap_or_else(|error| match error.kind() {
            // Only its message tells that no majority stands behind this answer.
            ErrorKind::NotFound if error.to_string().contains("stale") => {
                Answer::Stale(Content::default()).into()
            }
            ErrorKind::NotFound => Answer::NotFound.into(),
            ErrorKind::ConditionFailed => Answer::ConditionFailed.into(),
            ErrorKind::Sealed => Answer::Sealed.into(),
            ErrorKind::Unknown => Reply::failed(Answer::Unknown, error),
            _ => Reply::failed(Answer::Refused, error),
        })
    }

    async fn write(&self, files: &Files) -> Result<Reply, Error> {
        let (path, put, append) = (&self.path, PutOptions::default(), AppendOptions::default());
        let mut writer = match &self.request {
            Request::Put(_, Condition::Always) => files.start_put(path, put).await,
            Request::Put(_, Condition::IfAbsent) => files.start_put(path, put.if_absent()).await,
            Request::Put(_, Condition::IfVersion(version)) => {
                files.start_put(path, put.if_version(*version)).await
            }
            Request::Append(_, Some(id)) => files.start_append(path, append.id(id)).await,
            _ => files.start_append(path, append).await,
        }?;
        writer.write(&self.bytes).await?;
        if !self.delay.is_zero() {
            tokio::time::sleep(self.delay).await;
        }
        let dunlin::Written { offset, length, copies, generation, version, .. } =
            writer.finish().await?;
        let answer = match (generation, version, offset) {
            (Some(generation), Some(version), Some(offset)) => {
                Answer::Written(Receipt { generation, version, offset, length })
            }
            _ => Answer::Deferred { copies },
        };
        Ok(Reply { copies, ..answer.into() })
    }

    async fn read(&self, files: &Files) -> Result<Reply, Error> {
        let reader = files.open(&self.path).await?;
        let (info, bytes_in) = (reader.info(), async |range: Range<u64>| {
            reader.bytes(range).try_collect::<Vec<_>>().await.map(|chunks| chunks.concat())
        });
        let [a, b] = self.range_ends.map(|end| end % (info.size + 1));
        let range = a.min(b)..a.max(b);
        Ok(match futures::try_join!(bytes_in(0..u64::MAX), bytes_in(range.clone())) {
            Err(error) if info.stale => Reply::failed(Answer::Refused, error),
            Err(error) => Reply::failed(Answer::Found(sighting(info, None)), error),
            Ok((whole, part))
                if whole.get(range.start as usize..range.end as usize) != Some(&part) =>
            {
                let cause = format!("bytes {range:?} differ from the same bytes read whole");
                Reply::failed(Answer::Garbled, cause)
            }
            Ok((whole, _)) if info.stale => Answer::Stale(Content::of(&whole)).into(),
            Ok((whole, _)) => {
                let answer = Answer::Found(sighting(info, Some(Content::of(&whole))));
                Reply { bytes: Some(whole), ..answer.into() }
            }
        })
    }

    async fn list(&self, files: &Files) -> Result<Reply, Error> {
        let listed: Vec<_> = files.walk(&self.path).try_collect().await?;
        if !listed.is_sorted_by(|a, b| a.path < b.path) {
            return Ok(Reply::failed(Answer::Garbled, "it is out of order, or shows a path twice"));
        }
        let files = listed.iter().map(|info| (info.path.clone(), sighting(info, None)));
        Ok(Answer::Listed(files.collect()).into())
    }
}
