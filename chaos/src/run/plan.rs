//! What a real run is to do.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::clock::WrongClock;
use crate::{Workload, history::Heading};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
#[non_exhaustive]
pub enum Fault {
    /// SIGKILL, and a restart
    Kill,
    /// SIGSTOP, and SIGCONT
    Pause,
    /// Into halves, of one node, with a bridge, or one-way
    Partition,
    /// Delay and loss
    Slow,
    /// Bits flip in a node's extents, log and index
    Corrupt,
    /// A node loses its folder, and replaces itself
    Wipe,
    /// Every write to a node's files fails
    DiskFull,
    /// One node's clock is up to a year off. Needs libfaketime
    Clock,
    /// A node joins, and another is drained
    Churn,
}

impl Fault {
    /// Why this machine cannot cause it.
    fn obstacle(self) -> Option<&'static str> {
        (self == Self::Clock && WrongClock::library().is_none())
            .then_some("libfaketime is not installed")
    }
}

fn word(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}

#[derive(Debug, Clone)]
pub struct Plan {
    /// The `dunlin` command.
    pub binary: PathBuf,
    /// The folder for what the nodes print.
    pub logs: PathBuf,
    pub workload: Workload,
    pub faults: Vec<Fault>,
    pub nodes: usize,
    pub duration: Duration,
    /// Picks the calls and the faults. Their timing is up to the machine.
    pub seed: u64,
    /// See [`super::enter_own_namespace`], which must have been called.
    pub has_namespaces: bool,
    /// Whether faults that the machine does not allow are left out, and not an error.
    pub takes_what_it_can: bool,
}

impl Plan {
    pub(super) fn has(&self, fault: Fault) -> bool {
        self.faults.contains(&fault)
    }

    pub(super) fn has_jobs(&self) -> bool {
        cfg!(feature = "query") && matches!(self.workload, Workload::Jobs | Workload::Mixed)
    }

    #[cfg(feature = "query")]
    pub(super) fn has_streams(&self) -> bool {
        matches!(self.workload, Workload::Streams | Workload::Mixed)
    }

    /// How many clients use the bank.
    #[cfg(feature = "query")]
    pub(super) fn tellers(&self) -> usize {
        match self.workload {
            Workload::Bank => 5,
            Workload::Mixed => 1,
            _ => 0,
        }
    }

    /// Leaves out what cannot be done, and says so.
    pub fn settle(&mut self) -> Result<Heading> {
        ensure!(
            self.binary.is_file(),
            "there is no `dunlin` at {}: build it, or pass --bin",
            self.binary.display()
        );
        let needs_scripts =
            matches!(self.workload, Workload::Jobs | Workload::Bank | Workload::Streams);
        ensure!(cfg!(feature = "query") || !needs_scripts, "this build has no scripts");
        self.faults.sort();
        self.faults.dedup();
        let impossible = self.faults.extract_if(.., |fault| fault.obstacle().is_some());
        let mut left_out = Vec::from_iter(
            impossible.filter_map(|fault| Some(format!("{}: {}", word(&fault), fault.obstacle()?))),
        );
        ensure!(
            self.takes_what_it_can || left_out.is_empty(),
            "cannot cause {}",
            left_out.join("; ")
        );
        if self.workload == Workload::Mixed && !self.has_jobs() {
            left_out.push("jobs, the bank and streams: this build has no scripts".into());
        }
        let Self { nodes, seed, .. } = *self;
        let command = format!(
            "dunlin-chaos run --workload {} --faults={} --nodes {nodes} --duration {} --seed {seed}{}",
            word(&self.workload),
            Vec::from_iter(self.faults.iter().map(word)).join(","),
            humantime::format_duration(self.duration).to_string().replace(' ', ""),
            if self.has_namespaces { " --netns" } else { "" },
        );
        Ok(Heading { command, nodes, left_out })
    }
}
