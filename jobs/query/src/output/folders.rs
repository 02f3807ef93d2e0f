//! `PARTITION BY`: a file for each value of some columns, in folders as Hive names them.

use std::{sync::Arc, time::Duration};

use arrow::{array::RecordBatch, compute::partition, util::display::array_value_to_string};
use dunlin_dag::{Context, NamedFile, Pick};
use dunlin_placement::{FilePath, Upload};
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::{Encoder, Outputter};
use crate::{Error, host::Host, ipc, source::percent_encoded};

const MAX_FILES: usize = 10_000;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Folders {
    /// Of its rowset, among the job's.
    pub number: usize,
    pub root: FilePath,
    pub outputter: Outputter,
    /// The columns that name the folders, and those that the files hold.
    pub keys: Vec<usize>,
    pub values: Vec<usize>,
}

struct Open {
    path: FilePath,
    encoder: Encoder,
    upload: Upload,
}

impl Open {
    async fn close(mut self) -> Result<NamedFile, Error> {
        self.upload.write(&self.encoder.finish()?).await?;
        self.upload.cut_here().await?;
        Ok(NamedFile { path: self.path, payload: self.upload.finish().await? })
    }
}

impl Folders {
    fn path_of(&self, keys: &RecordBatch, row: usize) -> Result<FilePath, Error> {
        let mut path = self.root.as_str().trim_end_matches('/').to_owned();
        for (field, column) in keys.schema_ref().fields().iter().zip(keys.columns()) {
            let is_null = column.logical_nulls().is_some_and(|nulls| nulls.is_null(row));
            let value = (!is_null).then(|| array_value_to_string(column, row)).transpose()?;
            path += &format!(
                "/{}={}",
                percent_encoded(Some(field.name())),
                percent_encoded(value.as_deref())
            );
        }
        let path = FilePath::writable(&format!("{path}/part-0.{}", self.outputter.extension()));
        path.map_err(|error| {
            Error::Failed(error.to_string()).about(format_args!("cannot partition {}", self.root))
        })
    }

    /// The vertex's input is sorted by the keys, and no other vertex has any of them.
    pub async fn write(
        &self,
        context: &Arc<Context>,
        host: &Arc<Host>,
    ) -> Result<Vec<NamedFile>, Error> {
        let (mut batches, mut files, mut open) =
            (ipc::batches(context.receive(0, Pick::All)).boxed(), Vec::new(), None::<Open>);
        while let Some(batch) = batches.try_next().await? {
            let (keys, values) = (batch.project(&self.keys)?, batch.project(&self.values)?);
            context.count(batch.num_rows() as u64, Duration::ZERO);
            for run in partition(keys.columns())?.ranges() {
                let path = self.path_of(&keys, run.start)?;
                if let Some(done) = open.take_if(|it| it.path != path) {
                    files.push(done.close().await?);
                }
                let Open { encoder, upload, .. } = match &mut open {
                    Some(open) => open,
                    None if files.len() >= MAX_FILES => {
                        return Err(format!(
                            "cannot partition {}: it would have more than {MAX_FILES} files",
                            self.root
                        )
                        .into());
                    }
                    None => {
                        let (encoder, cut) =
                            (self.outputter.encoder(values.schema(), host)?, self.outputter.cut());
                        open.insert(Open {
                            upload: context.upload_to(&path, cut).await?,
                            encoder,
                            path,
                        })
                    }
                };
                upload.write(&encoder.write(&values.slice(run.start, run.len()))?).await?;
            }
        }
        if let Some(last) = open {
            files.push(last.close().await?);
        }
        host.findings
            .lock()
            .written
            .extend(files.iter().map(|file| (self.number, file.path.clone())));
        Ok(files)
    }
}
