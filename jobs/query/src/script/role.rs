//! What a statement is for, as far as its first words tell. That decides when it is carried out.

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use super::{Mistake, Statement, is_variable, is_word, tokens::Tokens};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Begin,
    Commit,
    Rollback,
    /// Of rows.
    Change,
    /// It makes, alters or drops a table.
    Definition,
    /// Of a dataset, and so perhaps with credentials.
    Registration,
    Output,
    Other,
}

/// Whether the source of a `COPY` ends at `INTO`, and not at `TO`.
fn copies_into(tokens: &[TokenWithSpan]) -> bool {
    let mut rest = Tokens(tokens.iter().cloned().collect());
    rest.copy_source();
    rest.is_at(&["INTO"])
}

impl Role {
    pub fn of(all: &[TokenWithSpan]) -> Self {
        let mut tokens: Vec<_> =
            all.iter().map(|it| &it.token).filter(|it| **it != Token::SemiColon).take(6).collect();
        let is = |token: Option<&&Token>, words: &str| {
            token.is_some_and(|it| words.split(' ').any(|word| is_word(it, word)))
        };
        if is(tokens.get(1), "OR") && is(tokens.get(2), "REPLACE") {
            tokens.drain(1..3);
        }
        let (first, second) = (tokens.first(), tokens.get(1));
        let is_alone = tokens.len() == 1 || tokens.len() == 2 && is(second, "TRANSACTION WORK");
        match () {
            () if second == Some(&&Token::Eq) => Self::Other,
            () if is_alone && is(first, "BEGIN START") => Self::Begin,
            () if is_alone && is(first, "COMMIT") => Self::Commit,
            () if is_alone && is(first, "ROLLBACK") => Self::Rollback,
            () if is(first, "INSERT UPSERT REPLACE UPDATE DELETE TRUNCATE") => Self::Change,
            () if is(first, "CREATE") && is(second, "DATASET") => Self::Registration,
            () if is(first, "CREATE DROP")
                && is(second, "DATASET MUTABLE DATAFRAME TABLE STREAM QUERY") =>
            {
                Self::Definition
            }
            () if is(first, "ALTER COMPACT PAUSE RESUME")
                || is(first, "COPY") && copies_into(all) =>
            {
                Self::Definition
            }
            () if is(first, "OUTPUT COPY") => Self::Output,
            () => Self::Other,
        }
    }

    /// Whether what follows it may see other tables than what comes before.
    pub fn has_effect(self) -> bool {
        !matches!(self, Self::Output | Self::Other)
    }
}

/// Checks the script's transactions, and the syntax of each statement that has no variables.
pub fn proofread(statements: &[Vec<TokenWithSpan>]) -> Result<(), Mistake> {
    let mut begun = None;
    for tokens in statements {
        let (at, role) = (tokens[0].span.start, Role::of(tokens));
        let wrong = |message: &str| Err(Mistake::new(at, message));
        match (role, begun) {
            (Role::Begin, None) => begun = Some(at),
            (Role::Begin, Some(_)) => return wrong("a transaction has begun already"),
            (Role::Commit | Role::Rollback, Some(_)) => begun = None,
            (Role::Commit | Role::Rollback, None) => {
                return wrong("no transaction has begun; BEGIN and COMMIT go in one script");
            }
            (Role::Definition | Role::Registration | Role::Output, Some(_)) => {
                return wrong(
                    "a transaction only reads and changes rows; this goes before BEGIN or after COMMIT",
                );
            }
            _ if statements.len() > 1 && !tokens.iter().any(|it| is_variable(&it.token)) => {
                drop(Statement::parse(tokens.clone())?)
            }
            _ => {}
        }
    }
    begun.map_or(Ok(()), |at| {
        Err(Mistake::new(at, "this transaction has no COMMIT; BEGIN and COMMIT go in one script"))
    })
}
