//! Planning all of a script's rowsets together.
//!
//! A rowset that is read once becomes part of its reader, and is optimized with it. One that is
//! read more often is a *unit*, computed once: with the columns that any of its readers wants, and
//! the rows that pass any of their filters. So the units are optimized from the last to the first,
//! and then made physical from the first to the last.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use datafusion::{
    common::tree_node::{Transformed, TransformedResult, TreeNodeRecursion},
    error::Result,
    logical_expr::{
        Expr, LogicalPlan, LogicalPlanBuilder,
        expr_rewriter::unnormalize_col,
        utils::{conjunction, disjunction},
    },
};

use super::{
    Plan,
    evaluate::has_subquery,
    nested::Nested,
    provider_of,
    rowset::{Rowset, RowsetId},
    session::Session,
};
use crate::{Error, source::FileTable, user::ApplyExec};

struct Usage {
    rowset: Arc<Rowset>,
    is_root: bool,
    /// How often each unit reads it.
    readers: BTreeMap<RowsetId, usize>,
}

/// What the readers of a unit want of it.
#[derive(Default)]
struct Demand {
    columns: BTreeSet<usize>,
    /// Each reader's. `None` if it wants every row.
    filters: Vec<Option<Expr>>,
}

impl Usage {
    fn reads(&self) -> usize {
        usize::from(self.is_root) + self.readers.values().sum::<usize>()
    }

    /// Two plain reads in one query, as in a join of a file with itself, are cheaper than a copy.
    fn is_unit(&self) -> bool {
        self.is_root
            || self.rowset.then.is_some()
            || self.readers.len() > 1
            || self.reads() > 1 && !is_plain(&self.rowset.query)
    }
}

fn is_plain(plan: &LogicalPlan) -> bool {
    let is_steady = plan.expressions().iter().all(|it| !it.is_volatile());
    match plan {
        LogicalPlan::TableScan(_) => true,
        LogicalPlan::Projection(_) | LogicalPlan::Filter(_) | LogicalPlan::SubqueryAlias(_) => {
            is_steady
                && !plan.expressions().iter().any(has_subquery)
                && plan.inputs().into_iter().all(is_plain)
        }
        _ => false,
    }
}

fn units(roots: &[Arc<Rowset>]) -> Result<BTreeMap<RowsetId, Usage>> {
    let usage = |rowset: &Arc<Rowset>, is_root| Usage {
        rowset: rowset.clone(),
        is_root,
        readers: BTreeMap::new(),
    };
    let mut pending: BTreeMap<_, _> =
        roots.iter().map(|root| (root.id, usage(root, true))).collect();
    let mut units = BTreeMap::new();
    while let Some((id, reader)) = pending.pop_last() {
        let readers = if reader.is_unit() { [(id, 1)].into() } else { reader.readers.clone() };
        for (input, _) in Rowset::all_in(&reader.rowset.query)? {
            let input = pending.entry(input.id).or_insert_with(|| usage(&input, false));
            readers
                .iter()
                .for_each(|(unit, reads)| *input.readers.entry(*unit).or_default() += reads);
        }
        units.extend(reader.is_unit().then_some((id, reader)));
    }
    Ok(units)
}

fn inlined(plan: LogicalPlan, units: &BTreeMap<RowsetId, Usage>) -> Result<LogicalPlan> {
    let inline = |node: LogicalPlan| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let Some(rowset) = Rowset::read_by(scan).filter(|it| !units.contains_key(&it.id)) else {
            return Ok(Transformed::no(node));
        };
        let query = LogicalPlanBuilder::from(inlined(rowset.query.clone(), units)?);
        Ok(Transformed::new(
            query.alias(scan.table_name.clone())?.build()?,
            true,
            TreeNodeRecursion::Jump,
        ))
    };
    plan.transform_down_with_subqueries(inline).data()
}

