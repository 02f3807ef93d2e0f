//! Giving a script's names their meaning: variables, rowsets, files, functions and other scripts.
//!
//! What comes out is a list of [`Delivery`]s, each of a rowset with its logical plan.

mod apply;
mod code;
mod folding;
mod mistakes;
mod output;
mod query;
mod statement;
mod variables;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use dunlin_gossip::NodeId;
use futures::{FutureExt, future::BoxFuture};

use self::variables::Variables;
pub use self::{output::Target, variables::Unbound};
use crate::{
    Error, Request,
    error::no_such,
    plan::{
        rowset::{Rowset, RowsetId},
        session::Session,
    },
    script::{self, Location, Mistake, Name, Outline, Statement, Text},
    source::{FileTable, Origin},
    user::{Abilities, Chunk, LuaCode},
};

const MAX_IMPORT_DEPTH: usize = 16;
const MAX_IMPORTS: usize = 256;

pub struct Delivery {
    pub rowset: Arc<Rowset>,
    pub purpose: Purpose,
}

pub enum Purpose {
    /// To those files, or with none to the submitter alone.
    Rows(Vec<Target>),
    Explain {
        analyze: bool,
    },
    Describe,
}

pub struct Bound {
    pub deliveries: Vec<Delivery>,
    /// The nodes that can run its Rust code and its programs, unless all can.
    pub able: Option<BTreeSet<NodeId>>,
    /// Of the placeholders that were kept, where they can be told.
    pub types: BTreeMap<String, DataType>,
}

/// What a script shares with those that it imports.
struct Binder {
    origin: Arc<Origin>,
    deliveries: Vec<Delivery>,
    /// By [`RowsetId`], how many rowsets lie beneath each, one on the other.
    depths: Vec<usize>,
    /// By their ids.
    tables: Vec<Arc<FileTable>>,
    imports: usize,
    variable_bytes: usize,
    abilities: Option<BTreeMap<NodeId, Abilities>>,
    able: Option<BTreeSet<NodeId>>,
    types: BTreeMap<String, DataType>,
}

/// One script's own names.
struct Scope<'a> {
    binder: &'a mut Binder,
    text: Text,
    import_depth: usize,
    session: Session,
    variables: Variables,
    /// By their names in lower case.
    rowsets: BTreeMap<String, Arc<Rowset>>,
    last: Option<Arc<Rowset>>,
    exported: Option<Arc<Rowset>>,
    lua: LuaCode,
    lua_functions: Vec<String>,
    /// Those of the current statement, in lower case.
    words: BTreeSet<String>,
}

pub async fn bind(
    origin: Arc<Origin>,
    Request { text, params, earlier, .. }: Request,
    unbound: Unbound,
) -> Result<Bound, Error> {
    let (deliveries, depths, abilities, able, types) = Default::default();
    let mut binder = Binder {
        origin,
        deliveries,
        depths,
        tables: Vec::new(),
        imports: 0,
        variable_bytes: 0,
        abilities,
        able,
        types,
    };
    let (text, is_continued) = (Text::new(&text, None), earlier.is_some());
    let outline = text.outline().map_err(|mistake| text.blame(mistake))?;
    let scalar = |(name, array)| Ok((name, ScalarValue::try_from_array(&array, 0)?));
    let params = params.into_iter().map(scalar).collect::<Result<Vec<_>, Error>>()?;
    let mut scope = Scope::new(&mut binder, Variables::given(params).with(unbound), 0)?;
    let needs_last =
        outline.statements.first().is_some_and(|it| script::is_word(&it[0].token, "OUTPUT"));
    let earlier = earlier.unwrap_or_default();
    for (number, text) in earlier.iter().enumerate() {
        scope.recall(text, needs_last && number + 1 == earlier.len()).await;
    }
    if outline.statements.is_empty() && outline.lua.is_empty() {
        return Err(text
            .blame(Mistake(None, "expected a statement, but the script ends".into()))
            .into());
    }
    scope.read(text, outline).await?;
    if !is_continued {
        scope.variables.check_given().map_err(Error::Failed)?;
    }
    let shown = scope.exported.or(scope.last.filter(|_| !is_continued));
    let mut deliveries = binder.deliveries;
    // A query whose rows go nowhere is checked, and not run.
    let last = deliveries
        .pop()
        .or(shown.map(|rowset| Delivery { rowset, purpose: Purpose::Rows(Vec::new()) }));
    deliveries.retain(|it| !matches!(&it.purpose, Purpose::Rows(targets) if targets.is_empty()));
    Ok(Bound {
        deliveries: deliveries.into_iter().chain(last).collect(),
        able: binder.able,
        types: binder.types,
    })
}

impl<'a> Scope<'a> {
    fn new(
        binder: &'a mut Binder,
        variables: Variables,
        import_depth: usize,
    ) -> Result<Self, Error> {
        let (session, text) = (Session::new(binder.origin.store.ring())?, Text::new("", None));
        let (rowsets, last, exported, lua, lua_functions, words) = Default::default();
        Ok(Self {
            binder,
            text,
            import_depth,
            session,
            variables,
            rowsets,
            last,
            exported,
            lua,
            lua_functions,
            words,
        })
    }

