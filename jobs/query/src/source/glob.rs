//! Paths with wildcards, and the columns that paths give.
//!
//! `*`, `?` and `[a-z]` match within a name and `**` across folders. `{a,b}` is either text, and
//! `{name}` is any part of a name, which becomes a column.

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use regex::Regex;

/// How Hive writes NULL.
const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
const ESCAPED: &AsciiSet = &CONTROLS
    .add(b'/')
    .add(b'\\')
    .add(b'%')
    .add(b'=')
    .add(b':')
    .add(b'*')
    .add(b'?')
    .add(b'"')
    .add(b'\'')
    .add(b'#')
    .add(b'[')
    .add(b']')
    .add(b'{')
    .add(b'}');

/// A column of a path, and its value.
pub type Label = (String, Option<String>);

/// A name or a value as part of a Hive folder's name.
pub fn percent_encoded(value: Option<&str>) -> String {
    value.map_or(NULL.into(), |value| utf8_percent_encode(value, ESCAPED).to_string())
}

pub struct Glob {
    /// All that it matches begins so. Without a wildcard it is the whole path.
    pub prefix: String,
    pub has_wildcards: bool,
    /// Its last group is what lies beneath a folder that matches.
    regex: Regex,
    names: Vec<String>,
    /// Whether it spells out a name that would otherwise be passed over.
    wants_hidden: bool,
    depth: usize,
}

pub struct Match {
    pub labels: Vec<Label>,
    /// If so, it is the file's folder that matches.
    pub is_beneath: bool,
}

fn has_hidden_name(path: &str) -> bool {
    path.split('/').any(|name| name.starts_with(['.', '_']) && !name.contains('='))
}

impl Glob {
    /// `text` begins with a slash.
    pub fn new(text: &str) -> Result<Self, String> {
        let (mut pattern, mut names, mut prefix, mut has_wildcards) =
            (String::new(), Vec::new(), String::new(), false);
        let mut rest = text.strip_suffix('/').unwrap_or(text);
        while let Some(first) = rest.chars().next() {
            let after = &rest[first.len_utf8()..];
            let closed_by =
                |close| after.split_once(close).filter(|(inside, _)| !inside.is_empty());
            let (wildcard, next) = match (first, closed_by('}'), closed_by(']')) {
                ('*', ..) if after.starts_with("*/") => ("(?:.*/)?".into(), &after[2..]),
                ('*', ..) if after.starts_with('*') => (".*".into(), &after[1..]),
                ('*', ..) => ("[^/]*".into(), after),
                ('?', ..) => ("[^/]".into(), after),
                ('{', Some((choices, next)), _) if choices.contains(',') => {
                    let choice = |it| regex::escape(it).replace(r"\*", "[^/]*");
                    (
                        format!(
                            "(?:{})",
                            choices.split(',').map(choice).collect::<Vec<_>>().join("|")
                        ),
                        next,
                    )
                }
                ('{', Some((name, _)), _) if names.iter().any(|it| it == name) => {
                    return Err(format!("{{{name}}} is in the path twice"));
                }
                ('{', Some((name, next)), _) => {
                    names.push(name.to_owned());
                    ("([^/]+?)".into(), next)
                }
                ('[', _, Some((class, next))) => {
                    let (not, class) =
                        class.strip_prefix(['!', '^']).map_or(("", class), |class| ("^/", class));
                    (format!("[{not}{}]", regex::escape(class).replace(r"\-", "-")), next)
                }
                _ => {
                    let is_escape = first == '\\' && after.starts_with(['*', '?', '[', '{', '\\']);
                    let (literal, next) =
                        if is_escape { after.split_at(1) } else { rest.split_at(first.len_utf8()) };
                    prefix += if has_wildcards { "" } else { literal };
                    (pattern, rest) = (pattern + &regex::escape(literal), next);
                    continue;
                }
            };
            (pattern, rest, has_wildcards) = (pattern + &wildcard, next, true);
        }
        let regex = Regex::new(&format!("(?s)^{pattern}(/.*)?$"))
            .map_err(|_| "the path is no valid glob")?;
        let slashes = |text: &str| text.matches('/').count();
        // Escapes make `text` longer than `prefix`, so only their slashes line up.
        let wants_hidden =
            has_wildcards && text.split('/').skip(slashes(&prefix)).any(has_hidden_name);
        let depth =
            if text.contains("**") { usize::MAX } else { slashes(text) + 1 - slashes(&prefix) };
        Ok(Self { prefix, has_wildcards, regex, names, wants_hidden, depth })
    }

