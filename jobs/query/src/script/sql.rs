//! A query. What SCOPE adds inside one, `USING Extractor(…)`, is lifted out before sqlparser sees it.

use std::{collections::BTreeMap, ops::ControlFlow};

use datafusion::sql::sqlparser::{
    ast::{Expr, Query, SelectItem, SetExpr, visit_expressions},
    dialect::GenericDialect,
    parser::{Parser, ParserError},
    tokenizer::{Span, Token, TokenWithSpan, Tokenizer},
};

use super::{
    Location, Mistake, Using,
    tokens::{Tokens, is_word, nesting, quoted, unexpected},
};
use crate::Error;

/// `1 + 1 + …` is a tree as deep as it is long, and trees are walked recursively.
const MAX_CHAIN_TOKENS: usize = 4000;
const MAX_SET_OPERATIONS: usize = 500;
const SET_OPERATORS: [&str; 3] = ["UNION", "INTERSECT", "EXCEPT"];

/// A piece of a query that Dunlin puts together.
pub enum Part<'a> {
    /// Dunlin's own words.
    Own(&'a str),
    /// Tokens of the script, which keep their places.
    Users(Vec<TokenWithSpan>),
}

pub struct Sql {
    pub at: Location,
    pub query: Box<Query>,
    /// Each under the place of the path that it follows.
    pub usings: BTreeMap<Location, Using>,
    /// Where each text in single quotes first stands, since such a name has no place of its own.
    pub strings: BTreeMap<String, Location>,
}

impl From<ParserError> for Mistake {
    fn from(error: ParserError) -> Self {
        let (ParserError::ParserError(text) | ParserError::TokenizerError(text)) = error else {
            return Self(None, "the query is nested too deeply".into());
        };
        // sqlparser gives the place only as part of its message.
        let located = text.rsplit_once(" at Line: ").and_then(|(message, place)| {
            let (line, column) = place.split_once(", Column: ")?;
            Some((message, Location::new(line.parse().ok()?, column.parse().ok()?)))
        });
        let message = located.map_or(text.as_str(), |(message, _)| message);
        let message = message
            .replacen("Expected:", "expected", 1)
            .replace("found: EOF", "but the script ends");
        Self(located.map(|(_, at)| at), message.replace("found:", "found"))
    }
}

fn check_depth(tokens: &[TokenWithSpan]) -> Result<(), Mistake> {
    // With the length that the chain had at each open bracket.
    let (mut chain, mut outer, mut set_operations) = (0, Vec::new(), 0);
    for TokenWithSpan { token, span } in tokens {
        let is_any = |words: &[&str]| words.iter().any(|word| is_word(token, word));
        set_operations += usize::from(is_any(&SET_OPERATORS));
        chain += 1;
        match nesting(token) {
            1 => outer.push(chain),
            -1 => chain = outer.pop().unwrap_or(chain),
            _ if *token == Token::Comma || is_any(&["WHEN", "SELECT"]) => {
                chain = outer.last().copied().unwrap_or(0)
            }
            _ => {}
        }
        if chain > MAX_CHAIN_TOKENS || set_operations > MAX_SET_OPERATIONS {
            let message = "the query is nested too deeply, or chains too many terms; a list after IN may be of any length";
            return Err(Mistake::new(span.start, message));
        }
    }
    Ok(())
}

/// `USING (` belongs to a join, and stays.
fn lift(mut tokens: Tokens) -> Result<(Vec<TokenWithSpan>, BTreeMap<Location, Using>), Mistake> {
    let (mut kept, mut usings) = (Vec::<TokenWithSpan>::new(), BTreeMap::new());
    while let Some(token) = tokens.0.pop_front() {
        if !is_word(&token.token, "USING") || !matches!(tokens.peek(0), Token::Word(_)) {
            kept.push(token);
            continue;
        }
        let is_path = |it: &TokenWithSpan| quoted(&it.token).is_some();
        // An alias may stand between: `"a.log" AS a USING …`.
        let path = match &mut kept[..] {
            [.., path, word, _] if is_path(path) && is_word(&word.token, "AS") => path,
            [.., path, alias] if is_path(path) && matches!(alias.token, Token::Word(_)) => path,
            [.., path] if is_path(path) => path,
            _ => return Err(Mistake::new(token.span.start, "USING must follow a path in quotes")),
        };
        // sqlparser forgets where a name in single quotes stood.
        path.token = Token::make_word(quoted(&path.token).unwrap_or_default(), Some('"'));
        if usings.insert(path.span.start, tokens.using()?).is_some() {
            return Err(Mistake::new(token.span.start, "a path takes one USING"));
        }
    }
    Ok((kept, usings))
}

