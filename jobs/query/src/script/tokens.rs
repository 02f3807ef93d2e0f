//! Reading a statement's tokens from left to right.

use std::collections::VecDeque;

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Location, Mistake};
use crate::error::excerpt;

/// A word or a path, and where it stands.
#[derive(Debug, Clone)]
pub struct Name {
    pub at: Location,
    pub text: String,
}

pub fn is_word(token: &Token, word: &str) -> bool {
    matches!(token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

pub fn quoted(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) if word.quote_style.is_some() => Some(&word.value),
        Token::SingleQuotedString(text) => Some(text),
        _ => None,
    }
}

pub fn unexpected(found: Option<&TokenWithSpan>, expected: &str) -> Mistake {
    match found.filter(|found| found.token != Token::EOF) {
        Some(TokenWithSpan { token, span }) => Mistake::new(
            span.start,
            format!("expected {expected}, found `{}`", excerpt(&token.to_string())),
        ),
        None => Mistake(None, format!("expected {expected}, but the script ends")),
    }
}

/// What is left of one statement. Each kind of statement adds its methods in its own file.
pub struct Tokens(pub VecDeque<TokenWithSpan>);

impl Tokens {
    pub fn peek(&self, ahead: usize) -> &Token {
        self.0.get(ahead).map_or(&Token::EOF, |it| &it.token)
    }

    pub fn at(&self) -> Location {
        self.0.front().map_or(Location::empty(), |it| it.span.start)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.peek(0), Token::SemiColon | Token::EOF)
    }

    pub fn is_at(&self, words: &[&str]) -> bool {
        words.iter().any(|word| is_word(self.peek(0), word))
    }

    pub fn expected(&self, what: &str) -> Mistake {
        unexpected(self.0.front(), what)
    }

    pub fn take(&mut self, token: Token) -> bool {
        *self.peek(0) == token && self.0.pop_front().is_some()
    }

    /// Takes all of `words`, or none.
    pub fn take_words(&mut self, words: &str) -> bool {
        let found =
            words.split(' ').enumerate().all(|(ahead, word)| is_word(self.peek(ahead), word));
        self.0.drain(..if found { words.split(' ').count() } else { 0 });
        found
    }

    pub fn expect(&mut self, token: Token) -> Result<(), Mistake> {
        if self.take(token.clone()) { Ok(()) } else { Err(self.expected(&format!("`{token}`"))) }
    }

    pub fn expect_words(&mut self, words: &str) -> Result<(), Mistake> {
        if self.take_words(words) { Ok(()) } else { Err(self.expected(words)) }
    }

    /// Takes the next token, if `text_of` finds its text.
    pub fn text(
        &mut self,
        what: &str,
        text_of: impl Fn(&Token) -> Option<&str>,
    ) -> Result<Name, Mistake> {
        let name = Name {
            at: self.at(),
            text: text_of(self.peek(0)).ok_or_else(|| self.expected(what))?.into(),
        };
        self.0.pop_front();
        Ok(name)
    }

    pub fn name(&mut self, what: &str) -> Result<Name, Mistake> {
        self.text(
            what,
            |token| if let Token::Word(word) = token { Some(&word.value) } else { None },
        )
    }

    pub fn path(&mut self) -> Result<Name, Mistake> {
        self.text("a path in quotes", quoted)
    }

    /// With commas between them.
    pub fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, Mistake>,
    ) -> Result<Vec<T>, Mistake> {
        let mut items = vec![item(self)?];
        while self.take(Token::Comma) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// The same, in parentheses or not.
    pub fn enclosed_list<T>(
        &mut self,
        item: impl FnMut(&mut Self) -> Result<T, Mistake>,
    ) -> Result<Vec<T>, Mistake> {
        let (is_enclosed, items) = (self.take(Token::LParen), self.list(item)?);
        if is_enclosed { self.expect(Token::RParen).map(|()| items) } else { Ok(items) }
    }

    pub fn column_names(&mut self) -> Result<Vec<Name>, Mistake> {
        self.enclosed_list(|tokens| tokens.name("a column"))
    }

    /// Takes what comes before the first token outside all brackets that `is_end`.
    pub fn until(&mut self, is_end: impl Fn(&Token) -> bool) -> Vec<TokenWithSpan> {
        let mut depth = 0;
        let ends = |TokenWithSpan { token, .. }: &TokenWithSpan| {
            let is_outside = depth <= 0;
            depth += nesting(token);
            *token == Token::SemiColon || is_outside && is_end(token)
        };
        let length = self.0.iter().position(ends).unwrap_or(self.0.len());
        self.0.drain(..length).collect()
    }
}

/// 1 for a bracket that opens, -1 for one that closes, and else 0.
pub fn nesting(token: &Token) -> isize {
    match token {
        Token::LParen | Token::LBracket | Token::LBrace => 1,
        Token::RParen | Token::RBracket | Token::RBrace => -1,
        _ => 0,
    }
}
