//! The statements that make, alter, drop and list tables.

use arrow::datatypes::Field;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{
    Location, Mistake, Name, Recipe, Sql, Statement, Streaming, Using,
    sql::Part::{Own, Users},
    statement::RECIPE,
    tokens::{Tokens, is_word},
    types::MAX_COLUMNS,
};
use crate::{catalog::Kind, options::Options};

pub enum Defining {
    Dataset {
        creation: Creation,
        locations: Vec<Name>,
        using: Option<Using>,
    },
    Immutable(Creation, Recipe),
    Mutable(Creation, Option<Recipe>),
    /// `COPY dataset INTO dataframe`.
    CopyIn(Sql, Creation),
    AddColumn {
        table: Name,
        column: ColumnSpec,
        may_exist: bool,
    },
    /// With the kinds that it may be of.
    Drop {
        table: Name,
        kinds: &'static [Kind],
        may_be_absent: bool,
    },
    Compact(Name),
    Streaming(Streaming),
}

/// What `CREATE` says of a table of any kind.
pub struct Creation {
    pub name: Name,
    pub replaces: bool,
    pub may_exist: bool,
    pub columns: Vec<ColumnSpec>,
    pub primary_key: Vec<Name>,
    pub partition_key: Vec<Name>,
    pub options: Options,
}

pub struct ColumnSpec {
    pub at: Location,
    pub field: Field,
    pub default: Option<Sql>,
}

const ALL: &[Kind] = &[Kind::Dataset, Kind::Immutable, Kind::Mutable];
const TABLES: &str =
    "SELECT table_name AS name, table_kind AS kind, table_id AS id FROM information_schema.tables";

impl Tokens {
    /// `None` if it is no such statement.
    pub(super) fn about_tables(&mut self) -> Result<Option<Statement>, Mistake> {
        let at = self.at();
        let defining = if let Some(streaming) = self.streaming()? {
            Defining::Streaming(streaming)
        } else if let Some(defining) = self.creating()? {
            defining
        } else if self.is_at(&["DROP"])
            && let Some(kinds) = (self.kinds_after("DROP"))
                .or_else(|| self.take_words("DROP STREAM").then_some(&[Kind::Stream]))
                .or_else(|| self.take_words("DROP QUERY").then_some(&[Kind::Query]))
        {
            let may_be_absent = self.take_words("IF EXISTS");
            Defining::Drop { table: self.table_name()?, kinds, may_be_absent }
        } else if self.is_at(&["ALTER"]) {
            self.kinds_after("ALTER").ok_or(Mistake::new(
                at,
                "only a mutable dataframe or a query can be altered: ALTER DATAFRAME name ADD COLUMN …",
            ))?;
            let table = self.table_name()?;
            self.expect_words("ADD")?;
            self.take_words("COLUMN");
            let may_exist = self.take_words("IF NOT EXISTS");
            let mut key = Vec::new();
            let column = self.column(&mut key)?;
            if let Some(first) = key.first() {
                return Err(Mistake::new(first.at, "a primary key cannot be changed"));
            }
            Defining::AddColumn { table, column, may_exist }
        } else if self.is_at(&["COMPACT"]) {
            _ = self.kinds_after("COMPACT").is_some() || self.take_words("COMPACT");
            Defining::Compact(self.table_name()?)
        } else if self.take_words("COPY") {
            let source = Sql::after("FROM", self.at(), self.copy_source())?;
            if !self.take_words("INTO") {
                return Ok(Some(Statement::Copy(source, self.output()?)));
            }
            let mut creation = self.creation(false)?;
            self.clauses(&mut creation)?;
            Defining::CopyIn(source, creation)
        } else if self.take_words("SHOW") {
            return self.showing(at).map(Some);
        } else {
            return Ok(None);
        };
        Ok(Some(Statement::Define(defining)))
    }

    pub(super) fn copy_source(&mut self) -> Vec<TokenWithSpan> {
        self.until(|it| is_word(it, "INTO") || is_word(it, "TO"))
    }

