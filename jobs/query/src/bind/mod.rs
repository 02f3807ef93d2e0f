//! Giving a script's names their meaning: variables, rowsets, files, functions and other scripts.
//!
//! What comes out is a list of [`Delivery`]s, each of a rowset with its logical plan, and for a
//! statement that changes a table, an [`Effect`]. Nothing here changes anything.

mod apply;
mod change;
mod code;
mod continuous;
mod dataset;
mod define;
mod folding;
mod mistakes;
mod output;
mod query;
mod statement;
mod stream;
mod tables;
mod variables;
pub mod windows;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::{
    array::RecordBatch,
    datatypes::{DataType, SchemaRef},
};
use datafusion::{
    common::ScalarValue,
    sql::sqlparser::tokenizer::{Token, TokenWithSpan},
};
use dunlin_gossip::NodeId;
use futures::{FutureExt, future::BoxFuture};

use self::variables::Variables;
pub use self::{
    change::{Action, Change, Duplicate, Input},
    define::{Effect, NewDataframe},
    output::Target,
    variables::Unbound,
};
use crate::{
    Error, Request,
    catalog::lineage::Object,
    error::no_such,
    plan::{
        rowset::{Rowset, RowsetId},
        session::Session,
    },
    script::{self, Location, Mistake, Name, Outline, Role, Statement, Text},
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
    /// Its submitter has worked its rows out.
    Known(SchemaRef, Vec<RecordBatch>),
    Dataframe(Box<NewDataframe>),
}

pub struct Bound {
    pub deliveries: Vec<Delivery>,
    /// The nodes that can run its Rust code and its programs, unless all can.
    pub able: Option<BTreeSet<NodeId>>,
    /// Of the placeholders that were kept, where they can be told.
    pub types: BTreeMap<String, DataType>,
}

/// What a script shares with those that it imports.
pub struct Binder {
    origin: Arc<Origin>,
    deliveries: Vec<Delivery>,
    /// By [`RowsetId`], how many rowsets lie beneath each, one on the other.
    depths: Vec<usize>,
    tables: Vec<Arc<FileTable>>,
    next_table: usize,
    imports: usize,
    variable_bytes: usize,
    abilities: Option<BTreeMap<NodeId, Abilities>>,
    able: Option<BTreeSet<NodeId>>,
    types: BTreeMap<String, DataType>,
}

/// One script's own names.
pub struct Scope<'a> {
    binder: &'a mut Binder,
    text: Text,
    import_depth: usize,
    pub session: Session,
    variables: Variables,
    /// By their names in lower case.
    rowsets: BTreeMap<String, Arc<Rowset>>,
    last: Option<Arc<Rowset>>,
    exported: Option<Arc<Rowset>>,
    lua: LuaCode,
    lua_functions: Vec<String>,
    /// Those of the current statement, in lower case.
    words: BTreeSet<String>,
    /// What the current statement reads.
    sources: BTreeSet<Object>,
    /// Whether it goes on from earlier scripts, as in a shell.
    is_continued: bool,
    /// While the text of a continuous query is bound.
    is_continuous: bool,
}

/// A scope's names at one moment, to go back to when a transaction is run again.
pub struct Mark {
    variables: Variables,
    rowsets: BTreeMap<String, Arc<Rowset>>,
    last: Option<Arc<Rowset>>,
    deliveries: usize,
    variable_bytes: usize,
}

pub type Tokens = Vec<TokenWithSpan>;

impl<'a> Scope<'a> {
    /// Of a script that is submitted, with its statements.
    pub async fn open(
        binder: &'a mut Binder,
        Request { text, params, earlier, .. }: Request,
        unbound: Unbound,
    ) -> Result<(Self, Vec<Tokens>), Error> {
        let text = Text::new(&text, None);
        let Outline { lua, statements, .. } =
            text.outline().map_err(|mistake| text.blame(mistake))?;
        let scalar = |(name, array)| Ok((name, ScalarValue::try_from_array(&array, 0)?));
        let params = params.into_iter().map(scalar).collect::<Result<Vec<_>, Error>>()?;
        let mut scope = Scope::new(binder, Variables::given(params).with(unbound), 0)?;
        scope.is_continued = earlier.is_some();
        let needs_last =
            statements.first().is_some_and(|it| script::is_word(&it[0].token, "OUTPUT"));
        let earlier = earlier.unwrap_or_default();
        for (number, text) in earlier.iter().enumerate() {
            scope.recall(text, needs_last && number + 1 == earlier.len()).await;
        }
        scope.text = text;
        if statements.is_empty() && lua.is_empty() {
            return Err(
                scope.blame(Mistake(None, "expected a statement, but the script ends".into()))
            );
        }
        scope.add_lua(lua)?;
        Ok((scope, statements))
    }

