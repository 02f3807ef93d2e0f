//! What a history shows, for people: a few lines of text, and a page.

mod chart;
mod page;
mod stalls;

use std::{
    fmt,
    fs::{self, File},
    io::BufWriter,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{Guarantee, Violation, check, history::History};

pub struct Report<'a> {
    history: &'a History,
    pub violations: Vec<Violation>,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Held,
    Broken,
    NotTested,
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Held => "held",
            Self::Broken => "broken",
            Self::NotTested => "not tested",
        }
    }
}

impl<'a> Report<'a> {
    pub fn of(history: &'a History) -> Self {
        Self { history, violations: check(history) }
    }

    pub fn json(&self) -> Value {
        let (operations, faults) = (self.history.operations(), self.history.faults.len());
        json!({ "operations": operations, "faults": faults, "violations": self.violations })
    }

    /// Writes `history.jsonl` and `report.html`, and returns the page's path.
    pub fn save(&self, folder: &Path) -> Result<PathBuf> {
        let page = folder.join("report.html");
        let save = || {
            fs::create_dir_all(folder)?;
            self.history.write(BufWriter::new(File::create(folder.join("history.jsonl"))?))?;
            fs::write(&page, self.page())
        };
        save().with_context(|| format!("cannot write the report to {}", folder.display()))?;
        Ok(page)
    }

    fn verdict(&self, guarantee: Guarantee) -> (Verdict, String) {
        let (count, what) = guarantee.evidence(self.history);
        let verdict = match self.violations.iter().any(|violation| violation.guarantee == guarantee)
        {
            true => Verdict::Broken,
            false if count == 0 => Verdict::NotTested,
            false => Verdict::Held,
        };
        (verdict, format!("{count} {what}"))
    }

    fn headline(&self) -> String {
        let mut broken = Vec::from_iter(self.violations.iter().map(|it| it.guarantee.to_string()));
        broken.dedup();
        match (broken.is_empty(), &self.history.rest) {
            (false, _) => format!("Broken: {}", broken.join(", ")),
            (true, Some(_)) => "No guarantee was broken".into(),
            (true, None) => "No guarantee was broken before the run was cut short".into(),
        }
    }

    fn extent(&self) -> String {
        let History { heading, calls, faults, .. } = self.history;
        let failed = calls.iter().filter(|call| call.error.is_some()).count();
        let (operations, faults, nodes) = (self.history.operations(), faults.len(), heading.nodes);
        format!(
            "{operations} operations and {faults} faults on {nodes} nodes; {failed} calls failed or are in doubt"
        )
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for guarantee in Guarantee::ALL {
            let (verdict, evidence) = self.verdict(guarantee);
            writeln!(f, "{guarantee:12} {:11} {evidence}", verdict.word())?;
        }
        writeln!(
            f,
            "\n{:38} {:>5} {:>13} {:>13}",
            "fault", "times", "median stall", "longest stall"
        )?;
        for kind in stalls::by_kind(self.history) {
            let [median, longest] = kind.median_and_longest();
            let remark = if kind.is_within_limits { "" } else { "  (beyond G5)" };
            writeln!(
                f,
                "{:38} {:5} {median:>13} {longest:>13}{remark}",
                kind.name,
                kind.stalls.len()
            )?;
        }
        self.violations.iter().try_for_each(|violation| writeln!(f, "\n{violation}"))?;
        write!(f, "\n{}: {}", self.headline(), self.extent())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{Fault, Time};

    #[test]
    fn text_from_a_history_stays_text_and_what_was_not_tested_has_not_held() {
        let (text, mut history) = (String::from("<img src=x>"), History::default());
        let (kind, detail, ended) = (text.clone(), text.clone(), Time(9));
        history.faults.push(Fault {
            began: Time(0),
            ended,
            kind,
            detail,
            nodes: vec![],
            ..Fault::default()
        });
        (history.heading.command, history.heading.left_out) = (text.clone(), vec![text.clone()]);
        history.mishaps.push(text);
        let page = Report::of(&history).page();
        assert!(
            page.contains("Broken: progress") && page.contains("&lt;img") && !page.contains("<img")
        );
        assert!(page.contains("not tested") && !page.contains(">held<"));
    }
}
