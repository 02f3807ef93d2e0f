//! A mutable dataframe as a table of a query.

use std::{fmt, sync::Arc};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Statistics, stats::Precision},
    error::Result,
    logical_expr::{Expr, TableProviderFilterPushDown, TableType},
};
use dunlin_dag::text::share_bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::{Merged, Mutable, Segment, overlay::Overlay};
use crate::{
    Error,
    catalog::Table,
    extract::{File, ParquetFile, Part, Portion, Reader, Scan, Stretch},
    ipc,
    outside::Site,
    plan::{
        Plan,
        leaf::{Leaf, Source},
    },
    source::{Filters, Origin, shares},
};

const OPENED_AT_ONCE: usize = 16;
/// For guessing how many rows a log holds.
const CHANGE_BYTES: u64 = 32;

pub struct FrameTable {
    pub origin: Arc<Origin>,
    /// It gives the columns. The rows are those of when it is scanned.
    pub table: Arc<Table>,
}

impl fmt::Debug for FrameTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.table.name)
    }
}

fn statistics(table: &Table, schema: &SchemaRef) -> Result<Statistics, Error> {
    let base = table.base()?;
    let logged = table.end().0 - base.position.0;
    let rows = base.segments.iter().map(|it| it.rows).sum::<u64>() + logged / CHANGE_BYTES;
    let bytes = base.segments.iter().map(Segment::bytes).sum::<u64>() + logged;
    Ok(Statistics::new_unknown(schema)
        .with_num_rows(Precision::Inexact(rows as usize + 1))
        .with_total_byte_size(Precision::Inexact(bytes as usize + 1)))
}

impl FrameTable {
    async fn open(&self, segment: &Segment) -> Result<ParquetFile, Error> {
        let files = self.origin.store.files();
        self.origin.pin(segment.pin.clone());
        let file = File {
            path: self.table.name.as_str().into(),
            site: Site::Table,
            reader: Reader::Client(files.clone().into()),
            pieces: files.place(segment.pieces.clone()).await,
            modified: self.table.file.summary.modified,
            snapshot: None,
        };
        ParquetFile::open(file.into()).await
    }

    async fn plan(
        &self,
        projection: &[usize],
        filters: Filters<'_>,
        is_divided: bool,
    ) -> Result<Plan, Error> {
        let (current, basis, own) = self.origin.tables.scan(&self.table).await?;
        let (store, base, schema) = (&self.origin.store, current.base()?, &self.table.schema);
        self.origin.pin(current.file.pin());
        let overlay = Arc::new(Overlay {
            id: current.id,
            schema: ipc::encode_schema(&current.schema)?,
            mutable: Mutable {
                base: Default::default(),
                ..current.mutable().cloned().unwrap_or_default()
            },
            logged: base.position..basis,
            pieces: current
                .file
                .pieces(base.position.0..basis.0, store.files())
                .try_collect()
                .await?,
            own,
        });

        let (scan, supplies) = Scan::of_table(&self.table, projection)?;
        let part = |groups| Part {
            path: current.name.as_str().into(),
            site: Site::Table,
            supplies: supplies.clone(),
            stretch: Stretch::Merged(Merged { overlay: overlay.clone(), groups }),
        };
        let stored_bytes = base.segments.iter().map(Segment::bytes).sum();
        let (share_bytes, mut portions) =
            (is_divided.then(|| share_bytes(stored_bytes, &store.ring())), Vec::new());
        let opening: Vec<_> = base.segments.iter().map(|it| self.open(it).boxed()).collect();
        let files: Vec<_> = stream::iter(opening).buffered(OPENED_AT_ONCE).try_collect().await?;
        for (segment, file) in base.segments.iter().zip(files) {
            let groups = file.prune(filters.on(file.bounded_columns()));
            let divided = file.portions(&groups, share_bytes).into_iter();
            portions
                .extend(divided.map(|it| it.map(|groups| part(Some((groups, segment.columns))))));
        }
        if base.position < basis || !overlay.own.is_empty() {
            let holders = portions.last().map(|it| it.holders.clone()).unwrap_or_default();
            portions.push(Portion { holders, bytes: basis.0 - base.position.0, work: part(None) });
        }

        let (source, schema) =
            (Source::Stored(0, scan, Vec::new()), Arc::new(schema.project(projection)?));
        let statistics = statistics(&current, &schema)?;
        Ok(Leaf::scan(source, schema, shares(portions, share_bytes), statistics))
    }
}

#[async_trait]
impl TableProvider for FrameTable {
    fn schema(&self) -> SchemaRef {
        self.table.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        statistics(&self.origin.tables.latest(&self.table), &self.table.schema).ok()
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let all = Vec::from_iter(0..self.table.schema.fields().len());
        let filters = Filters { all: filters, session, table: &self.table.schema };
        Ok(self
            .plan(projection.unwrap_or(&all), filters, session.config().target_partitions() > 1)
            .await?)
    }
}
