//! `USING Name(value, option = value, …)`.

use datafusion::sql::sqlparser::tokenizer::Token;

use super::{Location, Mistake, Name, tokens::Tokens};
use crate::options::{Given, Options};

pub struct Using {
    pub name: Name,
    pub options: Options,
}

fn value(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) => Some(&word.value),
        Token::SingleQuotedString(text) | Token::Number(text, _) => Some(text),
        Token::DollarQuotedString(text) => Some(&text.value),
        _ => None,
    }
}

impl Tokens {
    /// What follows the word `USING`.
    pub fn using(&mut self) -> Result<Using, Mistake> {
        let name = self.name("a name after USING")?;
        Ok(Using { options: self.options(name.at)?, name })
    }

    /// Those in the parentheses that may follow.
    pub fn options(&mut self, at: Location) -> Result<Options, Mistake> {
        let mut given = Vec::new();
        if self.take(Token::LParen) && !self.take(Token::RParen) {
            given = self.list(|tokens| {
                let at = tokens.at();
                let name =
                    (*tokens.peek(1) == Token::Eq).then(|| tokens.name("an option")).transpose()?;
                tokens.take(Token::Eq);
                Ok(Given {
                    at,
                    name: name.map(|it| it.text),
                    value: tokens.text("a value", value)?.text,
                })
            })?;
            self.expect(Token::RParen)?;
        }
        Ok(Options::new(at, given))
    }
}
