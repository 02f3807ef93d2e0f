//! A stream's or a continuous query's current rows, as a table of a query.

use std::{fmt, sync::Arc};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Statistics, stats::Precision},
    error::Result,
    logical_expr::{Expr, TableScan, TableType},
};
use dunlin_dag::text::share_bytes;

use super::Division;
use crate::{
    Error, Table,
    extract::{Part, Scan, Stretch},
    frame::FrameTable,
    outside::Site,
    plan::{
        Plan,
        here::provider_of,
        leaf::{Leaf, Source},
    },
    source::{FileTable, Origin, shares},
};

pub struct StreamTable {
    pub(crate) origin: Arc<Origin>,
    pub(crate) table: Arc<Table>,
    pub(crate) rows: u64,
}

/// The table that `scan` reads, if its changes can be followed.
pub fn table_of(scan: &TableScan) -> Option<Arc<Table>> {
    let frame = provider_of::<FrameTable>(scan).map(|it| it.table.clone());
    let frame = frame.or_else(|| provider_of::<FileTable>(scan)?.dataframe());
    frame.or_else(|| Some(provider_of::<StreamTable>(scan)?.table.clone()))
}

impl fmt::Debug for StreamTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table.name)
    }
}

impl StreamTable {
    async fn plan(&self, projection: &[usize], is_divided: bool) -> Result<Plan, Error> {
        let Division { portions, pins, rows } = self.origin.tables.division(&self.table).await?;
        pins.into_iter().for_each(|pin| self.origin.pin(pin));
        let (scan, supplies) = Scan::of_table(&self.table, projection)?;
        let bytes = portions.iter().map(|it| it.bytes).sum();
        let share_bytes = is_divided.then(|| share_bytes(bytes, &self.origin.store.ring()));
        let part = |work| Part {
            path: self.table.name.as_str().into(),
            site: Site::Table,
            supplies: supplies.clone(),
            stretch: Stretch::Stream(work),
        };
        let shares = shares(portions.into_iter().map(|it| it.map(part)).collect(), share_bytes);
        let schema = Arc::new(self.table.schema.project(projection)?);
        let statistics = Statistics::new_unknown(&schema)
            .with_num_rows(Precision::Inexact(rows as usize + 1))
            .with_total_byte_size(Precision::Inexact(bytes as usize + 1));
        Ok(Leaf::scan(Source::Stored(0, scan, Vec::new()), schema, shares, statistics))
    }
}

#[async_trait]
impl TableProvider for StreamTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        let (rows, columns) = (self.rows as usize + 1, self.table.schema.fields().len());
        let statistics = Statistics::new_unknown(&self.table.schema)
            .with_num_rows(Precision::Inexact(rows))
            .with_total_byte_size(Precision::Inexact(rows * columns * size_of::<u64>()));
        Some(statistics)
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let all = Vec::from_iter(0..self.table.schema.fields().len());
        Ok(self.plan(projection.unwrap_or(&all), session.config().target_partitions() > 1).await?)
    }
}
