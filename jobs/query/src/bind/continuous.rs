//! `CREATE QUERY`, `ALTER QUERY` and `EXPLAIN QUERY`.

use std::{sync::Arc, time::Duration};

use arrow::datatypes::Field;
use bytes::Bytes;
use datafusion::{
    common::tree_node::{Transformed, TreeNodeRecursion},
    logical_expr::{LogicalPlan, LogicalPlanBuilder},
};
use dunlin_gossip::NodeId;
use dunlin_placement::Ring;

use super::{
    Effect, Purpose, Scope,
    define::{stored_schema, take_prefix},
    source::source_of,
    statement::scan_of,
    stream::DEFAULT_HISTORY,
};
use crate::{
    Error,
    catalog::{Body, Definition, Held, Kind, Reach, Table, lineage::Lineage, lineage::Object},
    cell::type_name,
    frame::storable,
    options::{self, Options, choice},
    plan::rowset::Rowset,
    script::{Alteration, Creation, Location, Name, Sql, Streaming},
    stream::{Edition, Priority, Query, Source},
};

const DEFAULT_MAX_DELAY: Duration = Duration::from_secs(2);
const MAX_MAX_DELAY: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_FRAGMENTS: usize = 4;
const MAX_FRAGMENTS: usize = 64;
const MAX_PRIORITY: u8 = 100;
const MAX_SCORE_BYTES: usize = 1000;
/// A row names its schema in one byte.
const MAX_SCHEMAS: usize = 256;
const MAX_PLAN_NODES: usize = 1000;
/// What an event has beside its columns.
const RESERVED: [&str; 6] = ["_kind", "_id", "_tentative", "_position", "_expired", "_to"];

/// The options that can be changed while it runs.
fn take_settings(options: &mut Options, query: &mut Query, ring: &Ring) {
    let delay = |text: &str| {
        let delay = options::duration(text)?;
        if delay <= MAX_MAX_DELAY { Ok(delay) } else { Err("at most '24h'".into()) }
    };
    query.max_delay = options.take("max_delay", delay).unwrap_or(query.max_delay);
    query.history = options.take("history", options::duration).unwrap_or(query.history);
    let priority = |text: &str| {
        let priority = text.parse().ok().filter(|it| *it <= MAX_PRIORITY).map(Priority);
        priority.ok_or(format!("a number from 0 to {MAX_PRIORITY}"))
    };
    query.priority = options.take("priority", priority).unwrap_or(query.priority);
    query.may_shed = options.flag("shed").unwrap_or(query.may_shed);
    let score = |text: &str| match text.trim() {
        long if long.len() > MAX_SCORE_BYTES => Err(format!("at most {MAX_SCORE_BYTES} bytes")),
        text => Ok((!text.is_empty()).then(|| text.to_owned())),
    };
    query.score = options.take("score", score).unwrap_or(query.score.take());
    let member = |text: &str| {
        let is_member = |node: &NodeId| ring.members.iter().any(|it| it.id() == *node);
        let node = text.parse().ok().filter(is_member);
        node.ok_or_else(|| "ids of nodes, as `dunlin status --json` shows them".to_owned())
    };
    let nodes =
        |text: &str| text.split([',', ' ']).filter(|it| !it.is_empty()).map(member).collect();
    query.nodes = options.take("nodes", nodes).unwrap_or(std::mem::take(&mut query.nodes));
}

/// `plan` with each rowset's query in the place of its name.
fn inlined(plan: LogicalPlan) -> Result<LogicalPlan, Error> {
    let mut nodes = 0;
    let inline = |node| {
        nodes += 1;
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let cause = match Rowset::read_by(scan) {
            _ if nodes > MAX_PLAN_NODES => "it is too large",
            Some(rowset) if rowset.then.is_some() => {
                "PROCESS, REDUCE and COMBINE take no revisions"
            }
            Some(rowset) => {
                let query = LogicalPlanBuilder::from(rowset.query.clone());
                let query = query.alias(scan.table_name.clone())?.build()?;
                return Ok(Transformed::new(query, true, TreeNodeRecursion::Continue));
            }
            None => return Ok(Transformed::no(node)),
        };
        Err(Error::Failed(format!("this query cannot run continuously: {cause}")).into())
    };
    Ok(plan.transform_down_with_subqueries(inline)?.data)
}

