//! The rows of a script that has succeeded.

use std::io;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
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
};

const BATCH_ROWS: usize = 8192;

/// The rows of one query of a script.
#[derive(Debug, Clone)]
pub struct Rowset {
    pub schema: SchemaRef,
    /// The files that they were written to.
    pub outputs: Vec<FilePath>,
    rows: Rows,
}

pub struct Tables {
    /// Those that were output, and the last, as far as this peer can read them.
    pub rowsets: Vec<Rowset>,
    pub warnings: Vec<String>,
}

impl Tables {
    /// It also stores what the job has learned of `inputs`.
    pub async fn of(job: &Job, report: &Report, inputs: &Inputs) -> Result<Self, Error> {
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
            rowsets
                .get_mut(number)
                .into_iter()
                .for_each(|(_, outputs, _)| outputs.push(path.clone()));
        }
        if let Some(origin) = &inputs.0 {
            origin.notebook.close(findings.zones, origin.store.files()).await;
        }

        let can_read = |(.., rows): &(_, _, Rows)| match rows {
            Rows::Result(_) | Rows::Stored(..) => job.is_own(),
            Rows::Kept(_) | Rows::Known(_) | Rows::Explained(_) => true,
            Rows::Gone => false,
        };
        let rowset = |(schema, outputs, rows): (Bytes, _, _)| {
            Ok(Rowset { schema: ipc::decode_schema(&schema)?, outputs, rows })
        };
        let rowsets =
            rowsets.into_iter().filter(can_read).map(rowset).collect::<Result<_, Error>>()?;
        Ok(Self { rowsets, warnings })
    }
}

impl Rowset {
    /// Fetches rows straight from the nodes that have them.
    pub fn batches(
        &self,
        store: &Store,
        job: &Job,
        report: &Report,
    ) -> BoxStream<'static, Result<RecordBatch, Error>> {
        match &self.rows {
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
