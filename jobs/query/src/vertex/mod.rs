//! What a node runs for each vertex of a script.

mod execute;
mod inputs;
mod parquet;
mod rations;
mod sieve;
mod sink;
mod spilling;
mod write;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use dunlin_dag::{Context, Failure, Product, Program, Stage, threads};
use dunlin_gossip::codec;
use dunlin_placement::Store;
use serde::{Deserialize, Serialize};

pub use self::{
    inputs::Inputs,
    sieve::Sieve,
    sink::{RUNS, Sink},
};
use crate::{
    Error, Facilities,
    extract::Reader,
    host::Host,
    ipc,
    output::{Outputter, folders::Folders},
    source::survey,
    user::Abilities,
};

/// The code of a stage.
#[derive(Serialize, Deserialize)]
pub enum Code {
    /// Its vertices each get their shares of stored files as their argument.
    Plan {
        plan: Bytes,
        sink: Sink,
    },
    /// Makes a [`Sieve`] of those columns of its input, unless that has too many rows.
    Sieve {
        keys: Vec<usize>,
        most_rows: usize,
    },
    /// Writes its input as a part of a file.
    Write {
        schema: Bytes,
        outputter: Outputter,
    },
    WriteFolders(Folders),
    /// Writes a part of a Parquet file in which no row group has two values of the key.
    WritePartitions {
        schema: Bytes,
        keys: Vec<usize>,
    },
    /// Ends a Parquet file, whose parts have sent their own footers.
    WriteFooter,
    /// Stores its input's messages, each after its length as a `u32`, for a reader who comes later.
    Keep,
    /// See [`survey`].
    Survey,
}

impl Code {
    /// A stage that runs it, as yet without inputs or vertices.
    pub fn stage(&self, name: String) -> Stage {
        Stage {
            name,
            program: SqlProgram::NAME.into(),
            code: codec::encode(self),
            ..Stage::default()
        }
    }
}

/// Runs the stages of scripts.
#[derive(Clone)]
pub struct SqlProgram {
    runtime: Arc<RuntimeEnv>,
    facilities: Arc<Facilities>,
}

/// Stops a vertex's user code when the vertex is dropped.
struct Canceller(Arc<Host>);

impl Drop for Canceller {
    fn drop(&mut self) {
        self.0.is_cancelled.store(true, Relaxed);
    }
}

impl SqlProgram {
    /// With DataFusion's version. Another may read a plan or hash a key differently, and must not share a job.
    pub const NAME: &str = "sql/56";

    /// From now on `store`'s node also tells submitters what it can run.
    pub fn new(store: &Store, facilities: Facilities) -> Result<Self, Error> {
        let runtime = RuntimeEnvBuilder::new()
            .with_temp_file_path(&facilities.scratch)
            .with_max_temp_directory_size(u64::MAX);
        Abilities::serve(store, &facilities);
        crate::outside::folder::serve(store, &facilities.allowed_folders);
        Ok(Self { runtime: runtime.build_arc()?, facilities: facilities.into() })
    }

    async fn run_code(self, context: Arc<Context>, host: Arc<Host>) -> Result<Product, Error> {
        let mut product = Product::default();
        match codec::decode(context.code())? {
            Code::Plan { plan, sink } => self.execute(&plan, sink, &context, &host).await?,
            Code::Sieve { keys, most_rows } => sieve::make(&context, &keys, most_rows).await?,
            Code::Survey => survey::run(&context, &host).await?,
            Code::Write { schema, outputter } => {
                product.output = Some(
                    write::part(&context, ipc::decode_schema(&schema)?, outputter, &host).await?,
                )
            }
            Code::WriteFolders(folders) => product.files = folders.write(&context, &host).await?,
            Code::WritePartitions { schema, keys } => {
                product.output =
                    Some(parquet::part(&context, ipc::decode_schema(&schema)?, &keys).await?)
            }
            Code::WriteFooter => product.output = Some(parquet::footer(&context).await?),
            Code::Keep => product.output = Some(write::messages(&context).await?),
        }
        Ok(product)
    }
}

#[async_trait]
impl Program for SqlProgram {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let Canceller(host) =
            &Canceller(Host::new(self.facilities.clone(), Reader::Vertex(context.clone())));
        let running =
            threads::run(threads::timed(self.clone().run_code(context.clone(), host.clone())));
        let (outcome, cpu) = running.await.map_err(Failure::Crashed)?;
        context.count(0, cpu);
        let findings = std::mem::take(&mut *host.findings.lock());
        match outcome {
            Ok(product) => Ok(Product { note: codec::encode(&findings), ..product }),
            Err(Error::Swarm(error)) => Err(error.into()),
            Err(error) => Err(Failure::Certain {
                message: error.to_string(),
                detail: codec::encode(&findings.fatal),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_program_is_named_after_its_datafusion() {
        let (major, _) = datafusion::DATAFUSION_VERSION.split_once('.').unwrap();
        assert_eq!(SqlProgram::NAME, format!("sql/{major}"));
    }
}