    /// Takes `verb` and the noun after it, if that is a kind of table.
    fn kinds_after(&mut self, verb: &str) -> Option<&'static [Kind]> {
        let nouns = [
            ("DATASET", &ALL[..1]),
            ("DATAFRAME", &ALL[1..]),
            ("MUTABLE DATAFRAME", &ALL[2..]),
            ("TABLE", ALL),
        ];
        nouns
            .into_iter()
            .find(|(noun, _)| self.take_words(&format!("{verb} {noun}")))
            .map(|(_, kinds)| kinds)
    }

    /// With the dots that it may have.
    pub(super) fn table_name(&mut self) -> Result<Name, Mistake> {
        let mut name = self.name("a table's name")?;
        while self.take(Token::Period) {
            name.text += &format!(".{}", self.name("a table's name")?.text);
        }
        Ok(name)
    }

    fn showing(&mut self, at: Location) -> Result<Statement, Mistake> {
        if self.take_words("COLUMNS FROM") || self.take_words("COLUMNS IN") {
            return Ok(Statement::Describe(Recipe::Query(Sql::of_parts(
                at,
                [Own("FROM"), Users(self.0.drain(..).collect())],
            )?)));
        }
        let listings = [
            ("TABLES", TABLES, ""),
            ("DATASETS", TABLES, "WHERE table_kind = 'dataset'"),
            ("DATAFRAMES", TABLES, "WHERE table_kind LIKE '%dataframe'"),
            ("STREAMS", "SELECT * FROM catalog.streams", ""),
            ("QUERIES", "SELECT * FROM catalog.queries", ""),
            ("TRIPLES", "SELECT * FROM catalog.triples", ""),
        ];
        let found = listings.into_iter().find(|(noun, ..)| self.take_words(noun));
        let (_, query, filter) = found.ok_or_else(|| {
            self.expected("TABLES, DATASETS, DATAFRAMES, STREAMS, QUERIES, TRIPLES or COLUMNS FROM")
        })?;
        Ok(Statement::Rowset(None, Recipe::Query(Sql::of_parts(at, [Own(query), Own(filter)])?)))
    }

    fn creating(&mut self) -> Result<Option<Defining>, Mistake> {
        if !self.is_at(&["CREATE"]) {
            return Ok(None);
        }
        let replacing = self.kinds_after("CREATE OR REPLACE");
        let Some(kinds) = replacing.or_else(|| self.kinds_after("CREATE")) else { return Ok(None) };
        let mut creation = self.creation(replacing.is_some())?;
        self.clauses(&mut creation)?;
        if kinds == [Kind::Dataset] {
            self.expect_words("FROM")?;
            let locations = self.list(Self::path)?;
            // `USING` may stand before, between or after the other clauses.
            let mut using = self.optional_using()?;
            self.clauses(&mut creation)?;
            if using.is_none() {
                using = self.optional_using()?;
            }
            self.clauses(&mut creation)?;
            return Ok(Some(Defining::Dataset { creation, locations, using }));
        }
        let at = self.at();
        let is_mutable =
            kinds == [Kind::Mutable] || kinds == ALL && !creation.primary_key.is_empty();
        Ok(Some(match self.take_words("AS").then(|| self.recipe(RECIPE)).transpose()? {
            recipe if is_mutable => Defining::Mutable(creation, recipe),
            Some(recipe) => Defining::Immutable(creation, recipe),
            None if !self.has_ended() => return Err(self.expected("AS")),
            None => {
                return Err(Mistake::new(
                    at,
                    "expected AS and a query; a table that begins empty is a MUTABLE DATAFRAME with a PRIMARY KEY",
                ));
            }
        }))
    }

    pub(super) fn creation(&mut self, replaces: bool) -> Result<Creation, Mistake> {
        let (may_exist, name) = (self.take_words("IF NOT EXISTS"), self.table_name()?);
        let (mut columns, mut primary_key) = (Vec::new(), Vec::new());
        if self.take(Token::LParen) {
            let items =
                self.list(|tokens| match tokens.primary_key(&mut primary_key, None)? {
                    true => Ok(None),
                    false => tokens.column(&mut primary_key).map(Some),
                })?;
            self.expect(Token::RParen)?;
            columns.extend(items.into_iter().flatten());
        }
        if let Some(ColumnSpec { at, .. }) = columns.get(MAX_COLUMNS) {
            return Err(Mistake::new(*at, format!("there are more than {MAX_COLUMNS} columns")));
        }
        let options = Options::new(name.at, Vec::new());
        Ok(Creation {
            name,
            replaces,
            may_exist,
            columns,
            primary_key,
            partition_key: Vec::new(),
            options,
        })
    }

    /// Returns whether there was one. It is of the `column` that it follows, or else names its own.
    fn primary_key(&mut self, key: &mut Vec<Name>, column: Option<&Name>) -> Result<bool, Mistake> {
        let at = self.at();
        if !self.take_words("PRIMARY KEY") {
            return Ok(false);
        } else if !key.is_empty() {
            return Err(Mistake::new(
                at,
                "there is one primary key; for several columns, write PRIMARY KEY (a, b)",
            ));
        }
        *key = column.map_or_else(|| self.column_names(), |it| Ok(vec![it.clone()]))?;
        Ok(true)
    }

    fn column(&mut self, key: &mut Vec<Name>) -> Result<ColumnSpec, Mistake> {
        let name = self.name("a column and its type")?;
        self.take(Token::Colon);
        let mut column = ColumnSpec {
            at: name.at,
            field: Field::new(&name.text, self.data_type()?, true),
            default: None,
        };
        loop {
            if self.take_words("NOT NULL") {
                column.field.set_nullable(false);
            } else if self.take_words("DEFAULT") {
                let ends = |it: &Token| {
                    matches!(it, Token::Comma | Token::RParen)
                        || is_word(it, "NOT")
                        || is_word(it, "PRIMARY")
                };
                column.default = Some(Sql::after("SELECT", self.at(), self.until(ends))?);
            } else if !self.take_words("NULL") && !self.primary_key(key, Some(&name))? {
                return Ok(column);
            }
        }
    }

    /// In any order.
    pub(super) fn clauses(&mut self, creation: &mut Creation) -> Result<(), Mistake> {
        loop {
            if creation.partition_key.is_empty()
                && (self.take_words("PARTITION BY") || self.take_words("PARTITIONED BY"))
            {
                creation.partition_key = self.column_names()?;
            } else if *self.peek(1) == Token::LParen
                && creation.options.given().is_empty()
                && self.take_words("WITH")
            {
                creation.options = self.options(creation.name.at)?;
            } else if !self.primary_key(&mut creation.primary_key, None)? {
                return Ok(());
            }
        }
    }
}
