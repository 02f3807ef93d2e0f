//! `INSERT`, `UPDATE` and `DELETE`. Each is a query, and what is to be done with its rows.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{
    Mistake, Name, Recipe, Sql,
    sql::Part::{Own, Users},
    statement::QUERY_WORDS,
    tokens::{Tokens, is_word, nesting},
};

pub struct Changing {
    pub table: Name,
    pub verb: Verb,
    pub rows: Recipe,
}

pub enum Verb {
    /// Its rows have values for these columns, or else for all.
    Insert(Vec<Name>, OnDuplicate),
    /// Its rows are the old ones, and then new values for these columns.
    Update(Vec<Name>),
    /// Its rows are the old ones.
    Delete,
}

pub enum OnDuplicate {
    Refuse,
    Replace,
    /// These two come with the key as `ON CONFLICT` names it, if it does.
    Skip(Vec<Name>),
    /// The query gives new values for the columns, from the old row joined with the `excluded` one.
    Update(Vec<Name>, Vec<Name>, Sql),
}

/// Some of a statement's tokens, in a row.
type Run = Vec<TokenWithSpan>;

/// The table that is changed.
struct Target {
    name: Name,
    /// As it stands after `FROM`, and what its columns are qualified by.
    factor: Run,
    qualifier: Run,
}

impl Tokens {
    /// `None` if it is no such statement.
    pub(super) fn changing(&mut self) -> Result<Option<Changing>, Mistake> {
        let at = self.at();
        // Other tables may be joined, after `UPDATE … FROM` or `DELETE … USING`.
        let (target, verb, values, has_others) = if self.is_at(&["INSERT", "UPSERT", "REPLACE"]) {
            return self.inserting().map(Some);
        } else if self.take_words("UPDATE") {
            let target = self.target()?;
            self.expect_words("SET")?;
            let (columns, values) = self.assignments()?;
            (target, Verb::Update(columns), values, self.take_words("FROM"))
        } else if self.take_words("DELETE") {
            self.expect_words("FROM")?;
            (self.target()?, Verb::Delete, Vec::new(), self.take_words("USING"))
        } else if self.take_words("TRUNCATE") {
            _ = self.take_words("TABLE") || self.take_words("DATAFRAME");
            (self.target()?, Verb::Delete, Vec::new(), false)
        } else {
            return Ok(None);
        };
        if !has_others && !self.has_ended() && !self.is_at(&["WHERE"]) {
            return Err(self.expected("WHERE or `;`"));
        }
        let rest = self.until(|it| {
            ["GROUP", "UNION", "INTERSECT", "EXCEPT", "RETURNING"]
                .iter()
                .any(|word| is_word(it, word))
        });
        let Target { name, factor, qualifier } = target;
        let parts = [
            Own("SELECT"),
            Users(qualifier),
            Own(". *"),
            Users(values),
            Own("FROM"),
            Users(factor),
            Own(if has_others { "," } else { "" }),
            Users(rest),
        ];
        Ok(Some(Changing { table: name, verb, rows: Recipe::Query(Sql::of_parts(at, parts)?) }))
    }

    fn target(&mut self) -> Result<Target, Mistake> {
        const NEXT: [&str; 9] =
            ["SET", "WHERE", "USING", "VALUES", "SELECT", "WITH", "FROM", "EXTRACT", "RETURNING"];
        let front: Run = self.0.iter().take(8).cloned().collect();
        let (before, name) = (self.0.len(), self.table_name()?);
        let is_alias = matches!(self.peek(0), Token::Word(_))
            && !self.is_at(&NEXT)
            && !self.is_at(&["PROCESS", "REDUCE", "COMBINE", "IMPORT"]);
        if self.take_words("AS") || is_alias {
            self.name("an alias")?;
        }
        let factor: Run = front.into_iter().take(before - self.0.len()).collect();
        Ok(Target { name, qualifier: factor.last().cloned().into_iter().collect(), factor })
    }