    /// Finds the mistakes that can be found before any statement has had an effect.
    pub fn proofread(&self, statements: &[Tokens]) -> Result<(), Error> {
        script::proofread(statements).map_err(|mistake| self.blame(mistake))?;
        match self.is_continued {
            true => Ok(()),
            false => Ok(self.variables.check_named(statements.iter().flatten())?),
        }
    }

    pub fn mark(&self) -> Mark {
        let (variables, rowsets, last) =
            (self.variables.clone(), self.rowsets.clone(), self.last.clone());
        Mark {
            variables,
            rowsets,
            last,
            deliveries: self.binder.deliveries.len(),
            variable_bytes: self.binder.variable_bytes,
        }
    }

    pub fn go_back(&mut self, Mark { variables, rowsets, last, deliveries, variable_bytes }: Mark) {
        (self.variables, self.rowsets, self.last) = (variables, rowsets, last);
        self.binder.deliveries.truncate(deliveries);
        self.binder.variable_bytes = variable_bytes;
    }

    pub fn last_delivery(&mut self) -> Option<&mut Delivery> {
        self.binder.deliveries.last_mut()
    }

    /// What is to be computed of the statements since the last call.
    pub fn take_deliveries(&mut self) -> Bound {
        let (last, mut deliveries) =
            (self.binder.deliveries.pop(), std::mem::take(&mut self.binder.deliveries));
        // A query whose rows go nowhere is checked, and not run.
        deliveries.retain(|it| !matches!(it.purpose, Purpose::Known(..)) && !it.is_only_shown());
        deliveries.extend(last);
        self.just(deliveries)
    }

    pub fn just(&self, deliveries: Vec<Delivery>) -> Bound {
        Bound { deliveries, able: self.binder.able.clone(), types: self.binder.types.clone() }
    }

    /// A script that has done nothing else `shows_the_last` rowset that it has named.
    pub fn finish(mut self, shows_the_last: bool) -> Result<Bound, Error> {
        if !self.is_continued {
            self.variables.check_given().map_err(Error::Failed)?;
        }
        let shown = self
            .exported
            .take()
            .or(self.last.take().filter(|_| shows_the_last && !self.is_continued));
        if let Some(rowset) = shown.filter(|_| self.binder.deliveries.is_empty()) {
            self.deliver(rowset, Purpose::Rows(Vec::new()));
        }
        Ok(self.take_deliveries())
    }

    fn new(
        binder: &'a mut Binder,
        variables: Variables,
        import_depth: usize,
    ) -> Result<Self, Error> {
        let (session, text) = (Session::new(binder.origin.store.ring())?, Text::new("", None));
        let (rowsets, last, exported, lua, lua_functions, words, sources) = Default::default();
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
            sources,
            is_continued: false,
            is_continuous: false,
        })
    }

    fn mistake(&self, at: Location, message: impl Into<String>) -> Error {
        self.blame(Mistake::new(at, message))
    }

    fn blame(&self, mistake: Mistake) -> Error {
        self.text.blame(mistake).into()
    }

    /// Puts at `at` an error that has no place of its own, unless it is the swarm's.
    pub fn place(&self, at: Location, error: Error) -> Error {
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
            if Role::of(&tokens).has_effect() {
                return Err(self
                    .mistake(tokens[0].span.start, "a script that is imported changes no table"));
            }
            self.bind(tokens).await?;
        }
        Ok(())
    }

    pub async fn bind(&mut self, tokens: Tokens) -> Result<Option<Effect>, Error> {
        let at = tokens[0].span.start;
        let word = |it: &TokenWithSpan| {
            if let Token::Word(word) = &it.token { Some(word.value.to_lowercase()) } else { None }
        };
        (self.words, self.sources) = (tokens.iter().filter_map(word).collect(), BTreeSet::new());
        let statement = self
            .variables
            .bind(tokens, &mut self.binder.variable_bytes)
            .and_then(Statement::parse)
            .map_err(|mistake| self.blame(mistake))?;
        self.statement(at, statement).await.map_err(|error| self.place(at, error))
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
    pub fn new(origin: Arc<Origin>) -> Self {
        let (deliveries, depths, tables, abilities, able, types) = Default::default();
        Self {
            origin,
            deliveries,
            depths,
            tables,
            next_table: 0,
            imports: 0,
            variable_bytes: 0,
            abilities,
            able,
            types,
        }
    }

    fn next_id(&mut self, inputs: &[RowsetId]) -> (RowsetId, usize) {
        let depth = inputs.iter().map(|it| self.depths[it.0] + 1).max().unwrap_or(0);
        self.depths.push(depth);
        (RowsetId(self.depths.len() - 1), depth)
    }
}
