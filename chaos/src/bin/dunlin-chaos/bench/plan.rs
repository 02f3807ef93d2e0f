//! What is to be measured, and on which swarm.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::{Bench, Processes, client::Key, figures::Limit, machine};

#[derive(Args, Clone)]
pub struct Plan {
    pub name: Bench,
    /// The size of the work
    #[arg(long)]
    pub count: Option<NonZeroUsize>,
    /// How many turns each system gets, where times or rates are compared. Listings and logs,
    /// which are quick, get three times as many
    #[arg(long, default_value = "5")]
    rounds: NonZeroUsize,
    /// Start no other system. Otherwise each is started whose command is on PATH
    #[arg(long)]
    pub alone: bool,
    /// Load your own swarm, at this S3 gateway, or for appends this HTTP gateway. Repeat it for
    /// more nodes. The key is taken from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY
    #[arg(long, value_name = "http://HOST:PORT")]
    endpoint: Vec<String>,
    /// The `dunlin` binary [default: the one beside this]
    #[arg(long, conflicts_with = "endpoint")]
    bin: Option<PathBuf>,
}

/// Where a load goes.
pub struct Gateways {
    /// `None` if it is the user's own.
    pub swarm: Option<Processes>,
    pub urls: Vec<String>,
    pub key: Key,
}

impl Plan {
    pub fn check(&self) -> Result<()> {
        use Bench::{Appends, Get, Listing, Put, SmallGets, SmallPuts};
        let is_a_load = matches!(self.name, Put | Get | SmallPuts | SmallGets | Listing | Appends);
        ensure!(
            is_a_load || self.endpoint.is_empty(),
            "--endpoint is for put, get, small-puts, small-gets, listing and appends"
        );
        let has_one_size = match self.name {
            #[cfg(feature = "query")]
            Bench::SmallQueries | Bench::StreamFailover => true,
            name => matches!(name, SmallPuts),
        };
        ensure!(!has_one_size || self.count.is_none(), "this benchmark takes no --count");
        Ok(())
    }

    pub fn has_nodes_in_this_process(&self) -> bool {
        #[cfg(feature = "query")]
        return matches!(
            self.name,
            Bench::Shedding | Bench::Overload | Bench::Placement | Bench::Edge
        );
        #[cfg(not(feature = "query"))]
        false
    }

    pub fn rounds(&self) -> usize {
        self.rounds.get()
    }

    pub fn binary(&self) -> Result<PathBuf> {
        crate::dunlin_binary(self.bin.clone())
    }

    pub fn swarm(&self) -> Result<Processes> {
        Processes::up(self.binary()?, 3, &[])
    }

    /// `kind` is `s3` or `http`.
    pub fn gateways(&self, kind: &str) -> Result<Gateways> {
        if self.endpoint.is_empty() {
            let swarm = self.swarm()?;
            return Ok(Gateways { urls: swarm.urls(kind)?, key: swarm.key()?, swarm: Some(swarm) });
        }
        let variable =
            |name| std::env::var(name).with_context(|| format!("--endpoint needs {name}"));
        let (access, secret) = (variable("AWS_ACCESS_KEY_ID")?, variable("AWS_SECRET_ACCESS_KEY")?);
        Ok(Gateways { swarm: None, urls: self.endpoint.clone(), key: Key { access, secret } })
    }

    /// Neither this machine's other systems nor its limits say anything of a swarm elsewhere.
    pub fn has_rivals(&self) -> bool {
        !self.alone && self.endpoint.is_empty()
    }

    pub async fn limit(&self, measure: impl FnOnce() -> Result<Limit>) -> Result<Option<Limit>> {
        if !self.endpoint.is_empty() {
            return Ok(None);
        }
        machine::settle().await;
        measure().map(Some)
    }
}
