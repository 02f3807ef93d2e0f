//! A script's steps as one graph.

use std::sync::Arc;

use bytes::Bytes;
use datafusion::{error::DataFusionError, sql::sqlparser::tokenizer::Location};
use dunlin_dag::{Graph, JobId, Output, StageId};
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Ring, Snapshot, Store};

use super::{Memo, Rows, explain::Explanation, inputs::Inputs};
use crate::{
    Error, Format, ScriptError, error, ipc,
    plan::{Cutter, Plan, output::add_writers, partitions, session::Session},
    script::{self, Step},
    vertex::Sink,
};

const RESULTS_FOLDER: &str = "/.dunlin/results/";
const TITLE_CHARS: usize = 120;

struct Compiler {
    store: Store,
    ring: Arc<Ring>,
    id: JobId,
    graph: Graph,
    memo: Memo,
}

pub async fn compile(
    store: Store,
    id: JobId,
    text: String,
    is_detached: bool,
) -> Result<(Graph, Inputs), Error> {
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let (script, mut session) = (script::parse(text)?, Session::new(store.ring())?);
    let inputs = Inputs::define(&store, text, &script.inputs, &session).await?;
    let graph = Graph {
        title: title(text),
        pins: inputs.snapshots.values().map(Snapshot::pin).collect(),
        is_detached,
        ..Graph::default()
    };
    let memo = Memo { paths: inputs.paths.clone(), rowsets: Vec::new() };
    let mut compiler = Compiler { ring: store.ring(), store, id, graph, memo };

    let last = script
        .steps
        .iter()
        .rposition(|(_, step)| matches!(step, Step::Query(..) | Step::Explain { .. }));
    for (position, (at, step)) in script.steps.into_iter().enumerate() {
        let (mistake, is_last) = (|error| mistake(text, at, &error), Some(position) == last);
        match step {
            Step::CreateView(statement) => {
                session.create_view(*statement).await.map_err(mistake)?
            }
            Step::DropView(name) => session.forget(&name)?,
            Step::Query(query, outputs) => {
                let plan = session.plan(query).await.map_err(mistake)?;
                // A query whose rows go nowhere is checked, and not run.
                if is_last || !outputs.is_empty() {
                    let rows = compiler
                        .add_rows(&plan, is_detached || !outputs.is_empty())
                        .map_err(mistake)?;
                    compiler.deliver(rows, ipc::encode_schema(&plan.schema())?, outputs).await?;
                }
            }
            Step::Explain { query, analyze } => {
                let plan = session.plan(query).await.map_err(mistake)?;
                compiler.explain(&plan, analyze).map_err(mistake)?;
            }
        }
    }
    Ok((Graph { memo: codec::encode(&compiler.memo), ..compiler.graph }, inputs))
}

impl Compiler {
    fn add_rows(&mut self, plan: &Plan, is_written: bool) -> Result<StageId, DataFusionError> {
        let runs = Sink::Runs(u64::from(self.ring.settings.extent_bytes));
        Cutter::new(&mut self.graph, &self.ring)
            .add(plan, if is_written && partitions(plan) == 1 { runs } else { Sink::Plain })
    }

    async fn deliver(
        &mut self,
        stage: StageId,
        schema: Bytes,
        outputs: Vec<(FilePath, Format)>,
    ) -> Result<(), Error> {
        let rows = match (self.graph.is_detached, outputs.is_empty()) {
            (false, _) => {
                self.graph.results.push(stage);
                Rows::Result(self.graph.results.len() - 1)
            }
            (true, false) => Rows::Gone,
            (true, true) => {
                let path: FilePath = format!("{RESULTS_FOLDER}{}", self.id).parse()?;
                self.add_output(stage, &schema, path.clone(), None).await?;
                Rows::Kept(path)
            }
        };
        for (path, format) in &outputs {
            self.add_output(stage, &schema, path.clone(), Some(*format)).await?;
        }
        self.memo.rowsets.push((schema, outputs.into_iter().map(|(path, _)| path).collect(), rows));
        Ok(())
    }

    async fn add_output(
        &mut self,
        rows: StageId,
        schema: &Bytes,
        path: FilePath,
        format: Option<Format>,
    ) -> Result<(), Error> {
        let (intent, _) = self.store.files().intend(&path).await?;
        let parts = add_writers(&mut self.graph, rows, schema, &path, format);
        let ttl = format.is_none().then_some(self.ring.settings.job_retention);
        self.graph.outputs.push(Output { path, intent, ttl, parts });
        Ok(())
    }

    fn explain(&mut self, plan: &Plan, analyze: bool) -> Result<(), DataFusionError> {
        let first = self.graph.stages.len();
        let mut cutter = Cutter::new(&mut self.graph, &self.ring);
        cutter.add(plan, Sink::Plain)?;
        let plans = cutter.plans;
        let explanation = Explanation::new(&self.graph.stages[first..], &plans, first, analyze);
        if !analyze {
            self.graph.stages.truncate(first);
        }
        self.memo.rowsets.push((
            ipc::encode_schema(&Explanation::schema())?,
            Vec::new(),
            Rows::Explained(explanation),
        ));
        Ok(())
    }
}

/// The script's first words, without its comment lines.
fn title(text: &str) -> String {
    let lines = text.lines().filter(|line| !line.trim_start().starts_with("--"));
    lines
        .flat_map(str::split_whitespace)
        .flat_map(|word| " ".chars().chain(word.chars()))
        .skip(1)
        .take(TITLE_CHARS)
        .collect()
}

/// Points at the token that DataFusion blames, or else at the start of the statement.
fn mistake(text: &str, start: Location, error: &DataFusionError) -> ScriptError {
    let error = error.iter().next().unwrap_or(error);
    let span = error.diagnostic().and_then(|diagnostic| diagnostic.span);
    let at = span.map_or(start, |span| Location::new(span.start.line, span.start.column));
    ScriptError::new(text, Some(at), error::cause(error))
}
