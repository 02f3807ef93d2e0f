//! The statements of a script.

use arrow::datatypes::{DataType, Field};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{
    Applying, Changing, Defining, Location, Mistake, Name, Role, Sql, Using,
    tokens::{Tokens, is_word, quoted},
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

pub struct Output {
    pub rowset: Option<Name>,
    pub path: Name,
    pub using: Option<Using>,
    pub partition_by: Vec<Name>,
}

/// Whether it names something for later statements: a rowset, a variable, a view or a function.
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
            let at = self.at();
            self.take_words("CREATE");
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
        let is_source = quoted(self.peek(0)).is_some()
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
            self.processing()
        } else if self.take_words("REDUCE") {
            self.reducing()
        } else if self.take_words("COMBINE") {
            self.combining()
        } else {
            Err(self.expected(expected))
        }
    }
}
