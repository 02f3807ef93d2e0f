//! From a query to the stages that compute it.

mod cut;
pub mod leaf;
mod table;

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::{
    common::TableReference,
    error::Result,
    physical_plan::ExecutionPlan,
    prelude::{SQLOptions, SessionConfig, SessionContext},
    sql::{parser::Statement, sqlparser::ast},
};
use dunlin_dag::{Graph, StageId};

pub use self::table::FileTable;

/// The options that make a plan safe to cut, for planning it and for running it.
pub fn config(partitions: usize) -> Result<SessionConfig> {
    let mut config = SessionConfig::new().with_target_partitions(partitions);
    for (option, value) in [
        ("sql_parser.collect_spans", "true"),
        // Vertices are the parallelism, and moving rows only to even them out would cost a shuffle.
        ("optimizer.enable_round_robin_repartition", "false"),
        // These share state between partitions, which vertices cannot.
        ("optimizer.enable_dynamic_filter_pushdown", "false"),
        ("optimizer.hash_join_single_partition_threshold", "0"),
        ("optimizer.hash_join_single_partition_threshold_rows", "0"),
        ("optimizer.prefer_existing_union", "true"),
        ("execution.enable_file_stream_work_stealing", "false"),
        ("execution.enable_nlj_coordinated_fallback", "false"),
        // NULL keys join nothing, and would all be shuffled to one vertex.
        ("optimizer.filter_null_join_keys", "true"),
    ] {
        config.options_mut().set(&format!("datafusion.{option}"), value)?;
    }
    Ok(config)
}

async fn physical_plan(
    query: &ast::Query,
    tables: &[(String, FileTable)],
    partitions: usize,
) -> Result<Arc<dyn ExecutionPlan>> {
    let session = SessionContext::new_with_config(config(partitions)?);
    for (name, table) in tables {
        session.register_table(TableReference::bare(name.as_str()), Arc::new(table.clone()))?;
    }
    let state = session.state();
    let statement = Statement::Statement(Box::new(ast::Statement::Query(Box::new(query.clone()))));
    let logical = state.statement_to_plan(statement).await?;
    // `SELECT … INTO` and `WITH … INSERT` parse as queries too.
    SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).verify_plan(&logical)?;
    state.create_physical_plan(&logical).await
}

/// Adds the stages of `query` to `graph`. The last has one vertex, which writes all the rows.
///
/// A query with an operator that is not known to be right across vertices runs in one.
pub async fn add_stages(
    graph: &mut Graph,
    query: &ast::Query,
    tables: &[(String, FileTable)],
    partitions: usize,
) -> Result<(StageId, SchemaRef)> {
    let plan = physical_plan(query, tables, partitions).await?;
    let schema = plan.schema();
    if cut::can_cut(&plan) {
        return Ok((cut::into_stages(graph, plan)?, schema));
    }
    Ok((cut::into_one_vertex(graph, physical_plan(query, tables, 1).await?)?, schema))
}
