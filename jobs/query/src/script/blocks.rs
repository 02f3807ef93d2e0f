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

fn stretches(script: &str) -> impl Iterator<Item = Stretch> {
    const MARKS: [(&str, &str, Kind); 6] = [
        ("'", "'", Kind::Quoted),
        ("\"", "\"", Kind::Quoted),
        ("`", "`", Kind::Quoted),
        ("--", "\n", Kind::Comment),
        ("/*", "*/", Kind::Comment),
        (BEGIN, END, Kind::Lua),
    ];
    let (bytes, mut start) = (script.as_bytes(), 0);
    std::iter::from_fn(move || {
        let first = script[start..].chars().next()?;
        let opened = MARKS.into_iter().find(|(open, ..)| begins_with(&bytes[start..], open));
        let (kind, end) =
            opened.map_or((Kind::Sql, Some(start + first.len_utf8())), |(open, close, kind)| {
                let end =
                    (start + open.len()..bytes.len()).find(|at| begins_with(&bytes[*at..], close));
                (kind, end.map(|at| at + close.len()).or((close == "\n").then_some(bytes.len())))
            });
        let range = start..end.unwrap_or(bytes.len());
        start = range.end;
        Some(Stretch { kind, range, is_closed: end.is_some() })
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
