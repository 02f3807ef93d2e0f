//! A rowset: a query, perhaps followed by user code, that later queries may read as a table.

use std::{collections::BTreeSet, fmt, sync::Arc};

use arrow::{compute::SortOptions, datatypes::SchemaRef};
use async_trait::async_trait;
use datafusion::{
    catalog::{Session, TableProvider},
    common::{Statistics, internal_datafusion_err, stats::Precision, tree_node::TreeNodeRecursion},
    error::Result,
    logical_expr::{
        Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan, TableType,
    },
    physical_expr::{LexOrdering, PhysicalExpr, PhysicalSortExpr, expressions::Column},
    physical_plan::{
        Partitioning, coalesce_partitions::CoalescePartitionsExec, projection::ProjectionExec,
        repartition::RepartitionExec, sorts::sort::SortExec,
    },
};
use parking_lot::Mutex;

use super::{Plan, partitions, provider_of};
use crate::{ScriptError, catalog::lineage::Object, user::Step};

/// Later rowsets have greater ones, and read only earlier ones.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowsetId(pub usize);

pub struct Rowset {
    pub id: RowsetId,
    pub query: LogicalPlan,
    pub then: Option<Application>,
    pub schema: SchemaRef,
    /// The tables and paths that it is made of.
    pub sources: BTreeSet<Object>,
    /// Its place in its script, for mistakes that show only when it is planned.
    pub place: ScriptError,
    /// While its readers are planned: its plan, and which of its columns that has.
    pub(super) planned: Mutex<Option<(Plan, Vec<usize>)>>,
    pub(super) scanned_bytes: Mutex<u64>,
}

pub struct Application {
    pub step: Step,
    pub schema: SchemaRef,
    pub arrangement: Option<Arrangement>,
}

/// Rows with the same keys in one partition, sorted by those and then by `order`.
pub struct Arrangement {
    pub keys: Vec<usize>,
    pub order: Vec<(usize, SortOptions)>,
}

pub fn column(plan: &Plan, position: usize) -> Arc<dyn PhysicalExpr> {
    Arc::new(Column::new(plan.schema().field(position).name(), position))
}

impl Arrangement {
    pub fn of(&self, mut plan: Plan, wanted_partitions: usize) -> Result<Plan> {
        let (keys, count) =
            (self.keys.iter().map(|key| column(&plan, *key)).collect(), wanted_partitions.max(1));
        if !self.keys.is_empty() && count > 1 {
            plan = Arc::new(RepartitionExec::try_new(plan, Partitioning::Hash(keys, count))?);
        } else if partitions(&plan) > 1 {
            plan = Arc::new(CoalescePartitionsExec::new(plan));
        }
        let order = self
            .keys
            .iter()
            .map(|key| (*key, SortOptions::default()))
            .chain(self.order.iter().copied());
        Ok(
            match LexOrdering::new(
                order.map(|(position, options)| {
                    PhysicalSortExpr::new(column(&plan, position), options)
                }),
            ) {
                Some(order) => {
                    Arc::new(SortExec::new(order, plan).with_preserve_partitioning(true))
                }
                None => plan,
            },
        )
    }
}

impl Rowset {
    pub fn new(
        id: RowsetId,
        query: LogicalPlan,
        then: Option<Application>,
        sources: BTreeSet<Object>,
        place: ScriptError,
    ) -> Result<Self> {
        // An alias tells apart the columns of one name that a join leaves.
        let aliased = LogicalPlanBuilder::from(query.clone()).alias("rows")?.build()?;
        let schema = then.as_ref().map_or(aliased.schema().inner(), |then| &then.schema).clone();
        let names = |plan: &LogicalPlan| {
            plan.schema().fields().iter().map(|it| it.name().clone()).collect::<Vec<_>>()
        };
        let query = if names(&query) == names(&aliased) { query } else { aliased };
        Ok(Self {
            id,
            query,
            then,
            schema,
            sources,
            place,
            planned: Mutex::default(),
            scanned_bytes: Mutex::default(),
        })
    }

    /// The rowset that `scan` reads, if it reads one.
    pub fn read_by(scan: &TableScan) -> Option<Arc<Self>> {
        provider_of(scan)
    }

    /// Each scan of a rowset in `plan`.
    pub(super) fn all_in(plan: &LogicalPlan) -> Result<Vec<(Arc<Self>, TableScan)>> {
        let mut found = Vec::new();
        plan.apply_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = node {
                found.extend(Self::read_by(scan).map(|rowset| (rowset, scan.clone())));
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(found)
    }

    /// The rowsets that `plan` reads.
    pub fn inputs(plan: &LogicalPlan) -> Result<Vec<Arc<Self>>> {
        Ok(Self::all_in(plan)?.into_iter().map(|(rowset, _)| rowset).collect())
    }
}

impl fmt::Debug for Rowset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)
    }
}

#[async_trait]
impl TableProvider for Rowset {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    fn statistics(&self) -> Option<Statistics> {
        Some(
            Statistics::new_unknown(&self.schema)
                .with_total_byte_size(Precision::Inexact(*self.scanned_bytes.lock() as usize)),
        )
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        _: &dyn Session,
        projection: Option<&[usize]>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        let unplanned = || internal_datafusion_err!("a rowset is read before it is planned");
        let (plan, columns) = self.planned.lock().clone().ok_or_else(unplanned)?;
        let pick = |wanted: &usize| {
            let position = columns.iter().position(|it| it == wanted).ok_or_else(unplanned)?;
            Ok((column(&plan, position), self.schema.field(*wanted).name().clone()))
        };
        let picks = projection.unwrap_or(&columns).iter().map(pick).collect::<Result<Vec<_>>>()?;
        Ok(Arc::new(ProjectionExec::try_new(picks, plan)?))
    }
}