impl Scope<'_> {
    pub(super) async fn streaming(
        &mut self,
        streaming: Streaming,
    ) -> Result<Option<Effect>, Error> {
        match streaming {
            Streaming::Stream { creation, time, sources, inflow } => {
                self.stream(creation, time, sources, inflow).await
            }
            Streaming::Query(creation, sql) => self.create_query(creation, sql).await,
            Streaming::Alter(name, alteration) => {
                let (table, mut query) = self.continuous(&name, Reach::Write).await?;
                match alteration {
                    Alteration::As(sql) => return self.alter_query(table, query, sql).await,
                    Alteration::Pause(is_paused) => query.is_paused = is_paused,
                    Alteration::Set(mut options) => {
                        take_settings(&mut options, &mut query, &self.binder.origin.store.ring());
                        self.finish_options(options)?;
                        self.compile_score(name.at, &mut query).await?;
                    }
                }
                let definition =
                    Definition { body: Body::Query(query), ..table.definition.clone() };
                Ok(Some(Effect::Redefine(table, definition.into(), None)))
            }
            Streaming::Explain(name) => {
                let (table, _) = self.continuous(&name, Reach::Read).await?;
                let catalog = &self.binder.origin.tables.catalog;
                let rows = catalog.streams.explain(catalog, &table).await?;
                let held = Arc::new(Held::of(rows));
                let rowset = self.new_rowset(name.at, scan_of(held)?.build()?, None)?;
                self.deliver(rowset, Purpose::Rows(Vec::new()));
                Ok(None)
            }
        }
    }

    async fn continuous(&self, name: &Name, reach: Reach) -> Result<(Arc<Table>, Query), Error> {
        let table = self.reached(name, reach).await?;
        let other =
            || format!("`{}` is a {}, and no continuous query", table.name, table.kind().name());
        let query = table.query().cloned().ok_or_else(|| self.mistake(name.at, other()))?;
        Ok((table, query))
    }

    pub(super) fn check_event_columns<'a>(
        &self,
        columns: impl Iterator<Item = (Location, &'a Field)> + Clone,
    ) -> Result<(), Error> {
        let is_reserved = |(_, it): &(_, &Field)| RESERVED.contains(&&*it.name().to_lowercase());
        match columns.clone().find(is_reserved) {
            Some((at, it)) => {
                Err(self
                    .mistake(at, format!("every event has a `{}`, so no column can", it.name())))
            }
            None => self.check_names(columns),
        }
    }

    async fn compile_score(&self, at: Location, query: &mut Query) -> Result<(), Error> {
        let catalog = &self.binder.origin.tables.catalog;
        let score = query.score.as_deref().unwrap_or_default();
        query.score_source = source_of(score, &self.namings, &self.lua.chunks);
        let compiled = catalog.streams.compile_score(catalog, self.session.state(), query);
        compiled.await.map_err(|error| self.place(at, error))
    }

    /// Gives `definition` the plan and the columns of `sql`.
    async fn plan_continuously(
        &mut self,
        sql: Sql,
        mut query: Query,
        definition: &mut Definition,
    ) -> Result<Lineage, Error> {
        let (at, catalog) = (sql.at, self.binder.origin.tables.catalog.clone());
        (query.sql, self.is_continuous) = (sql.query.to_string(), true);
        query.source = source_of(&query.sql, &self.namings, &self.lua.chunks);
        let plan = self.query(sql).await;
        self.is_continuous = false;
        let rowset = self.new_rowset(at, plan?, None)?;
        let stored = |field: &Arc<Field>| {
            let (name, kind) = (field.name(), type_name(field.data_type()));
            let unfit = || {
                self.mistake(
                    at,
                    format!("a result cannot hold `{name}`, which is a {kind}: cast it"),
                )
            };
            Ok(Field::new(name, storable(field.data_type()).ok_or_else(unfit)?, true))
        };
        let fields =
            rowset.schema.fields().iter().map(stored).collect::<Result<Vec<_>, Error>>()?;
        self.check_event_columns(fields.iter().map(|it| (at, it)))?;
        let plan = inlined(rowset.query.clone())?;
        let compiled = catalog.streams.compile(&catalog, plan, self.session.state(), &mut query);
        compiled.await.map_err(|error| self.place(at, error))?;
        self.compile_score(at, &mut query).await?;

        let former = std::mem::replace(&mut definition.schema, stored_schema(fields)?.1);
        query
            .former_schemas
            .extend((!former.is_empty() && former != definition.schema).then_some(former));
        if query.former_schemas.len() == MAX_SCHEMAS {
            return Err(self.mistake(
                at,
                format!("its columns have been changed {MAX_SCHEMAS} times, which is the limit"),
            ));
        }
        definition.body = Body::Query(query);
        Ok(Lineage::new(Object::table(definition), &rowset.sources, None))
    }

    async fn create_query(
        &mut self,
        mut creation: Creation,
        sql: Sql,
    ) -> Result<Option<Effect>, Error> {
        let replaced = match self.existing(&creation.name).await?.filter(|_| creation.replaces) {
            Some(_) => Some(self.continuous(&creation.name, Reach::Write).await?),
            None => None,
        };
        let mut query = Query {
            sql: String::new(),
            source: Source::default(),
            plan: Bytes::new(),
            edition: Edition::default(),
            inputs: Vec::new(),
            former_schemas: Vec::new(),
            is_paused: false,
            max_delay: DEFAULT_MAX_DELAY,
            history: DEFAULT_HISTORY,
            fragments: self.binder.origin.store.ring().members.len().clamp(1, DEFAULT_FRAGMENTS),
            starts_now: false,
            keeps_expired: false,
            priority: Priority(1),
            may_shed: false,
            score: None,
            score_source: Source::default(),
            nodes: Vec::new(),
        };
        let (options, count) = (&mut creation.options, |text: &str| {
            let count = text.parse().ok().filter(|it| (1..=MAX_FRAGMENTS).contains(it));
            count.ok_or(format!("a number from 1 to {MAX_FRAGMENTS}"))
        });
        take_settings(options, &mut query, &self.binder.origin.store.ring());
        query.fragments = options.take("fragments", count).unwrap_or(query.fragments);
        query.starts_now =
            options.take("start", choice([("history", false), ("now", true)])).unwrap_or(false);
        query.keeps_expired = options.flag("keep_expired").unwrap_or(false);
        let clauses = creation.columns.iter().map(|it| it.at);
        if let Some(at) = clauses.chain(creation.partition_key.iter().map(|it| it.at)).next() {
            return Err(
                self.mistake(at, "a continuous query has the columns and the keys of its SELECT")
            );
        } else if let Some((table, Query { plan, edition, former_schemas, .. })) = replaced {
            let prefix = take_prefix(&mut creation.options);
            if prefix.is_some() && prefix != table.prefix {
                let cause = "a query that is replaced keeps its prefix; DROP it first";
                return Err(self.mistake(creation.name.at, cause));
            }
            self.finish_options(creation.options)?;
            return self
                .alter_query(table, Query { plan, edition, former_schemas, ..query }, sql)
                .await;
        }
        let Some((mut definition, condition)) =
            self.begin_definition(&mut creation, Kind::Query).await?
        else {
            return Ok(None);
        };
        self.finish_options(creation.options)?;
        let lineage = self.plan_continuously(sql, query, &mut definition).await?;
        Ok(Some(Effect::CreateQuery(definition.into(), condition, lineage)))
    }

    async fn alter_query(
        &mut self,
        table: Arc<Table>,
        mut query: Query,
        sql: Sql,
    ) -> Result<Option<Effect>, Error> {
        let (at, mut definition) = (sql.at, table.definition.clone());
        query.edition.0 += 1;
        let lineage = self.plan_continuously(sql, query, &mut definition).await?;
        let readers = self.binder.origin.tables.catalog.readers_of(&table, true).await?;
        let inputs = definition.query().into_iter().flat_map(|it| &it.inputs);
        let is_downstream = |id| id == table.id || readers.iter().any(|it| it.id == id);
        if let Some((name, _)) = inputs.clone().find(|(_, id)| is_downstream(*id)) {
            return Err(self.mistake(at, format!("through `{name}`, it would read its own result")));
        }
        let schema = crate::ipc::decode_schema(&definition.schema)?;
        let is_lost = |old: &&Arc<Field>| schema.field_with_name(old.name()).ok() != Some(old);
        if let Some((lost, reader)) =
            table.schema.fields().iter().find(is_lost).zip(readers.first())
        {
            let (lost, reader) = (lost.name(), self.name_of(reader));
            return Err(self.mistake(
                at,
                format!(
                    "`{lost}` must keep its name and its type while {reader} reads `{}`",
                    table.name
                ),
            ));
        }
        Ok(Some(Effect::Redefine(table, definition.into(), Some(lineage))))
    }

    /// As far as the script may know of it.
    fn name_of(&self, query: &Table) -> String {
        match query.admit(&self.binder.origin.grant, Reach::Read) {
            Ok(()) => format!("the query `{}`", query.name),
            Err(_) => "a query".into(),
        }
    }

    /// Refuses to take a table from under a continuous query.
    pub(super) async fn check_unread(&self, at: Location, table: &Table) -> Result<(), Error> {
        match self.binder.origin.tables.catalog.readers_of(table, false).await?.first() {
            Some(reader) => Err(self.mistake(
                at,
                format!(
                    "{} reads `{}`; drop or alter that first",
                    self.name_of(reader),
                    table.name
                ),
            )),
            None => Ok(()),
        }
    }
}
