//! DataFusion, set up so that its plans are safe to cut.

use std::sync::{Arc, LazyLock};

use datafusion::{
    catalog::{
        CatalogProvider, CatalogProviderList, MemoryCatalogProvider, MemoryCatalogProviderList,
        MemorySchemaProvider, SchemaProvider, TableProvider,
    },
    common::tree_node::TreeNodeRecursion,
    error::Result,
    execution::{FunctionRegistry, SessionState, SessionStateBuilder},
    logical_expr::{LogicalPlan, ScalarUDF},
    optimizer::Optimizer,
    physical_optimizer::optimizer::PhysicalOptimizer,
    prelude::{SQLOptions, SessionConfig},
    sql::{parser::Statement, sqlparser::ast},
};
use dunlin_placement::Ring;
use parking_lot::Mutex;

use super::{
    Plan, aligned::without_needless_shuffles, broadcast::SafeBroadcasts, estimate,
    join_order::OrderJoins, rowset::Rowset,
};
use crate::source::KeysInUse;

const MAX_PARTITIONS: u64 = 1024;
const MAX_SPARE: usize = 32;

/// What every session and vertex copies, since building a state takes milliseconds.
pub static BLANK: LazyLock<SessionState> = LazyLock::new(|| {
    let (mut logical, mut physical) = (Optimizer::new().rules, PhysicalOptimizer::new().rules);
    let after = logical.iter().position(|rule| rule.name() == "push_down_filter");
    logical.insert(after.map_or(logical.len(), |position| position + 1), Arc::new(OrderJoins));
    let after = physical.iter().position(|rule| rule.name() == "join_selection");
    physical.insert(after.map_or(0, |position| position + 1), Arc::new(SafeBroadcasts));
    SessionStateBuilder::new()
        .with_config(config())
        .with_default_features()
        .with_optimizer_rules(logical)
        .with_physical_optimizer_rules(physical)
        .build()
});

fn config() -> SessionConfig {
    // These share state between partitions, which vertices cannot. The setter also switches off
    // each kind of dynamic filter.
    let mut config =
        SessionConfig::new().set_bool("datafusion.optimizer.enable_dynamic_filter_pushdown", false);
    let options = config.options_mut();
    options.execution.enable_file_stream_work_stealing = false;
    options.execution.enable_nlj_coordinated_fallback = false;
    options.optimizer.prefer_existing_union = true;
    // Vertices are the parallelism, and moving rows only to even them out would cost a shuffle.
    options.optimizer.enable_round_robin_repartition = false;
    // NULL keys join nothing, and would all be shuffled to one vertex.
    options.optimizer.filter_null_join_keys = true;
    // However few partitions there are, rows that lie together by part of a key need no shuffle.
    options.optimizer.subset_repartition_threshold = 2;
    // `Session::new` sets it from the swarm's extent size.
    options.optimizer.hash_join_single_partition_threshold = 0;
    options.sql_parser.collect_spans = true;
    config
}

/// Plans the statements of one script. All its sizes follow the swarm's `extent_size`.
pub struct Session {
    state: SessionState,
    tables: Arc<MemorySchemaProvider>,
    ring: Arc<Ring>,
    has_functions: bool,
}

/// The states of sessions that have ended. Copying [`BLANK`] copies the names of hundreds of
/// functions, which would slow a query that only looks up a key.
static SPARE: Mutex<Vec<(SessionState, Arc<MemorySchemaProvider>)>> = Mutex::new(Vec::new());

impl Drop for Session {
    fn drop(&mut self) {
        let is_emptied =
            self.tables.table_names().iter().all(|it| self.tables.deregister_table(it).is_ok());
        let mut spare = SPARE.lock();
        if is_emptied && !self.has_functions && spare.len() < MAX_SPARE {
            spare.push((std::mem::replace(&mut self.state, BLANK.clone()), self.tables.clone()));
        }
    }
}

