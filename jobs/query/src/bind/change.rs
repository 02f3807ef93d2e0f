//! `INSERT`, `UPDATE` and `DELETE`: the rows that each needs, and what it does with them.

use std::{collections::BTreeSet, sync::Arc};

use arrow::datatypes::{DataType, Schema, SchemaRef};
use datafusion::{
    common::DFSchemaRef,
    logical_expr::{Expr, LogicalPlan, try_cast},
    sql::sqlparser::ast::{self, SetExpr, UnaryOperator, Value},
};

use super::{Effect, Scope, statement::scan_of, tables::unqualified};
use crate::{
    Error,
    catalog::{Reach, View, lineage::Object, triples},
    frame::Shape,
    plan::{
        here::{Local, needs_more_than_its_row},
        rowset::Rowset,
    },
    script::{Changing, Location, Name, OnDuplicate, Recipe, Sql, Verb},
};

pub struct Change {
    pub rows: Input,
    pub action: Action,
    pub sources: BTreeSet<Object>,
}

pub enum Input {
    Here(Box<Local>, SchemaRef),
    /// With whether they come in the order of the keys that they change.
    Job(Arc<Rowset>, bool),
}

pub enum Action {
    /// The rows have values for the columns at these positions.
    Insert(Vec<usize>, Duplicate),
    /// The rows are the old ones, and then new values for the columns at these positions.
    Update(Vec<usize>),
    /// The rows are the old ones. From a job they are only the keys.
    Delete { has_only_keys: bool },
}

pub enum Duplicate {
    Refuse,
    Replace,
    Skip,
    /// Both are of the old row's columns and then the new one's.
    Update {
        values: Vec<(usize, Expr)>,
        filter: Option<Expr>,
        schema: DFSchemaRef,
    },
}

/// As a double, a long decimal would lose digits on its way.
fn spell_decimals(sql: &mut Sql, types: impl Iterator<Item = bool> + Clone) {
    let SetExpr::Values(values) = &mut *sql.query.body else { return };
    let cells = values.rows.iter_mut().flat_map(|row| row.iter_mut().zip(types.clone()));
    for (cell, _) in cells.filter(|(_, is_decimal)| *is_decimal) {
        let (sign, number) = match &*cell {
            ast::Expr::UnaryOp { op: UnaryOperator::Minus, expr } => ("-", &**expr),
            other => ("", other),
        };
        *cell = match number {
            ast::Expr::Value(it) if let Value::Number(digits, _) = &it.value => ast::Expr::Value(
                Value::SingleQuotedString(format!("{sign}{digits}")).with_span(it.span),
            ),
            _ => ast::Expr::Cast {
                kind: ast::CastKind::Cast,
                expr: Box::new(cell.clone()),
                data_type: ast::DataType::Text,
                format: None,
            },
        };
    }
}

