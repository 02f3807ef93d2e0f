//! A query or an `EXTRACT` as a logical plan over files and rowsets.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
    sync::Arc,
};

use arrow::datatypes::{Field, FieldRef};
use datafusion::{
    common::{Column, ScalarValue},
    datasource::ViewTable,
    logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder},
    sql::sqlparser::ast::{
        self, Ident, ObjectName, ObjectNamePart, Query, Select, SelectItem, SetExpr, TableAlias,
        TableFactor, VisitMut, VisitorMut,
    },
};

use super::{
    Scope, folding::Folding, habits, sessions::with_sessions, statement::scan_of, tables::Opening,
    windows::Windowing,
};
use crate::{
    Error,
    plan::rowset::Rowset,
    script::{Location, Mistake, Name, Sql, Using},
};

const MAX_TABLES: usize = 1000;

/// A name as DataFusion files it.
fn normalized(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
}

/// Finds what a query reads, and gives each table and path a name of its own.
struct Finder<'a> {
    rowsets: &'a BTreeMap<String, Arc<Rowset>>,
    strings: BTreeMap<String, Location>,
    /// What each enclosing query defines with `WITH`, and how many of those are in sight by now.
    local_names: Vec<(Vec<String>, usize)>,
    /// Tables and paths, each under the name that the query now has for it, and with whether it is in quotes.
    inputs: Vec<(Ident, Name, bool)>,
    named: Vec<(Ident, Arc<Rowset>)>,
    /// By the name that the query now has for the table that each reads.
    windows: BTreeMap<String, Windowing>,
    /// Each with whether its spelling is all that tells it from another column of its query.
    aliases: Vec<(Ident, bool)>,
    has_star: bool,
}