impl Demand {
    /// With the columns that are left.
    fn narrow(mut self, query: LogicalPlan) -> Result<(LogicalPlan, Vec<usize>)> {
        let mut builder = LogicalPlanBuilder::from(query).alias("rows")?;
        if let Some(filter) =
            self.filters.into_iter().collect::<Option<Vec<_>>>().and_then(disjunction)
        {
            builder = builder.filter(filter)?;
        }
        let all = builder.schema().columns();
        // Batches count their rows by their columns.
        self.columns.extend((self.columns.is_empty() && !all.is_empty()).then_some(0));
        let picks = self.columns.iter().map(|position| Expr::Column(all[*position].clone()));
        Ok((builder.project(picks)?.build()?, self.columns.into_iter().collect()))
    }
}

impl Session {
    /// The plans of `roots`, by their ids. Each is also what its readers, if any, are given.
    pub async fn plan_together(
        &mut self,
        roots: &[Arc<Rowset>],
    ) -> Result<BTreeMap<RowsetId, Plan>, Error> {
        let (units, mut demands, mut optimized) =
            (units(roots)?, BTreeMap::<_, Demand>::new(), Vec::new());
        for (id, Usage { rowset, is_root, .. }) in units.iter().rev() {
            let mut optimize = || {
                let (query, all) = (
                    inlined(rowset.query.clone(), &units)?,
                    (0..rowset.schema.fields().len()).collect(),
                );
                let (query, columns) =
                    match demands.remove(id).filter(|_| !is_root && rowset.then.is_none()) {
                        Some(demand) => demand.narrow(query)?,
                        None => (query, all),
                    };
                let query = self.optimize(&query)?;
                for (input, scan) in Rowset::all_in(&query)? {
                    let demand = demands.entry(input.id).or_default();
                    demand.columns.extend(
                        scan.projection
                            .unwrap_or_else(|| (0..input.schema.fields().len()).collect()),
                    );
                    let filters = scan
                        .filters
                        .into_iter()
                        .filter(|it| !it.is_volatile() && !has_subquery(it));
                    demand.filters.push(conjunction(filters.map(unnormalize_col)));
                }
                Ok((query, columns))
            };
            optimized.push(optimize().map_err(|error| rowset.place.with(error))?);
        }

        let mut plans = BTreeMap::new();
        for (usage @ Usage { rowset, .. }, (query, columns)) in
            units.values().zip(optimized.into_iter().rev())
        {
            let planning = async {
                let (mut plan, bytes) = self.physical(&query).await?;
                if let Some(then) = &rowset.then {
                    plan = then
                        .arrangement
                        .iter()
                        .try_fold(plan, |plan, it| it.of(plan, self.partitions_for(bytes)))?;
                    plan = ApplyExec::over(plan, then.step.clone(), then.schema.clone());
                }
                Ok((plan, bytes))
            };
            let (plan, bytes) = planning.await.map_err(|error| rowset.place.with(error))?;
            *rowset.scanned_bytes.lock() = bytes;
            *rowset.planned.lock() = Some((Nested::of(plan.clone(), usage.reads() > 1), columns));
            plans.extend(usage.is_root.then_some((rowset.id, plan)));
        }
        Ok(plans)
    }
}

impl Rowset {
    /// The table that it is, if it is all of one and nothing else.
    pub fn as_table(&self) -> Option<Arc<FileTable>> {
        let mut plan = self.then.is_none().then_some(&self.query)?;
        loop {
            plan = match plan {
                LogicalPlan::SubqueryAlias(alias) => &alias.input,
                LogicalPlan::Projection(picks)
                    if picks.expr.iter().map(Expr::try_as_col).eq(picks
                        .input
                        .schema()
                        .columns()
                        .iter()
                        .map(Some)) =>
                {
                    &picks.input
                }
                LogicalPlan::TableScan(scan) => {
                    return provider_of::<FileTable>(scan)
                        .or_else(|| Self::read_by(scan)?.as_table());
                }
                _ => return None,
            };
        }
    }
}
