//! All that a leader writes: the journal, the outputs and the report, one thing at a time and
//! behind its decisions. Whenever a write fails the leader steps down, and the next one reads from
//! the journal what became of it. Only outputs that no leader could write fail the job.

use std::{sync::Arc, time::Duration};

use dunlin_placement::{Attributes, Condition, Cut, Error, Files, Payload, Result};
use futures::{
    StreamExt, TryStreamExt,
    future::{join_all, try_join_all},
    stream,
};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, timeout},
};

use super::{leader::News, member::Post};
use crate::{
    Failure, Graph, JobId, NamedFile, Output, Report,
    journal::{Commit, Entry, Journal, Submission, Write},
    rare,
    task::{Completion, Digest},
};

/// A job that only reads, and ends sooner than this, never has a journal.
const WRITE_BEHIND: Duration = Duration::from_millis(250);
/// The record of such a job is kept no longer than this: there may be thousands a minute.
const BRIEF_RETENTION: Duration = Duration::from_secs(3600);
const RETRY_AFTER: Duration = Duration::from_secs(3);
const PREPARED_AT_ONCE: usize = 16;
/// Of the outputs that were published before one that could not be.
const NAMED_IN_AN_ERROR: usize = 20;

pub enum Errand {
    /// With the parts of each output, the files that vertices have named, and the digest of the results.
    Commit(Vec<Vec<Payload>>, Vec<NamedFile>, Digest),
    Close(Box<Report>),
}

pub struct Scribe {
    pub post: Post,
    pub submission: Submission,
    pub journal: Journal,
    pub unwritten: Arc<Mutex<Vec<Completion>>>,
    pub errands: mpsc::Receiver<Errand>,
}

impl Scribe {
    /// `commit` is one that an earlier leader has journalled.
    pub async fn run(mut self, commit: Option<Commit>) {
        let news = match self.write(commit).await {
            Ok(()) => News::Closed,
            Err(error) => {
                tracing::info!(job = %self.post.job, %error, "stepping down");
                News::Deposed(self.post.term)
            }
        };
        self.post.remind(news);
    }

    fn files(&self) -> &Files {
        self.post.managers.store.files()
    }

    async fn write(&mut self, commit: Option<Commit>) -> Result<()> {
        let graph = self.submission.graph.clone();
        // `None` once the inputs are no longer needed.
        let mut protect_at = commit.is_none().then(Instant::now);
        if let Some(commit) = commit {
            rare::COMMIT_INHERITED.note();
            self.publish(commit).await?;
        } else if graph.is_detached || self.journal.version.is_some() {
            protect_at = Some(self.protect().await);
        }
        if graph.is_durable() {
            self.flush(None).await?;
        }
        let mut flush_at = Instant::now();
        loop {
            match timeout(WRITE_BEHIND, self.errands.recv()).await {
                Ok(Some(Errand::Commit(parts, named, results))) => {
                    let commit = match self.prepare(parts, named).await {
                        // Every successor would be refused alike, and nothing is committed yet.
                        Err(error @ Error::Invalid(_)) => {
                            self.post.report(News::Published(Err(error.into()), results)).await;
                            continue;
                        }
                        writes => Commit { writes: writes?, results },
                    };
                    self.flush(Some(Entry::Committed(commit.clone()))).await?;
                    protect_at = None;
                    self.publish(commit).await?;
                }
                Ok(Some(Errand::Close(report))) => return self.close(&report).await,
                Ok(None) => return Ok(()),
                Err(_) if Instant::now() < flush_at => {}
                Err(_) => {
                    match self.flush(None).await {
                        // A query must get its answer even from a swarm whose disks are full.
                        Err(Error::Unavailable(_)) if !graph.is_durable() => {
                            flush_at = Instant::now() + RETRY_AFTER
                        }
                        flushed => flushed?,
                    }
                    if protect_at.is_some_and(|due| due <= Instant::now()) {
                        protect_at = Some(self.protect().await);
                    }
                }
            }
        }
    }

    /// Writes the completions so far and then `last`. The first write is the job's acceptance.
    async fn flush(&mut self, last: Option<Entry>) -> Result<()> {
        let (is_first, completions) =
            (self.journal.version.is_none(), std::mem::take(&mut *self.unwritten.lock()));
        let mut entries = Vec::new();
        if is_first {
            let term = Entry::Term(self.post.term.number, self.post.managers.me.clone());
            entries.extend([Entry::Submitted(self.submission.clone()), term]);
        }
        entries.extend((!completions.is_empty()).then_some(Entry::Completed(completions)));
        entries.extend(last);
        if !entries.is_empty() {
            self.journal.append(&entries).await?;
            self.post
                .seat
                .leads_at
                .lock()
                .iter_mut()
                .for_each(|version| *version = self.journal.version);
        }
        if is_first {
            self.post.report(News::Accepted).await;
        }
        Ok(())
    }

