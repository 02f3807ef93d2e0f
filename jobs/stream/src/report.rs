//! How streams and queries are doing. It is all read from the ends of their books, so it needs no
//! node in particular, and is as true of a query that is paused or stuck.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use arrow::{
    array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray},
    compute::cast,
    datatypes::{DataType, Field, Schema},
};
use dunlin_gossip::NodeId;
use dunlin_placement::{FilePath, Files, Snapshot};
use dunlin_query::{
    Catalog, Table,
    stream::{ObjectId, Query},
};
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use crate::{
    Result,
    book::{Bookmark, Header, Record, Standing},
    crew::Charter,
    folder,
    intake::Ledger,
    operator::Sink,
    plan::{FragmentId, Origin, Plan},
};

const READ_AT_ONCE: usize = 8;
/// Enough to get past a few records that have no events.
const GLANCE_BYTES: u64 = 4 << 10;

type End = (Option<Snapshot>, Header);

async fn end_of(files: &Files, path: &FilePath) -> Result<End> {
    let file = files.snapshot(path).await?;
    Ok((Header::last(files, file.as_ref()).await?, file)).map(|(header, file)| (file, header))
}

/// The end of a fragment's book. A sink's says nothing of inputs that an earlier plan has had.
async fn fragment_end(
    files: &Files,
    table: &Table,
    plan: &Plan,
    fragment: FragmentId,
) -> Result<End> {
    if !plan.is_sink(fragment) {
        return end_of(files, &folder::book(table, fragment)?).await;
    }
    let (file, mut header) = end_of(files, &folder::log(table)?).await?;
    let (edition, is_live) = Sink::edition(&header)?;
    if edition != fragment.edition {
        (header.inputs, header.faults) = Default::default();
    }
    header.has_caught_up &= edition == fragment.edition && is_live;
    Ok((file, header))
}

/// The offset from which the query `reader` needs the book of the table `input`.
pub async fn needed_offset(catalog: &Catalog, reader: &Table, input: ObjectId) -> Result<u64> {
    let Some(query) = reader.query() else { return Ok(u64::MAX) };
    let (plan, mut needed) = (Plan::of(query)?, u64::MAX);
    for fragment in Vec::from_iter(plan.fragments(query.edition)) {
        let is_it = |origin: &Origin| matches!(origin, Origin::Table { id, .. } if *id == input);
        let numbers = plan.inputs(fragment.stage).enumerate().filter(|(_, it)| is_it(it.1));
        for number in Vec::from_iter(numbers.map(|(number, _)| number)) {
            let (_, header) = fragment_end(catalog.store.files(), reader, &plan, fragment).await?;
            needed = needed.min(header.inputs.get(number).map_or(0, Bookmark::needed_offset));
        }
    }
    Ok(needed)
}

struct FragmentHealth {
    id: FragmentId,
    operator: &'static str,
    reads: String,
    header: Header,
    backlog: u64,
    lag: Duration,
    /// What the proxies of its streams have been told.
    edges: Vec<String>,
}

impl FragmentHealth {
    fn shed(&self) -> u64 {
        self.header.inputs.iter().map(|it| it.shed).sum()
    }

    /// Oldest first, each with its time of day in UTC.
    fn decisions(&self, charter: Option<&Charter>) -> Option<String> {
        let own = charter.iter().flat_map(|it| &it.decisions).filter(|it| it.0.0 == self.id);
        let mut own = Vec::from_iter(own.map(|(_, it)| it));
        own.sort();
        let timed = own.into_iter().map(|(time, text)| {
            let seconds = time.0 / 1000 % (24 * 3600);
            format!("{:02}:{:02}:{:02} {text}", seconds / 3600, seconds / 60 % 60, seconds % 60)
        });
        Some(Vec::from_iter(self.edges.iter().cloned().chain(timed)).join(" | "))
            .filter(|it| !it.is_empty())
    }
}

