//! How far a query's fragments are behind their inputs, and what that adds up to.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use dunlin_gossip::NodeId;
use dunlin_placement::FilePath;
use dunlin_query::{Catalog, Table, stream::Query};
use futures::{FutureExt, StreamExt, stream};

use crate::{
    Result,
    book::{Header, Record, Standing},
    crew::Charter,
    ends::{end_of, fragment_end},
    folder,
    intake::Ledger,
    plan::{FragmentId, Origin, Plan},
};

const READ_AT_ONCE: usize = 8;
/// Enough to get past a few records that have no events.
const GLANCE_BYTES: u64 = 4 << 10;

pub struct FragmentHealth {
    pub id: FragmentId,
    pub operator: &'static str,
    pub reads: String,
    pub header: Header,
    pub backlog: u64,
    pub lag: Duration,
    /// What the proxies of its streams have been told.
    edges: Vec<String>,
}

impl FragmentHealth {
    pub fn shed(&self) -> u64 {
        self.header.inputs.iter().map(|it| it.shed).sum()
    }

    /// Oldest first, each with its time of day in UTC.
    pub fn decisions(&self, charter: Option<&Charter>) -> Option<String> {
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
#[derive(Default)]
pub struct Health {
    pub name: String,
    pub state: &'static str,
    /// Events that its stages have yet to read, and how long ago the oldest of those was pushed.
    pub backlog: u64,
    pub lag: Duration,
    /// Those of the backlog that have been shed.
    pub shed: u64,
    pub rows: u64,
    pub position: u64,
    pub is_tentative: bool,
    /// Rows that an expression has failed on.
    pub skipped: u64,
    pub error: Option<String>,
    pub leader: Option<NodeId>,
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

/// Each book is read before those that follow it, so no backlog means that all that came before
/// this call is in the result.
pub async fn fragments_of(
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

    /// A query whose books cannot be read says so in its own row, and hides no other.
    async fn or_unknown(catalog: &Catalog, table: &Table) -> Option<Self> {
        Self::of(catalog, table).await.unwrap_or_else(|error| {
            let (name, error) = (table.name.clone(), Some(error.to_string()));
            Some(Self { name, state: "unknown", error, ..Self::default() })
        })
    }

    /// Of those that are queries.
    pub async fn of_all(catalog: &Catalog, tables: &[Arc<Table>]) -> Vec<Self> {
        let reading: Vec<_> =
            tables.iter().map(|it| Self::or_unknown(catalog, it).boxed()).collect();
        let all: Vec<_> = stream::iter(reading).buffered(READ_AT_ONCE).collect().await;
        all.into_iter().flatten().collect()
    }
}
