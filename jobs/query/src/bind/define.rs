//! `CREATE`, `ALTER` and `DROP` of tables: all that can be checked before anything is changed.

use std::{collections::BTreeSet, sync::Arc};

use arrow::datatypes::{Field, Schema, SchemaRef};
use bytes::Bytes;
use dunlin_placement::{Condition, FilePath};

use super::{Change, Duplicate, Purpose, Scope, tables::unqualified};
use crate::{
    Error,
    catalog::{self, Body, Definition, Kind, ObjectId, Reach, Table, lineage::Lineage},
    cell::type_name,
    frame::{Mutable, Shape, storable},
    ipc,
    options::Options,
    plan::rowset::Rowset,
    script::{ColumnSpec, Creation, Defining, Location, Name, Recipe, Sql},
};

/// What a statement does beside delivering rows.
pub enum Effect {
    /// On the condition that its name is still free. With its first rows, it is made loading.
    Create(Box<Definition>, Condition, Option<Change>),
    /// With its default.
    AddColumn(Arc<Table>, Field, Bytes),
    CreateQuery(Box<Definition>, Condition, Lineage),
    /// Of a continuous query.
    Redefine(Arc<Table>, Box<Definition>, Option<Lineage>),
    /// Of events into a stream.
    Push(Arc<Table>, Change),
    Drop(Arc<Table>),
    Compact(Arc<Table>),
    Change(Arc<Table>, Change),
    /// With whether they are added, or else removed.
    Triples(Change, bool),
}

/// An immutable dataframe, which a job writes like any output.
pub struct NewDataframe {
    pub definition: Definition,
    pub condition: Condition,
    pub partition_by: Vec<usize>,
}

pub(super) fn stored_schema(
    fields: impl IntoIterator<Item = Field>,
) -> Result<(SchemaRef, Bytes), Error> {
    let schema = Schema::new(Vec::from_iter(fields));
    ipc::encode_schema(&schema).map(|bytes| (schema.into(), bytes)).map_err(Into::into)
}

pub(super) fn take_prefix(options: &mut Options) -> Option<FilePath> {
    options.take("prefix", |text| {
        FilePath::writable(text.trim_end_matches('/')).map_err(|_| "a path, such as '/logs'".into())
    })
}