impl VisitorMut for Finder<'_> {
    type Break = Mistake;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Mistake> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let names: Vec<_> = tables.map(|table| normalized(&table.alias.name)).collect();
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        let in_sight = if is_recursive { names.len() } else { 0 };
        self.local_names.push((names, in_sight));
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Mistake> {
        self.local_names.pop();
        // The first queries within another are those of its `WITH`, in order.
        if let Some((names, in_sight)) = self.local_names.last_mut() {
            *in_sight = names.len().min(*in_sight + 1);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Mistake> {
        let has_star = select
            .projection
            .iter()
            .any(|it| matches!(it, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..)));
        let mut names = BTreeMap::<_, usize>::new();
        for item in &select.projection {
            let name = match item {
                SelectItem::ExprWithAlias { alias: name, .. }
                | SelectItem::UnnamedExpr(ast::Expr::Identifier(name)) => Some(name),
                SelectItem::UnnamedExpr(ast::Expr::CompoundIdentifier(parts)) => parts.last(),
                _ => None,
            };
            name.into_iter().for_each(|it| *names.entry(it.value.to_lowercase()).or_default() += 1);
        }
        let is_fixed = |alias: &Ident| {
            alias.quote_style.is_some() && (has_star || names[&alias.value.to_lowercase()] > 1)
        };
        self.aliases.extend(aliases_of(select).map(|alias| (alias.clone(), is_fixed(&alias))));
        self.has_star |= has_star;
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Mistake> {
        let window =
            Windowing::take(table).map_or_else(ControlFlow::Break, ControlFlow::Continue)?;
        let TableFactor::Table { name: ObjectName(parts), alias, args: None, .. } = table else {
            return ControlFlow::Continue(());
        };
        let names: Vec<_> = parts.iter().filter_map(ObjectNamePart::as_ident).cloned().collect();
        let (Some(first), Some(last)) = (names.first(), names.last()) else {
            return ControlFlow::Continue(());
        };
        let is_local = || {
            let name = normalized(last);
            self.local_names.iter().any(|(names, in_sight)| names[..*in_sight].contains(&name))
        };
        let (count, rowset) =
            (self.inputs.len() + self.named.len(), self.rowsets.get(&last.value.to_lowercase()));
        let own = Ident::with_quote_and_span('"', last.span, format!("input {count}"));
        if count >= MAX_TABLES {
            let message =
                format!("a query reads at most {MAX_TABLES} tables; a glob counts as one");
            return ControlFlow::Break(Mistake::new(first.span.start, message));
        } else if let Some(rowset) = rowset.filter(|_| names.len() == 1) {
            self.named.push((if window.is_some() { &own } else { last }.clone(), rowset.clone()));
            if window.is_none() {
                return ControlFlow::Continue(());
            }
        } else if names.len() > 1 || !is_local() {
            let as_string = self.strings.get(&last.value).filter(|_| last.span.start.line == 0);
            let text = Vec::from_iter(names.iter().map(|it| it.value.as_str())).join(".");
            let (at, may_be_a_path) = (
                as_string.copied().unwrap_or(first.span.start),
                names.len() == 1 && last.quote_style.is_some(),
            );
            self.inputs.push((own.clone(), Name { at, text }, may_be_a_path));
        } else if window.is_some() {
            let message = format!(
                "windows are over a table or a view: write CREATE VIEW {} AS … before this",
                last.value
            );
            return ControlFlow::Break(Mistake::new(first.span.start, message));
        } else {
            return ControlFlow::Continue(());
        }
        let name = Ident { quote_style: last.quote_style.and(Some('"')), ..last.clone() };
        alias.get_or_insert(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
        self.windows.extend(window.map(|it| (own.value.clone(), it)));
        *parts = vec![ObjectNamePart::Identifier(own)];
        ControlFlow::Continue(())
    }
}

fn aliases_of(select: &Select) -> impl Iterator<Item = Ident> {
    select.projection.iter().filter_map(|it| {
        if let SelectItem::ExprWithAlias { alias, .. } = it { Some(alias.clone()) } else { None }
    })
}

/// `plan` with the columns that `name_of` gives another name under that.
fn renamed<'a>(
    plan: LogicalPlan,
    name_of: impl Fn(&str) -> Option<&'a str>,
) -> Result<LogicalPlan, Error> {
    let new_name = |column: &Column| name_of(&column.name).filter(|it| *it != column.name);
    let columns = plan.schema().columns();
    if columns.iter().all(|column| new_name(column).is_none()) {
        return Ok(plan);
    }
    let pick =
        |column: Column| new_name(&column).into_iter().fold(Expr::Column(column), Expr::alias);
    Ok(LogicalPlanBuilder::from(plan).project(columns.into_iter().map(pick))?.build()?)
}

/// Names such as `sum(n)` for those such as `sum(logs/*.csv.n)`, unless two would then be alike.
fn without_paths(plan: &LogicalPlan, mut paths: Vec<String>) -> BTreeMap<String, String> {
    paths.sort_by_key(|path| Reverse(path.len()));
    let shorter = |(table, field): (Option<_>, &FieldRef)| {
        let (name, paths) = (field.name().clone(), if table.is_none() { &paths[..] } else { &[] });
        (name.clone(), paths.iter().fold(name, |name, path| name.replace(&format!("{path}."), "")))
    };
    let names = BTreeMap::from_iter(plan.schema().iter().map(shorter));
    let are_distinct = BTreeSet::from_iter(names.values()).len() == names.len();
    if are_distinct { names } else { BTreeMap::new() }
}

impl Scope<'_> {
    pub(super) async fn query(
        &mut self,
        Sql { at, mut query, mut usings, strings }: Sql,
    ) -> Result<LogicalPlan, Error> {
        for warning in habits::surprises(&query) {
            self.binder.origin.findings.lock().remark(warning);
        }
        let (local_names, inputs, named, windows, aliases) = Default::default();
        let mut finder = Finder {
            rowsets: &self.rowsets,
            strings,
            local_names,
            inputs,
            named,
            windows,
            aliases,
            has_star: false,
        };
        query
            .visit(&mut finder)
            .break_value()
            .map_or(Ok(()), |mistake| Err(self.blame(mistake)))?;
        let Finder { inputs, named, mut windows, aliases, has_star, .. } = finder;
        let mut openings = Vec::new();
        for (_, name, may_be_a_path) in &inputs {
            let (using, at) = (usings.remove(&name.at), name.at);
            openings.push((
                at,
                self.opening(name, *may_be_a_path, using, has_star)
                    .await
                    .map_err(|error| self.place(at, error))?,
            ));
        }
        if let Some(unused) = usings.into_values().next() {
            return Err(self.mistake(
                unused.name.at,
                "USING belongs after a path that is read, in FROM or JOIN",
            ));
        }
        let paths = Vec::from_iter(
            inputs
                .iter()
                .filter(|it| it.2 && it.1.text.contains(['.', '/', '*']))
                .map(|it| it.1.text.clone()),
        );
        let files = inputs.into_iter().map(|(name, ..)| name).zip(self.open_all(openings).await?);
        let mut tables: Vec<_> =
            files.chain(named.into_iter().map(|(name, rowset)| (name, rowset as _))).collect();
        let sessions = windows.values().filter(|it| it.is_session()).count();
        for (name, table) in &mut tables {
            if let Some(windowing) = windows.remove(&name.value) {
                *table = self.windowed(windowing, table.clone()).await?;
            }
        }

        let mut folding = Folding::default();
        tables.iter().for_each(|(_, table)| folding.add_table(table.schema().fields()));
        tables.iter().for_each(|(_, table)| {
            table.schema().fields().iter().for_each(|it| folding.add_nested(it.data_type()))
        });
        aliases.iter().for_each(|(alias, is_fixed)| folding.add(&alias.value, *is_fixed));
        let own_aliases: Vec<_> = if let SetExpr::Select(select) = &*query.body {
            aliases_of(select).collect()
        } else {
            Vec::new()
        };
        query
            .visit(&mut folding)
            .break_value()
            .map_or(Ok(()), |mistake| Err(self.blame(mistake)))?;
        for (mut name, mut table) in tables {
            let schema = table.schema();
            if schema.fields().iter().any(|it| folding.spelling(it.name()) != it.name()) {
                let spelling =
                    |name: &str| Some(folding.spelling(schema.field_with_name(name).ok()?.name()));
                table =
                    Arc::new(ViewTable::new(renamed(scan_of(table)?.build()?, spelling)?, None));
            }
            folding.fold(&mut name).map_err(|mistake| self.blame(mistake))?;
            self.session.define(&normalized(&name), table)?;
        }
        let mut plan = self.session.logical(query).await;
        if sessions > 0 {
            plan = plan.and_then(|plan| with_sessions(plan, sessions, self.is_continuous));
        }
        let plan = plan.map_err(|error| self.planning_mistake(at, error))?;
        let shorter = without_paths(&plan, paths);
        renamed(plan, |name| {
            own_aliases
                .iter()
                .map(|it| it.value.as_str())
                .find(|alias| folding.spelling(alias) == name)
                .or(shorter.get(name).map(String::as_str))
        })
    }

    pub(super) async fn extract(
        &mut self,
        columns: Vec<(Location, Field)>,
        paths: Vec<Name>,
        using: Option<Using>,
    ) -> Result<LogicalPlan, Error> {
        let extractor = self.extractor(using, !columns.is_empty()).await?;
        if extractor.code.is_some() {
            self.check_produced(&columns)?;
        }
        let (at, paths) = (paths[0].at, paths.into_iter().map(|it| it.text).collect());
        let (is_open, declared) =
            (columns.is_empty(), columns.into_iter().map(|(_, it)| it).collect());
        let opening = Opening::of_paths(paths, extractor, declared, is_open);
        Ok(scan_of(self.open_all(vec![(at, opening)]).await?.remove(0))?.build()?)
    }

    pub(super) async fn constant(&mut self, sql: Sql) -> Result<ScalarValue, Error> {
        let (at, plan) = (sql.at, self.query(sql).await?);
        if let LogicalPlan::Projection(picks) =
            self.session.optimize(&plan).map_err(|error| self.planning_mistake(at, error))?
            && let ([only], LogicalPlan::EmptyRelation(_)) = (&picks.expr[..], &*picks.input)
            && let Expr::Literal(value, _) = only.clone().unalias()
        {
            return Ok(value);
        }
        Err(self.mistake(at, "this must be one constant, which reads no rows"))
    }
}
