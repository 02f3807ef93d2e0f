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

use super::{Memo, Rows};
use crate::{
    Error,
    extract::bad_lines::{self, Tally},
    ipc,
};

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
    pub fn of(job: &Job, report: &Report) -> Result<Self, Error> {
        // A job that is no script has no memo.
        let Memo { paths, rowsets } =
            if report.memo.is_empty() { Memo::default() } else { codec::decode(&report.memo)? };
        let notes =
            report.stages.iter().flat_map(|stage| &stage.vertices).map(|vertex| &vertex.note);
        let tallies = notes.flat_map(|note| codec::decode::<Vec<Tally>>(note).unwrap_or_default());
        let warnings = bad_lines::warnings(tallies.collect(), &paths);

        let can_read = |(.., rows): &(_, _, Rows)| match rows {
            Rows::Result(_) => job.is_own(),
            Rows::Kept(_) | Rows::Explained(_) => true,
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
