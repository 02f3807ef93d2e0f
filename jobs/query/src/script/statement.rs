//! The statements of a script.

use arrow::{
    compute::SortOptions,
    datatypes::{DataType, Field},
};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{
    Changing, Defining, Location, Mistake, Name, Role, Sql, Using,
    tokens::{Tokens, is_word},
};

pub(super) const RECIPE: &str = "SELECT, EXTRACT, PROCESS, REDUCE, COMBINE or IMPORT";
pub(super) const QUERY_WORDS: [&str; 4] = ["SELECT", "WITH", "VALUES", "FROM"];

pub enum Statement {
    Declare {
        name: Name,
        data_type: Option<DataType>,
        default: Option<Sql>,
    },
    /// `name = …`, or a recipe that stands alone.
    Rowset(Option<Name>, Recipe),
    CreateView {
        name: Name,
        columns: Vec<Name>,
        replaces: bool,
        recipe: Recipe,
    },
    DropView {
        name: Name,
        may_be_absent: bool,
    },
    CreateFunction {
        name: Name,
        arguments: Vec<DataType>,
        returns: DataType,
        language: Using,
    },
    Output(Output),
    Export(Option<Name>),
    Explain {
        recipe: Recipe,
        analyze: bool,
    },
    Describe(Recipe),
    Define(Defining),
    Change(Changing),
    /// `COPY name TO "path"`.
    Copy(Sql, Output),
}

/// How a rowset is made.
pub enum Recipe {
    Query(Sql),
    Extract { columns: Vec<(Location, Field)>, paths: Vec<Name>, using: Option<Using> },
    Apply(Applying),
    Import { path: Name, params: Vec<(Name, Sql)> },
}

/// `PROCESS` has one operand and no keys, `REDUCE` one with keys, and `COMBINE` two.
pub struct Applying {
    pub operands: Vec<Operand>,
    pub is_grouped: bool,
    pub using: Using,
    pub produces: Option<Vec<(Location, Field)>>,
}

pub struct Operand {
    /// `None` for the rowset before.
    pub rows: Option<Sql>,
    pub keys: Vec<Name>,
    pub presort: Vec<(Name, SortOptions)>,
}

pub struct Output {
    pub rowset: Option<Name>,
    pub path: Name,
    pub using: Option<Using>,
    pub partition_by: Vec<Name>,
}

pub fn is_definition(tokens: &[TokenWithSpan]) -> bool {
    tokens.get(1).is_some_and(|second| second.token == Token::Eq)
        || ["DECLARE", "CREATE", "DROP"].iter().any(|word| is_word(&tokens[0].token, word))
            && Role::of(tokens) == Role::Other
}

impl Statement {
    pub fn parse(tokens: Vec<TokenWithSpan>) -> Result<Self, Mistake> {
        let mut tokens = Tokens(tokens.into());
        let statement = tokens.statement()?;
        if tokens.has_ended() { Ok(statement) } else { Err(tokens.expected("`;`")) }
    }
}

impl Tokens {
    pub(super) fn has_ended(&self) -> bool {
        matches!(self.peek(0), Token::SemiColon | Token::EOF)
    }

    pub(super) fn is_at(&self, words: &[&str]) -> bool {
        words.iter().any(|word| is_word(self.peek(0), word))
    }

    fn statement(&mut self) -> Result<Statement, Mistake> {
        Ok(if *self.peek(1) == Token::Eq {
            let name = self.name("a name for the rowset")?;
            self.take(Token::Eq);
            Statement::Rowset(Some(name), self.recipe(RECIPE)?)
        } else if let Some(statement) = self.about_tables()? {
            statement
        } else if let Some(changing) = self.changing()? {
            Statement::Change(changing)
        } else if self.take_words("DECLARE") {
            self.declaration()?
        } else if self.take_words("OUTPUT") {
            Statement::Output(self.output()?)
        } else if self.take_words("EXPORT") {
            Statement::Export((!self.has_ended()).then(|| self.name("a rowset")).transpose()?)
        } else if self.take_words("EXPLAIN") {
            Statement::Explain {
                analyze: self.take_words("ANALYZE"),
                recipe: self.recipe_or_source()?,
            }
        } else if self.take_words("DESCRIBE") || self.take_words("DESC") {
            Statement::Describe(self.recipe_or_source()?)
        } else if self.take_words("DROP VIEW") {
            Statement::DropView {
                may_be_absent: self.take_words("IF EXISTS"),
                name: self.name("a view")?,
            }
        } else if self.is_at(&["CREATE"]) {
            let (at, _) = (self.at(), self.take_words("CREATE"));
            let replaces = self.take_words("OR REPLACE");
            // Everything lasts for the script.
            _ = self.take_words("TEMPORARY") || self.take_words("TEMP");
            if self.take_words("FUNCTION") {
                return self.function();
            } else if !self.take_words("VIEW") {
                return Err(Mistake::new(
                    at,
                    "only a dataset, a dataframe, a stream, a query, a view or a function can be created; OUTPUT writes a file",
                ));
            }
            let name = self.name("a name for the view")?;
            let columns =
                if *self.peek(0) == Token::LParen { self.column_names()? } else { Vec::new() };
            self.expect_words("AS")?;
            Statement::CreateView { name, columns, replaces, recipe: self.recipe(RECIPE)? }
        } else {
            Statement::Rowset(
                None,
                self.recipe("a statement, such as SELECT, OUTPUT or `name = …`")?,
            )
        })
    }

