//! What a benchmark has found: rounds of each system at one piece of work, side by side.

use std::{fmt, time::Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub async fn seconds<T>(work: impl Future<Output = Result<T>>) -> Result<f64> {
    let began = Instant::now();
    work.await.map(|_| began.elapsed().as_secs_f64())
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "MiB/s")]
    MebibytesPerSecond,
    #[serde(rename = "1/s")]
    PerSecond,
    #[serde(rename = "ms")]
    Milliseconds,
    #[serde(rename = "MiB")]
    Mebibytes,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::MebibytesPerSecond => "MiB/s",
            Self::PerSecond => "a second",
            Self::Milliseconds => "ms",
            Self::Mebibytes => "MiB",
        }
    }

    pub fn is_a_rate(self) -> bool {
        matches!(self, Self::MebibytesPerSecond | Self::PerSecond)
    }

    /// How many times better `ours` is than `theirs`.
    fn advantage(self, ours: f64, theirs: f64) -> f64 {
        if self.is_a_rate() { ours / theirs } else { theirs / ours }
    }
}

/// One system's rounds.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub system: String,
    pub median: f64,
    pub least: f64,
    pub most: f64,
    pub rounds: Vec<f64>,
    /// How many times better the first entry is than this one.
    pub ratio: f64,
    pub share_of_limit: Option<f64>,
}

/// What the machine could do if the work cost nothing else.
#[derive(Serialize, Deserialize)]
pub struct Limit {
    pub what: String,
    pub value: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub work: String,
    pub unit: Unit,
    pub limit: Option<Limit>,
    /// Dunlin's is the first.
    pub entries: Vec<Entry>,
}

impl Comparison {
    pub fn new(
        work: impl Into<String>,
        unit: Unit,
        limit: Option<Limit>,
        rounds: impl IntoIterator<Item = (String, Vec<f64>)>,
    ) -> Self {
        let mut first = None;
        let entry = |(system, rounds): (String, Vec<f64>)| {
            let [least, most] =
                [f64::min, f64::max].map(|pick| rounds.iter().copied().fold(f64::NAN, pick));
            let median = median(rounds.clone());
            let ratio = unit.advantage(*first.get_or_insert(median), median);
            let share_of_limit = limit.as_ref().map(|limit| unit.advantage(median, limit.value));
            Entry { system, median, least, most, rounds, ratio, share_of_limit }
        };
        let entries = rounds.into_iter().map(entry).collect();
        Self { work: work.into(), unit, limit, entries }
    }
}

/// Three significant digits, or all before the point.
fn rounded(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, {}", self.work, self.unit.name())?;
        for (place, entry) in self.entries.iter().enumerate() {
            let spread = format!("({} to {})", rounded(entry.least), rounded(entry.most));
            write!(f, "  {:<34} {:>8} {spread:<20}", entry.system, rounded(entry.median))?;
            if let Some(share) = entry.share_of_limit {
                write!(f, " {:>3.0}% of the limit", 100.0 * share)?;
            }
            if place > 0 {
                write!(f, "   the first is {:.2} times as good", entry.ratio)?;
            }
            writeln!(f)?;
        }
        match &self.limit {
            Some(Limit { what, value }) => {
                writeln!(f, "  the limit is {}: {what}", rounded(*value))
            }
            None => Ok(()),
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub comparisons: Vec<Comparison>,
    /// Whatever is no comparison.
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl From<Value> for Figures {
    fn from(details: Value) -> Self {
        Self { details: details.as_object().cloned().unwrap_or_default(), ..Self::default() }
    }
}

impl From<Comparison> for Figures {
    fn from(comparison: Comparison) -> Self {
        Self { comparisons: vec![comparison], ..Self::default() }
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.comparisons.iter().try_for_each(|comparison| writeln!(f, "{comparison}"))?;
        self.details.iter().try_for_each(|(name, value)| match value {
            Value::Array(items) => items.iter().try_for_each(|item| writeln!(f, "{name}: {item}")),
            value => writeln!(f, "{name}: {value}"),
        })
    }
}

/// Gives each system a turn in each round, so that a machine that drifts does so for all.
pub async fn in_turns<S>(
    systems: &mut [S],
    rounds: usize,
    mut turn: impl AsyncFnMut(&mut S, usize) -> Result<f64>,
) -> Result<Vec<Vec<f64>>> {
    let mut results = vec![Vec::new(); systems.len()];
    for round in 0..rounds {
        for (system, results) in systems.iter_mut().zip(&mut results) {
            super::machine::settle().await;
            results.push(turn(system, round).await?);
        }
    }
    Ok(results)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_higher_rate_and_a_shorter_time_both_count_as_better() {
        let compare = |unit, limit| {
            let rounds = [("ours".into(), vec![9.0, 4.0, 1.0]), ("theirs".into(), vec![2.0])];
            Comparison::new("work", unit, Some(Limit { what: String::new(), value: limit }), rounds)
                .entries
        };
        let (rates, times) = (compare(Unit::PerSecond, 8.0), compare(Unit::Milliseconds, 1.0));
        assert_eq!((rates[0].least, rates[0].median, rates[0].most), (1.0, 4.0, 9.0));
        assert_eq!((rates[1].ratio, rates[0].share_of_limit), (2.0, Some(0.5)));
        assert_eq!((times[1].ratio, times[0].share_of_limit), (0.5, Some(0.25)));
    }
}
