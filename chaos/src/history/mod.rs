//! All that a run has seen. The checkers and the report need nothing else.
//!
//! It is saved as JSON lines. Each is an object with one key, which names its type: `heading`
//! first, then `call`, `fault`, `job`, `banking`, `streaming`, `gauge` and `mishap`, and `rest`. Only
//! `streaming` lines must keep their order. The heading has the number of the `format`.

mod bank;
mod call;
mod content;
mod facts;
mod recorder;
mod streams;

use std::{
    fmt,
    io::{BufRead, Write},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::recorder::{Lasting, Recorder};
pub use self::{
    bank::{Banking, Books, Deed},
    call::{Answer, Call, Condition, Disks, Fate, Receipt, Request, Sighting},
    content::Content,
    facts::{Ending, Fault, Gauge, Heading, Job, Rest},
    streams::Streaming,
};

/// Raised whenever a saved history would be misread.
const FORMAT: u64 = 1;

/// Microseconds since the run began. No two things are recorded at the same one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    /// A year. Arithmetic on times may count on this.
    const LATEST: Self = Self(366 * 24 * 3600 * 1_000_000);

    #[must_use]
    pub fn plus(self, span: Duration) -> Self {
        Self(self.0 + span.as_micros() as u64)
    }

    pub fn until(self, later: Self) -> Duration {
        Duration::from_micros(later.0.saturating_sub(self.0))
    }

    pub fn seconds(self) -> f64 {
        self.0 as f64 / 1e6
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3} s", self.seconds())
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct History {
    pub heading: Heading,
    pub calls: Vec<Call>,
    pub faults: Vec<Fault>,
    pub jobs: Vec<Job>,
    pub bank: Vec<Banking>,
    pub streams: Vec<Streaming>,
    pub gauges: Vec<Gauge>,
    /// What kept the run from going on, such as a node that panicked.
    pub mishaps: Vec<String>,
    /// `None` if the run did not get that far.
    pub rest: Option<Rest>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Heading(Heading),
    Call(Call),
    Fault(Fault),
    Job(Job),
    Banking(Banking),
    Streaming(Streaming),
    Gauge(Gauge),
    Mishap(String),
    Rest(Rest),
}

impl History {
    pub fn operations(&self) -> usize {
        let pushes = self.streams.iter().filter(|it| matches!(it, Streaming::Push { .. }));
        self.calls.len() + self.jobs.len() + self.bank.len() + pushes.count()
    }

    pub fn write(&self, mut to: impl Write) -> std::io::Result<()> {
        let mut first = serde_json::to_value(Line::Heading(self.heading.clone()))?;
        first["heading"]["format"] = json!(FORMAT);
        writeln!(to, "{first}")?;
        let lines = self
            .faults
            .iter()
            .cloned()
            .map(Line::Fault)
            .chain(self.calls.iter().cloned().map(Line::Call))
            .chain(self.jobs.iter().cloned().map(Line::Job))
            .chain(self.bank.iter().cloned().map(Line::Banking))
            .chain(self.streams.iter().cloned().map(Line::Streaming))
            .chain(self.gauges.iter().copied().map(Line::Gauge))
            .chain(self.mishaps.iter().cloned().map(Line::Mishap))
            .chain(self.rest.clone().map(Line::Rest));
        for line in lines {
            serde_json::to_writer(&mut to, &line)?;
            writeln!(to)?;
        }
        to.flush()
    }

    pub fn read(from: impl BufRead) -> Result<Self> {
        let mut history = None;
        for (number, line) in from.lines().enumerate() {
            let add = || match (line?.trim_start_matches('\u{feff}').trim(), &mut history) {
                ("", _) => Ok(()),
                (line, history) => Self::add(history, line),
            };
            add().with_context(|| format!("line {}", number + 1))?;
        }
        history.context("it is empty")
    }

    fn add(history: &mut Option<Self>, line: &str) -> Result<()> {
        // First, since the rest of another format's heading may not parse.
        if history.is_none() {
            let first: Value = serde_json::from_str(line)?;
            if let Some(format) = first["heading"].get("format") {
                ensure!(
                    format.as_u64() == Some(FORMAT),
                    "it has format {format}, and this dunlin-chaos reads format {FORMAT}; use the release that wrote it"
                );
            }
        }
        let line: Line = serde_json::from_str(line)?;
        if let Line::Call(Call { began, ended, .. })
        | Line::Fault(Fault { began, ended, .. })
        | Line::Banking(Banking { began, ended, .. })
        | Line::Job(Job { began, ended, .. }) = line
        {
            ensure!(began <= ended, "it ends before it begins");
            ensure!(ended <= Time::LATEST, "times are microseconds since the run began");
        }
        match (history, line) {
            (history @ None, Line::Heading(heading)) => {
                *history = Some(Self { heading, ..Self::default() })
            }
            (None, _) => bail!("a history begins with its heading"),
            (Some(_), Line::Heading(_)) => bail!("a second history begins here"),
            (Some(history), Line::Call(call)) => history.calls.push(call),
            (Some(history), Line::Fault(fault)) => history.faults.push(fault),
            (Some(history), Line::Job(job)) => history.jobs.push(job),
            (Some(history), Line::Banking(banking)) => history.bank.push(banking),
            (Some(history), Line::Streaming(entry)) => history.streams.push(entry),
            (Some(history), Line::Gauge(gauge)) => history.gauges.push(gauge),
            (Some(history), Line::Mishap(mishap)) => history.mishaps.push(mishap),
            (Some(history), Line::Rest(rest)) => history.rest = Some(rest),
        }
        Ok(())
    }
}