    pub(super) fn column_names(&mut self) -> Result<Vec<Name>, Mistake> {
        self.enclosed_list(|tokens| tokens.name("a column"))
    }

    fn value(&mut self) -> Result<Sql, Mistake> {
        let at = self.at();
        match self.until(|token| *token == Token::Comma) {
            tokens if tokens.is_empty() => Err(self.expected("a value")),
            tokens => Sql::after("SELECT", at, tokens),
        }
    }

    fn declaration(&mut self) -> Result<Statement, Mistake> {
        let Name { at, text } = self.name("a name for the variable")?;
        let has_type = self.take(Token::Colon) || *self.peek(0) != Token::Eq && !self.has_ended();
        Ok(Statement::Declare {
            name: Name { at, text: text.trim_start_matches('@').into() },
            data_type: has_type.then(|| self.data_type()).transpose()?,
            default: self.take(Token::Eq).then(|| self.value()).transpose()?,
        })
    }

    fn function(&mut self) -> Result<Statement, Mistake> {
        let (name, mut arguments) = (self.name("a name for the function")?, Vec::new());
        self.expect(Token::LParen)?;
        if !self.take(Token::RParen) {
            arguments = self.list(|tokens| {
                if matches!(tokens.peek(1), Token::Colon | Token::Word(_))
                    && matches!(tokens.peek(0), Token::Word(_))
                {
                    tokens.name("an argument")?;
                    tokens.take(Token::Colon);
                }
                tokens.data_type()
            })?;
            self.expect(Token::RParen)?;
        }
        self.expect_words("RETURNS")?;
        let returns = self.data_type()?;
        self.expect_words("USING")?;
        Ok(Statement::CreateFunction { name, arguments, returns, language: self.using()? })
    }

    pub(super) fn optional_using(&mut self) -> Result<Option<Using>, Mistake> {
        self.take_words("USING").then(|| self.using()).transpose()
    }

    pub(super) fn output(&mut self) -> Result<Output, Mistake> {
        let is_named = !self.is_at(&["TO"]) && is_word(self.peek(1), "TO");
        let rowset = is_named.then(|| self.name("a rowset")).transpose()?;
        self.expect_words("TO")?;
        let (path, using) = (self.path()?, self.optional_using()?);
        let is_partitioned = self.take_words("PARTITION BY") || self.take_words("PARTITIONED BY");
        let partition_by = if is_partitioned { self.column_names()? } else { Vec::new() };
        let using = if using.is_none() { self.optional_using()? } else { using };
        Ok(Output { rowset, path, using, partition_by })
    }

    fn recipe_or_source(&mut self) -> Result<Recipe, Mistake> {
        let is_source = super::tokens::quoted(self.peek(0)).is_some()
            || matches!(
                (self.peek(0), self.peek(1)),
                (Token::Word(_), Token::SemiColon | Token::EOF | Token::Period)
            );
        match is_source {
            true => Sql::after("FROM", self.at(), self.0.drain(..).collect()).map(Recipe::Query),
            false => self.recipe("a rowset, a path in quotes or a query"),
        }
    }

