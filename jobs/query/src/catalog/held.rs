//! Rows in the submitter's memory, as a table of a query.

use std::sync::OnceLock;

use arrow::{array::RecordBatch, datatypes::SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::internal_datafusion_err,
    datasource::memory::MemorySourceConfig,
    error::Result,
    logical_expr::{Expr, TableType},
};

use crate::plan::Plan;

#[derive(Debug)]
pub struct Held {
    pub schema: SchemaRef,
    /// They may come after the query has been planned, and before it is run.
    pub rows: OnceLock<RecordBatch>,
}

impl Held {
    pub fn of(rows: RecordBatch) -> Self {
        Self { schema: rows.schema(), rows: rows.into() }
    }
}

#[async_trait]
impl TableProvider for Held {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let rows = self
            .rows
            .get()
            .ok_or_else(|| internal_datafusion_err!("rows are read before they are there"))?;
        Ok(MemorySourceConfig::try_new_exec(
            &[vec![rows.clone()]],
            self.schema(),
            projection.map(<[_]>::to_vec),
        )?)
    }
}
