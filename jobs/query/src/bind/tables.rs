//! What a name after `FROM` stands for, if it is no rowset: the catalog, a table, or files.

use std::sync::Arc;

use arrow::{
    array::RecordBatch,
    datatypes::{Field, SchemaRef},
};
use datafusion::catalog::TableProvider;
use futures::future::try_join_all;

use super::Scope;
use crate::{
    Error,
    catalog::{
        self, Body, CATALOG, Definition, Extraction, Held, Reach, SCHEMA, Table, View,
        lineage::Object,
    },
    error::no_such,
    extract::{Extractor, TableId},
    frame::FrameTable,
    options::Options,
    outside,
    script::{Location, LuaBlock, Name, Using},
    source::{FileTable, Origin, Reading},
    stream::StreamTable,
};

/// Of the files of a glob or a folder, lineage names so many beside that.
const MAX_NAMED_FILES: usize = 16;

/// Files are opened together, once all of a query's names have been looked up.
pub enum Opening {
    Ready(Arc<dyn TableProvider>),
    Paths(Reading, Vec<String>),
    /// With the columns that it has while it has no files.
    Dataset(Reading, Vec<outside::Location>, SchemaRef),
    Immutable(Reading, Arc<Table>),
}

enum Opened {
    Files(Arc<FileTable>, Vec<Object>),
    Other(Arc<dyn TableProvider>),
}

/// Without `dunlin.public.`, which drivers put before it.
pub fn unqualified(name: &str) -> &str {
    let after = |name: &'_ str, part: &str| {
        name.split_once('.')
            .filter(|(it, _)| it.eq_ignore_ascii_case(part))
            .map_or(0, |(it, _)| it.len() + 1)
    };
    let name = &name[after(name, CATALOG)..];
    &name[after(name, SCHEMA)..]
}

impl Opening {
    pub fn of_paths(
        paths: Vec<String>,
        extractor: Extractor,
        declared: Vec<Field>,
        is_open: bool,
    ) -> Self {
        let absolute = |path: &String| format!("/{}", path.strip_prefix('/').unwrap_or(path));
        let name = paths.iter().map(absolute).collect::<Vec<_>>().join(", ");
        Self::Paths(
            Reading {
                name,
                partition_key: Vec::new(),
                extractor,
                declared,
                is_open,
                dataframe: None,
            },
            paths,
        )
    }

    async fn open(self, id: TableId, origin: &Arc<Origin>) -> Result<Opened, Error> {
        let (mut files, mut sources) = (Vec::new(), Vec::new());
        let reading = match self {
            Self::Ready(table) => return Ok(Opened::Other(table)),
            Self::Paths(reading, paths) => {
                for path in paths {
                    let found = origin.find(&path).await?;
                    let named = found
                        .iter()
                        .filter(|_| found.len() <= MAX_NAMED_FILES && origin.is_swarm());
                    sources.extend(
                        named.map(|it| it.path.as_str()).chain([path.as_str()]).map(Object::path),
                    );
                    files.extend(found);
                }
                reading
            }
            Self::Dataset(reading, locations, schema) => {
                files.extend(
                    try_join_all(locations.iter().map(|it| origin.find_at(it)))
                        .await?
                        .into_iter()
                        .flatten(),
                );
                if files.is_empty() {
                    return Ok(Opened::Other(Arc::new(Held::of(RecordBatch::new_empty(schema)))));
                }
                reading
            }
            Self::Immutable(reading, table) => {
                files.push(origin.find_table(&table).await?);
                Reading { dataframe: Some(table), ..reading }
            }
        };
        Ok(Opened::Files(FileTable::new(id, origin.clone(), reading, files).await?.into(), sources))
    }
}

