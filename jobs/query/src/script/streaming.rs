//! The statements that make, alter and explain streams and continuous queries.

use datafusion::sql::sqlparser::tokenizer::Token;

use super::{
    Creation, Mistake, Name, Sql, Using,
    statement::QUERY_WORDS,
    tokens::{Tokens, is_word, quoted},
};
use crate::options::Options;

pub enum Streaming {
    /// Its key is the creation's primary key.
    Stream {
        creation: Creation,
        time: Name,
        sources: Vec<Name>,
        inflow: Option<(Name, Option<Using>)>,
    },
    Query(Creation, Sql),
    Alter(Name, Alteration),
    Explain(Name),
}

pub enum Alteration {
    As(Sql),
    Set(Options),
    /// `false` is `RESUME`.
    Pause(bool),
}

impl Tokens {
    /// `None` if it is no such statement.
    pub(super) fn streaming(&mut self) -> Result<Option<Streaming>, Mistake> {
        let is_explanation = is_word(self.peek(0), "EXPLAIN")
            && is_word(self.peek(1), "QUERY")
            && matches!(self.peek(2), Token::Word(_));
        let replaces = self.take_words("CREATE OR REPLACE QUERY");
        Ok(Some(if self.take_words("CREATE STREAM") {
            self.stream()?
        } else if replaces || self.take_words("CREATE QUERY") {
            let mut creation = self.creation(replaces)?;
            self.clauses(&mut creation)?;
            self.expect_words("AS")?;
            Streaming::Query(creation, self.continuous()?)
        } else if self.take_words("ALTER QUERY") {
            Streaming::Alter(self.table_name()?, self.alteration()?)
        } else if self.is_at(&["PAUSE", "RESUME"]) {
            let alteration = self.alteration()?;
            self.expect_words("QUERY")?;
            Streaming::Alter(self.table_name()?, alteration)
        } else if is_explanation && self.take_words("EXPLAIN QUERY") {
            Streaming::Explain(self.table_name()?)
        } else {
            return Ok(None);
        }))
    }

    fn continuous(&mut self) -> Result<Sql, Mistake> {
        match *self.peek(0) == Token::LParen || self.is_at(&QUERY_WORDS) {
            true => Sql::parse(self.at(), self.0.drain(..).collect()),
            false => Err(self.expected("SELECT")),
        }
    }

    fn alteration(&mut self) -> Result<Alteration, Mistake> {
        let at = self.at();
        Ok(if self.take_words("AS") {
            Alteration::As(self.continuous()?)
        } else if *self.peek(1) == Token::LParen && self.take_words("SET") {
            Alteration::Set(self.options(at)?)
        } else if self.take_words("PAUSE") {
            Alteration::Pause(true)
        } else if self.take_words("RESUME") {
            Alteration::Pause(false)
        } else {
            return Err(self.expected("AS, SET (…), PAUSE or RESUME"));
        })
    }

    /// Its clauses come in any order.
    fn stream(&mut self) -> Result<Streaming, Mistake> {
        let mut creation = self.creation(false)?;
        let (mut time, mut sources, mut inflow) = (None, Vec::new(), None);
        loop {
            self.clauses(&mut creation)?;
            if time.is_none() && self.take_words("TIME") {
                time = Some(self.name("the column that holds its time")?);
            } else if creation.primary_key.is_empty() && self.take_words("KEY") {
                creation.primary_key = self.column_names()?;
            } else if sources.is_empty() && self.take_words("SOURCES") {
                sources = self.enclosed_list(|it| it.text("a source's name in quotes", quoted))?;
            } else if inflow.is_none() && self.take_words("FROM") {
                inflow = Some((self.path()?, self.optional_using()?));
            } else {
                let time = time.ok_or_else(|| self.expected("TIME and a column"))?;
                return Ok(Streaming::Stream { creation, time, sources, inflow });
            }
        }
    }
}
