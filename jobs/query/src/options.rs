//! The values in `USING Name(option = value, …)`.

use std::{str::FromStr, time::Duration};

use bytesize::ByteSize;

use crate::{
    error::{excerpt, no_such},
    script::{Location, Mistake},
};

pub struct Given {
    pub at: Location,
    /// `None` for a value that stands alone.
    pub name: Option<String>,
    pub value: String,
}

/// Each option is known where it is taken. Mistakes are kept until [`Options::finish`].
pub struct Options {
    at: Location,
    given: Vec<Given>,
    known: Vec<&'static str>,
    mistake: Option<Mistake>,
}

impl Options {
    pub fn new(at: Location, given: Vec<Given>) -> Self {
        Self { at, given, known: Vec::new(), mistake: None }
    }

    /// What [`Options::given`] has returned, as the catalog keeps it. Mistakes are put at `at`.
    pub fn stored(at: Location, stored: &[(Option<String>, String)]) -> Self {
        let given = stored.iter().cloned().map(|(name, value)| Given { at, name, value });
        Self::new(at, given.collect())
    }

    /// Those that have not been taken, as they were written.
    pub fn given(&self) -> Vec<(Option<String>, String)> {
        self.given.iter().map(|it| (it.name.clone(), it.value.clone())).collect()
    }

    /// On a wrong value, `parse` says what it must be.
    pub fn take_all<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        self.known.push(name);
        let is_it =
            |it: &mut Given| it.name.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(name));
        let mut values = Vec::new();
        for Given { at, value, .. } in self.given.extract_if(.., is_it) {
            match parse(&value) {
                Ok(value) => values.push(value),
                Err(wanted) => {
                    let message = format!("{name} must be {wanted}, not '{}'", excerpt(&value));
                    self.mistake.get_or_insert(Mistake::new(at, message));
                }
            }
        }
        values
    }

    pub fn take<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        let mut values = self.take_all(name, parse);
        if values.len() > 1 {
            self.mistake.get_or_insert(Mistake::new(self.at, format!("{name} is given twice")));
        }
        values.pop()
    }

    /// This one may be given first, without its name.
    pub fn require<T>(
        &mut self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Option<T> {
        self.given.first_mut().map(|first| first.name.get_or_insert(name.into()));
        let value = self.take(name, parse);
        if value.is_none() {
            self.mistake
                .get_or_insert(Mistake::new(self.at, format!("it needs a {name}, in parentheses")));
        }
        value
    }

    pub fn flag(&mut self, name: &'static str) -> Option<bool> {
        self.take(name, choice([("true", true), ("false", false)]))
    }

    pub fn finish(self) -> Result<(), Mistake> {
        let unknown = self.given.into_iter().next().map(|Given { at, name, .. }| match name {
            Some(name) => Mistake::new(at, no_such("option", &name, self.known)),
            None => Mistake::new(at, "this value needs a name, as in (on_error = 'skip')"),
        });
        self.mistake.or(unknown).map_or(Ok(()), Err)
    }
}

pub fn choice<T: Copy, const N: usize>(
    choices: [(&str, T); N],
) -> impl Fn(&str) -> Result<T, String> {
    move |text| {
        let found = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
        found
            .map(|(_, it)| *it)
            .ok_or_else(|| choices.map(|(name, _)| format!("'{name}'")).join(" or "))
    }
}

pub fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| "a whole number".into())
}

pub fn ascii(text: &str) -> Result<u8, String> {
    match text.as_bytes() {
        b"\\t" | b"tab" => Ok(b'\t'),
        [byte] if !matches!(byte, b'\n' | b'\r') => Ok(*byte),
        _ => Err("one ASCII character, or '\\t'".into()),
    }
}

pub fn duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text)
        .ok()
        .filter(|it| !it.is_zero())
        .ok_or("a time, such as '30s'".into())
}

pub fn size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>().ok().and_then(|it| usize::try_from(it.as_u64()).ok());
    bytes.filter(|it| *it >= 1 << 20).ok_or("a size of '1MiB' or more".into())
}
