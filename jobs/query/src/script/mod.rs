//! The script language: queries, and the `OUTPUT` statements that follow them.
//!
//! sqlparser does the SQL. What SCOPE adds inside a query, `USING Extractor(…)`, is lifted out of
//! the tokens first, so every token keeps its place in the text and errors can point at it.

#[cfg(test)]
mod tests;
mod using;

use std::{collections::BTreeMap, ops::ControlFlow};

use datafusion::sql::sqlparser::{
    ast::{
        Ident, ObjectName, ObjectNamePart, Query, Select, SelectFlavor, SelectItem, TableAlias,
        TableFactor, VisitMut, VisitorMut,
    },
    dialect::GenericDialect,
    keywords::Keyword,
    parser::{Parser, ParserError},
    tokenizer::{Location, Token, TokenWithSpan, Tokenizer},
};
use dunlin_placement::FilePath;

use self::using::Using;
use crate::{Format, ScriptError, extract::Extractor};

pub const MAX_SCRIPT_BYTES: usize = 1 << 20;

/// A query, the files that it reads, and the files that its rows go to.
pub struct Step {
    pub at: Location,
    pub query: Box<Query>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<(FilePath, Format)>,
}

pub struct Input {
    pub at: Location,
    /// What the query now calls it.
    pub table: String,
    pub path: FilePath,
    pub extractor: Extractor,
}

/// A mistake and its place, before the script's text is put beside it.
struct Mistake(Option<Location>, String);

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

pub fn parse(script: &str) -> Result<Vec<Step>, ScriptError> {
    let script = script.strip_prefix('\u{feff}').unwrap_or(script);
    steps(script).map_err(|Mistake(at, message)| ScriptError::new(script, at, message))
}

/// The paths that `script` reads, or none if it has a mistake.
pub fn inputs(script: &str) -> std::collections::BTreeSet<FilePath> {
    let steps = parse(script).unwrap_or_default();
    steps.into_iter().flat_map(|step| step.inputs).map(|input| input.path).collect()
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

fn steps(script: &str) -> Result<Vec<Step>, Mistake> {
    let tokens = Tokenizer::new(&GenericDialect, script).tokenize_with_location();
    let (mut tokens, mut usings) =
        using::lift(tokens.map_err(|error| Mistake(Some(error.location), error.message))?)?;
    for token in &mut tokens {
        // It is a column of LogExtractor, and there are no SQL users for it to be a function of.
        if let Token::Word(word) = &mut token.token
            && word.keyword == Keyword::USER
        {
            word.keyword = Keyword::NoKeyword;
        }
    }

    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let mut steps: Vec<Step> = Vec::new();
    loop {
        while parser.consume_token(&Token::SemiColon) {}
        let first = parser.peek_token();
        if first.token == Token::EOF && !steps.is_empty() {
            break;
        } else if is_word(&first.token, "OUTPUT") {
            output(&mut parser, &mut steps)?;
        } else if first.token == Token::LParen
            || ["SELECT", "WITH", "VALUES", "FROM"].iter().any(|word| is_word(&first.token, word))
        {
            let mut query = parser.parse_query()?;
            let mut finder =
                FileFinder { usings: &mut usings, names_in_scope: Vec::new(), inputs: Vec::new() };
            if let ControlFlow::Break(mistake) = query.visit(&mut finder) {
                return Err(mistake);
            }
            steps.push(Step {
                at: first.span.start,
                query,
                inputs: finder.inputs,
                outputs: Vec::new(),
            });
        } else {
            return Err(Mistake::at(&first, "SELECT or OUTPUT"));
        }
        if !matches!(parser.peek_token().token, Token::SemiColon | Token::EOF) {
            return Err(Mistake::at(&parser.peek_token(), "`;`"));
        }
    }
    match usings.into_values().next() {
        Some(unused) => Err(Mistake(
            Some(unused.at),
            "USING belongs after a path that is read, in FROM or JOIN".into(),
        )),
        None => Ok(steps),
    }
}

fn output(parser: &mut Parser, steps: &mut [Step]) -> Result<(), Mistake> {
    let [keyword, to, name] = [(); 3].map(|()| parser.next_token());
    if !is_word(&to.token, "TO") {
        return Err(Mistake::at(&to, "TO"));
    }
    let text = quoted(&name.token).ok_or_else(|| Mistake::at(&name, "a path in quotes"))?;
    let at_name = |message: String| Mistake(Some(name.span.start), message);
    let path = FilePath::writable(text).map_err(|error| at_name(error.to_string()))?;
    if steps.iter().flat_map(|step| &step.outputs).any(|(earlier, _)| *earlier == path) {
        return Err(at_name(format!("the script already writes {path}")));
    }
    let format = Format::of_output(text).map_err(at_name)?;
    let step = steps
        .last_mut()
        .ok_or(Mistake(Some(keyword.span.start), "OUTPUT must follow a SELECT".into()))?;
    step.outputs.push((path, format));
    Ok(())
}

/// Finds the quoted table names that are paths, and gives each a table of its own.
struct FileFinder<'a> {
    usings: &'a mut BTreeMap<Location, Using>,
    /// What the enclosing queries define with `WITH`.
    names_in_scope: Vec<Vec<String>>,
    inputs: Vec<Input>,
}