/// Of one continuous query.
struct Health {
    name: String,
    state: &'static str,
    /// Events that its stages have yet to read, and how long ago the oldest of those was pushed.
    backlog: u64,
    lag: Duration,
    /// Those of the backlog that have been shed.
    shed: u64,
    rows: u64,
    position: u64,
    is_tentative: bool,
    /// Rows that an expression has failed on.
    skipped: u64,
    error: Option<String>,
    leader: Option<NodeId>,
}

/// Whether the book of a dataframe lacks any of its changes.
async fn is_behind(catalog: &Catalog, name: &str, log: &FilePath) -> Result<bool> {
    let Some(table) =
        catalog.find(name).await?.filter(|it| it.stream().is_none() && it.query().is_none())
    else {
        return Ok(false);
    };
    let (_, header) = end_of(catalog.store.files(), log).await?;
    Ok(!header.has_caught_up
        || header.inputs.first().is_some_and(|it| it.cursor.offset < table.end().0))
}

/// Each book is read before those that follow it, so no backlog means that all that came before this call is in the result.
async fn fragments_of(
    catalog: &Catalog,
    table: &Table,
    query: &Query,
) -> Result<Vec<FragmentHealth>> {
    let (plan, files, now) =
        (Plan::of(query)?, catalog.store.files(), catalog.store.rpc().env.now());
    let (mut ends, mut behind, mut all) = (BTreeMap::new(), BTreeMap::new(), Vec::new());
    for (name, id) in &query.inputs {
        let log = folder::log_of(name, *id)?;
        behind.insert(log.clone(), is_behind(catalog, name, &log).await?);
        ends.insert(log.clone(), end_of(files, &log).await?);
    }
    for id in Vec::from_iter(plan.fragments(query.edition)) {
        let (file, header) = fragment_end(files, table, &plan, id).await?;
        let mut backlog =
            u64::from(header.is_busy) + header.inputs.iter().map(|it| it.shed).sum::<u64>();
        let (mut lag, mut reads, mut edges) = (Duration::ZERO, Vec::new(), Vec::new());
        for (number, (_, origin, part)) in
            Vec::from_iter(plan.inputs(id.stage)).into_iter().enumerate()
        {
            let (path, name, start) = match origin {
                Origin::Table { name, id, start, .. } => {
                    (folder::log_of(name, *id)?, name.clone(), *start)
                }
                Origin::Stage(stage) => (
                    folder::book(table, FragmentId { stage: *stage, part, ..id })?,
                    format!("stage {stage}"),
                    None,
                ),
            };
            if let (Origin::Table { is_stream: true, .. }, Some((_, end))) =
                (origin, ends.get(&path))
            {
                edges.extend(Ledger::of(end)?.edge.decision.map(|it| format!("{name}: {it}")));
            }
            reads.extend((!reads.contains(&name)).then_some(name));
            backlog += u64::from(behind.get(&path) == Some(&true));
            let Some((Some(file), end)) = ends.get(&path) else { continue };
            let cursor = header
                .inputs
                .get(number)
                .map_or(end.history.max(start.unwrap_or_default()), |it| it.cursor);
            if cursor.position < end.position && cursor.offset >= file.summary.start {
                backlog += end.position.0 - cursor.position.0;
                let records = Record::read(files, file, cursor.offset, GLANCE_BYTES).await?;
                let oldest = records
                    .iter()
                    .find(|it| it.header.position > cursor.position)
                    .or(records.last());
                lag = lag.max(oldest.map_or(lag, |it| it.header.pushed.until(now)));
            }
        }
        let operator = plan.stages[id.stage].operator.name();
        all.push(FragmentHealth {
            id,
            operator,
            reads: reads.join(", "),
            header: header.clone(),
            backlog,
            lag,
            edges,
        });
        ends.insert(folder::book(table, id)?, (file, header));
    }
    Ok(all)
}

