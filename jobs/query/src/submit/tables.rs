//! The rows of a script that has succeeded.

use std::{io, sync::Arc};

use arrow::{
    array::{Int64Array, RecordBatch},
    datatypes::SchemaRef,
};
use bytes::Bytes;
use dunlin_dag::{Job, Report};
use dunlin_gossip::codec;
use dunlin_placement::{Error as Cause, FilePath, Files, Store};
use futures::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio_util::io::StreamReader;

use super::{Inputs, Memo, Rows};
use crate::{
    Error,
    extract::{Reader, findings::Findings},
    host::Host,
    ipc,
    source::Origin,
};

const BATCH_ROWS: usize = 8192;

/// The rows of one query of a script.
#[derive(Clone)]
pub struct Rowset {
    pub schema: SchemaRef,
    /// The files that they were written to.
    pub outputs: Vec<FilePath>,
    whence: Whence,
}

#[derive(Clone)]
enum Whence {
    /// With the job, unless that is the script's last.
    Job(Rows, Option<Arc<(Job, Report)>>),
    Held(Vec<RecordBatch>),
}

#[derive(Clone, Default)]
pub struct Tables {
    /// Those that were output, and the last, as far as this peer can read them.
    pub rowsets: Vec<Rowset>,
    pub warnings: Vec<String>,
    /// How many rows were inserted, updated or deleted, if any statement could.
    pub changed_rows: Option<u64>,
    /// Whether a statement before the last job may have taken effect.
    pub has_changes: bool,
}

impl Tables {
    /// Of a whole script, whose `last` job has succeeded if it has one.
    pub async fn of(last: Option<(&Job, &Report)>, inputs: &Inputs) -> Result<Self, Error> {
        let mut all = inputs.settled.clone();
        if let Some((job, report)) = last {
            all.add(Self::of_job(job, report, inputs.origin.as_deref()).await?);
        }
        if let Some(count) = all.changed_rows.filter(|_| all.rowsets.is_empty()) {
            let count = RecordBatch::try_from_iter([(
                "count",
                Arc::new(Int64Array::from(vec![count as i64])) as _,
            )])?;
            all.add_held(count.schema(), vec![count]);
        }
        Ok(all)
    }

    pub(super) fn add(&mut self, later: Self) {
        self.rowsets.retain(|it| later.rowsets.is_empty() || !it.outputs.is_empty());
        self.rowsets.extend(later.rowsets);
        self.warn(later.warnings);
    }

    pub(super) fn warn(&mut self, warnings: Vec<String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }

    pub(super) fn add_held(&mut self, schema: SchemaRef, batches: Vec<RecordBatch>) {
        let rowset = Rowset { schema, outputs: Vec::new(), whence: Whence::Held(batches) };
        self.add(Self { rowsets: vec![rowset], ..Self::default() });
    }

    /// Its rowsets keep `job` from letting go of their rows.
    pub(super) fn holding(mut self, job: &Arc<(Job, Report)>) -> Self {
        for rowset in &mut self.rowsets {
            if let Whence::Job(_, own) = &mut rowset.whence {
                *own = Some(job.clone());
            }
        }
        self
    }

    /// It also stores what the job has learned of its inputs.
    pub(super) async fn of_job(
        job: &Job,
        report: &Report,
        origin: Option<&Origin>,
    ) -> Result<Self, Error> {
        // A job that is no script has no memo.
        let Memo { mut warnings, mut rowsets } =
            if report.memo.is_empty() { Memo::default() } else { codec::decode(&report.memo)? };
        let mut findings = Findings::default();
        for vertex in report
            .stages
            .iter()
            .flat_map(|stage| &stage.vertices)
            .filter(|_| !report.memo.is_empty())
        {
            findings.add(codec::decode(&vertex.note).unwrap_or_default());
        }
        warnings.extend(findings.warnings());
        findings.written.sort();
        for (number, path) in findings.written {
            if let Some((_, outputs, _)) = rowsets.get_mut(number) {
                outputs.push(path);
            }
        }
        if let Some(origin) = origin {
            origin.notebook.close(findings.zones, origin.store.files()).await;
        }

        let can_read = |(.., rows): &(_, _, Rows)| match rows {
            Rows::Result(_) | Rows::Stored(..) => job.is_own(),
            Rows::Kept(_) | Rows::Known(_) | Rows::Explained(_) => true,
            Rows::Gone => false,
        };
        let rowset = |(schema, outputs, rows): (Bytes, _, _)| {
            Ok(Rowset {
                schema: ipc::decode_schema(&schema)?,
                outputs,
                whence: Whence::Job(rows, None),
            })
        };
        let rowsets =
            rowsets.into_iter().filter(can_read).map(rowset).collect::<Result<_, Error>>()?;
        Ok(Self { rowsets, warnings, ..Self::default() })
    }
}

impl Rowset {
    /// Fetches rows straight from the nodes that have them.
    pub fn batches(
        &self,
        store: &Store,
        last: Option<(&Job, &Report)>,
    ) -> BoxStream<'static, Result<RecordBatch, Error>> {
        let (rows, (job, report)) = match (&self.whence, last) {
            (Whence::Held(batches), _) => return stream::iter(batches.clone()).map(Ok).boxed(),
            (Whence::Job(rows, Some(own)), _) => (rows, (&own.0, &own.1)),
            (Whence::Job(rows, None), Some(last)) => (rows, last),
            (Whence::Job(..), None) => return stream::empty().boxed(),
        };
        match rows {
            Rows::Result(number) => ipc::batches(job.result(*number)).boxed(),
            Rows::Kept(path) => {
                ipc::batches(kept(store.files().clone(), path.clone()).try_flatten_stream()).boxed()
            }
            Rows::Stored(scan, parts) => {
                let host =
                    Host::new(Default::default(), Reader::Client(store.files().clone().into()));
                stream::iter([scan.clone().batches(parts.clone(), BATCH_ROWS, host)])
                    .try_flatten()
                    .boxed()
            }
            Rows::Known(message) => ipc::batches(stream::iter([Ok(message.clone())])).boxed(),
            Rows::Explained(explanation) => stream::iter([explanation.rows(report)]).boxed(),
            Rows::Gone => stream::empty().boxed(),
        }
    }
}

async fn kept(
    files: Files,
    path: FilePath,
) -> Result<impl Stream<Item = Result<Bytes, Cause>>, Cause> {
    let file = files.snapshot(&path).await?.ok_or(Cause::Failed("its rows have expired".into()))?;
    let reader = StreamReader::new(files.read(&file, 0..u64::MAX).map_err(io::Error::other));
    Ok(stream::try_unfold(reader, |mut reader| async {
        if reader.fill_buf().await?.is_empty() {
            return Ok(None);
        }
        let mut message = vec![0; reader.read_u32_le().await? as usize];
        reader.read_exact(&mut message).await?;
        Ok(Some((message.into(), reader)))
    }))
}
