//! The rows of `SHOW STREAMS`.

use std::sync::Arc;

use arrow::{
    array::{AsArray, Int64Array, RecordBatch},
    compute::cast,
    datatypes::DataType,
};
use dunlin_query::{Catalog, Table};

use super::columns::{batch, counts, flags, texts};
use crate::{Result, crew::Charter, ends::end_of, folder, intake::Ledger};

#[derive(Default)]
struct Row<'a> {
    name: &'a str,
    rows: u64,
    position: u64,
    source: Option<String>,
    /// The time that the source has reached.
    progress: Option<String>,
    is_awaited: bool,
    filtered: u64,
    sampled: u64,
    edge: Option<String>,
    error: Option<String>,
}

/// A row for each source, or for the whole of a stream that has none.
async fn rows_of<'a>(catalog: &Catalog, table: &'a Table) -> Result<Vec<Row<'a>>> {
    let mut all = Vec::new();
    let Some(stream) = table.stream() else { return Ok(all) };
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
        let time = cast(&time, &DataType::Utf8)?;
        all.push(Row {
            name: &table.name,
            rows: header.rows,
            position: header.position.0,
            source,
            progress: time.as_string::<i32>().iter().next().flatten().map(String::from),
            is_awaited,
            filtered: edge.filtered,
            sampled: edge.sampled,
            edge: edge.decision.clone(),
            error: error.clone(),
        });
    }
    Ok(all)
}

/// A stream whose book cannot be read says so in its own row, and hides no other.
pub async fn streams(catalog: &Catalog, tables: &[Arc<Table>]) -> Result<RecordBatch> {
    let mut all = Vec::new();
    for table in tables {
        match rows_of(catalog, table).await {
            Ok(rows) => all.extend(rows),
            Err(error) => all.push(Row {
                name: &table.name,
                error: Some(error.to_string()),
                ..Row::default()
            }),
        }
    }
    let all = all.iter();
    batch([
        ("name", texts(all.clone().map(|it| Some(it.name)))),
        ("rows", counts(all.clone().map(|it| it.rows))),
        ("position", counts(all.clone().map(|it| it.position))),
        ("source", texts(all.clone().map(|it| it.source.as_ref()))),
        ("progress", texts(all.clone().map(|it| it.progress.as_ref()))),
        ("awaited", flags(all.clone().map(|it| it.is_awaited))),
        ("filtered", counts(all.clone().map(|it| it.filtered))),
        ("sampled", counts(all.clone().map(|it| it.sampled))),
        ("edge", texts(all.clone().map(|it| it.edge.as_ref()))),
        ("error", texts(all.map(|it| it.error.as_ref()))),
    ])
}