fn own_state() -> Result<(SessionState, Arc<MemorySchemaProvider>)> {
    let (mut state, tables) = (BLANK.clone(), Arc::new(MemorySchemaProvider::new()));
    let (catalogs, catalog) = (MemoryCatalogProviderList::new(), MemoryCatalogProvider::new());
    let names = &state.config().options().catalog;
    catalog.register_schema(&names.default_schema, tables.clone())?;
    catalogs.register_catalog(names.default_catalog.clone(), Arc::new(catalog));
    state.register_catalog_list(Arc::new(catalogs));
    Ok((state, tables))
}

impl Session {
    pub fn new(ring: Arc<Ring>) -> Result<Self> {
        let spare = SPARE.lock().pop();
        let (mut state, tables) = spare.map_or_else(own_state, Ok)?;
        let extent_bytes = ring.settings.extent_bytes as usize;
        if state.config_options().optimizer.hash_join_single_partition_threshold != extent_bytes / 2
        {
            let optimizer = &mut state.config_mut().options_mut().optimizer;
            optimizer.hash_join_single_partition_threshold = extent_bytes / 2;
            optimizer.hash_join_single_partition_threshold_rows = extent_bytes / 64;
        }
        state.mark_start_execution();
        Ok(Self { state, tables, ring, has_functions: false })
    }

    pub fn define(&self, name: &str, table: Arc<dyn TableProvider>) -> Result<()> {
        self.tables.deregister_table(name)?;
        self.tables.register_table(name.into(), table).map(drop)
    }

    pub fn define_function(&mut self, function: Arc<ScalarUDF>) -> Result<()> {
        self.has_functions = true;
        self.state.register_udf(function).map(drop)
    }

    pub fn state(&self) -> &SessionState {
        &self.state
    }

    pub async fn logical(&self, query: Box<ast::Query>) -> Result<LogicalPlan> {
        let plan = self
            .state
            .statement_to_plan(Statement::Statement(ast::Statement::Query(query).into()))
            .await?;
        // `SELECT … INTO` and `WITH … INSERT` parse as queries too.
        SQLOptions::new().with_allow_ddl(false).with_allow_dml(false).verify_plan(&plan)?;
        Ok(plan)
    }

    /// Settles the types of its columns.
    pub fn analyze(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        self.state.analyzer().execute_and_check(plan, self.state.config_options(), |_, _| {})
    }

    pub fn optimize(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        self.state.optimize(plan)
    }

    /// With about how many bytes it scans.
    pub(super) async fn physical(&mut self, optimized: &LogicalPlan) -> Result<(Plan, u64)> {
        let mut bytes = 0_u64;
        optimized.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                bytes = bytes.saturating_add(
                    estimate::bytes(scan).unwrap_or(self.ring.settings.extent_bytes.into()),
                );
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        self.state.config_mut().options_mut().execution.target_partitions =
            self.partitions_for(bytes);
        self.state.config_mut().set_extension(KeysInUse::of(optimized)?.into());
        let plan = self.state.query_planner().create_physical_plan(optimized, &self.state).await?;
        Ok((without_needless_shuffles(plan)?, bytes))
    }

    /// One for a query so small that a single vertex is quickest. Otherwise rather too many than
    /// too few, since those that turn out small are merged.
    pub(super) fn partitions_for(&self, bytes: u64) -> usize {
        let (extent_bytes, nodes) =
            (u64::from(self.ring.settings.extent_bytes), self.ring.members.len() as u64);
        let wanted =
            if bytes <= extent_bytes / 16 { 1 } else { (bytes / extent_bytes).max(2 * nodes) };
        wanted.min(MAX_PARTITIONS) as usize
    }

    /// For shuffling a rowset that has been planned.
    pub fn partitions_of(&self, rowset: &Rowset) -> usize {
        self.partitions_for(*rowset.scanned_bytes.lock())
    }
}