/// A query that begins with `FROM` and has no `SELECT` means every column. sqlparser would take it
/// for none, and let no clause follow.
fn with_select(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let is_any = |token: &Token, words: &[&str]| words.iter().any(|word| is_word(token, word));
    let lacks_select = |rest: &[TokenWithSpan]| {
        let mut depth = 0;
        let mut ends = rest.iter().map(|it| &it.token).filter(|token| {
            depth += nesting(token);
            depth < 0 || depth == 0 && (is_word(token, "SELECT") || is_any(token, &SET_OPERATORS))
        });
        !ends.next().is_some_and(|end| is_word(end, "SELECT"))
    };
    // For each open bracket, whether it begins a query whose `FROM` is yet to come.
    let (mut awaits_from, mut whole) = (vec![true], Vec::new());
    for (position, TokenWithSpan { token, span }) in tokens.iter().enumerate() {
        let is_first = position == 0 || tokens[position - 1].token == Token::LParen;
        match (nesting(token), awaits_from.last_mut()) {
            (1, _) => awaits_from.push(false),
            (-1, _) => drop(awaits_from.pop()),
            (_, Some(awaits)) if is_word(token, "FROM") => {
                let begins_query = std::mem::take(awaits) || is_first;
                if begins_query && lacks_select(&tokens[position..]) {
                    whole.extend(
                        [Token::make_keyword("SELECT"), Token::Mul]
                            .map(|it| TokenWithSpan::new(it, *span)),
                    );
                }
            }
            (_, Some(awaits)) if is_word(token, "SELECT") => *awaits = false,
            (_, Some(awaits)) if is_first && is_word(token, "WITH") => *awaits = true,
            // `* EXCEPT (a)` is no set operation.
            (_, Some(awaits)) if is_any(token, &SET_OPERATORS) => {
                *awaits = tokens.get(position + 1).is_some_and(|it| it.token != Token::LParen)
            }
            _ => {}
        }
        whole.push(tokens[position].clone());
    }
    whole
}

impl Sql {
    /// `tokens` are the whole of it, and may end with a semicolon.
    pub fn parse(at: Location, tokens: Vec<TokenWithSpan>) -> Result<Self, Mistake> {
        let (tokens, usings) = lift(Tokens(tokens.into()))?;
        check_depth(&tokens)?;
        let tokens = with_select(tokens);
        let string = |token: &TokenWithSpan| match &token.token {
            Token::SingleQuotedString(text) => Some((text.clone(), token.span.start)),
            _ => None,
        };
        let strings = tokens.iter().rev().filter_map(string).collect();
        let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
        let query = parser.parse_query()?;
        match parser.peek_token() {
            TokenWithSpan { token: Token::SemiColon | Token::EOF, .. } => {
                Ok(Self { at, query, usings, strings })
            }
            other => {
                let Mistake(at, cause) = unexpected(Some(&other), "`;`");
                let is_path = matches!(other.token, Token::Div | Token::Mul);
                Err(Mistake(at, cause + if is_path { "; a path goes in quotes" } else { "" }))
            }
        }
    }

    pub fn reads_the_clock(&self) -> bool {
        const CLOCKS: [&str; 5] =
            ["now", "today", "current_timestamp", "current_date", "current_time"];
        let is_one = |expr: &Expr| match expr {
            Expr::Function(it) if CLOCKS.contains(&it.name.to_string().to_lowercase().as_str()) => {
                ControlFlow::Break(())
            }
            _ => ControlFlow::Continue(()),
        };
        visit_expressions(&self.query, is_one).is_break()
    }

    /// A query that a statement stands for. It is `parts`, end to end, and Dunlin's own are at `at`.
    pub fn of_parts<const N: usize>(at: Location, parts: [Part; N]) -> Result<Self, Mistake> {
        let tokens = |part| match part {
            Part::Users(tokens) => tokens,
            Part::Own(text) => {
                let tokens = Tokenizer::new(&GenericDialect, text).tokenize().unwrap_or_default();
                let tokens = tokens.into_iter().filter(|it| !matches!(it, Token::Whitespace(_)));
                tokens.map(|it| TokenWithSpan::new(it, Span::new(at, at))).collect()
            }
        };
        Self::parse(at, parts.into_iter().flat_map(tokens).collect())
    }

    /// The query that selects `value`.
    pub fn of_value(at: Location, value: Expr) -> Result<Self, Error> {
        let mut sql =
            Self::of_parts(at, [Part::Own("SELECT 0")]).map_err(|Mistake(_, cause)| cause)?;
        if let SetExpr::Select(select) = &mut *sql.query.body {
            select.projection = vec![SelectItem::UnnamedExpr(value)];
        }
        Ok(sql)
    }

    /// The query that is `keyword` and then `tokens`.
    pub fn after(
        keyword: &str,
        at: Location,
        mut tokens: Vec<TokenWithSpan>,
    ) -> Result<Self, Mistake> {
        tokens.insert(0, TokenWithSpan::new(Token::make_keyword(keyword), Span::new(at, at)));
        Self::parse(at, tokens)
    }
}
