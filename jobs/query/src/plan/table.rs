//! One snapshot of a stored file, as DataFusion sees it.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{DFSchema, Statistics, stats::Precision},
    error::Result,
    logical_expr::{Expr, TableProviderFilterPushDown, TableType, utils::conjunction},
};
use dunlin_dag::text;
use dunlin_gossip::codec;
use dunlin_placement::{FilePath, Placed, Ring};

use super::{
    Plan,
    leaf::{Leaf, Share, Source, Stored},
};
use crate::extract::{
    Extractor,
    parquet::{self, ParquetFile},
    scan::{InputId, Scan},
};

/// For guessing a text file's rows.
const LINE_BYTES: usize = 100;

#[derive(Debug, Clone)]
pub enum Content {
    Text(Extractor),
    Parquet(ParquetFile),
}

#[derive(Debug)]
pub struct FileTable {
    input: InputId,
    path: FilePath,
    pieces: Arc<[Placed]>,
    content: Content,
    share_bytes: u64,
    statistics: Statistics,
}

impl FileTable {
    pub fn new(
        input: InputId,
        path: FilePath,
        pieces: Arc<[Placed]>,
        content: Content,
        ring: &Ring,
    ) -> Result<Self> {
        let bytes: usize = pieces.iter().map(|placed| placed.piece.length as usize).sum();
        let statistics = match &content {
            Content::Parquet(file) => file.statistics(&file.prune(None))?,
            Content::Text(extractor) => Statistics::new_unknown(&extractor.schema())
                .with_num_rows(Precision::Inexact(bytes.div_ceil(LINE_BYTES)))
                .with_total_byte_size(Precision::Inexact(bytes)),
        };
        Ok(Self {
            input,
            path,
            pieces,
            content,
            share_bytes: text::share_bytes(bytes as u64, ring),
            statistics,
        })
    }
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        match &self.content {
            Content::Text(extractor) => extractor.schema(),
            Content::Parquet(file) => file.schema(),
        }
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(self.statistics.clone())
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        let support = match self.content {
            Content::Text(_) => TableProviderFilterPushDown::Unsupported,
            Content::Parquet(_) => TableProviderFilterPushDown::Inexact,
        };
        Ok(vec![support; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let projection =
            projection.map_or_else(|| (0..self.schema().fields().len()).collect(), <[_]>::to_vec);
        let share_bytes = (session.config().target_partitions() > 1).then_some(self.share_bytes);
        let (schema, path) = (Arc::new(self.schema().project(&projection)?), self.path.clone());
        let (stored, shares, statistics): (_, Vec<_>, _) = match &self.content {
            &Content::Text(extractor) => {
                let shares = share_bytes.map_or_else(
                    || vec![text::whole(&self.pieces)],
                    |most| text::shares(&self.pieces, most),
                );
                let share = |text::Share { holders, splits }| Share {
                    holders,
                    work: codec::encode(&splits),
                };
                let scan =
                    Scan { input: self.input, path, extractor, projection: projection.clone() };
                (
                    Stored::Text(scan),
                    shares.into_iter().map(share).collect(),
                    self.statistics.clone(),
                )
            }
            Content::Parquet(file) => {
                let columns = DFSchema::try_from(self.schema())?;
                // Pruning is optional, and a filter with a subquery has no physical form yet.
                let usable = filters
                    .iter()
                    .filter(|f| session.create_physical_expr((*f).clone(), &columns).is_ok());
                let filter = conjunction(usable.cloned())
                    .map(|all| session.create_physical_expr(all, &columns));
                let groups = file.prune(filter.transpose()?);
                let share = |(holders, groups)| Share { holders, work: codec::encode(&groups) };
                let scan =
                    parquet::Scan { path, footer: file.footer(), projection: projection.clone() };
                (
                    Stored::Parquet(scan),
                    file.shares(&groups, share_bytes).into_iter().map(share).collect(),
                    file.statistics(&groups)?,
                )
            }
        };
        let mut statistics = statistics.project(Some(&projection));
        if let Content::Parquet(_) = self.content {
            let bytes =
                statistics.column_statistics.iter().map(|column| column.byte_size.get_value());
            statistics.total_byte_size =
                bytes.sum::<Option<usize>>().map_or(Precision::Absent, Precision::Inexact);
        }
        Ok(Leaf::scan(Source::Stored(0, stored, Vec::new()), schema, shares, statistics))
    }
}
