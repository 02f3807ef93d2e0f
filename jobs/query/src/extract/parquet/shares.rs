//! Which row groups a query needs, and which vertex reads each.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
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

use super::{Footer, RowGroups};
use crate::{
    Error,
    extract::{File, Portion},
};

pub struct ParquetFile {
    file: Arc<File>,
    metadata: ArrowReaderMetadata,
}

/// `None` if the footer has offsets that no file could have.
pub(super) fn stored_range(group: &RowGroupMetaData) -> Option<Range<u64>> {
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
    pub async fn open(file: Arc<File>) -> Result<Self, Error> {
        let (metadata, size) =
            (Footer::after(&file.pieces, 0).read(&file.reader).await?, file.range().end);
        let file = Self { file, metadata };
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

    pub fn value(&self, key: &str) -> Option<&str> {
        Footer::value(&self.metadata, key)
    }

    /// The columns by which row groups can be ruled out. The bounds of floats leave out NaN, which
    /// SQL holds to be greater than any number.
    pub fn bounded_columns(&self) -> SchemaRef {
        let hide = |it: &FieldRef| {
            if it.data_type().is_floating() {
                Field::new(it.name(), DataType::Null, true).into()
            } else {
                it.clone()
            }
        };
        Schema::new(self.schema().fields().iter().map(hide).collect::<Vec<FieldRef>>()).into()
    }

    fn groups(&self) -> &[RowGroupMetaData] {
        self.metadata.metadata().row_groups()
    }

    fn footer(&self) -> Footer {
        let after_rows = self.groups().iter().filter_map(stored_range).map(|range| range.end).max();
        Footer::after(&self.file.pieces, after_rows.unwrap_or(0))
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
        let (schema, mut statistics) = (
            self.schema(),
            DFParquetMetadata::statistics_from_parquet_metadata(&kept, &self.schema())?,
        );
        for (column, _) in statistics
            .column_statistics
            .iter_mut()
            .zip(schema.fields())
            .filter(|(_, it)| it.data_type().is_floating())
        {
            (column.min_value, column.max_value) = Default::default();
        }
        Ok(statistics)
    }

    /// Row groups go together if most of each lies on the same nodes. Without `share_bytes` all do.
    pub fn portions(&self, groups: &[usize], share_bytes: Option<u64>) -> Vec<Portion<RowGroups>> {
        let (mut portions, mut open, footer) =
            (Vec::<Portion<RowGroups>>::new(), BTreeMap::new(), self.footer());
        for &number in groups {
            let range = stored_range(&self.groups()[number]).unwrap_or(0..0);
            let (holders, bytes) = (self.file.holders_of(&range), range.end - range.start);
            let key = share_bytes.map(|_| holders.clone());
            let has_room =
                |it: &usize| share_bytes.is_none_or(|most| portions[*it].bytes + bytes <= most);
            let position = open.remove(&key).filter(has_room).unwrap_or_else(|| {
                let work = RowGroups {
                    footer: footer.clone(),
                    numbers: Vec::new(),
                    pieces: BTreeMap::new(),
                };
                portions.push(Portion { holders, bytes: 0, work });
                portions.len() - 1
            });
            open.insert(key, position);
            let portion = &mut portions[position];
            portion.bytes += bytes;
            portion.work.numbers.push(number);
            portion.work.pieces.extend(self.file.pieces_of(&range));
        }
        portions
    }
}
