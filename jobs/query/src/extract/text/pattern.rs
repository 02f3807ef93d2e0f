//! Lines that match a regular expression, whose named groups are the columns.

use regex::{CaptureLocations, Regex};
use serde::{Deserialize, Serialize};

use super::{Decoded, Decoder, Sample, columns, guessed};
use crate::{
    Error,
    cell::{Columns, Guess, Spelling},
    extract::{Attribute, Wanted},
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Pattern(String);

/// Each with its number among all the groups.
fn named_groups(regex: &Regex) -> Vec<(usize, &str)> {
    regex.capture_names().enumerate().filter_map(|(number, name)| Some((number, name?))).collect()
}

impl Pattern {
    pub fn new(text: &str) -> Result<Self, String> {
        match Regex::new(text) {
            Ok(regex) if named_groups(&regex).is_empty() => {
                Err("one with named groups, as in (?<user>\\w+)".into())
            }
            Ok(_) => Ok(Self(text.into())),
            Err(error) => {
                let error = error.to_string();
                Err(format!(
                    "a regular expression ({})",
                    error.rsplit("error: ").next().unwrap_or_default()
                ))
            }
        }
    }

    fn regex(&self) -> Result<Regex, Error> {
        Regex::new(&self.0).map_err(|error| Error::Failed(error.to_string()))
    }

    pub(super) fn attributes(
        &self,
        sample: &Sample,
        given: Spelling,
    ) -> Result<Vec<Attribute>, Error> {
        let regex = self.regex()?;
        let groups = named_groups(&regex);
        let mut guesses = vec![Guess::new(given); groups.len()];
        for line in sample.lines() {
            let Some(found) = regex.captures(&line) else { continue };
            for (guess, (number, _)) in guesses.iter_mut().zip(&groups) {
                guess.see(found.get(*number).map_or("", |it| it.as_str()));
            }
        }
        Ok(guessed(groups.iter().map(|(_, name)| *name), &guesses, given))
    }

    pub(super) fn columns(&self, wanted: &[Wanted]) -> Result<impl Decoder + use<>, Error> {
        let regex = self.regex()?;
        let named = named_groups(&regex);
        let groups = wanted.iter().filter_map(|it| Some(named.get(it.position)?.0)).collect();
        Ok(Matches { found: regex.capture_locations(), regex, groups, columns: columns(wanted) })
    }
}

struct Matches {
    regex: Regex,
    found: CaptureLocations,
    groups: Vec<usize>,
    columns: Columns,
}

impl Decoder for Matches {
    fn push(&mut self, line: &str) -> Result<(), String> {
        self.regex.captures_read(&mut self.found, line).ok_or("it does not match the pattern")?;
        let text = |position: usize| {
            self.found.get(self.groups[position]).map(|(start, end)| &line[start..end])
        };
        self.columns.push(|position, column| column.push_option(text(position)))
    }

    fn finish(&mut self) -> Result<Decoded, Error> {
        Ok(self.columns.finish()?.into())
    }
}
