//! The script language: queries, views, and the `OUTPUT` statements that follow queries.
//!
//! sqlparser does the SQL. What SCOPE adds inside a query, `USING Extractor(…)`, is lifted out of
//! the tokens first, so every token keeps its place in the text and errors can point at it.

mod files;
#[cfg(test)]
mod tests;
mod using;

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::{
    ast::{CreateView, Ident, Query, Statement, VisitMut},
    dialect::GenericDialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Location, Token, TokenWithSpan, Tokenizer},
};
use dunlin_placement::FilePath;

use self::files::{FileFinder, normalized};
use crate::{Format, ScriptError, extract::Reading};

pub const MAX_SCRIPT_BYTES: usize = 1 << 20;

pub struct Script {
    pub steps: Vec<(Location, Step)>,
    /// The files that its steps read.
    pub inputs: Vec<Input>,
}

pub enum Step {
    /// With the files that its rows go to.
    Query(Box<Query>, Vec<(FilePath, Format)>),
    Explain {
        query: Box<Query>,
        analyze: bool,
    },
    CreateView(Box<Statement>),
    DropView(String),
}

pub struct Input {
    pub at: Location,
    /// What the query now calls it.
    pub table: String,
    pub path: FilePath,
    /// `None` if its first bytes are to tell.
    pub reading: Option<Reading>,
}

/// A mistake and its place, before the script's text is put beside it.
pub struct Mistake(Option<Location>, String);

