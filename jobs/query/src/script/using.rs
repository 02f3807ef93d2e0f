//! `USING Extractor(option = 'value', …)`.

use std::{collections::BTreeMap, iter::Peekable};

use datafusion::sql::sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use super::{Mistake, is_word, quoted};
use crate::extract::Reading;

pub struct Using {
    pub at: Location,
    name: String,
    options: Vec<(Location, String, String)>,
}

impl Using {
    pub fn reading(self) -> Result<Reading, Mistake> {
        let mut reading =
            Reading::by_name(&self.name).map_err(|message| Mistake(Some(self.at), message))?;
        for (at, option, value) in self.options {
            reading.set(&option, &value).map_err(|message| Mistake(Some(at), message))?;
        }
        Ok(reading)
    }
}

/// Takes each clause out of `tokens`, and files it under the place of the path that it follows.
/// `USING (` belongs to a join, and stays.
pub fn lift(
    tokens: Vec<TokenWithSpan>,
) -> Result<(Vec<TokenWithSpan>, BTreeMap<Location, Using>), Mistake> {
    let mut tokens =
        tokens.into_iter().filter(|token| !matches!(token.token, Token::Whitespace(_))).peekable();
    let (mut kept, mut usings) = (Vec::<TokenWithSpan>::new(), BTreeMap::new());
    while let Some(token) = tokens.next() {
        let is_name = |next: &TokenWithSpan| {
            is_word(&token.token, "USING") && matches!(next.token, Token::Word(_))
        };
        let Some(name) = tokens.next_if(is_name) else {
            kept.push(token);
            continue;
        };
        // An alias may stand between: `"a.log" AS a USING …`.
        let nearby = kept.len().saturating_sub(3);
        let Some(path) = kept[nearby..].iter_mut().find(|token| quoted(&token.token).is_some())
        else {
            return Err(Mistake(
                Some(token.span.start),
                "USING must follow a path in quotes".into(),
            ));
        };
        // sqlparser forgets where a name in single quotes stood.
        path.token = Token::make_word(quoted(&path.token).unwrap_or_default(), Some('"'));
        let using = Using {
            at: name.span.start,
            name: name.token.to_string(),
            options: options(&mut tokens)?,
        };
        if usings.insert(path.span.start, using).is_some() {
            return Err(Mistake(Some(token.span.start), "a path takes one USING".into()));
        }
    }
    Ok((kept, usings))
}

fn options(
    tokens: &mut Peekable<impl Iterator<Item = TokenWithSpan>>,
) -> Result<Vec<(Location, String, String)>, Mistake> {
    let mut options = Vec::new();
    if tokens.next_if(|token| token.token == Token::LParen).is_none() {
        return Ok(options);
    }
    while tokens.next_if(|token| token.token == Token::RParen).is_none() {
        let [name, equals, value] =
            [(); 3].map(|()| tokens.next().unwrap_or_else(TokenWithSpan::new_eof));
        let Token::Word(word) = &name.token else {
            return Err(Mistake::at(&name, "an option or `)`"));
        };
        if equals.token != Token::Eq {
            return Err(Mistake::at(&equals, "`=`"));
        }
        let value = quoted(&value.token).ok_or_else(|| Mistake::at(&value, "a value in quotes"))?;
        options.push((name.span.start, word.value.clone(), value.to_owned()));
        tokens.next_if(|token| token.token == Token::Comma);
    }
    Ok(options)
}
