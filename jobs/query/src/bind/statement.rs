//! What each statement does to its scope.

use std::sync::Arc;

use datafusion::{
    common::Column,
    datasource::provider_as_source,
    logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder},
};

use super::{Delivery, Effect, Purpose, Scope, variables::Variables};
use crate::{
    Error, ScriptError,
    plan::rowset::{Application, Rowset},
    script::{Location, Name, Recipe, Statement},
};

const MAX_DEPTH: usize = 200;

impl Scope<'_> {
    pub(super) async fn statement(
        &mut self,
        at: Location,
        statement: Statement,
    ) -> Result<Option<Effect>, Error> {
        match statement {
            Statement::Define(defining) => return self.define(at, defining).await,
            Statement::Change(changing) => return self.change(at, changing).await.map(Some),
            Statement::Copy(source, mut output) => {
                let (rowset, key) = self.copied(at, source).await?;
                if output.partition_by.is_empty() {
                    output.partition_by = key;
                }
                self.last = Some(rowset);
                self.output(at, output).await?
            }
            Statement::Declare { name, data_type, default } => {
                let default = match default {
                    Some(sql) => Some(self.constant(sql).await?),
                    None => None,
                };
                self.variables
                    .declare(&name.text, data_type, default)
                    .map_err(|cause| self.mistake(name.at, cause))?;
            }
            Statement::Rowset(name, recipe) => {
                let rowset = self.recipe(at, recipe).await?;
                self.last = Some(rowset.clone());
                match name {
                    Some(name) => drop(self.rowsets.insert(name.text.to_lowercase(), rowset)),
                    None => self.deliver(rowset, Purpose::Rows(Vec::new())),
                }
            }
            Statement::CreateView { name, replaces: false, .. }
                if self.rowsets.contains_key(&name.text.to_lowercase()) =>
            {
                return Err(self.mistake(at, format!("there is a view `{}` already", name.text)));
            }
            Statement::CreateView { name, columns, recipe, .. } => {
                let rowset = self.recipe(at, recipe).await?;
                let rowset =
                    if columns.is_empty() { rowset } else { self.renamed(at, rowset, columns)? };
                self.rowsets.insert(name.text.to_lowercase(), rowset);
            }
            Statement::DropView { name, may_be_absent } => {
                if self.rowsets.remove(&name.text.to_lowercase()).is_none() && !may_be_absent {
                    return Err(self.mistake(name.at, format!("there is no view `{}`", name.text)));
                }
            }
            Statement::CreateFunction { name, arguments, returns, language } => {
                self.create_function(name, arguments, returns, language).await?
            }
            Statement::Output(output) => self.output(at, output).await?,
            Statement::Export(name) => {
                self.exported = Some(self.named_or_last(at, name.as_ref(), "EXPORT")?)
            }
            Statement::Explain { recipe, analyze } => {
                let rowset = self.recipe(at, recipe).await?;
                self.deliver(rowset, Purpose::Explain { analyze });
            }
            Statement::Describe(recipe) => {
                let rowset = self.recipe(at, recipe).await?;
                self.deliver(rowset, Purpose::Describe);
            }
        }
        Ok(None)
    }

    /// An imported script shows nothing.
    pub(super) fn deliver(&mut self, rowset: Arc<Rowset>, purpose: Purpose) {
        self.binder
            .deliveries
            .extend((self.import_depth == 0).then_some(Delivery { rowset, purpose }));
    }

    pub(super) fn named_or_last(
        &self,
        at: Location,
        name: Option<&Name>,
        verb: &str,
    ) -> Result<Arc<Rowset>, Error> {
        match name {
            Some(name) => self.rowset(name),
            None => self.last.clone().ok_or_else(|| {
                self.mistake(at, format!("{verb} must follow a SELECT, or name a rowset"))
            }),
        }
    }

    pub(super) async fn recipe(
        &mut self,
        at: Location,
        recipe: Recipe,
    ) -> Result<Arc<Rowset>, Error> {
        let (query, then) = match recipe {
            Recipe::Query(sql) => (self.query(sql).await?, None),
            Recipe::Extract { columns, paths, using } => {
                (self.extract(columns, paths, using).await?, None)
            }
            Recipe::Apply(applying) => {
                self.apply(at, applying).await.map(|(query, then)| (query, Some(then)))?
            }
            Recipe::Import { path, params } => {
                let mut values = Vec::new();
                for (name, sql) in params {
                    values.push((name.text, self.constant(sql).await?));
                }
                return self.import(path, Variables::given(values)).await;
            }
        };
        self.new_rowset(at, query, then)
    }

    pub(super) fn new_rowset(
        &mut self,
        at: Location,
        query: LogicalPlan,
        then: Option<Application>,
    ) -> Result<Arc<Rowset>, Error> {
        let place = ScriptError::new(&self.text, Some(at), "");
        let types = query.get_parameter_types().unwrap_or_default();
        self.binder
            .types
            .extend(types.into_iter().filter_map(|(name, known)| Some((name, known?))));
        let query =
            self.session.analyze(query).map_err(|error| self.planning_mistake(at, error))?;
        let (inputs, mut sources) = (Rowset::inputs(&query)?, self.sources.clone());
        sources.extend(inputs.iter().flat_map(|it| it.sources.iter().cloned()));
        let (id, depth) = self.binder.next_id(&Vec::from_iter(inputs.iter().map(|it| it.id)));
        if depth > MAX_DEPTH {
            return Err(
                self.mistake(at, format!("rowsets are nested too deeply, over {MAX_DEPTH}"))
            );
        }
        Ok(Arc::new(Rowset::new(id, query, then, sources, place)?))
    }

    pub(super) fn renamed(
        &mut self,
        at: Location,
        rowset: Arc<Rowset>,
        names: Vec<Name>,
    ) -> Result<Arc<Rowset>, Error> {
        let (fields, schema) = (rowset.schema.fields().len(), rowset.schema.clone());
        if fields != names.len() {
            return Err(self.mistake(
                at,
                format!("the view names {} columns, and its query has {fields}", names.len()),
            ));
        }
        let columns =
            schema.fields().iter().zip(names).map(|(field, name)| {
                Expr::Column(Column::from_name(field.name())).alias(name.text)
            });
        self.new_rowset(at, scan_of(rowset)?.project(columns)?.build()?, None)
    }
}

pub fn scan_of(
    table: Arc<dyn datafusion::catalog::TableProvider>,
) -> Result<LogicalPlanBuilder, Error> {
    Ok(LogicalPlanBuilder::scan("rows", provider_as_source(table), None)?)
}
