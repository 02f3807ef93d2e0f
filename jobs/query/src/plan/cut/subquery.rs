//! Scalar subqueries. Each is computed once, by stages of its own, and sent to every vertex that
//! uses its value. There DataFusion checks that it has at most one row.

use std::{collections::BTreeSet, sync::Arc};

use datafusion::{
    common::tree_node::{TreeNode, TreeNodeRecursion},
    error::Result,
    logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex},
    physical_expr::{EquivalenceProperties, PhysicalExpr, scalar_subquery::ScalarSubqueryExpr},
    physical_plan::{
        empty::EmptyExec,
        scalar_subquery::{ScalarSubqueryExec, ScalarSubqueryLink},
    },
};
use dunlin_dag::{Edge, Input};

use super::{Cutter, Draft, Shared};
use crate::{
    plan::{
        Plan,
        leaf::{Deal, Leaf, Source},
    },
    vertex::Sink,
};

/// The subqueries of one level of a query.
pub struct Scope {
    results: ScalarSubqueryResults,
    subqueries: Vec<Shared>,
}

impl Scope {
    pub fn of(level: &ScalarSubqueryExec) -> Self {
        let subqueries =
            level.subqueries().iter().map(|link| Shared { plan: link.plan.clone(), stage: None });
        Self { results: level.results().clone(), subqueries: subqueries.collect() }
    }

    fn used_by(&self, plan: &Plan) -> Result<BTreeSet<usize>> {
        let mut used = BTreeSet::new();
        let mut note = |expr: &Arc<dyn PhysicalExpr>| {
            let subquery = expr
                .downcast_ref::<ScalarSubqueryExpr>()
                .filter(|it| *it.results() == self.results);
            used.extend(subquery.map(|subquery| subquery.index().as_usize()));
            Ok(TreeNodeRecursion::Continue)
        };
        plan.apply(|operator| operator.apply_expressions(&mut |expr| expr.apply(&mut note)))?;
        Ok(used)
    }
}

impl Cutter<'_> {
    /// Puts above a stage's `root` the subqueries that it uses.
    pub(super) fn with_subqueries(&mut self, mut root: Plan, draft: &mut Draft) -> Result<Plan> {
        for scope in 0..self.subqueries.len() {
            let used = self.subqueries[scope].used_by(&root)?;
            if !used.is_empty() {
                let link = |index| {
                    let plan = self.subquery(scope, index, used.contains(&index), draft)?;
                    Ok(ScalarSubqueryLink { plan, index: SubqueryIndex::new(index) })
                };
                let links =
                    (0..used.last().map_or(0, |last| last + 1)).map(link).collect::<Result<_>>()?;
                root = Arc::new(ScalarSubqueryExec::new(
                    root,
                    links,
                    self.subqueries[scope].results.clone(),
                ));
            }
        }
        Ok(root)
    }

    /// One that is not used keeps its place, since they are told apart by position.
    fn subquery(
        &mut self,
        scope: usize,
        index: usize,
        is_used: bool,
        draft: &mut Draft,
    ) -> Result<Plan> {
        let Shared { plan, stage } = &self.subqueries[scope].subqueries[index];
        let schema = plan.schema();
        let stage = match *stage {
            _ if !is_used => return Ok(Arc::new(EmptyExec::new(schema))),
            Some(stage) => stage,
            None => self.add(&plan.clone(), Sink::Plain)?,
        };
        self.subqueries[scope].subqueries[index].stage = Some(stage);
        let source = Source::Channels(draft.inputs.len(), Deal::All);
        draft.inputs.push(Input::new(stage, Edge::Broadcast));
        Ok(Arc::new(Leaf::new(source, EquivalenceProperties::new(schema), 1)))
    }
}
