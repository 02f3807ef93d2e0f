//! A script, from its text to its answer.

use std::{collections::BTreeMap, sync::Arc};

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use datafusion::{error::DataFusionError, sql::sqlparser::tokenizer::Location};
use dunlin_dag::{Failure, Graph, Job, JobId, Output, Report, Stage, StageId, Vertex};
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Placed, Snapshot, Store};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};

use crate::{
    Error, MAX_SCRIPT_BYTES, ScriptError, SqlProgram, error,
    extract::{
        bad_lines::{self, BadLine, Tally},
        scan::InputId,
    },
    ipc,
    plan::{self, FileTable},
    script::{self, Input, Step},
    threads,
    vertex::Code,
};

const MAX_SHUFFLE_PARTITIONS: usize = 32;

/// How files begin that are not the UTF-8 text that extractors read. Skipping all their lines
/// would pass for an answer.
const NOT_TEXT: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xff\xfe", "in UTF-16"),
    (b"\xfe\xff", "in UTF-16"),
    (b"PAR1", "a Parquet file"),
];

/// The rows of one query of a script.
#[derive(Debug, Clone)]
pub struct Rowset {
    pub schema: SchemaRef,
    /// The files that they were written to.
    pub outputs: Vec<FilePath>,
    stage: StageId,
}

/// A script that has been planned and handed to the swarm. Dropping it cancels it.
pub struct Query {
    job: Job,
    plan: Plan,
}

/// A script that has succeeded. Its rows can be read for as long as this lives.
pub struct Answer {
    job: Job,
    pub report: Report,
    /// Those that were output, and the last.
    pub rowsets: Vec<Rowset>,
    pub warnings: Vec<String>,
}

struct Plan {
    store: Store,
    graph: Graph,
    rowsets: Vec<Rowset>,
    /// By [`InputId`].
    paths: Vec<FilePath>,
    /// A path that is named twice is read as of one moment.
    snapshots: BTreeMap<FilePath, (Snapshot, Arc<[Placed]>)>,
}

impl Plan {
    async fn of(store: Store, text: String) -> Result<Self, Error> {
        let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
        let steps = script::parse(text)?;
        let mut plan = Self {
            store,
            graph: Graph::default(),
            rowsets: Vec::new(),
            paths: Vec::new(),
            snapshots: BTreeMap::new(),
        };
        for (position, step) in steps.iter().enumerate() {
            let stages_before = plan.graph.stages.len();
            let rowset = plan.add(text, step).await?;
            // A query whose rows go nowhere is checked, and not run.
            if step.outputs.is_empty() && position + 1 < steps.len() {
                plan.graph.stages.truncate(stages_before);
            } else {
                plan.graph.results.push(rowset.stage);
                plan.rowsets.push(rowset);
            }
        }
        if !plan.snapshots.is_empty() {
            let (pins, span) = (plan.snapshots.values(), plan.store.ring().settings.lease());
            let pins: Vec<_> = pins.map(|(snapshot, _)| snapshot.pin()).collect();
            plan.store
                .files()
                .pin(&plan.store.rpc().env.random::<u64>().to_string(), &pins, span)
                .await?;
        }
        Ok(plan)
    }

    async fn add(&mut self, text: &str, step: &Step) -> Result<Rowset, Error> {
        let mut tables = Vec::new();
        for input in &step.inputs {
            let table = FileTable {
                input: InputId(self.paths.len()),
                extractor: input.extractor,
                pieces: self.resolve(text, input).await?,
            };
            self.paths.push(input.path.clone());
            tables.push((input.table.clone(), table));
        }
        let partitions = self.store.ring().members.len().clamp(2, MAX_SHUFFLE_PARTITIONS);
        let planned = plan::add_stages(&mut self.graph, &step.query, &tables, partitions).await;
        let (stage, schema) = planned.map_err(|error| mistake(text, step.at, &error))?;

        for (path, format) in step.outputs.iter().cloned() {
            let intent = self.store.files().intend(&path).await?.0;
            self.store.files().hold(&path, intent, self.store.ring().settings.lease()).await?;
            let code = Code::Output {
                intent,
                rows: stage,
                schema: ipc::encode_schema(&schema)?,
                path: path.clone(),
                format,
            };
            self.graph.add(Stage {
                name: format!("output to {path}"),
                program: SqlProgram::NAME.into(),
                code: codec::encode(&code),
                inputs: vec![stage],
                vertices: vec![Vertex::default()],
                output: Some(Output { intent, path }),
            });
        }
        Ok(Rowset {
            schema,
            outputs: step.outputs.iter().map(|(path, _)| path.clone()).collect(),
            stage,
        })
    }

