//! Telling Lua from SQL, before either is tokenized.

use std::ops::Range;

use super::{Location, Mistake};

const BEGIN: &str = "#LUA";
const END: &str = "#ENDLUA";

pub struct LuaBlock {
    pub first_line: u64,
    pub source: String,
}

#[derive(PartialEq)]
enum Kind {
    Sql,
    Quoted,
    Comment,
    Lua,
}

struct Stretch {
    kind: Kind,
    range: Range<usize>,
    is_closed: bool,
}

fn begins_with(text: &[u8], mark: &str) -> bool {
    text.get(..mark.len()).is_some_and(|front| front.eq_ignore_ascii_case(mark.as_bytes()))
}

/// `$$` or `$tag$`, if `text` begins with one.
fn dollar_mark(text: &str) -> Option<&str> {
    let after_tag =
        text.strip_prefix('$')?.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_');
    Some(&text[..text.len() - after_tag.strip_prefix('$')?.len()])
}

/// Of the `E'…'` that `text` begins with, in which a backslash escapes.
fn escaped_length(text: &[u8]) -> Option<usize> {
    let mut at = 2;
    loop {
        at += match text.get(at..)? {
            [b'\\', ..] | [b'\'', b'\'', ..] => 2,
            [b'\'', ..] => return Some(at + 1),
            _ => 1,
        };
    }
}

/// Of the `/* … */` that `text` begins with, which may have others in it.
fn comment_length(text: &[u8]) -> Option<usize> {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 {
        (at, depth) = match text.get(at..)? {
            [b'/', b'*', ..] => (at + 2, depth + 1),
            [b'*', b'/', ..] => (at + 2, depth - 1),
            _ => (at + 1, depth),
        };
    }
    Some(at)
}

/// What `text` begins with unless that is plain SQL, and its length if it is closed. Quotes and
/// comments must end where the tokenizer ends them.
fn opened(text: &str, is_in_word: bool) -> Option<(Kind, Option<usize>)> {
    let bytes = text.as_bytes();
    let through = |from: usize, close: &str| {
        (from..bytes.len()).find(|at| begins_with(&bytes[*at..], close)).map(|at| at + close.len())
    };
    Some(match bytes {
        [b'\'' | b'"' | b'`', ..] => (Kind::Quoted, through(1, &text[..1])),
        [b'e' | b'E', b'\'', ..] if !is_in_word => (Kind::Quoted, escaped_length(bytes)),
        [b'$', ..] if !is_in_word => {
            let mark = dollar_mark(text)?;
            (Kind::Quoted, text[mark.len()..].find(mark).map(|at| at + 2 * mark.len()))
        }
        [b'-', b'-', ..] => (Kind::Comment, through(2, "\n").or(Some(bytes.len()))),
        [b'/', b'*', ..] => (Kind::Comment, comment_length(bytes)),
        _ if begins_with(bytes, BEGIN) => (Kind::Lua, through(BEGIN.len(), END)),
        _ => return None,
    })
}

fn stretches(script: &str) -> impl Iterator<Item = Stretch> {
    let (mut start, mut is_in_word) = (0, false);
    std::iter::from_fn(move || {
        let rest = &script[start..];
        let first = rest.chars().next()?;
        let (kind, length) =
            opened(rest, is_in_word).unwrap_or((Kind::Sql, Some(first.len_utf8())));
        is_in_word = kind == Kind::Sql && (first.is_alphanumeric() || "_$@#".contains(first));
        let range = start..start + length.unwrap_or(rest.len());
        start = range.end;
        Some(Stretch { kind, range, is_closed: length.is_some() })
    })
}

/// The script with each block blanked, and the blocks.
pub fn separate(script: &str) -> Result<(String, Vec<LuaBlock>), Mistake> {
    let (mut sql, mut blocks, mut line) = (String::new(), Vec::new(), 1);
    for Stretch { kind, range, is_closed } in stretches(script) {
        let text = &script[range];
        if kind != Kind::Lua {
            sql += text;
        } else if is_closed {
            blocks.push(LuaBlock {
                first_line: line,
                source: text[BEGIN.len()..text.len() - END.len()].into(),
            });
            sql.push(';');
            sql.extend(text.chars().skip(1).map(|c| if c == '\n' { c } else { ' ' }));
        } else {
            let column = sql.chars().rev().take_while(|c| *c != '\n').count() as u64 + 1;
            return Err(Mistake::new(Location::new(line, column), "this block has no #ENDLUA"));
        }
        line += text.matches('\n').count() as u64;
    }
    Ok((sql, blocks))
}

/// Whether it ends where a statement or a block does.
pub fn ends_whole(script: &str) -> bool {
    let counts = |it: &Stretch| {
        !it.is_closed || it.kind != Kind::Comment && !script[it.range.clone()].trim().is_empty()
    };
    let last = stretches(script).filter(counts).last();
    last.is_none_or(|it| it.is_closed && (it.kind == Kind::Lua || &script[it.range] == ";"))
}
