//! `PROCESS`, `REDUCE` and `COMBINE`, which apply a user's code to rows.

use arrow::{compute::SortOptions, datatypes::Field};
use datafusion::sql::sqlparser::tokenizer::Token;

use super::{
    Location, Mistake, Name, Recipe, Sql, Using,
    tokens::{Tokens, is_word},
};
use crate::error::no_such;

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

impl Tokens {
    pub(super) fn processing(&mut self) -> Result<Recipe, Mistake> {
        let (operand, _) = self.operand(false)?;
        self.applying(vec![operand], false)
    }

    pub(super) fn reducing(&mut self) -> Result<Recipe, Mistake> {
        let (mut operand, _) = self.operand(true)?;
        if !self.take_words("ALL") {
            self.expect_words("ON")?;
            operand.keys = self.column_names()?;
        }
        operand.presort.extend(self.presort()?);
        self.applying(vec![operand], true)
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

    pub(super) fn combining(&mut self) -> Result<Recipe, Mistake> {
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
            let side =
                side.ok_or_else(|| Mistake::new(first.at, no_such("side", &first.text, &names)))?;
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
