//! The line by which people know a script's jobs.

use crate::{
    bind::Tokens,
    script::{self, Role, is_word},
};

const TITLE_CHARS: usize = 120;

/// The script's first words, without its comment lines and its Lua. Others see it, so where a
/// dataset is registered it leaves out that and the variables, which may hold credentials.
pub fn title(text: &str, statements: &[Tokens]) -> String {
    let is_registration = |it: &Tokens| Role::of(it) == Role::Registration;
    let sql = match statements.iter().any(is_registration) {
        false => script::without_lua(text.trim_start_matches('\u{feff}')),
        true => {
            let shown = statements
                .iter()
                .filter(|it| !is_registration(it) && !is_word(&it[0].token, "DECLARE"));
            shown.flatten().take(TITLE_CHARS).map(|it| format!("{} ", it.token)).collect()
        }
    };
    let lines = sql.lines().filter(|line| !line.trim_start().starts_with("--"));
    let mut chars = lines
        .flat_map(str::split_whitespace)
        .skip_while(|word| *word == ";")
        .flat_map(|word| " ".chars().chain(word.chars()))
        .skip(1);
    let title: String = chars.by_ref().take(TITLE_CHARS).collect();
    title + chars.next().map_or("", |_| "…")
}