    /// The columns, and their values as items of a `SELECT`, each after a comma.
    fn assignments(&mut self) -> Result<(Vec<Name>, Run), Mistake> {
        let mut items = Vec::new();
        let columns = self.list(|tokens| {
            let column = tokens.name("a column")?;
            tokens.expect(Token::Eq)?;
            let (mut depth, mut last) = (0, &Token::EOF);
            let length = tokens.0.iter().map(|it| &it.token).position(|token| {
                // `IS DISTINCT FROM` is part of the value.
                let is_from = is_word(token, "FROM") && !is_word(last, "DISTINCT");
                last = token;
                depth += nesting(token);
                *token == Token::SemiColon
                    || depth == 0
                        && (*token == Token::Comma
                            || is_from
                            || is_word(token, "WHERE")
                            || is_word(token, "RETURNING"))
            });
            let value: Run = tokens.0.drain(..length.unwrap_or(tokens.0.len())).collect();
            let span = value.first().ok_or_else(|| tokens.expected("a value"))?.span;
            let alias = Token::make_word(&format!("#{}", items.len()), Some('"'));
            items.extend([Token::Comma, Token::LParen].map(|it| TokenWithSpan::new(it, span)));
            items.extend(value);
            items.extend(
                [Token::RParen, Token::make_keyword("AS"), alias]
                    .map(|it| TokenWithSpan::new(it, span)),
            );
            Ok(column)
        })?;
        Ok((columns, items))
    }

    fn inserting(&mut self) -> Result<Changing, Mistake> {
        let replaces =
            ["UPSERT", "REPLACE", "INSERT OR REPLACE"].iter().any(|it| self.take_words(it));
        self.take_words("INSERT");
        self.expect_words("INTO")?;
        let target = self.target()?;
        let has_columns = *self.peek(0) == Token::LParen
            && !QUERY_WORDS.iter().any(|it| is_word(self.peek(1), it));
        let columns = if has_columns { self.column_names()? } else { Vec::new() };
        let is_clause =
            |at: &usize| is_word(self.peek(*at), "ON") && is_word(self.peek(at + 1), "CONFLICT");
        let mut clause = Self(
            (0..self.0.len())
                .find(is_clause)
                .filter(|_| !replaces)
                .map(|at| self.0.split_off(at))
                .unwrap_or_default(),
        );
        let rows = self.recipe("VALUES or a query")?;
        let table = target.name.clone();
        let on_duplicate = match clause.take_words("ON CONFLICT") {
            true => clause.on_conflict(target)?,
            false if replaces => OnDuplicate::Replace,
            false => OnDuplicate::Refuse,
        };
        self.0.extend(clause.0);
        Ok(Changing { table, verb: Verb::Insert(columns, on_duplicate), rows })
    }

    fn on_conflict(&mut self, Target { factor, .. }: Target) -> Result<OnDuplicate, Mistake> {
        let key = if *self.peek(0) == Token::LParen { self.column_names()? } else { Vec::new() };
        if self.take_words("DO NOTHING") {
            return Ok(OnDuplicate::Skip(key));
        } else if !self.take_words("DO UPDATE SET") {
            return Err(self.expected("DO NOTHING or DO UPDATE SET"));
        }
        let at = self.at();
        let (columns, mut values) = self.assignments()?;
        let filter = if self.is_at(&["WHERE"]) { self.0.drain(..).collect() } else { Vec::new() };
        let mut name = Self(factor.clone().into());
        name.table_name()?;
        let (table, values) = (factor[..factor.len() - name.0.len()].to_vec(), values.split_off(1));
        let parts = [
            Own("SELECT"),
            Users(values),
            Own("FROM"),
            Users(factor),
            Own(","),
            Users(table),
            Own("AS excluded"),
            Users(filter),
        ];
        Ok(OnDuplicate::Update(key, columns, Sql::of_parts(at, parts)?))
    }
}
