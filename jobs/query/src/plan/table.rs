use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    error::Result,
    logical_expr::{Expr, TableType},
    physical_plan::ExecutionPlan,
};
use dunlin_placement::Placed;

use super::leaf::Leaf;
use crate::extract::{
    Extractor,
    scan::{InputId, Scan},
    split,
};

/// One snapshot of a stored file, as DataFusion sees it.
#[derive(Debug, Clone)]
pub struct FileTable {
    pub input: InputId,
    pub extractor: Extractor,
    pub pieces: Arc<[Placed]>,
}

#[async_trait]
impl TableProvider for FileTable {
    fn schema(&self) -> SchemaRef {
        self.extractor.schema()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let projection =
            projection.map_or_else(|| (0..self.schema().fields().len()).collect(), <[_]>::to_vec);
        let shares = match session.config().target_partitions() {
            1 => vec![split::whole(&self.pieces)],
            _ => split::shares(&self.pieces),
        };
        let schema = Arc::new(self.schema().project(&projection)?);
        Ok(Leaf::scan(
            Scan { input: self.input, extractor: self.extractor, projection },
            schema,
            shares,
        ))
    }
}
