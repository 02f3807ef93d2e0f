//! Keeping a script's definitions as text, for the continuous queries that are planned with them.
//!
//! A whole script is never kept: it may hold rows, and a dataset's credentials.

use std::collections::BTreeSet;

use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};

use crate::{script::Statement, stream::Source, user::Chunk};

/// A statement that gives a name its meaning, or takes that away.
pub struct Naming {
    name: String,
    is_function: bool,
    text: String,
    /// The path and the text of each script that was read for it.
    pub imports: Vec<(String, String)>,
}

/// A statement, so written that it is tokenized the same again.
pub fn text_of(tokens: &[TokenWithSpan]) -> String {
    let quoted = |text: &str, mark: char| {
        format!("{mark}{}{mark}", text.replace(mark, &format!("{mark}{mark}")))
    };
    let spelled = |token: &Token| match token {
        Token::SingleQuotedString(text)
        | Token::EscapedStringLiteral(text)
        | Token::NationalStringLiteral(text)
        | Token::UnicodeStringLiteral(text) => quoted(text, '\''),
        Token::Word(word) => match word.quote_style {
            Some(mark) => quoted(&word.value, mark),
            None => word.value.clone(),
        },
        other => other.to_string(),
    };
    let tokens = tokens.iter().map(|it| &it.token).filter(|it| **it != Token::SemiColon);
    tokens.map(spelled).collect::<Vec<_>>().join(" ") + ";\n"
}

fn words(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|it| !it.is_empty()).map(str::to_lowercase).collect()
}

impl Naming {
    pub fn of(statement: &Statement, text: String) -> Option<Self> {
        let (name, is_function) = match statement {
            Statement::Rowset(Some(name), _)
            | Statement::CreateView { name, .. }
            | Statement::DropView { name, .. } => (name, false),
            Statement::CreateFunction { name, .. } => (name, true),
            _ => return None,
        };
        Some(Self { name: name.text.clone(), is_function, text, imports: Vec::new() })
    }
}

/// Those of `namings` that `sql` may depend on. It goes by words, and so may take one too many.
pub fn source_of(sql: &str, namings: &[Naming], lua: &[Chunk]) -> Source {
    let (mut used, mut needed) = (words(sql), Vec::<&Naming>::new());
    for naming in namings.iter().rev() {
        if words(&naming.name).is_subset(&used) {
            used.extend(words(&naming.text));
            needed.push(naming);
        }
    }
    let mut source = Source::default();
    for naming in needed.iter().rev() {
        source.script.push_str(&naming.text);
        source.imports.extend(naming.imports.iter().cloned());
    }
    if needed.iter().any(|it| it.is_function) {
        source.script.extend(lua.iter().map(|it| format!("#LUA{}#ENDLUA\n", it.source)));
    }
    source
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::script::Text;

    #[test]
    fn a_source_has_the_definitions_that_a_query_needs_and_no_others() {
        let script = r#"CREATE FUNCTION f(long) RETURNS long USING LUA; other = SELECT 1;
            a = SELECT f(n) AS "x""y", 'it''s' FROM s; CREATE VIEW b AS FROM A"#;
        let naming = |tokens: Vec<TokenWithSpan>| {
            let text = text_of(&tokens);
            Naming::of(&Statement::parse(tokens).unwrap(), text)
        };
        let statements = Text::new(script, None).outline().unwrap().statements;
        let namings: Vec<_> = statements.into_iter().filter_map(naming).collect();
        let lua = [Chunk { first_line: 1, source: " f = math.abs ".into() }];
        assert_eq!(source_of("SELECT n FROM s", &namings, &lua).script, "");
        let source = source_of("SELECT * FROM b", &namings, &lua);
        let lines = [
            "CREATE FUNCTION f ( long ) RETURNS long USING LUA;",
            r#"a = SELECT f ( n ) AS "x""y" , 'it''s' FROM s;"#,
            "CREATE VIEW b AS FROM A;",
            "#LUA f = math.abs #ENDLUA",
        ];
        assert_eq!(Vec::from_iter(source.script.lines()), lines);
    }
}