    async fn resolve(
        &mut self,
        text: &str,
        Input { at, path, .. }: &Input,
    ) -> Result<Arc<[Placed]>, Error> {
        if let Some((_, pieces)) = self.snapshots.get(path) {
            return Ok(pieces.clone());
        }
        let (files, refuse) =
            (self.store.files(), |message| ScriptError::new(text, Some(*at), message));
        let snapshot =
            files.snapshot(path).await?.ok_or_else(|| refuse(format!("no such file: {path}")))?;
        let (pieces, front) = futures::try_join!(
            files.locate(&snapshot),
            files.read(&snapshot, snapshot.summary.start..4).try_collect::<Vec<_>>()
        )?;
        if let Some((_, kind)) =
            NOT_TEXT.iter().find(|(magic, _)| front.concat().starts_with(magic))
        {
            return Err(
                refuse(format!("{path} is {kind}, and extractors read plain UTF-8 text")).into()
            );
        }
        let pieces: Arc<[Placed]> = pieces.into();
        self.snapshots.insert(path.clone(), (snapshot, pieces.clone()));
        Ok(pieces)
    }

    /// Gives a bad line its file and number, which takes reading the file up to it.
    async fn explain(&self, failure: Failure) -> Error {
        let Failure::Program { detail, .. } = &failure else { return failure.into() };
        let line = codec::decode::<Option<BadLine>>(detail).ok().flatten();
        let Some((path, line)) = line.and_then(|line| Some((self.paths.get(line.input.0)?, line)))
        else {
            return failure.into();
        };
        let before = self.store.files().read(&self.snapshots[path].0, 0..line.offset);
        let count = |lines, chunk: bytes::Bytes| async move {
            Ok(lines + memchr::memchr_iter(b'\n', &chunk).count() as u64)
        };
        let number = before.try_fold(1, count).await.ok();
        Error::Failed(format!(
            "{path}, {}\n  to leave such lines out, give the extractor (on_error = 'skip')",
            line.describe(number)
        ))
    }
}

/// Points at the token that DataFusion blames, or else at the start of the query.
fn mistake(text: &str, query_start: Location, error: &DataFusionError) -> ScriptError {
    let error = error.iter().next().unwrap_or(error);
    let span = error.diagnostic().and_then(|diagnostic| diagnostic.span);
    let at = span.map_or(query_start, |span| Location::new(span.start.line, span.start.column));
    ScriptError::new(text, Some(at), error::cause(error))
}

impl Query {
    /// Plans `script` here, on snapshots of its inputs, and starts it on the swarm.
    pub async fn submit(store: &Store, script: &str) -> Result<Self, Error> {
        if script.len() > MAX_SCRIPT_BYTES {
            return Err(Error::Failed(format!(
                "the script is longer than the limit of {MAX_SCRIPT_BYTES} bytes"
            )));
        }
        let plan = threads::run(Plan::of(store.clone(), script.to_owned()))
            .await
            .map_err(Error::Failed)??;
        Ok(Self { job: Job::submit(store, &plan.graph).await?, plan })
    }

    pub fn id(&self) -> JobId {
        self.job.id()
    }

    /// Waits until every row is computed, and every output has appeared.
    pub async fn wait(self) -> Result<Answer, Error> {
        let Self { mut job, plan } = self;
        let report = match job.wait().await {
            Ok(report) => report,
            Err(failure) => {
                job.release().await;
                return Err(plan.explain(failure).await);
            }
        };
        let notes =
            report.stages.iter().flat_map(|stage| &stage.vertices).map(|vertex| &vertex.note);
        let tallies = notes.flat_map(|note| codec::decode::<Vec<Tally>>(note).unwrap_or_default());
        let warnings = bad_lines::warnings(tallies.collect(), &plan.paths);
        Ok(Answer { job, report, rowsets: plan.rowsets, warnings })
    }
}

impl Answer {
    /// Fetches rows straight from the node that computed them.
    pub fn rows(&self, rowset: &Rowset) -> BoxStream<'static, Result<RecordBatch, Error>> {
        ipc::batches(self.job.result(&self.report, rowset.stage)).boxed()
    }

    /// Frees what the nodes hold for this answer, and waits until that has been asked for.
    pub async fn release(self) {
        self.job.release().await;
    }
}