impl Health {
    async fn of(catalog: &Catalog, table: &Table) -> Result<Option<Self>> {
        let Some(query) = table.query() else { return Ok(None) };
        let charter = Charter::read(catalog.store.files(), table).await?.map(|(_, it)| it);
        let fragments = fragments_of(catalog, table, query).await?;
        let Some(sink) = fragments.last().map(|it| &it.header) else { return Ok(None) };
        let failure =
            charter.iter().flat_map(|it| &it.failures).find(|(it, _)| it.edition == query.edition);
        let faults = fragments.iter().map(|it| &it.header.faults).filter(|it| it.rows > 0);
        let stages = fragments.chunk_by(|a, b| a.id.stage == b.id.stage);
        Ok(Some(Self {
            name: table.name.clone(),
            state: match () {
                () if query.is_paused => "paused",
                () if failure.is_some() => "failing",
                () if sink.has_caught_up => "running",
                () if query.edition.0 > 0 => "rebuilding",
                () => "starting",
            },
            shed: stages
                .clone()
                .filter_map(|parts| parts.iter().map(FragmentHealth::shed).max())
                .sum(),
            backlog: stages.filter_map(|parts| parts.iter().map(|it| it.backlog).max()).sum(),
            lag: fragments.iter().map(|it| it.lag).max().unwrap_or_default(),
            rows: sink.rows,
            position: sink.position.0,
            is_tentative: sink.standing == Standing::Tentative,
            skipped: faults.clone().map(|it| it.rows as u64).sum(),
            error: failure.map(|(_, it)| it).or(faults.map(|it| &it.last).next()).cloned(),
            leader: charter.as_ref().map(|it| it.leader.id),
        }))
    }

    /// Of those that are queries.
    async fn of_all(catalog: &Catalog, tables: &[Arc<Table>]) -> Result<Vec<Self>> {
        let reading: Vec<_> = tables.iter().map(|it| Self::of(catalog, it).boxed()).collect();
        let all: Vec<_> = stream::iter(reading).buffered(READ_AT_ONCE).try_collect().await?;
        Ok(all.into_iter().flatten().collect())
    }
}

fn texts<T: AsRef<str>>(values: impl Iterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values))
}

fn counts(values: impl Iterator<Item = u64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values.map(|it| it as i64)))
}

fn seconds(values: impl Iterator<Item = Duration>) -> ArrayRef {
    Arc::new(Float64Array::from_iter_values(values.map(|it| it.as_millis() as f64 / 1000.0)))
}

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    let fields =
        columns.each_ref().map(|(name, it)| Field::new(*name, it.data_type().clone(), true));
    Ok(RecordBatch::try_new(
        Schema::new(fields.to_vec()).into(),
        columns.map(|(_, it)| it).to_vec(),
    )?)
}

pub async fn queries(catalog: &Catalog, tables: &[Arc<Table>]) -> Result<RecordBatch> {
    let (all, queries) =
        (Health::of_all(catalog, tables).await?, tables.iter().filter_map(|it| it.query()));
    let all = all.iter();
    batch([
        ("name", texts(all.clone().map(|it| Some(&it.name)))),
        ("state", texts(all.clone().map(|it| Some(it.state)))),
        ("lag_seconds", seconds(all.clone().map(|it| it.lag))),
        ("backlog", counts(all.clone().map(|it| it.backlog))),
        ("shed", counts(all.clone().map(|it| it.shed))),
        ("rows", counts(all.clone().map(|it| it.rows))),
        (
            "tentative",
            Arc::new(BooleanArray::from_iter(all.clone().map(|it| Some(it.is_tentative)))),
        ),
        ("position", counts(all.clone().map(|it| it.position))),
        ("skipped", counts(all.clone().map(|it| it.skipped))),
        ("error", texts(all.clone().map(|it| it.error.as_ref()))),
        ("leader", texts(all.map(|it| it.leader.map(|it| it.to_string())))),
        (
            "max_delay",
            texts(
                queries
                    .clone()
                    .map(|it| Some(humantime::format_duration(it.max_delay).to_string())),
            ),
        ),
        ("priority", counts(queries.clone().map(|it| it.priority.0.into()))),
        (
            "may_shed",
            Arc::new(BooleanArray::from_iter(queries.clone().map(|it| Some(it.may_shed)))),
        ),
        ("score", texts(queries.clone().map(|it| it.score.as_ref()))),
        ("sql", texts(queries.map(|it| Some(&it.sql)))),
    ])
}

