//! The rows of `SHOW QUERIES` and of `EXPLAIN QUERY`.

use std::sync::Arc;

use arrow::array::RecordBatch;
use dunlin_query::{Catalog, Table};

use super::{
    columns::{batch, counts, flags, seconds, texts},
    health::{FragmentHealth, Health, fragments_of},
};
use crate::{Result, crew::Charter};

pub async fn queries(catalog: &Catalog, tables: &[Arc<Table>]) -> Result<RecordBatch> {
    let (all, queries) =
        (Health::of_all(catalog, tables).await, tables.iter().filter_map(|it| it.query()));
    let all = all.iter();
    batch([
        ("name", texts(all.clone().map(|it| Some(&it.name)))),
        ("state", texts(all.clone().map(|it| Some(it.state)))),
        ("lag_seconds", seconds(all.clone().map(|it| it.lag))),
        ("backlog", counts(all.clone().map(|it| it.backlog))),
        ("shed", counts(all.clone().map(|it| it.shed))),
        ("rows", counts(all.clone().map(|it| it.rows))),
        ("tentative", flags(all.clone().map(|it| it.is_tentative))),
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
        ("may_shed", flags(queries.clone().map(|it| it.may_shed))),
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