    fn mistake(&self, at: Location, message: impl Into<String>) -> Error {
        self.blame(Mistake::new(at, message))
    }

    fn blame(&self, mistake: Mistake) -> Error {
        self.text.blame(mistake).into()
    }

    /// Puts at `at` an error that has no place of its own, unless it is the swarm's.
    fn place(&self, at: Location, error: Error) -> Error {
        match error {
            Error::Failed(message) => self.mistake(at, message),
            other => other,
        }
    }

    fn rowset(&self, Name { at, text }: &Name) -> Result<Arc<Rowset>, Error> {
        let found = self.rowsets.get(&text.to_lowercase()).cloned();
        found.ok_or_else(|| self.mistake(*at, no_such("rowset", text, self.rowsets.keys())))
    }

    fn add_lua(&mut self, blocks: Vec<script::LuaBlock>) -> Result<(), Error> {
        let Some(first_line) = blocks.first().map(|it| it.first_line) else { return Ok(()) };
        self.lua.chunks.extend(
            blocks.into_iter().map(|it| Chunk { first_line: it.first_line, source: it.source }),
        );
        self.lua_functions =
            tokio::task::block_in_place(|| self.lua.functions()).map_err(|cause| {
                let located = cause.strip_prefix("line ").and_then(|rest| rest.split_once(": "));
                let (line, cause) = located
                    .and_then(|(line, cause)| Some((line.parse().ok()?, cause)))
                    .unwrap_or((first_line, &cause));
                self.mistake(Location::new(line, 1), format!("in Lua, {cause}"))
            })?;
        Ok(())
    }

    async fn read(
        &mut self,
        text: Text,
        Outline { lua, statements, .. }: Outline,
    ) -> Result<(), Error> {
        self.text = text;
        self.add_lua(lua)?;
        for tokens in statements {
            let at = tokens[0].span.start;
            self.words = tokens
                .iter()
                .map(|it| it.token.to_string().trim_matches('"').to_lowercase())
                .collect();
            let statement = self
                .variables
                .bind(tokens, &mut self.binder.variable_bytes)
                .and_then(Statement::parse)
                .map_err(|mistake| self.blame(mistake))?;
            self.statement(at, statement).await.map_err(|error| self.place(at, error))?;
        }
        Ok(())
    }

    /// Takes the definitions of a script that has been run, as far as they still hold.
    async fn recall(&mut self, text: &str, with_queries: bool) {
        let text = Text::new(text, None);
        let Ok(Outline { mut lua, statements, placeholders }) = text.outline() else { return };
        let is_wanted = |it: &Vec<_>| script::is_definition(it) || with_queries;
        for statements in [Vec::new()]
            .into_iter()
            .chain(statements.into_iter().filter(is_wanted).map(|it| vec![it]))
        {
            self.read(
                text.clone(),
                Outline { lua: std::mem::take(&mut lua), statements, placeholders },
            )
            .await
            .ok();
        }
        (self.binder.deliveries, self.exported) = Default::default();
    }

    fn import(
        &mut self,
        path: Name,
        variables: Variables,
    ) -> BoxFuture<'_, Result<Arc<Rowset>, Error>> {
        async move {
            self.binder.imports += 1;
            if self.import_depth == MAX_IMPORT_DEPTH {
                return Err(self.mistake(path.at, format!("imports are nested too deeply, over {MAX_IMPORT_DEPTH}: does a script import itself?")));
            } else if self.binder.imports > MAX_IMPORTS {
                return Err(self.mistake(path.at, format!("a script makes at most {MAX_IMPORTS} imports")));
            }
            let bytes = self.binder.origin.whole_file(&path.text, script::MAX_SCRIPT_BYTES as u64 + 1).await;
            let bytes = bytes.map_err(|error| self.place(path.at, error))?;
            let source = str::from_utf8(&bytes).map_err(|_| self.mistake(path.at, "that script is not UTF-8"))?;
            let text = Text::new(source, Some(path.text.clone()));
            let outline = text.outline().map_err(|mistake| text.blame(mistake))?;
            let mut scope = Scope::new(self.binder, variables, self.import_depth + 1)?;
            scope.read(text, outline).await?;
            let exported = scope.variables.check_given().and(scope.exported.ok_or("it has no EXPORT".into()));
            exported.map_err(|cause| self.mistake(path.at, format!("cannot import {}: {cause}", path.text)))
        }
        .boxed()
    }
}

impl Binder {
    fn next_id(&mut self, inputs: &[RowsetId]) -> (RowsetId, usize) {
        let depth = inputs.iter().map(|it| self.depths[it.0] + 1).max().unwrap_or(0);
        self.depths.push(depth);
        (RowsetId(self.depths.len() - 1), depth)
    }
}