impl Scope<'_> {
    fn positions(&self, names: &[Name], schema: &Schema) -> Result<Vec<usize>, Error> {
        let mut positions = Vec::new();
        for name in names {
            let position =
                self.column_in(name, schema.fields().iter().map(|it| it.name().as_str()))?;
            if positions.contains(&position) {
                return Err(self.mistake(name.at, format!("`{}` is named twice", name.text)));
            }
            positions.push(position);
        }
        Ok(if names.is_empty() { (0..schema.fields().len()).collect() } else { positions })
    }

    pub(super) async fn change(
        &mut self,
        at: Location,
        Changing { table: name, verb, mut rows }: Changing,
    ) -> Result<Effect, Error> {
        let (origin, bare) = (self.binder.origin.clone(), unqualified(&name.text));
        if let Some(view) = View::named(bare) {
            return self.change_triples(at, view, verb, rows).await;
        } else if self.rowsets.contains_key(&name.text.to_lowercase()) {
            return Err(self.mistake(
                name.at,
                format!(
                    "`{bare}` is a rowset of this script; only a mutable dataframe can be changed"
                ),
            ));
        }
        let Some(table) = origin.tables.find(bare).await? else {
            return Err(self.no_such_table(&name, "").await);
        };
        table.admit(&origin.grant, Reach::Write)?;
        let shape = table.shape().map_err(|error| self.place(name.at, error))?;
        let refusal = match (table.stream(), &verb) {
            (None, _) | (_, Verb::Insert(_, OnDuplicate::Refuse)) => None,
            (_, Verb::Insert(..)) => Some(
                "a stream takes a plain INSERT, which skips the ids that it has; UPDATE replaces an event",
            ),
            (Some(_), _) if shape.key.is_empty() => {
                Some("SQL revises only the events of a stream that has a KEY")
            }
            (_, Verb::Update(names))
                if self
                    .positions(names, &shape.schema)?
                    .iter()
                    .any(|it| shape.key.contains(it)) =>
            {
                Some("an event keeps its id")
            }
            _ => None,
        };
        refusal.map_or(Ok(()), |cause| Err(self.mistake(name.at, cause)))?;
        let change = match verb {
            Verb::Insert(names, on_duplicate) => {
                let columns = self.positions(&names, &shape.schema)?;
                if let Recipe::Query(sql) = &mut rows {
                    let is_decimal = |it: &usize| {
                        matches!(shape.schema.field(*it).data_type(), DataType::Decimal128(..))
                    };
                    spell_decimals(sql, columns.iter().map(is_decimal));
                }
                let (rows, duplicate) =
                    (self.recipe(at, rows).await?, self.duplicate(on_duplicate, &shape).await?);
                // A stream takes them in the order of their times.
                let mut ordered = shape.clone();
                table.stream().inspect(|it| ordered.key = vec![it.time]);
                self.insertion(at, rows, &ordered, columns, duplicate)?
            }
            Verb::Update(names) => {
                let (columns, rows) =
                    (self.positions(&names, &shape.schema)?, self.recipe(at, rows).await?);
                let key = shape.key.iter().map(|it| (*it, shape.schema.field(*it).data_type()));
                let order = columns.iter().all(|it| !shape.key.contains(it)).then(|| key.collect());
                Change {
                    sources: rows.sources.clone(),
                    rows: self.input(at, rows, order, None)?,
                    action: Action::Update(columns),
                }
            }
            Verb::Delete => {
                let rows = self.recipe(at, rows).await?;
                let order =
                    shape.key.iter().map(|it| (*it, shape.schema.field(*it).data_type())).collect();
                let rows = self.input(at, rows, Some(order), Some(&shape.key))?;
                let action = Action::Delete { has_only_keys: matches!(rows, Input::Job(..)) };
                Change { rows, action, sources: BTreeSet::new() }
            }
        };
        Ok(if table.stream().is_some() {
            Effect::Push(table, change)
        } else {
            Effect::Change(table, change)
        })
    }

    /// A job gives them in `order`, as of those types, so that any number can be taken in bounded
    /// memory. It gives only `picks`, if there are any.
    fn input(
        &mut self,
        at: Location,
        rows: Arc<Rowset>,
        order: Option<Vec<(usize, &DataType)>>,
        picks: Option<&[usize]>,
    ) -> Result<Input, Error> {
        if let Some(local) = Local::of(&rows)? {
            return Ok(Input::Here(local.into(), rows.schema.clone()));
        }
        let Some(order) = order.filter(|it| !it.is_empty()) else {
            return Ok(Input::Job(rows, false));
        };
        let scan = scan_of(rows)?;
        let columns: Vec<_> = scan.schema().columns().into_iter().map(Expr::Column).collect();
        let by = order.into_iter().map(|(it, data_type)| {
            try_cast(columns[it].clone(), data_type.clone()).sort(true, false)
        });
        let sorted = scan.sort(by)?;
        let picked = picks.into_iter().try_fold(sorted, |all, picks| {
            all.project(picks.iter().map(|it| columns[*it].clone()))
        })?;
        Ok(Input::Job(self.new_rowset(at, picked.build()?, None)?, true))
    }

    pub(super) fn insertion(
        &mut self,
        at: Location,
        rows: Arc<Rowset>,
        shape: &Shape,
        columns: Vec<usize>,
        duplicate: Duplicate,
    ) -> Result<Change, Error> {
        let given = rows.schema.fields().len();
        if given != columns.len() {
            let names: Vec<_> =
                columns.iter().map(|it| shape.schema.field(*it).name().as_str()).collect();
            return Err(self.mistake(
                at,
                format!(
                    "each row has {given} values, for the {} columns {}",
                    names.len(),
                    names.join(", ")
                ),
            ));
        }
        for (field, column) in rows.schema.fields().iter().zip(&columns) {
            crate::frame::conform(
                &arrow::array::new_empty_array(field.data_type()),
                shape.schema.field(*column),
            )?;
        }
        let among_given = |column: &usize| {
            Some((
                columns.iter().position(|it| it == column)?,
                shape.schema.field(*column).data_type(),
            ))
        };
        let (order, sources) =
            (shape.key.iter().filter_map(among_given).collect(), rows.sources.clone());
        Ok(Change {
            rows: self.input(at, rows, Some(order), None)?,
            action: Action::Insert(columns, duplicate),
            sources,
        })
    }

    async fn duplicate(
        &mut self,
        on_duplicate: OnDuplicate,
        shape: &Shape,
    ) -> Result<Duplicate, Error> {
        if let OnDuplicate::Skip(key) | OnDuplicate::Update(key, ..) = &on_duplicate
            && let Some(first) = key.first()
            && BTreeSet::from_iter(&self.positions(key, &shape.schema)?)
                != shape.key.iter().collect()
        {
            return Err(
                self.mistake(first.at, "ON CONFLICT names the whole primary key, or no columns")
            );
        }
        let (names, sql) = match on_duplicate {
            OnDuplicate::Refuse => return Ok(Duplicate::Refuse),
            OnDuplicate::Replace => return Ok(Duplicate::Replace),
            OnDuplicate::Skip(_) => return Ok(Duplicate::Skip),
            OnDuplicate::Update(_, names, sql) => (names, sql),
        };
        let (at, columns, plan) =
            (sql.at, self.positions(&names, &shape.schema)?, self.query(sql).await?);
        let unfit = || {
            self.mistake(at, "DO UPDATE sets columns other than the key's, from the old row and the `excluded` one alone")
        };
        let LogicalPlan::Projection(picks) = self.session.analyze(plan)? else {
            return Err(unfit());
        };
        let (filter, both) = match &*picks.input {
            LogicalPlan::Filter(filter) => (Some(filter.predicate.clone()), &*filter.input),
            both => (None, both),
        };
        let is_plain = matches!(both, LogicalPlan::Join(_))
            && !picks.expr.iter().chain(&filter).any(needs_more_than_its_row);
        if !is_plain || columns.iter().any(|it| shape.key.contains(it)) {
            return Err(unfit());
        }
        Ok(Duplicate::Update {
            schema: both.schema().clone(),
            values: columns.into_iter().zip(picks.expr).collect(),
            filter,
        })
    }

    async fn change_triples(
        &mut self,
        at: Location,
        view: View,
        verb: Verb,
        rows: Recipe,
    ) -> Result<Effect, Error> {
        let grant = &self.binder.origin.grant;
        grant.may_write(grant.prefix.as_ref().map_or("/", |it| it.as_str()))?;
        let schema = Schema::new(Vec::from(
            triples::COLUMNS.map(|it| arrow::datatypes::Field::new(it, DataType::Utf8, false)),
        ));
        let (columns, adds) = match (view, verb) {
            (View::Triples, Verb::Insert(names, _)) => (self.positions(&names, &schema)?, true),
            (View::Triples, Verb::Delete) => (self.positions(&[], &schema)?, false),
            _ => {
                return Err(self.mistake(
                    at,
                    "of the catalog only triples can be changed, by INSERT and DELETE",
                ));
            }
        };
        let rows = self.recipe(at, rows).await?;
        if [columns.len(), rows.schema.fields().len()] != [triples::COLUMNS.len(); 2] {
            return Err(self.mistake(at, "a triple is a relation and two objects"));
        }
        let (rows, action) =
            (self.input(at, rows, None, None)?, Action::Insert(columns, Duplicate::Replace));
        Ok(Effect::Triples(Change { rows, action, sources: BTreeSet::new() }, adds))
    }
}