    /// How far beneath [`Glob::folder`] a file may lie that matches.
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// Where all its matches lie, with a slash at the end.
    pub fn folder(&self) -> String {
        let end = if self.has_wildcards {
            self.prefix.rfind('/').unwrap_or(0)
        } else {
            self.prefix.len()
        };
        format!("{}/", &self.prefix[..end])
    }

    /// Names that begin with `.` or `_`, such as `_SUCCESS`, are no data.
    pub fn matches(&self, path: &str) -> Option<Match> {
        let is_hidden = !self.wants_hidden
            && has_hidden_name(path.get(self.folder().len()..).unwrap_or_default());
        let found = self.regex.captures(path).filter(|_| !is_hidden)?;
        let own = self.names.iter().enumerate().map(|(number, name)| {
            let value = &found[number + 1];
            (
                name.clone(),
                Some(value.strip_prefix(&format!("{name}=")).unwrap_or(value).to_owned()),
            )
        });
        let mut labels = hive_labels(path);
        labels.splice(
            0..0,
            own.filter(|(name, _)| labels.iter().all(|(it, _)| it != name)).collect::<Vec<_>>(),
        );
        Some(Match { labels, is_beneath: found.get(self.names.len() + 1).is_some() })
    }
}

pub fn hive_labels(path: &str) -> Vec<Label> {
    let decoded =
        |text: &str| percent_decode_str(text).decode_utf8().map_or(text.to_owned(), String::from);
    let folders = path.rsplit_once('/').unwrap_or_default().0.split('/');
    let pairs =
        folders.filter_map(|name| name.split_once('=')).filter(|(name, _)| !name.is_empty());
    pairs.map(|(name, value)| (decoded(name), (value != NULL).then(|| decoded(value)))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_as_in_a_shell_and_names_become_columns() {
        for (glob, path, expected) in [
            ("/in/*.csv", "/in/a.csv", Some("")),
            ("/in/*.csv", "/in/x/a.csv", None),
            ("/in/**/*.csv", "/in/a.csv", Some("")),
            ("/in/**/*.csv", "/in/x/y/a.csv", Some("")),
            ("/in/a?[0-9].{csv,tsv}", "/in/ab7.tsv", Some("")),
            ("/in/[!a].csv", "/in/a.csv", None),
            (r"/in/\*.csv", "/in/a.csv", None),
            (r"/in/\{a}.csv", "/in/{a}.csv", Some("")),
            (r"/\*é/*", "/*é/a", Some("")),
            (r"/\*\*/_a/*", "/**/_a/_SUCCESS", None),
            ("/in/*", "/in/_SUCCESS", None),
            ("/in/_*", "/in/_SUCCESS", Some("")),
            ("/in/{day}/{host}.log", "/in/31/a.b.log", Some("day=31 host=a.b")),
            ("/in/{day}/*", "/in/day=a%2Fb/x", Some("day=a/b")),
            ("/in", "/in/k=__HIVE_DEFAULT_PARTITION__/x", Some("k=NULL")),
            ("/in", "/in2/x", None),
        ] {
            let show =
                |(name, value): &Label| format!("{name}={}", value.as_deref().unwrap_or("NULL"));
            let found = Glob::new(glob).unwrap().matches(path);
            let labels = found.map(|it| it.labels.iter().map(show).collect::<Vec<_>>().join(" "));
            assert_eq!(labels.as_deref(), expected, "{glob} on {path}");
        }
    }
}