impl Scope<'_> {
    pub(super) async fn define(
        &mut self,
        at: Location,
        defining: Defining,
    ) -> Result<Option<Effect>, Error> {
        Ok(match defining {
            Defining::Dataset { creation, locations, using } => {
                self.dataset(creation, locations, using).await?
            }
            Defining::Streaming(streaming) => Box::pin(self.streaming(streaming)).await?,
            Defining::Mutable(creation, recipe) => self.mutable(at, creation, recipe).await?,
            Defining::Immutable(mut creation, recipe) => {
                if let Some(begun) = self.begin_definition(&mut creation, Kind::Immutable).await? {
                    let rows = self.recipe(at, recipe).await?;
                    self.immutable(creation, begun, rows)?;
                }
                None
            }
            Defining::CopyIn(source, mut creation) => {
                if let Some(begun) = self.begin_definition(&mut creation, Kind::Immutable).await? {
                    let (rows, key) = self.copied(at, source).await?;
                    if creation.partition_key.is_empty() {
                        creation.partition_key = key;
                    }
                    self.immutable(creation, begun, rows)?;
                }
                None
            }
            Defining::AddColumn { table, column, may_exist } => {
                let table = self.to_change(&table).await?;
                table.base()?;
                let name = column.field.name().to_lowercase();
                match table.schema.fields().iter().any(|it| it.name().to_lowercase() == name) {
                    true if may_exist => None,
                    true => {
                        return Err(self.mistake(
                            column.at,
                            format!(
                                "`{}` has a column `{}` already",
                                table.name,
                                column.field.name()
                            ),
                        ));
                    }
                    false if !column.field.is_nullable() && column.default.is_none() => {
                        return Err(self
                            .mistake(column.at, "a new column that is NOT NULL needs a DEFAULT"));
                    }
                    false => self
                        .column(column)
                        .await
                        .map(|(field, default)| Some(Effect::AddColumn(table, field, default)))?,
                }
            }
            Defining::Drop { table: name, may_be_absent: true, .. }
                if self.existing(&name).await?.is_none() =>
            {
                None
            }
            Defining::Drop { table: name, kinds, .. } => match self.to_change(&name).await? {
                table if kinds.contains(&table.kind()) => {
                    self.check_unread(name.at, &table).await?;
                    Some(Effect::Drop(table))
                }
                table => {
                    let kind = table.kind().name();
                    return Err(self.mistake(
                        name.at,
                        format!(
                            "`{}` is a {kind}: DROP {} drops it",
                            table.name,
                            kind.to_uppercase()
                        ),
                    ));
                }
            },
            Defining::Compact(name) => Some(Effect::Compact(self.to_change(&name).await?)),
        })
    }

    /// Even if it is still loading.
    pub(super) async fn existing(&self, name: &Name) -> Result<Option<Arc<Table>>, Error> {
        let (catalog, name) = (&self.binder.origin.tables.catalog, unqualified(&name.text));
        Ok(if catalog::is_name(name) {
            catalog.read(&catalog::path_of(name)?).await?
        } else {
            None
        })
    }

    async fn to_change(&self, name: &Name) -> Result<Arc<Table>, Error> {
        self.reached(name, Reach::Write).await
    }

    pub(super) async fn reached(&self, name: &Name, reach: Reach) -> Result<Arc<Table>, Error> {
        let Some(table) = self.existing(name).await? else {
            return Err(self.no_such_table(name, "").await);
        };
        table.admit(&self.binder.origin.grant, reach)?;
        Ok(table)
    }

    /// All of a table, and its partition key.
    pub(super) async fn copied(
        &mut self,
        at: Location,
        source: Sql,
    ) -> Result<(Arc<Rowset>, Vec<Name>), Error> {
        let rows = self.recipe(at, Recipe::Query(source)).await?;
        let key = rows.as_table().map(|it| it.partition_key().to_vec()).unwrap_or_default();
        Ok((rows, key.into_iter().map(|text| Name { at, text }).collect()))
    }

    /// A definition with no columns yet, and the condition of its creation. `None` if there is nothing to do.
    pub(super) async fn begin_definition(
        &self,
        creation: &mut Creation,
        kind: Kind,
    ) -> Result<Option<(Definition, Condition)>, Error> {
        let (origin, name, at) =
            (&self.binder.origin, unqualified(&creation.name.text), creation.name.at);
        let prefix = take_prefix(&mut creation.options);
        let definition = Definition {
            id: ObjectId(origin.store.rpc().env.random()),
            name: name.into(),
            prefix: prefix.or(origin.grant.prefix.clone()),
            schema: Bytes::new(),
            partition_key: Vec::new(),
            body: Body::Immutable,
        };
        if !catalog::is_name(name) {
            return Err(self.mistake(
                at,
                "a table's name is up to 128 bytes of letters, digits, `_`, `-` and spaces",
            ));
        } else if self.rowsets.contains_key(&name.to_lowercase()) {
            return Err(self.mistake(
                at,
                format!("this script has a rowset `{name}`, which would hide the table"),
            ));
        } else if let Some(key) =
            creation.primary_key.first().filter(|_| ![Kind::Mutable, Kind::Stream].contains(&kind))
        {
            return Err(self.mistake(key.at, "only a MUTABLE DATAFRAME has a primary key"));
        } else if !origin.is_swarm() {
            origin.findings.lock().remark(format!("`{name}` lasts only as long as this command; `dunlin swarm up` starts a swarm that keeps tables"));
        }
        definition.admit(&origin.grant, Reach::Write)?;
        let condition = match origin.tables.catalog.read(&catalog::path_of(name)?).await? {
            None => Condition::IfAbsent,
            Some(other) if other.is_loading() => {
                return Err(self.mistake(
                    at,
                    format!(
                        "another statement is making `{name}`; if that has died, DROP it first"
                    ),
                ));
            }
            Some(_) if creation.may_exist => return Ok(None),
            Some(other) if creation.replaces && other.kind() == kind && kind != Kind::Mutable => {
                other.admit(&origin.grant, Reach::Write)?;
                self.check_unread(at, &other).await?;
                Condition::IfGeneration(other.file.summary.generation)
            }
            Some(_) => {
                return Err(
                    self.mistake(at, format!("there is a table `{name}` already; DROP it first"))
                );
            }
        };
        Ok(Some((definition, condition)))
    }

    /// Columns that differ only in letter case could not be told apart later.
    pub(super) fn check_names<'a>(
        &self,
        columns: impl IntoIterator<Item = (Location, &'a Field)>,
    ) -> Result<(), Error> {
        let mut seen = BTreeSet::new();
        let twice = columns.into_iter().find(|(_, it)| !seen.insert(it.name().to_lowercase()));
        twice.map_or(Ok(()), |(at, it)| {
            Err(self.mistake(at, format!("`{}` is named twice", it.name())))
        })
    }

    fn immutable(
        &mut self,
        creation: Creation,
        (mut definition, condition): (Definition, Condition),
        rows: Arc<Rowset>,
    ) -> Result<(), Error> {
        self.finish_options(creation.options)?;
        if let Some(column) = creation.columns.first() {
            return Err(
                self.mistake(column.at, "an immutable dataframe has the columns of its query")
            );
        } else if rows.schema.fields().is_empty() {
            return Err(self.mistake(creation.name.at, "its query has no columns"));
        }
        let partition_by = self.partition_columns(&creation.partition_key, &rows.schema, false)?;
        definition.partition_key =
            partition_by.iter().map(|it| rows.schema.field(*it).name().clone()).collect();
        definition.schema = ipc::encode_schema(&rows.schema)?;
        self.deliver(
            rows,
            Purpose::Dataframe(NewDataframe { definition, condition, partition_by }.into()),
        );
        Ok(())
    }

    /// As it is stored, and with its default.
    pub(super) async fn column(
        &mut self,
        ColumnSpec { at, field, default }: ColumnSpec,
    ) -> Result<(Field, Bytes), Error> {
        let unfit = || {
            self.mistake(
                at,
                format!(
                    "such a table cannot hold `{}`, which is a {}",
                    field.name(),
                    type_name(field.data_type())
                ),
            )
        };
        let field = Field::new(
            field.name(),
            storable(field.data_type()).ok_or_else(unfit)?,
            field.is_nullable(),
        );
        let default = match default {
            Some(sql) if sql.reads_the_clock() => {
                return Err(self.mistake(
                    sql.at,
                    "a DEFAULT is a constant, and would keep the time of this statement",
                ));
            }
            Some(sql) => Some(self.constant(sql).await?.to_array()?),
            None => None,
        };
        let default =
            Shape::default_of(&field, default.as_ref()).map_err(|error| self.place(at, error))?;
        Ok((field, default))
    }

    /// Their positions. They can no longer be NULL.
    pub(super) fn key_columns(
        &self,
        names: &[Name],
        columns: &mut [ColumnSpec],
    ) -> Result<Vec<usize>, Error> {
        let mut key = Vec::new();
        for name in names {
            let column = self.column_in(name, columns.iter().map(|it| it.field.name().as_str()))?;
            let data_type = columns[column].field.data_type();
            if key.contains(&column) {
                return Err(self.mistake(name.at, format!("`{}` is named twice", name.text)));
            } else if data_type.is_nested() || data_type.is_floating() {
                return Err(self.mistake(
                    name.at,
                    format!("`{}` is a {}, which cannot be a key", name.text, type_name(data_type)),
                ));
            }
            columns[column].field.set_nullable(false);
            key.push(column);
        }
        Ok(key)
    }

    async fn mutable(
        &mut self,
        at: Location,
        mut creation: Creation,
        recipe: Option<Recipe>,
    ) -> Result<Option<Effect>, Error> {
        let Some((mut definition, condition)) =
            self.begin_definition(&mut creation, Kind::Mutable).await?
        else {
            return Ok(None);
        };
        let Creation { name, mut columns, primary_key, partition_key, options, .. } = creation;
        self.finish_options(options)?;
        if let Some(column) = partition_key.first() {
            return Err(
                self.mistake(column.at, "a mutable dataframe is partitioned by its primary key")
            );
        } else if primary_key.is_empty() {
            return Err(self.mistake(name.at, "a mutable dataframe needs a PRIMARY KEY"));
        }
        let rows = match recipe {
            Some(recipe) => Some(self.recipe(at, recipe).await?),
            None => None,
        };
        if let Some(rows) = rows.as_ref().filter(|_| columns.is_empty()) {
            let fields = rows.schema.fields().iter().map(|it| (**it).clone().with_nullable(true));
            columns.extend(fields.map(|field| ColumnSpec { at, field, default: None }));
        }
        self.check_names(columns.iter().map(|it| (it.at, &it.field)))?;
        let key = self.key_columns(&primary_key, &mut columns)?;
        let mut mutable = Mutable { key, is_loading: rows.is_some(), ..Mutable::default() };
        let mut fields = Vec::new();
        for column in columns {
            let (field, default) = self.column(column).await?;
            fields.push(field);
            mutable.defaults.push(default);
        }
        let schema;
        (schema, definition.schema) = stored_schema(fields)?;
        let (shape, all) =
            (Shape::new(schema.clone(), &mutable), Vec::from_iter(0..schema.fields().len()));
        let first_rows = rows
            .map(|rows| self.insertion(at, rows, &shape, all, Duplicate::Refuse))
            .transpose()?;
        definition.body = Body::Mutable(mutable);
        Ok(Some(Effect::Create(definition.into(), condition, first_rows)))
    }
}
