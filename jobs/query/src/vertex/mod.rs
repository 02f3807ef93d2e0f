//! What a node runs for each vertex of a script.

mod execute;
mod inputs;
mod rations;
mod sieve;
mod sink;
mod spilling;
mod write;

use std::{path::Path, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use dunlin_dag::{Context, Failure, Product, Program, threads};
use dunlin_gossip::codec;
use dunlin_placement::Payload;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub use self::{
    inputs::Inputs,
    sieve::Sieve,
    sink::{RUNS, Sink},
};
use crate::{Error, Format, extract::scan::Findings, ipc};

/// The code of a stage.
#[derive(Serialize, Deserialize)]
pub enum Code {
    /// Its vertices each get their shares of stored files as their argument.
    Plan { plan: Bytes, sink: Sink },
    /// Makes a [`Sieve`] of those columns of its input, unless that has too many rows.
    Sieve { keys: Vec<usize>, most_rows: usize },
    /// Writes its input as a part of a file.
    Write { schema: Bytes, format: Format },
    /// Ends a Parquet file, whose parts have sent their own footers.
    WriteFooter,
    /// Stores its input's messages, each after its length as a `u32`, for a reader who comes later.
    Keep,
}

/// Runs the stages of scripts.
#[derive(Clone)]
pub struct SqlProgram {
    runtime: Arc<RuntimeEnv>,
    /// Each vertex has this much to itself, so none fails for what another has taken.
    vertex_memory_bytes: usize,
}

impl SqlProgram {
    pub const NAME: &str = "sql";

    /// What outgrows a vertex's memory spills into `spill_folder`.
    pub fn new(vertex_memory_bytes: usize, spill_folder: &Path) -> Result<Self, Error> {
        let runtime = RuntimeEnvBuilder::new()
            .with_temp_file_path(spill_folder)
            .with_max_temp_directory_size(u64::MAX);
        Ok(Self { runtime: runtime.build_arc()?, vertex_memory_bytes })
    }

    async fn run_code(
        self,
        context: Arc<Context>,
        findings: Arc<Mutex<Findings>>,
    ) -> Result<Option<Payload>, Error> {
        Ok(match codec::decode(context.code())? {
            Code::Plan { plan, sink } => {
                self.execute(&plan, sink, &context, &findings).await.map(|()| None)?
            }
            Code::Sieve { keys, most_rows } => {
                sieve::make(&context, &keys, most_rows).await.map(|()| None)?
            }
            Code::Write { schema, format } => {
                Some(write::part(&context, ipc::decode_schema(&schema)?, format).await?)
            }
            Code::WriteFooter => Some(write::footer(&context).await?),
            Code::Keep => Some(write::messages(&context).await?),
        })
    }
}

#[async_trait]
impl Program for SqlProgram {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let findings = Arc::<Mutex<Findings>>::default();
        let running =
            threads::run(threads::timed(self.clone().run_code(context.clone(), findings.clone())));
        let (outcome, cpu) = running.await.map_err(Failure::Crashed)?;
        context.count(0, cpu);
        let Findings { tallies, fatal } = std::mem::take(&mut *findings.lock());
        match outcome {
            Ok(output) => Ok(Product { output, note: codec::encode(&tallies) }),
            Err(Error::Swarm(error)) => Err(error.into()),
            Err(error) => {
                Err(Failure::Certain { message: error.to_string(), detail: codec::encode(&fatal) })
            }
        }
    }
}
