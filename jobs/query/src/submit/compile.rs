//! A script's deliveries as one graph.

use std::{collections::BTreeSet, sync::Arc};

use arrow::{
    array::{RecordBatch, StringArray},
    compute::concat_batches,
};
use bytes::Bytes;
use dunlin_dag::{Graph, JobId, Output, StageId};
use dunlin_gossip::{NodeId, codec};
use dunlin_placement::{FilePath, Ring};

use super::{Memo, Rows, explain::Explanation};
use crate::{
    Error, Format,
    bind::{Bound, Delivery, NewDataframe, Purpose, Target},
    catalog::{
        self,
        lineage::{Lineage, Object},
    },
    cell::type_name,
    ipc,
    output::Outputter,
    plan::{
        Cutter, Plan,
        output::{add_folder_writers, add_partition_writers, add_writers},
        partitions,
        rowset::Rowset,
        session::Session,
    },
    source::Origin,
    vertex::Sink,
};

const RESULTS_FOLDER: &str = "/.dunlin/results/";

struct Compiler {
    origin: Arc<Origin>,
    ring: Arc<Ring>,
    session: Session,
    id: JobId,
    graph: Graph,
}

/// An entry of [`Memo::rowsets`].
type Entry = (Bytes, Vec<FilePath>, Rows);

pub async fn compile(
    origin: Arc<Origin>,
    id: JobId,
    title: String,
    Bound { deliveries, able, .. }: Bound,
    is_detached: bool,
) -> Result<Graph, Error> {
    let (graph, ring) = (
        Graph { title, owner: origin.grant.key.clone(), is_detached, ..Graph::default() },
        origin.store.ring(),
    );
    let mut compiler = Compiler { origin, session: Session::new(ring.clone())?, ring, id, graph };

    let mut entries = Vec::new();
    for Delivery { rowset, purpose } in &deliveries {
        entries.push(match purpose {
            Purpose::Describe => Some(known(&description(rowset)?)?),
            Purpose::Known(schema, batches) => Some(known(&concat_batches(schema, batches)?)?),
            Purpose::Explain { analyze } => Some(compiler.explain(rowset, *analyze).await?),
            Purpose::Rows(targets) if targets.is_empty() && !is_detached => {
                compiler.as_stored(rowset).await?
            }
            Purpose::Rows(_) | Purpose::Dataframe(_) => None,
        });
    }
    let computed: Vec<_> =
        deliveries.iter().enumerate().filter(|(number, _)| entries[*number].is_none()).collect();
    for (number, entry) in compiler.compute(computed).await? {
        entries[number] = Some(entry);
    }

    let Compiler { origin, mut graph, .. } = compiler;
    able.inspect(|able| keep_to(&mut graph, able));
    for Delivery { rowset, purpose } in &deliveries {
        let made = match purpose {
            Purpose::Rows(targets) => {
                targets.iter().map(|it| Object::path(it.path.as_str())).collect()
            }
            Purpose::Dataframe(new) => vec![Object::table(&new.definition)],
            _ => Vec::new(),
        };
        for made in made {
            graph.remarks.push(Lineage::new(made, &rowset.sources, Some(id)).remark()?);
        }
    }
    let memo = Memo {
        warnings: std::mem::take(&mut *origin.findings.lock()).warnings(),
        rowsets: entries.into_iter().flatten().collect(),
    };
    Ok(Graph { memo: codec::encode(&memo), pins: origin.pins(), ..graph })
}

fn known(rows: &RecordBatch) -> Result<Entry, Error> {
    Ok((ipc::encode_schema(rows.schema_ref())?, Vec::new(), Rows::Known(ipc::encode(rows)?.into())))
}

impl Compiler {
    /// Each delivery comes with its number.
    async fn compute(
        &mut self,
        mut deliveries: Vec<(usize, &Delivery)>,
    ) -> Result<Vec<(usize, Entry)>, Error> {
        // So that each has its stages before any reads it.
        deliveries.sort_by_key(|(_, it)| it.rowset.id);
        let plans = self
            .session
            .plan_together(&Vec::from_iter(deliveries.iter().map(|(_, it)| it.rowset.clone())))
            .await?;
        let (is_detached, runs) =
            (self.graph.is_detached, Sink::Runs(u64::from(self.ring.settings.extent_bytes)));
        let (mut cutter, mut stages, mut entries) =
            (Cutter::new(&mut self.graph, &self.ring), Vec::new(), Vec::new());
        for (number, delivery @ Delivery { rowset, .. }) in &deliveries {
            let plan = &plans[&rowset.id];
            let is_written = is_detached || !delivery.is_only_shown();
            let stage = cutter.add_shared(
                plan,
                if is_written && partitions(plan) == 1 { runs } else { Sink::Plain },
            );
            let stage = stage.map_err(|error| rowset.place.with(error))?;
            stages.push((
                stage,
                match &delivery.purpose {
                    Purpose::Dataframe(new) if new.partition_by.is_empty() => {
                        let (schema, parquet) = (
                            ipc::encode_schema(&plan.schema())?,
                            Outputter::Format(Format::Parquet),
                        );
                        add_writers(
                            cutter.graph,
                            stage,
                            &schema,
                            &new.definition.name,
                            Some(&parquet),
                        )
                    }
                    Purpose::Dataframe(new) => {
                        let writers = self.session.partitions_of(rowset);
                        add_partition_writers(
                            &mut cutter,
                            plan,
                            &new.definition.name,
                            &new.partition_by,
                            writers,
                        )?
                    }
                    _ => Vec::new(),
                },
            ));
            for target in delivery.targets().iter().filter(|it| !it.partition_by.is_empty()) {
                add_folder_writers(
                    &mut cutter,
                    plan,
                    *number,
                    target,
                    self.session.partitions_of(rowset),
                )?;
            }
        }
        for ((number, Delivery { rowset, purpose }), (stage, parts)) in
            deliveries.into_iter().zip(stages)
        {
            entries.push((
                number,
                match purpose {
                    Purpose::Rows(targets) => {
                        self.deliver(stage, &plans[&rowset.id], targets).await?
                    }
                    Purpose::Dataframe(new) => self.add_dataframe(new, parts).await?,
                    _ => continue,
                },
            ));
        }
        Ok(entries)
    }