impl FileFinder<'_> {
    fn input(&mut self, name: &Ident) -> Result<Input, Mistake> {
        let at = name.span.start;
        let path: FilePath =
            name.value.parse().map_err(|error| Mistake(Some(at), format!("{error}")))?;
        let extractor = match self.usings.remove(&at) {
            Some(using) => using.extractor()?,
            None => Extractor::by_extension(path.as_str())
                .map_err(|message| Mistake(Some(at), message))?,
        };
        Ok(Input { at, table: format!("input {}", self.inputs.len()), path, extractor })
    }
}

impl VisitorMut for FileFinder<'_> {
    type Break = Mistake;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Mistake> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let name = |name: &Ident| {
            if name.quote_style.is_some() { name.value.clone() } else { name.value.to_lowercase() }
        };
        self.names_in_scope.push(tables.map(|table| name(&table.alias.name)).collect());
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Mistake> {
        self.names_in_scope.pop();
        ControlFlow::Continue(())
    }

    /// A bare `FROM` means every column, and DataFusion would take it for none.
    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Mistake> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection.push(SelectItem::Wildcard(Default::default()));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Mistake> {
        let TableFactor::Table { name: ObjectName(parts), alias, args: None, .. } = table else {
            return ControlFlow::Continue(());
        };
        let is_defined =
            |name: &str| self.names_in_scope.iter().flatten().any(|defined| defined == name);
        match parts.as_mut_slice() {
            [ObjectNamePart::Identifier(name)]
                if name.quote_style.is_some() && !is_defined(&name.value) =>
            {
                let input = match self.input(name) {
                    Ok(input) => input,
                    Err(mistake) => return ControlFlow::Break(mistake),
                };
                name.quote_style = Some('"');
                alias.get_or_insert_with(|| TableAlias {
                    explicit: true,
                    name: name.clone(),
                    columns: Vec::new(),
                    at: None,
                });
                name.value.clone_from(&input.table);
                self.inputs.push(input);
            }
            [ObjectNamePart::Identifier(name)]
                if is_defined(&name.value) || is_defined(&name.value.to_lowercase()) => {}
            parts => {
                let at =
                    parts.first().and_then(ObjectNamePart::as_ident).map(|name| name.span.start);
                let name = ObjectName(parts.to_vec());
                return ControlFlow::Break(Mistake(
                    at,
                    format!("there is no table `{name}`; a path goes in quotes"),
                ));
            }
        }
        ControlFlow::Continue(())
    }
}
