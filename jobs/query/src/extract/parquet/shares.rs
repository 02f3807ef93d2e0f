//! Which row groups a query needs, and which vertex reads each.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use arrow::datatypes::SchemaRef;
use datafusion::{
    common::Statistics,
    datasource::physical_plan::parquet::{
        ParquetAccessPlan, ParquetFileMetrics, RowGroupAccessPlanFilter,
        metadata::DFParquetMetadata,
    },
    error::Result,
    parquet::{
        arrow::arrow_reader::ArrowReaderMetadata,
        file::metadata::{ParquetMetaData, RowGroupMetaData},
    },
    physical_expr::PhysicalExpr,
    physical_optimizer::pruning::PruningPredicateBuilder,
    physical_plan::metrics::ExecutionPlanMetricsSet,
};
use dunlin_gossip::NodeId;
use dunlin_placement::{Files, Placed};

use super::{Footer, footer::end_of, scan::RowGroups};
use crate::Error;

#[derive(Debug, Clone)]
pub struct ParquetFile {
    pieces: Arc<[Placed]>,
    metadata: ArrowReaderMetadata,
}

/// `None` if the footer has offsets that no file could have.
fn stored_range(group: &RowGroupMetaData) -> Option<Range<u64>> {
    let mut whole: Option<Range<u64>> = None;
    for column in group.columns() {
        let start =
            u64::try_from(column.dictionary_page_offset().unwrap_or(column.data_page_offset()))
                .ok()?;
        let end = start + u64::try_from(column.compressed_size()).ok()?;
        whole = Some(whole.map_or(start..end, |whole| whole.start.min(start)..whole.end.max(end)));
    }
    Some(whole.unwrap_or(0..0))
}

impl ParquetFile {
    pub async fn open(files: &Files, pieces: Arc<[Placed]>) -> Result<Self, Error> {
        let file = Self { metadata: Footer::from(&pieces, 0).read(files).await?, pieces };
        let size = file.pieces.last().map_or(0, |last| end_of(&(last.offset, last.piece)));
        match file
            .groups()
            .iter()
            .all(|group| stored_range(group).is_some_and(|range| range.end <= size))
        {
            true => Ok(file),
            false => Err(Error::Failed("its footer points outside it".into())),
        }
    }

    pub fn schema(&self) -> SchemaRef {
        self.metadata.schema().clone()
    }

    fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    pub fn footer(&self) -> Footer {
        let after_rows = self.groups().iter().filter_map(stored_range).map(|range| range.end).max();
        Footer::from(&self.pieces, after_rows.unwrap_or(0))
    }

    /// The row groups whose statistics do not rule out that `filter` holds for a row.
    pub fn prune(&self, filter: Option<Arc<dyn PhysicalExpr>>) -> Vec<usize> {
        let mut kept =
            RowGroupAccessPlanFilter::new(ParquetAccessPlan::new_all(self.groups().len()));
        let builder = PruningPredicateBuilder::new().with_file_schema(self.schema());
        if let Some(predicate) = filter.and_then(|filter| builder.build(filter)) {
            let metrics = ParquetFileMetrics::new(0, "", &ExecutionPlanMetricsSet::new());
            kept.prune_by_statistics_with_metadata(
                &self.schema(),
                self.metadata.metadata(),
                &predicate,
                &metrics,
            );
        }
        kept.row_group_indexes().collect()
    }

    pub fn statistics(&self, groups: &[usize]) -> Result<Statistics> {
        let whole = self.metadata.metadata();
        let kept = groups.iter().map(|group| whole.row_group(*group).clone()).collect();
        let kept = ParquetMetaData::new(whole.file_metadata().clone(), kept);
        DFParquetMetadata::statistics_from_parquet_metadata(&kept, &self.schema())
    }

    /// Row groups go together if most of each lies on the same nodes. There is always one share,
    /// and without `share_bytes` no more.
    pub fn shares(
        &self,
        groups: &[usize],
        share_bytes: Option<u64>,
    ) -> Vec<(Vec<NodeId>, RowGroups)> {
        let (mut shares, mut open) = (Vec::<(_, RowGroups)>::new(), BTreeMap::new());
        for &number in groups {
            let range = stored_range(&self.groups()[number]).unwrap_or(0..0);
            let from = |offset| {
                self.pieces
                    .partition_point(|placed| end_of(&(placed.offset, placed.piece)) <= offset)
            };
            let pieces = self.pieces[from(range.start)..]
                .iter()
                .take_while(|placed| placed.offset < range.end);
            let middle = self.pieces.get(from(range.start.midpoint(range.end)));
            let mut holders = middle.map(|placed| placed.holders.clone()).unwrap_or_default();
            holders.sort();

            let (key, bytes) = (share_bytes.map(|_| holders.clone()), range.end - range.start);
            let has_room =
                |(_, taken): &(usize, u64)| share_bytes.is_none_or(|most| taken + bytes <= most);
            let (share, taken) = open.remove(&key).filter(has_room).unwrap_or_else(|| {
                shares.push((holders, RowGroups::default()));
                (shares.len() - 1, 0)
            });
            open.insert(key, (share, taken + bytes));
            shares[share].1.numbers.push(number);
            shares[share].1.pieces.extend(pieces.map(|placed| (placed.offset, placed.piece)));
        }
        if shares.is_empty() { vec![Default::default()] } else { shares }
    }
}