    /// Keeps the collector from the inputs, and from the outputs' extents, for so long that the
    /// whole swarm may be down meanwhile. Returns when to do so again.
    async fn protect(&self) -> Instant {
        let (settings, graph) = (&self.post.managers.store.ring().settings, &self.submission.graph);
        let (span, holder) =
            (settings.job_retention.max(settings.lease()), self.post.job.to_string());
        let pinning = async {
            if graph.pins.is_empty() {
                Ok(())
            } else {
                self.files().pin(&holder, &graph.pins, span).await
            }
        };
        let holding =
            graph.outputs.iter().map(|output| self.files().hold(&output.path, output.intent, span));
        match futures::join!(pinning, try_join_all(holding)) {
            (Ok(()), Ok(_)) => Instant::now() + settings.lease() / 4,
            _ => Instant::now() + RETRY_AFTER,
        }
    }

    /// Joins each output's parts, and fixes the identity and the condition of its write.
    async fn prepare(&self, parts: Vec<Vec<Payload>>, named: Vec<NamedFile>) -> Result<Vec<Write>> {
        let files = self.files();
        let prepare = |(output, parts): (Output, Vec<Payload>)| async move {
            let Output { path, intent, ttl, label, condition, .. } = output;
            let attributes = Attributes { ttl, ..Attributes::default() };
            let mut upload =
                files.upload(&path, Cut::After(b'\n')).creating(attributes).for_intent(intent);
            for part in parts {
                upload.join(part).await?;
            }
            let payload = upload.finish().await?.labelled(label, None)?;
            let (intent, unchanged) = files.intend(&path).await?;
            Ok::<_, Error>((path, (intent, condition.unwrap_or(unchanged)), payload))
        };
        let outputs = self.submission.graph.outputs.iter().cloned().zip(parts);
        let mut writes = try_join_all(outputs.map(prepare)).await?;
        let prepare = |NamedFile { path, payload }| async move {
            Ok::<_, Error>((path.clone(), files.intend(&path).await?, payload))
        };
        let named = stream::iter(named).map(prepare).buffered(PREPARED_AT_ONCE);
        writes.extend(named.try_collect::<Vec<_>>().await?);
        for (path, label) in &self.submission.graph.remarks {
            let empty = files.payload(path, &[], Attributes::default()).await?;
            let terms = (files.intend(path).await?.0, Condition::Always);
            writes.push((path.clone(), terms, empty.labelled(label.clone(), None)?));
        }
        Ok(writes)
    }

    /// G8: every leader makes the same writes, and a head takes each at most once, even after the
    /// file has been removed and its tombstone purged.
    async fn publish(&self, Commit { writes, results }: Commit) -> Result<()> {
        let (mut published, mut outcome) = (Vec::new(), Ok(()));
        for (path, terms, payload) in writes {
            let Err(refusal) = self.files().put_as(terms, &path, payload).await? else {
                published.push(path.to_string());
                continue;
            };
            let others = match published.len() {
                0 => "no output".into(),
                1..=NAMED_IN_AN_ERROR => published.join(", "),
                count => format!("{count} files, from {} on", published[0]),
            };
            let tell =
                |cause| format!("cannot publish {path}: {cause}\n  published before it: {others}");
            outcome = Err(match refusal {
                Error::Exists | Error::WrongVersion { .. } => {
                    Failure::Conflict(tell("another writer came first".into()))
                }
                Error::Unknown(cause) => Error::Unknown(tell(cause)).into(),
                refusal => Error::Failed(tell(refusal.to_string())).into(),
            });
            break;
        }
        self.post.report(News::Published(outcome, results)).await;
        Ok(())
    }

    async fn close(&self, report: &Report) -> Result<()> {
        let retention = self.post.managers.store.ring().settings.job_retention;
        if self.journal.version.is_none() {
            return self.journal.close(report, retention.min(BRIEF_RETENTION)).await;
        }
        self.journal.close(report, retention).await?;
        let (files, job, graph) =
            (self.files().clone(), self.post.job, self.submission.graph.clone());
        self.post.managers.rpc().env.spawn(async move { unprotect(&files, job, &graph).await });
        Ok(())
    }
}

/// If this fails, the leases run out.
pub async fn unprotect(files: &Files, job: JobId, graph: &Graph) {
    if !graph.pins.is_empty() {
        files.unpin(&job.to_string()).await.ok();
    }
    join_all(
        graph.outputs.iter().map(|output| files.hold(&output.path, output.intent, Duration::ZERO)),
    )
    .await;
}