    pub(super) fn recipe(&mut self, expected: &str) -> Result<Recipe, Mistake> {
        if *self.peek(0) == Token::LParen || self.is_at(&QUERY_WORDS) {
            Sql::parse(self.at(), self.0.drain(..).collect()).map(Recipe::Query)
        } else if self.take_words("EXTRACT") {
            let columns = if self.take(Token::Mul) { Vec::new() } else { self.columns()? };
            self.expect_words("FROM")?;
            Ok(Recipe::Extract {
                columns,
                paths: self.list(Self::path)?,
                using: self.optional_using()?,
            })
        } else if self.take_words("IMPORT") {
            let param = |tokens: &mut Self| {
                let name = tokens.name("a variable of that script")?;
                tokens.expect(Token::Eq)?;
                Ok((name, tokens.value()?))
            };
            let path = self.path()?;
            Ok(Recipe::Import {
                path,
                params: if self.take_words("PARAMS") { self.list(param)? } else { Vec::new() },
            })
        } else if self.take_words("PROCESS") {
            let (operand, _) = self.operand(false)?;
            self.applying(vec![operand], false)
        } else if self.take_words("REDUCE") {
            let (mut operand, _) = self.operand(true)?;
            if !self.take_words("ALL") {
                self.expect_words("ON")?;
                operand.keys = self.column_names()?;
            }
            operand.presort.extend(self.presort()?);
            self.applying(vec![operand], true)
        } else if self.take_words("COMBINE") {
            self.combining()
        } else {
            Err(self.expected(expected))
        }
    }

    fn presort(&mut self) -> Result<Vec<(Name, SortOptions)>, Mistake> {
        let column = |tokens: &mut Self| {
            let name = tokens.name("a column")?;
            let descending = !tokens.take_words("ASC") && tokens.take_words("DESC");
            let nulls_first =
                tokens.take_words("NULLS FIRST") || !tokens.take_words("NULLS LAST") && descending;
            Ok((name, SortOptions { descending, nulls_first }))
        };
        if self.take_words("PRESORT") { self.enclosed_list(column) } else { Ok(Vec::new()) }
    }

    /// With the name that `ON` knows it by.
    fn operand(&mut self, may_be_sorted: bool) -> Result<(Operand, String), Mistake> {
        const NEXT: [&str; 8] = ["USING", "PRODUCE", "PRESORT", "ON", "ALL", "WITH", "AS", "FROM"];
        let (at, name) = (self.at(), self.peek(0).to_string());
        let tokens = self.until(|token| NEXT.iter().any(|word| is_word(token, word)));
        let rows = (!tokens.is_empty()).then(|| Sql::after("FROM", at, tokens)).transpose()?;
        let name = if self.take_words("AS") { self.name("an alias")?.text } else { name };
        let presort = if may_be_sorted { self.presort()? } else { Vec::new() };
        Ok((Operand { rows, keys: Vec::new(), presort }, name))
    }

    fn combining(&mut self) -> Result<Recipe, Mistake> {
        let left = self.operand(true)?;
        self.expect_words("WITH")?;
        let mut sides = [left, self.operand(true)?];
        self.expect_words("ON")?;
        let names = sides.each_ref().map(|(_, name)| name.trim_matches(['"', '\'']).to_lowercase());
        // A column, and its side if that is said.
        let key = |tokens: &mut Self| {
            let first = tokens.name("a column")?;
            if !tokens.take(Token::Period) {
                return Ok::<_, Mistake>((first, None));
            }
            let side = names.iter().position(|name| *name == first.text.to_lowercase());
            let side = side.ok_or_else(|| {
                Mistake::new(first.at, crate::error::no_such("side", &first.text, &names))
            })?;
            Ok((tokens.name("a column")?, Some(side)))
        };
        loop {
            let one = key(self)?;
            let is_pair = self.take(Token::Eq) || self.take(Token::DoubleEq);
            let mut pair = [one.clone(), if is_pair { key(self)? } else { (one.0, None) }];
            match (pair[0].1, pair[1].1) {
                (Some(one), Some(other)) if one == other => {
                    return Err(Mistake::new(
                        pair[1].0.at,
                        "ON compares a column of each side; AS gives a side a name",
                    ));
                }
                (Some(1), _) | (_, Some(0)) => pair.reverse(),
                _ => {}
            }
            sides.iter_mut().zip(pair).for_each(|((side, _), (key, _))| side.keys.push(key));
            if !self.take_words("AND") && !self.take(Token::Comma) {
                return self.applying(sides.map(|(side, _)| side).into(), true);
            }
        }
    }

    /// SCOPE has `PRODUCE` before `USING` and after it.
    fn applying(&mut self, operands: Vec<Operand>, is_grouped: bool) -> Result<Recipe, Mistake> {
        let produce =
            |tokens: &mut Self| tokens.take_words("PRODUCE").then(|| tokens.columns()).transpose();
        let before = produce(self)?;
        self.expect_words("USING")?;
        let using = self.using()?;
        let produces = if before.is_none() { produce(self)? } else { before };
        if produces.is_none() && operands.len() > 1 {
            return Err(self.expected("PRODUCE"));
        }
        Ok(Recipe::Apply(Applying { operands, is_grouped, using, produces }))
    }
}
