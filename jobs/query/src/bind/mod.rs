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
mod delivery;
mod folding;
mod habits;
mod import;
mod mistakes;
mod output;
mod query;
mod sessions;
mod source;
mod statement;
mod stream;
mod tables;
mod variables;
mod windows;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use arrow::datatypes::DataType;
use datafusion::{
    common::ScalarValue,
    sql::sqlparser::tokenizer::{Token, TokenWithSpan},
};
use dunlin_gossip::NodeId;

pub use self::{
    change::{Action, Change, Duplicate, Input},
    define::{Effect, NewDataframe},
    delivery::{Bound, Delivery, Purpose},
    output::Target,
    sessions::SESSION_OF,
    variables::Unbound,
};
use self::{source::Naming, variables::Variables};
use crate::{
    Error, Request,
    catalog::lineage::Object,
    error::no_such,
    plan::{
        rowset::{Rowset, RowsetId},
        session::Session,
    },
    script::{self, Location, Mistake, Name, Outline, Statement, Text},
    source::{FileTable, Origin},
    user::{Abilities, Chunk, LuaCode},
};

/// What a script shares with those that it imports.
pub struct Binder {
    origin: Arc<Origin>,
    deliveries: Vec<Delivery>,
    /// By [`RowsetId`], how many rowsets lie beneath each, one on the other.
    depths: Vec<usize>,
    tables: Vec<Arc<FileTable>>,
    next_table: usize,
    imports: usize,
    /// The path and the text of each script that the current statement has imported.
    imported: Vec<(String, String)>,
    /// What variables have added to the text.
    variable_bytes: usize,
    /// Asked of the nodes when they are first needed.
    abilities: Option<BTreeMap<NodeId, Abilities>>,
    /// These two become those of [`Bound`].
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
    /// In their order. A script that is imported keeps none.
    namings: Vec<Naming>,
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
    namings: usize,
    variable_bytes: usize,
}

/// Those of one statement.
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
            namings: self.namings.len(),
            variable_bytes: self.binder.variable_bytes,
        }
    }

    pub fn go_back(&mut self, mark: Mark) {
        let Mark { variables, rowsets, last, deliveries, namings, variable_bytes } = mark;
        self.namings.truncate(namings);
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

    /// A job of these `deliveries` alone.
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
            namings: Vec::new(),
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

    /// Binds one statement. Its deliveries wait in the scope, and its effect is the caller's to carry out.
    pub async fn bind(&mut self, tokens: Tokens) -> Result<Option<Effect>, Error> {
        let at = tokens[0].span.start;
        let word = |it: &TokenWithSpan| {
            if let Token::Word(word) = &it.token { Some(word.value.to_lowercase()) } else { None }
        };
        (self.words, self.sources) = (tokens.iter().filter_map(word).collect(), BTreeSet::new());
        let tokens = self
            .variables
            .bind(tokens, &mut self.binder.variable_bytes)
            .map_err(|mistake| self.blame(mistake))?;
        let is_kept = self.import_depth == 0 && script::is_definition(&tokens);
        let text = is_kept.then(|| source::text_of(&tokens));
        let statement = Statement::parse(tokens).map_err(|mistake| self.blame(mistake))?;
        let naming = text.and_then(|text| Naming::of(&statement, text));
        if self.import_depth == 0 {
            self.binder.imported.clear();
        }
        let effect = self.statement(at, statement).await.map_err(|error| self.place(at, error))?;
        if let Some(mut naming) = naming {
            naming.imports = std::mem::take(&mut self.binder.imported);
            self.namings.push(naming);
        }
        Ok(effect)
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
            imported: Vec::new(),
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