    async fn deliver(
        &mut self,
        stage: StageId,
        plan: &Plan,
        targets: &[Target],
    ) -> Result<Entry, Error> {
        let schema = ipc::encode_schema(&plan.schema())?;
        let rows = match (self.graph.is_detached, targets.is_empty()) {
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
        let mut paths = Vec::new();
        for Target { path, outputter, partition_by } in targets {
            if partition_by.is_empty() {
                self.add_output(stage, &schema, path.clone(), Some(outputter)).await?;
                paths.push(path.clone());
            }
        }
        Ok((schema, paths, rows))
    }

    async fn add_dataframe(
        &mut self,
        new: &NewDataframe,
        parts: Vec<StageId>,
    ) -> Result<Entry, Error> {
        let path = catalog::path_of(&new.definition.name)?;
        let (intent, _) = self.origin.store.files().intend(&path).await?;
        let (label, condition) = (codec::encode(&new.definition), Some(new.condition));
        self.graph.outputs.push(Output { label, condition, ..Output::new(path, intent, parts) });
        Ok((new.definition.schema.clone(), Vec::new(), Rows::Gone))
    }

    async fn add_output(
        &mut self,
        rows: StageId,
        schema: &Bytes,
        path: FilePath,
        outputter: Option<&Outputter>,
    ) -> Result<(), Error> {
        let (intent, _) = self.origin.store.files().intend(&path).await?;
        let parts = add_writers(&mut self.graph, rows, schema, path.as_str(), outputter);
        let ttl = outputter.is_none().then_some(self.ring.settings.job_retention);
        self.graph.outputs.push(Output { ttl, ..Output::new(path, intent, parts) });
        Ok(())
    }

    async fn as_stored(&self, rowset: &Rowset) -> Result<Option<Entry>, Error> {
        let Some(table) = rowset.as_table() else { return Ok(None) };
        let schema = ipc::encode_schema(&rowset.schema)?;
        Ok(table
            .as_stored(self.session.state())
            .await?
            .map(|(scan, parts)| (schema, Vec::new(), Rows::Stored(scan, parts))))
    }

    async fn explain(&mut self, rowset: &Arc<Rowset>, analyze: bool) -> Result<Entry, Error> {
        let (first, plans) = (
            self.graph.stages.len(),
            self.session.plan_together(std::slice::from_ref(rowset)).await?,
        );
        let mut cutter = Cutter::new(&mut self.graph, &self.ring);
        cutter.add(&plans[&rowset.id], Sink::Plain).map_err(|error| rowset.place.with(error))?;
        let plans = cutter.plans;
        let explanation = Explanation::new(&self.graph.stages[first..], &plans, first, analyze);
        if !analyze {
            self.graph.stages.truncate(first);
        }
        Ok((ipc::encode_schema(&Explanation::schema())?, Vec::new(), Rows::Explained(explanation)))
    }
}

pub fn description(rowset: &Rowset) -> Result<RecordBatch, Error> {
    let fields = rowset.schema.fields();
    let names = StringArray::from_iter_values(fields.iter().map(|it| it.name()));
    let types = StringArray::from_iter_values(fields.iter().map(|it| type_name(it.data_type())));
    Ok(RecordBatch::try_from_iter([
        ("column", Arc::new(names) as _),
        ("type", Arc::new(types) as _),
    ])?)
}

/// Has every vertex run on one of `able`, and beside its data where it can.
fn keep_to(graph: &mut Graph, able: &BTreeSet<NodeId>) {
    for vertex in graph.stages.iter_mut().flat_map(|stage| &mut stage.vertices) {
        vertex.near.retain(|node| able.contains(node));
        if vertex.near.is_empty() {
            vertex.near.extend(able);
        }
    }
}
