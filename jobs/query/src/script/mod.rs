//! The syntax of scripts.
//!
//! The Lua blocks are cut out, the rest is tokenized once, and each statement is parsed from its
//! tokens: queries by sqlparser, and what SCOPE adds by hand. Every token keeps its place in the
//! text, so errors can point at it.

mod applying;
mod blocks;
mod changing;
mod defining;
mod mistake;
mod role;
mod sql;
mod statement;
mod streaming;
#[cfg(test)]
mod tests;
mod tokens;
mod types;
mod using;

pub use datafusion::sql::sqlparser::tokenizer::Location;
use datafusion::sql::sqlparser::{
    dialect::GenericDialect,
    keywords::Keyword,
    tokenizer::{Token, TokenWithSpan, Tokenizer},
};

pub use self::{
    applying::{Applying, Operand},
    blocks::LuaBlock,
    changing::{Changing, OnDuplicate, Verb},
    defining::{ColumnSpec, Creation, Defining},
    mistake::{Mistake, ScriptError},
    role::{Role, proofread},
    sql::Sql,
    statement::{Output, Recipe, Statement, is_definition},
    streaming::{Alteration, Streaming},
    tokens::{Name, is_word},
    using::Using,
};

pub const MAX_SCRIPT_BYTES: usize = 1 << 20;
const MAX_PLACEHOLDERS: usize = 10_000;

#[derive(Debug, Clone)]
pub struct Text {
    pub text: String,
    /// Of a script that is imported.
    pub file: Option<String>,
}

/// A script's statements are parsed one by one, since each may use the variables before it.
pub struct Outline {
    pub lua: Vec<LuaBlock>,
    pub statements: Vec<Vec<TokenWithSpan>>,
    /// The highest number of a `$1`. Each `?` has become one of those.
    pub placeholders: usize,
}

impl Outline {
    pub fn has_variables(&self) -> bool {
        self.statements
            .iter()
            .flatten()
            .any(|it| is_variable(&it.token) || is_word(&it.token, "DECLARE"))
    }
}

fn is_variable(token: &Token) -> bool {
    matches!(token, Token::Placeholder(_))
        || matches!(token, Token::Word(word) if word.value.starts_with('@'))
}

/// `n<@most` compares with a variable. The operator `<@` needs a space after it.
fn free_variables(tokens: &mut [TokenWithSpan]) {
    for second in 1..tokens.len() {
        if let [
            TokenWithSpan { token: operator @ Token::ArrowAt, span: before },
            TokenWithSpan { token: Token::Word(word), span },
        ] = &mut tokens[second - 1..=second]
            && before.end == span.start
            && word.quote_style.is_none()
        {
            (*operator, word.value, word.keyword) =
                (Token::Lt, format!("@{}", word.value), Keyword::NoKeyword);
        }
    }
}

fn number_placeholders(tokens: &mut [TokenWithSpan]) -> Result<usize, Mistake> {
    let (mut marks, mut highest) = (0, 0);
    for TokenWithSpan { token, span } in tokens {
        let Token::Placeholder(name) = token else { continue };
        if name == "?" {
            marks += 1;
            *name = format!("${marks}");
        } else if let Some(number) = name.get(1..).and_then(|it| it.parse::<usize>().ok()) {
            (*name, highest) = (format!("${number}"), highest.max(number));
        }
        if marks > 0 && highest > 0 {
            return Err(Mistake::new(span.start, "parameters are either all `?` or all numbered"));
        } else if marks.max(highest) > MAX_PLACEHOLDERS {
            return Err(Mistake::new(
                span.start,
                format!("a script has at most {MAX_PLACEHOLDERS} parameters"),
            ));
        }
    }
    Ok(marks.max(highest))
}

impl Text {
    pub fn new(text: &str, file: Option<String>) -> Self {
        Self { text: text.strip_prefix('\u{feff}').unwrap_or(text).into(), file }
    }

    pub fn blame(&self, Mistake(at, message): Mistake) -> ScriptError {
        ScriptError::new(self, at, message)
    }

    pub fn outline(&self) -> Result<Outline, Mistake> {
        if self.text.len() > MAX_SCRIPT_BYTES {
            let message =
                format!("the script is longer than the limit of {MAX_SCRIPT_BYTES} bytes");
            return Err(Mistake::new(Location::new(1, 1), message));
        }
        let (sql, lua) = blocks::separate(&self.text)?;
        let tokens = Tokenizer::new(&GenericDialect, &sql).tokenize_with_location();
        let mut tokens = tokens.map_err(|error| Mistake::new(error.location, error.message))?;
        tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
        for token in &mut tokens {
            // It is a column of LogExtractor, and there are no SQL users for it to be a function of.
            if let Token::Word(word) = &mut token.token
                && word.keyword == Keyword::USER
            {
                word.keyword = Keyword::NoKeyword;
            }
        }
        free_variables(&mut tokens);
        let placeholders = number_placeholders(&mut tokens)?;
        let statements = tokens.split_inclusive(|token| token.token == Token::SemiColon);
        let statements = statements.filter(|it| it[0].token != Token::SemiColon).map(<[_]>::to_vec);
        Ok(Outline { lua, statements: statements.collect(), placeholders })
    }
}

pub fn without_lua(script: &str) -> String {
    blocks::separate(script).map(|(sql, _)| sql).unwrap_or_default()
}

/// Whether it has `?` or `$1`.
pub fn has_placeholders(script: &str) -> bool {
    Text::new(script, None).outline().is_ok_and(|outline| outline.placeholders > 0)
}

/// Whether a later script could use anything that this one names.
pub fn defines_anything(script: &str) -> bool {
    Text::new(script, None).outline().is_ok_and(|Outline { lua, statements, .. }| {
        !lua.is_empty() || statements.iter().any(|tokens| is_definition(tokens))
    })
}

/// Whether it ends where a statement, a block or a transaction does, so that a shell may run it.
pub fn is_complete(script: &str) -> bool {
    let statements = Text::new(script, None).outline().map(|it| it.statements).unwrap_or_default();
    let bounds = statements.iter().map(|it| Role::of(it));
    let last = bounds.rev().find(|it| matches!(it, Role::Begin | Role::Commit | Role::Rollback));
    blocks::ends_whole(script) && last != Some(Role::Begin)
}