impl Scope<'_> {
    /// `is_open` says whether the statement has a `*`.
    pub(super) async fn opening(
        &mut self,
        name: &Name,
        may_be_a_path: bool,
        using: Option<Using>,
        is_open: bool,
    ) -> Result<Opening, Error> {
        let origin = self.binder.origin.clone();
        let bare = if may_be_a_path { &name.text } else { unqualified(&name.text) };
        if let Some(view) = View::named(bare).filter(|_| !may_be_a_path) {
            return Ok(Opening::Ready(Arc::new(
                view.read(&origin.tables.catalog, &origin.grant).await?,
            )));
        }
        let table = if using.is_none() && catalog::is_name(bare) {
            origin.tables.find(bare).await?
        } else {
            None
        };
        let Some(table) = table else {
            return match may_be_a_path {
                true => Ok(Opening::of_paths(
                    vec![name.text.clone()],
                    self.extractor(using, false).await?,
                    Vec::new(),
                    is_open,
                )),
                false => Err(self.no_such_table(name, "; a path goes in quotes").await),
            };
        };
        table.admit(&origin.grant, Reach::Read)?;
        self.sources.insert(Object::table(&table));
        Ok(match &table.body {
            Body::Stream(_) | Body::Query(_) => {
                let rows = origin.tables.division(&table).await?.rows;
                Opening::Ready(Arc::new(StreamTable { origin, table, rows }))
            }
            Body::Mutable(_) => Opening::Ready(Arc::new(FrameTable { origin, table })),
            Body::Immutable => Opening::Immutable(
                self.reading(name.at, &table, &table.schema, is_open).await?,
                table,
            ),
            Body::Dataset(dataset) => {
                let reading = self.reading(name.at, &table, &table.schema, is_open).await?;
                Opening::Dataset(reading, dataset.locations.clone(), table.schema.clone())
            }
        })
    }

    pub(super) async fn reading(
        &mut self,
        at: Location,
        table: &Definition,
        schema: &SchemaRef,
        is_open: bool,
    ) -> Result<Reading, Error> {
        let (mut extractor, mut declared) = (Extractor::parquet(), Vec::new());
        if let Body::Dataset(dataset) = &table.body {
            declared.extend(
                schema
                    .fields()
                    .iter()
                    .filter(|_| dataset.has_declared_columns)
                    .map(|it| (**it).clone()),
            );
            extractor = match &dataset.extraction {
                Some(extraction) => {
                    self.stored_extractor(at, extraction, !declared.is_empty()).await?
                }
                None => Extractor::default(),
            };
        }
        let (name, partition_key) = (table.name.clone(), table.partition_key.clone());
        Ok(Reading {
            name,
            partition_key,
            extractor,
            is_open: is_open && declared.is_empty(),
            declared,
            dataframe: None,
        })
    }

    /// It has the Lua of the script that registered it, and not this one's.
    async fn stored_extractor(
        &mut self,
        at: Location,
        stored: &Extraction,
        has_columns: bool,
    ) -> Result<Extractor, Error> {
        let using = Using {
            name: Name { at, text: stored.name.clone() },
            options: Options::stored(at, &stored.options),
        };
        let own = (std::mem::take(&mut self.lua), std::mem::take(&mut self.lua_functions));
        let blocks = stored
            .lua
            .iter()
            .map(|it| LuaBlock { first_line: it.first_line, source: it.source.clone() });
        let extractor = match self.add_lua(blocks.collect()) {
            Ok(()) => self.extractor(Some(using), has_columns).await,
            Err(error) => Err(error),
        };
        (self.lua, self.lua_functions) = own;
        extractor
    }

    /// `advice` is for a name that is like none.
    pub(super) async fn no_such_table(&self, Name { at, text }: &Name, advice: &str) -> Error {
        let origin = &self.binder.origin;
        let tables = origin.tables.catalog.list(&origin.grant).await.unwrap_or_default();
        let views = View::ALL.iter().map(|(name, _)| *name).filter(|_| text.contains('.'));
        let known = self.rowsets.keys().chain(tables.iter().map(|it| &it.name)).map(String::as_str);
        let hint = no_such("table", text, known.chain(views));
        let hint = if text.contains('.') && !hint.ends_with('?') {
            no_such("table", text, [""; 0])
        } else {
            hint
        };
        self.mistake(*at, if hint.ends_with('?') { hint } else { hint + advice })
    }

    pub(super) async fn open_all(
        &mut self,
        openings: Vec<(Location, Opening)>,
    ) -> Result<Vec<Arc<dyn TableProvider>>, Error> {
        let first = self.binder.next_table;
        self.binder.next_table += openings.len();
        let scope = &*self;
        let open = |(number, (at, opening)): (usize, (Location, Opening))| async move {
            opening
                .open(TableId(first + number), &scope.binder.origin)
                .await
                .map_err(|error| scope.place(at, error))
        };
        let opened = try_join_all(openings.into_iter().enumerate().map(open)).await?;
        let note = |opened| match opened {
            Opened::Other(table) => table,
            Opened::Files(table, sources) => {
                self.sources.extend(sources);
                self.binder.tables.push(table.clone());
                table
            }
        };
        Ok(opened.into_iter().map(note).collect())
    }
}