impl Mistake {
    fn at(token: &TokenWithSpan, expected: &str) -> Self {
        match token.token {
            Token::EOF => Self(None, format!("expected {expected}, but the script ends")),
            _ => Self(
                Some(token.span.start),
                format!("expected {expected}, found `{}`", token.token),
            ),
        }
    }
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

pub fn parse(script: &str) -> Result<Script, ScriptError> {
    let script = script.strip_prefix('\u{feff}').unwrap_or(script);
    steps(script).map_err(|Mistake(at, message)| ScriptError::new(script, at, message))
}

/// The paths that `script` reads, or none if it has a mistake.
pub fn inputs(script: &str) -> std::collections::BTreeSet<FilePath> {
    parse(script).into_iter().flat_map(|script| script.inputs).map(|input| input.path).collect()
}

fn is_word(token: &Token, word: &str) -> bool {
    matches!(token, Token::Word(found) if found.quote_style.is_none() && found.value.eq_ignore_ascii_case(word))
}

fn quoted(token: &Token) -> Option<&str> {
    match token {
        Token::Word(word) if word.quote_style.is_some() => Some(&word.value),
        Token::SingleQuotedString(text) => Some(text),
        _ => None,
    }
}

fn steps(script: &str) -> Result<Script, Mistake> {
    let tokens = Tokenizer::new(&GenericDialect, script).tokenize_with_location();
    let (mut tokens, usings) =
        using::lift(tokens.map_err(|error| Mistake(Some(error.location), error.message))?)?;
    for token in &mut tokens {
        // It is a column of LogExtractor, and there are no SQL users for it to be a function of.
        if let Token::Word(word) = &mut token.token
            && word.keyword == Keyword::USER
        {
            word.keyword = Keyword::NoKeyword;
        }
    }

    let string = |token: &TokenWithSpan| match &token.token {
        Token::SingleQuotedString(text) => Some((text.clone(), token.span.start)),
        _ => None,
    };
    let strings = tokens.iter().rev().filter_map(string).collect();
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let mut finder =
        FileFinder { usings, names_in_scope: vec![Vec::new()], inputs: Vec::new(), strings };
    let mut steps = Vec::new();
    loop {
        while parser.consume_token(&Token::SemiColon) {}
        let first = parser.peek_token();
        if first.token == Token::EOF && !steps.is_empty() {
            break;
        } else if is_word(&first.token, "OUTPUT") {
            output(&mut parser, &mut steps)?;
        } else {
            steps.push((first.span.start, step(&mut parser, &mut finder)?));
        }
        if !matches!(parser.peek_token().token, Token::SemiColon | Token::EOF) {
            return Err(Mistake::at(&parser.peek_token(), "`;`"));
        }
    }
    match finder.usings.into_values().next() {
        Some(unused) => Err(Mistake(
            Some(unused.at),
            "USING belongs after a path that is read, in FROM or JOIN".into(),
        )),
        None => Ok(Script { steps, inputs: finder.inputs }),
    }
}

fn step(parser: &mut Parser, finder: &mut FileFinder) -> Result<Step, Mistake> {
    if parser.parse_keyword(Keyword::EXPLAIN) {
        let analyze = parser.parse_keyword(Keyword::ANALYZE);
        Ok(Step::Explain { query: query(parser, finder, "SELECT")?, analyze })
    } else if is_word(&parser.peek_token().token, "CREATE") {
        create_view(parser, finder)
    } else if parser.parse_keywords(&[Keyword::DROP, Keyword::VIEW]) {
        let may_be_absent = parser.parse_keywords(&[Keyword::IF, Keyword::EXISTS]);
        let name = parser.parse_identifier()?;
        match finder.names_in_scope[0].extract_if(.., |view| *view == normalized(&name)).count() {
            0 if !may_be_absent => {
                Err(Mistake(Some(name.span.start), format!("there is no view `{}`", name.value)))
            }
            _ => Ok(Step::DropView(normalized(&name))),
        }
    } else {
        Ok(Step::Query(
            query(parser, finder, "SELECT, OUTPUT, CREATE VIEW or EXPLAIN")?,
            Vec::new(),
        ))
    }
}

fn find_files(query: &mut Query, finder: &mut FileFinder) -> Result<(), Mistake> {
    match query.visit(finder) {
        ControlFlow::Break(mistake) => Err(mistake),
        ControlFlow::Continue(()) => Ok(()),
    }
}

fn query(
    parser: &mut Parser,
    finder: &mut FileFinder,
    expected: &str,
) -> Result<Box<Query>, Mistake> {
    let first = parser.peek_token();
    let is_it = |word: &&str| is_word(&first.token, word);
    if first.token != Token::LParen && !["SELECT", "WITH", "VALUES", "FROM"].iter().any(is_it) {
        return Err(Mistake::at(&first, expected));
    }
    let mut query = parser.parse_query()?;
    find_files(&mut query, finder).map(|()| query)
}

fn create_view(parser: &mut Parser, finder: &mut FileFinder) -> Result<Step, Mistake> {
    let at = Some(parser.peek_token().span.start);
    let mut statement = parser.parse_statement()?;
    let Statement::CreateView(CreateView { name, query, or_replace, temporary, .. }) =
        &mut statement
    else {
        return Err(Mistake(at, "only a view can be created; OUTPUT writes a file".into()));
    };
    let plain: Option<&Ident> =
        name.0.first().and_then(|part| part.as_ident()).filter(|_| name.0.len() == 1);
    let name = normalized(plain.ok_or_else(|| Mistake(at, "a view's name has no dots".into()))?);
    if !*or_replace && finder.names_in_scope[0].contains(&name) {
        return Err(Mistake(at, format!("there is a view `{name}` already")));
    }
    // Every view lasts for the script.
    *temporary = false;
    find_files(query, finder)?;
    finder.names_in_scope[0].push(name);
    Ok(Step::CreateView(statement.into()))
}

fn output(parser: &mut Parser, steps: &mut [(Location, Step)]) -> Result<(), Mistake> {
    let [keyword, to, name] = [(); 3].map(|()| parser.next_token());
    if !is_word(&to.token, "TO") {
        return Err(Mistake::at(&to, "TO"));
    }
    let text = quoted(&name.token).ok_or_else(|| Mistake::at(&name, "a path in quotes"))?;
    let at_name = |message: String| Mistake(Some(name.span.start), message);
    let path = FilePath::writable(text).map_err(|error| at_name(error.to_string()))?;
    let writes_it = |step: &Step| matches!(step, Step::Query(_, outputs) if outputs.iter().any(|(to, _)| *to == path));
    if steps.iter().any(|(_, step)| writes_it(step)) {
        return Err(at_name(format!("the script already writes {path}")));
    }
    let format = Format::of_output(text).map_err(at_name)?;
    let Some((_, Step::Query(_, outputs))) = steps.last_mut() else {
        return Err(Mistake(Some(keyword.span.start), "OUTPUT must follow a SELECT".into()));
    };
    outputs.push((path, format));
    Ok(())
}
