//! `PROCESS`, `REDUCE` and `COMBINE`: a query that lays out the input, and the step that follows it.

use arrow::{
    compute::SortOptions,
    datatypes::{Field, Schema},
};
use datafusion::{
    common::ScalarValue,
    logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit},
};

use super::{Scope, statement::scan_of};
use crate::{
    Error,
    error::{no_such, position_of},
    plan::rowset::{Application, Arrangement},
    script::{Applying, Location, Name, Operand, Using},
    user::{Grouping, Role, Step},
};

/// An operand, with its columns by position.
struct Side {
    rows: LogicalPlan,
    keys: Vec<usize>,
    presort: Vec<(usize, SortOptions)>,
}

impl Side {
    fn names(&self) -> Vec<String> {
        self.rows.schema().fields().iter().map(|it| it.name().clone()).collect()
    }

    fn columns(&self) -> Vec<Expr> {
        self.rows.schema().columns().into_iter().map(Expr::Column).collect()
    }

    fn nulls(&self) -> Result<Vec<Expr>, Error> {
        self.rows
            .schema()
            .fields()
            .iter()
            .map(|it| Ok(lit(ScalarValue::try_from(it.data_type())?)))
            .collect()
    }

    /// Its keys, and then `rest`.
    fn laid_out(&self, rest: impl IntoIterator<Item = Expr>) -> Result<LogicalPlanBuilder, Error> {
        let own = self.columns();
        let columns = self.keys.iter().map(|key| own[*key].clone()).chain(rest);
        let columns = columns.enumerate().map(|(position, it)| it.alias(format!("#{position}")));
        Ok(LogicalPlanBuilder::from(self.rows.clone()).project(columns)?)
    }
}

impl Scope<'_> {
    pub(super) fn column_in<'a>(
        &self,
        Name { at, text }: &Name,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<usize, Error> {
        position_of(text, names.clone())
            .ok_or_else(|| self.mistake(*at, no_such("column", text, names)))
    }

    async fn side(
        &mut self,
        at: Location,
        Operand { rows, keys, presort }: Operand,
    ) -> Result<Side, Error> {
        let rows = match rows {
            Some(sql) => self.query(sql).await?,
            None => scan_of(self.named_or_last(at, None, "it")?)?.build()?,
        };
        let rows = self.session.analyze(rows)?;
        let position =
            |name| self.column_in(name, rows.schema().fields().iter().map(|it| it.name().as_str()));
        let keys = keys.iter().map(position).collect::<Result<_, _>>()?;
        let presort = presort
            .iter()
            .map(|(name, order)| Ok((position(name)?, *order)))
            .collect::<Result<_, Error>>()?;
        Ok(Side { rows, keys, presort })
    }

    pub(super) async fn apply(
        &mut self,
        at: Location,
        applying: Applying,
    ) -> Result<(LogicalPlan, Application), Error> {
        let (Applying { operands, is_grouped, using, produces }, mut sides) =
            (applying, Vec::new());
        for operand in operands {
            sides.push(self.side(at, operand).await?);
        }
        let first = &sides[0];
        let unchanged = first
            .rows
            .schema()
            .fields()
            .iter()
            .map(|it| (at, Field::new(it.name(), it.data_type().clone(), true)));
        let produces = produces.unwrap_or_else(|| unchanged.collect());
        let schema =
            Schema::new(produces.iter().map(|(_, it)| it.clone()).collect::<Vec<_>>()).into();

        if using.name.text.eq_ignore_ascii_case("PROGRAM") && !self.is_lua(&using.name) {
            if sides.len() > 1 {
                return Err(self.mistake(
                    using.name.at,
                    "a program has one input: JOIN the two, and PROCESS or REDUCE that",
                ));
            }
            let Side { rows, keys, presort } = sides.remove(0);
            let arrangement = is_grouped.then_some(Arrangement { keys, order: presort });
            return Ok((
                rows,
                Application {
                    step: Step::Program(self.program(using).await?),
                    schema,
                    arrangement,
                },
            ));
        }

        let keys = first.keys.len();
        let shifted = |side: &Side, by: usize| {
            side.presort.iter().map(|(column, order)| (by + column, *order)).collect::<Vec<_>>()
        };
        let (role, query, order) = match &sides[..] {
            [_, second] => {
                let marked = |is_second: bool, one: Vec<Expr>, other: Vec<Expr>| {
                    [vec![lit(is_second)], one, other].concat()
                };
                let one = first.laid_out(marked(false, first.columns(), second.nulls()?))?;
                let other = second.laid_out(marked(true, first.nulls()?, second.columns()))?;
                let order = [
                    vec![(keys, SortOptions::default())],
                    shifted(first, keys + 1),
                    shifted(second, keys + 1 + first.names().len()),
                ];
                (Role::Combiner, one.union(other.build()?)?.build()?, order.concat())
            }
            _ if is_grouped => {
                (Role::Reducer, first.laid_out(first.columns())?.build()?, shifted(first, keys))
            }
            _ => (Role::Processor, first.rows.clone(), Vec::new()),
        };
        let names = first.names();
        let grouping = Grouping {
            keys: first.keys.iter().map(|key| names[*key].clone()).collect(),
            sides: sides.iter().map(Side::names).collect(),
        };
        let Using { name, mut options } = using;
        let step = Step::Code(self.code(role, &name, &mut options, &[]).await?, grouping);
        self.finish_options(options)?;
        self.check_produced(&produces)?;
        Ok((
            query,
            Application {
                step,
                schema,
                arrangement: is_grouped.then(|| Arrangement { keys: (0..keys).collect(), order }),
            },
        ))
    }
}
