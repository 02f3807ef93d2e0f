//! From a logical plan to stages.

use std::{collections::BTreeMap, sync::Arc};

use arrow::datatypes::DataType;
use bytes::Bytes;
use datafusion::{
    common::{DFSchema, JoinType, NullEquality, ScalarValue, tree_node::TreeNode},
    execution::SessionState,
    logical_expr::{
        self as logical, Expr, ExprSchemable, LogicalPlan, cast, utils::split_conjunction,
    },
    physical_expr::{PhysicalExpr, create_physical_expr, expressions::Column},
    sql::unparser::expr_to_sql,
};
use dunlin_query::{
    Table,
    stream::{
        Kind, ObjectId, SESSION_OF, encode_expr, encode_schema, has_user_code, storable, table_of,
    },
};

use super::{
    Branch, Filter, Join, Operator, Origin, Padding, Plan, Stage, Step, band::band, calls::call,
    is_endless, refusal,
};
use crate::{
    Result,
    row::{cell_type, schema_of, types_of},
};

const MAX_STAGES: usize = 32;
/// That one fragment reads.
const MAX_INPUTS: usize = 256;
const MAX_SHOWN_CHARS: usize = 60;

/// The rows of a plan, on their way to the next operator.
#[derive(Default)]
struct Flow {
    branches: Vec<Branch>,
    /// Whether a step calls users' code.
    is_costly: bool,
    /// Whether they come of a stream.
    is_endless: bool,
}

struct Compiler<'a> {
    session: &'a SessionState,
    parts: usize,
    stages: Vec<Stage>,
    tables: BTreeMap<ObjectId, Arc<Table>>,
}

fn columns_of(schema: &DFSchema) -> impl Iterator<Item = Expr> + use<> {
    schema.columns().into_iter().map(Expr::Column)
}

fn typed(expr: Expr, to: &DataType, schema: &DFSchema) -> Result<Expr> {
    Ok(if expr.get_type(schema)? == *to { expr } else { cast(expr, to.clone()) })
}

/// Refuses the types that a book's rows cannot hold.
fn check_cells(types: &[DataType]) -> Result<()> {
    types.iter().try_for_each(|it| cell_type(it).map(drop)).map_err(refusal)
}

impl Flow {
    fn then(mut self, step: Step) -> Self {
        self.branches.iter_mut().for_each(|it| it.steps.push(step.clone()));
        self
    }

    /// Its last step has made `schema`, whose names a score may use.
    fn naming(mut self, schema: &DFSchema) -> Result<Self> {
        for Branch { origin, steps, named, .. } in &mut self.branches {
            if matches!(origin, Origin::Table { .. })
                && !steps.iter().any(|it| matches!(it, Step::Unnest { .. }))
            {
                named.push((steps.len() - 1, encode_schema(schema.inner())?));
            }
        }
        Ok(self)
    }
}

fn calls_users(expr: &Expr) -> Result<bool> {
    Ok(expr
        .exists(|it| Ok(matches!(it, Expr::ScalarFunction(call) if has_user_code(&call.func))))?)
}