pub async fn fragments(catalog: &Catalog, table: &Table) -> Result<RecordBatch> {
    let charter = Charter::read(catalog.store.files(), table).await?.map(|(_, it)| it);
    let all = match table.query() {
        Some(query) => fragments_of(catalog, table, query).await?,
        None => Vec::new(),
    };
    let (all, charter) = (all.iter(), charter.as_ref());
    let fault =
        |it: &FragmentHealth| (it.header.faults.rows > 0).then(|| it.header.faults.last.clone());
    batch([
        ("stage", counts(all.clone().map(|it| it.id.stage as u64))),
        ("part", counts(all.clone().map(|it| it.id.part as u64))),
        ("operator", texts(all.clone().map(|it| Some(it.operator)))),
        ("reads", texts(all.clone().map(|it| Some(&it.reads)))),
        ("node", texts(all.clone().map(|it| Some(charter?.nodes.get(&it.id)?.to_string())))),
        ("lag_seconds", seconds(all.clone().map(|it| it.lag))),
        ("backlog", counts(all.clone().map(|it| it.backlog))),
        ("shed", counts(all.clone().map(FragmentHealth::shed))),
        ("events", counts(all.clone().map(|it| it.header.position.0))),
        (
            "error",
            texts(all.clone().map(|it| {
                charter.and_then(|all| all.failures.get(&it.id).cloned()).or_else(|| fault(it))
            })),
        ),
        ("decisions", texts(all.map(|it| it.decisions(charter)))),
    ])
}

/// A row for each source of each stream, or for the whole of one that has none.
pub async fn streams(catalog: &Catalog, tables: &[Arc<Table>]) -> Result<RecordBatch> {
    let mut all = Vec::new();
    for (table, stream) in Vec::from_iter(tables.iter().filter_map(|it| Some((it, it.stream()?)))) {
        let (_, header) = end_of(catalog.store.files(), &folder::log(table)?).await?;
        let charter = if stream.inflow.is_some() {
            Charter::read(catalog.store.files(), table).await?
        } else {
            None
        };
        let (Ledger { sources, edge, .. }, error) =
            (Ledger::of(&header)?, charter.and_then(|(_, it)| it.failures.into_values().next()));
        let names = if stream.sources.is_empty() {
            Vec::from_iter(sources.named.keys())
        } else {
            stream.sources.iter().collect()
        };
        let each = names
            .iter()
            .map(|it| (Some((*it).clone()), sources.named.get(*it).copied().unwrap_or_default()));
        for (source, progress) in each.chain(names.is_empty().then_some((None, sources.all))) {
            let time = cast(
                &Int64Array::from(vec![progress.reached()]),
                table.schema.field(stream.time).data_type(),
            )?;
            let is_awaited = source.as_ref().is_some_and(|it| sources.awaited.contains(it));
            all.push((
                &table.name,
                header.clone(),
                source,
                cast(&time, &DataType::Utf8)?,
                is_awaited,
                error.clone(),
                edge.clone(),
            ));
        }
    }
    let all = all.iter();
    let progress = |time: &ArrayRef| {
        arrow::array::AsArray::as_string::<i32>(time).iter().next().flatten().map(String::from)
    };
    batch([
        ("name", texts(all.clone().map(|it| Some(it.0)))),
        ("rows", counts(all.clone().map(|it| it.1.rows))),
        ("position", counts(all.clone().map(|it| it.1.position.0))),
        ("source", texts(all.clone().map(|it| it.2.as_ref()))),
        ("progress", texts(all.clone().map(|it| progress(&it.3)))),
        ("awaited", Arc::new(BooleanArray::from_iter(all.clone().map(|it| Some(it.4))))),
        ("filtered", counts(all.clone().map(|it| it.6.filtered))),
        ("sampled", counts(all.clone().map(|it| it.6.sampled))),
        ("edge", texts(all.clone().map(|it| it.6.decision.as_ref()))),
        ("error", texts(all.map(|it| it.5.as_ref()))),
    ])
}