impl Compiler<'_> {
    fn physical(&self, expr: &Expr, schema: &DFSchema) -> Result<Arc<dyn PhysicalExpr>> {
        Ok(create_physical_expr(expr, schema, self.session.execution_props(), &Default::default())?)
    }

    fn encode(&self, expr: &Expr, schema: &DFSchema, flow: &mut Flow) -> Result<Bytes> {
        flow.is_costly |= calls_users(expr)?;
        encode_expr(&self.physical(expr, schema)?)
    }

    fn filter(&self, test: &Expr, schema: &DFSchema, flow: &mut Flow) -> Result<Filter> {
        let text = expr_to_sql(test).map_or_else(|_| test.to_string(), |it| it.to_string());
        Ok(Filter {
            expr: self.encode(&typed(test.clone(), &DataType::Boolean, schema)?, schema, flow)?,
            text: text.chars().take(MAX_SHOWN_CHARS).collect(),
            has_user_code: calls_users(test)?,
        })
    }

    fn project(&self, mut flow: Flow, exprs: &[Expr], schema: &DFSchema) -> Result<Flow> {
        let exprs =
            exprs.iter().map(|it| self.encode(it, schema, &mut flow)).collect::<Result<_>>()?;
        Ok(flow.then(Step::Project(exprs)))
    }

    /// Ends `flow` in a new stage, and returns the rows of that.
    fn stage(
        &mut self,
        flow: Flow,
        operator: Operator,
        is_divided: bool,
        types: Vec<DataType>,
    ) -> Result<Flow> {
        check_cells(&types)?;
        let (origin, columns) =
            (Origin::Stage(self.stages.len()), encode_schema(&schema_of(types))?);
        self.stages.push(Stage {
            branches: flow.branches,
            operator,
            parts: if is_divided { self.parts } else { 1 },
        });
        let branches = vec![Branch::new(origin, columns)];
        Ok(Flow { branches, is_costly: false, ..flow })
    }

    /// `exprs`, for an operator. Each of its parts takes every step on every row, so costly steps get
    /// a stage of their own.
    fn feed(&mut self, flow: Flow, exprs: &[Expr], schema: &DFSchema) -> Result<Flow> {
        let (flow, types) =
            (self.project(flow, exprs, schema)?, exprs.iter().map(|it| it.get_type(schema)));
        let types = types.collect::<Result<Vec<_>, _>>()?;
        check_cells(&types)?;
        if flow.is_costly && self.parts > 1 {
            self.stage(flow, Operator::Pass, true, types)
        } else {
            Ok(flow)
        }
    }

    fn flow(&mut self, plan: &LogicalPlan) -> Result<Flow> {
        let cause = match plan {
            LogicalPlan::SubqueryAlias(it) => return self.flow(&it.input),
            LogicalPlan::TableScan(scan) => return self.scan(scan),
            LogicalPlan::Aggregate(it) => return self.aggregate(it),
            LogicalPlan::Join(it) => return self.join(it),
            LogicalPlan::Union(it) => return self.union(it),
            LogicalPlan::Unnest(it) => return self.unnest(it),
            LogicalPlan::Projection(it) => {
                let flow = self.flow(&it.input)?;
                return self.project(flow, &it.expr, it.input.schema())?.naming(&it.schema);
            }
            LogicalPlan::Filter(it) => {
                let mut flow = self.flow(&it.input)?;
                for test in split_conjunction(&it.predicate) {
                    let filter = self.filter(test, it.input.schema(), &mut flow)?;
                    flow = flow.then(Step::Filter(filter));
                }
                return Ok(flow);
            }
            LogicalPlan::Sort(_) => {
                "a result that never ends has no ORDER BY; order it when you SELECT from it"
            }
            LogicalPlan::Limit(_) => {
                "a result that never ends has no LIMIT; limit it when you SELECT from it"
            }
            LogicalPlan::Window(_) => {
                "with OVER (…) one event may change every row; group by TUMBLE, HOP or SESSION, in the query itself"
            }
            LogicalPlan::Values(_) | LogicalPlan::EmptyRelation(_) => {
                "it reads only streams, queries and dataframes, and constant rows are none"
            }
            LogicalPlan::RecursiveQuery(_) => "a recursion cannot take a row back",
            _ => "it has an operator that takes no revisions",
        };
        Err(refusal(cause))
    }

    fn scan(&mut self, scan: &logical::TableScan) -> Result<Flow> {
        let table = table_of(scan).ok_or_else(|| {
            refusal("files and the catalog do not tell of their changes; read a dataframe, or a stream that follows a file")
        })?;
        let all = Vec::from_iter(0..table.schema.fields().len());
        check_cells(&types_of(&table.schema))?;
        let stored = table.schema.project(scan.projection.as_deref().unwrap_or(&all))?;
        let columns = encode_schema(&stored)?;
        let (kind, name, id) = (table.kind(), table.name.clone(), table.id);
        self.tables.insert(id, table);
        let origin = Origin::Table { name, id, is_stream: kind == Kind::Stream, start: None };
        let branches = vec![Branch::new(origin, columns)];
        let flow = Flow { branches, is_costly: false, is_endless: is_endless(kind) };
        // The scan of an immutable dataframe has text as views.
        if types_of(&stored) == types_of(scan.projected_schema.inner()) {
            return Ok(flow);
        }
        self.retyped(flow, &DFSchema::try_from(stored)?, &scan.projected_schema)
    }

    fn retyped(&self, flow: Flow, from: &DFSchema, to: &DFSchema) -> Result<Flow> {
        let columns =
            columns_of(from).zip(to.fields()).map(|(it, to)| typed(it, to.data_type(), from));
        self.project(flow, &columns.collect::<Result<Vec<_>>>()?, from)
    }

    fn union(&mut self, union: &logical::Union) -> Result<Flow> {
        let mut all = Flow::default();
        for input in &union.inputs {
            let flow = self.flow(input)?;
            let flow = self.retyped(flow, input.schema(), &union.schema)?;
            all.branches.extend(flow.branches);
            (all.is_costly, all.is_endless) =
                (all.is_costly | flow.is_costly, all.is_endless | flow.is_endless);
        }
        Ok(all)
    }

    fn unnest(&mut self, unnest: &logical::Unnest) -> Result<Flow> {
        let is_list = |column: usize| {
            matches!(unnest.input.schema().field(column).data_type(), DataType::List(_))
        };
        match (&unnest.list_type_columns[..], &unnest.struct_type_columns[..]) {
            ([(column, list)], []) if list.depth == 1 && is_list(*column) => {
                let padding = Padding {
                    of_null: unnest.options.preserve_nulls(),
                    of_empty: unnest.options.expand_empty_as_null(),
                };
                let step = Step::Unnest { column: *column, padding };
                Ok(self.flow(&unnest.input)?.then(step))
            }
            _ => Err(refusal("UNNEST takes one list at a time")),
        }
    }

    fn aggregate(&mut self, aggregate: &logical::Aggregate) -> Result<Flow> {
        let logical::Aggregate { input, group_expr, aggr_expr, schema, .. } = aggregate;
        if group_expr.iter().any(|it| matches!(it, Expr::GroupingSet(_))) {
            return Err(refusal(
                "ROLLUP, CUBE and GROUPING SETS are not kept up; UNION ALL of the groupings is",
            ));
        }
        let (mut columns, types) = (
            Vec::from_iter(group_expr.iter().map(|it| it.clone().unalias())),
            types_of(schema.inner()),
        );
        let (keys, flow, input) = (columns.len(), self.flow(input)?, input.schema());
        let calls = aggr_expr
            .iter()
            .zip(&types[keys..])
            .map(|(expr, result)| call(expr, result, input, &mut columns));
        let calls = calls.collect::<Result<_>>()?;
        let session = columns[..keys].iter().enumerate().find_map(|(place, it)| match it {
            Expr::ScalarFunction(call) if call.name() == SESSION_OF => {
                Some((place, call.args.clone()))
            }
            _ => None,
        });
        let flow = match session {
            None => self.feed(flow, &columns, input)?,
            Some((place, arguments)) => {
                columns.remove(place);
                self.sessions(flow, &columns, (keys - 1, place), &arguments, input)?
            }
        };
        self.stage(flow, Operator::Aggregate { keys, calls }, keys > 0, types)
    }

    /// `columns`, of which the first are `keys`, with each row's session put in at `place`.
    fn sessions(
        &mut self,
        flow: Flow,
        columns: &[Expr],
        (keys, place): (usize, usize),
        arguments: &[Expr],
        input: &DFSchema,
    ) -> Result<Flow> {
        let [time, Expr::Literal(ScalarValue::Int64(Some(gap)), _)] = arguments else {
            return Err(refusal("a session's gap is a constant"));
        };
        let flow = self.feed(
            flow,
            &[&columns[..keys], std::slice::from_ref(time), columns].concat(),
            input,
        )?;
        let types = columns.iter().map(|it| it.get_type(input)).chain([Ok(DataType::Int64)]);
        let flow = self.stage(
            flow,
            Operator::Session { keys, gap: *gap },
            keys > 0,
            types.collect::<Result<_, _>>()?,
        )?;
        let picks = (0..place).chain([columns.len()]).chain(place..columns.len());
        let picks = picks.map(|it| encode_expr(&(Arc::new(Column::new("", it)) as _)));
        Ok(flow.then(Step::Project(picks.collect::<Result<_>>()?)))
    }

    fn join(&mut self, join: &logical::Join) -> Result<Flow> {
        let (yields_pairs, yields_alone) = match join.join_type {
            _ if join.null_aware => {
                return Err(refusal("with NOT IN one NULL changes every row; write NOT EXISTS"));
            }
            JoinType::Inner => (true, [None, None]),
            JoinType::Left => (true, [Some(false), None]),
            JoinType::Right => (true, [None, Some(false)]),
            JoinType::Full => (true, [Some(false), Some(false)]),
            JoinType::LeftSemi | JoinType::LeftAnti => {
                (false, [Some(join.join_type == JoinType::LeftSemi), None])
            }
            JoinType::RightSemi | JoinType::RightAnti => {
                (false, [None, Some(join.join_type == JoinType::RightSemi)])
            }
            _ => {
                return Err(refusal(
                    "a subquery is kept up only as a condition of its own, after WHERE or AND",
                ));
            }
        };
        let (flows, schemas) = (
            [self.flow(&join.left)?, self.flow(&join.right)?],
            [join.left.schema(), join.right.schema()],
        );
        let band = join.filter.as_ref().and_then(|it| band(it, schemas[0], schemas[1]));
        if flows.iter().all(|it| it.is_endless) && band.is_none() && join.on.is_empty() {
            return Err(refusal(
                "each event of this join would be compared with all before it; join by keys, or within an interval, as in b.time BETWEEN a.time AND a.time + INTERVAL '1 minute'",
            ));
        }
        let (mut both, mut rows) = (Flow::default(), Vec::new());
        for (side, (flow, schema)) in flows.into_iter().zip(schemas).enumerate() {
            let mut columns: Vec<_> =
                join.on.iter().map(|(left, right)| [left, right][side].clone()).collect();
            // Then all that counts is whether a key has any row, and not how many.
            let is_only_asked =
                !yields_pairs && yields_alone[side].is_none() && join.filter.is_none();
            let flow = if is_only_asked && !columns.is_empty() {
                let types =
                    columns.iter().map(|it| it.get_type(schema)).collect::<Result<_, _>>()?;
                let (flow, keys) = (self.feed(flow, &columns, schema)?, columns.len());
                rows.push(Vec::new());
                self.stage(flow, Operator::Aggregate { keys, calls: Vec::new() }, true, types)?
            } else {
                columns.extend(band.iter().map(|it| it.0[side].clone()).chain(columns_of(schema)));
                rows.push(types_of(schema.inner()));
                self.feed(flow, &columns, schema)?
            };
            both.branches
                .extend(flow.branches.into_iter().map(|it| Branch { is_right: side == 1, ..it }));
            both.is_endless |= flow.is_endless;
        }
        let pair = schemas[0].join(schemas[1])?;
        let filter = join.filter.as_ref().map(|it| self.filter(it, &pair, &mut both));
        let row = |side: usize| encode_schema(&schema_of(rows[side].clone()));
        let operator = Join {
            keys: join.on.len(),
            matches_nulls: join.null_equality == NullEquality::NullEqualsNull,
            band: band.map(|it| it.1),
            filter: filter.transpose()?,
            rows: [row(0)?, row(1)?],
            yields_pairs,
            yields_alone,
        };
        self.stage(
            both,
            Operator::Join(operator),
            !join.on.is_empty(),
            types_of(join.schema.inner()),
        )
    }

    fn finish(mut self, plan: &LogicalPlan) -> Result<(Plan, BTreeMap<ObjectId, Arc<Table>>)> {
        let (flow, schema) = (self.flow(plan)?, plan.schema());
        let stored = |(column, field): (Expr, &Arc<arrow::datatypes::Field>)| {
            typed(column, &storable(field.data_type()).unwrap_or(DataType::Utf8), schema)
        };
        let columns =
            columns_of(schema).zip(schema.fields()).map(stored).collect::<Result<Vec<_>>>()?;
        let flow = self.feed(flow, &columns, schema)?;
        self.stage(flow, Operator::Sink, false, Vec::new())?;
        let plan = Plan { stages: self.stages };
        if plan.stages.len() > MAX_STAGES
            || (0..plan.stages.len()).any(|it| plan.inputs(it).count() > MAX_INPUTS)
        {
            return Err(refusal(format_args!(
                "it has over {MAX_STAGES} stages, or one with over {MAX_INPUTS} inputs; make it a chain of queries"
            )));
        }
        Ok((plan, self.tables))
    }
}

/// A stage that can be divided gets so many `parts`. Also returns the tables that the plan reads.
pub fn cut(
    plan: &LogicalPlan,
    session: &SessionState,
    parts: usize,
) -> Result<(Plan, BTreeMap<ObjectId, Arc<Table>>)> {
    Compiler { session, parts, stages: Vec::new(), tables: BTreeMap::new() }.finish(plan)
}
