//! Finding the swarm that a command is meant for.

use std::path::Path;

use anyhow::{Context, Result};
use dunlin::{ErrorKind, Files, Peer};

use crate::{
    cli::{Consistency, Global},
    exit::{Failure, wrong_call},
    local_swarm::LocalSwarm,
};

pub fn read_secret(file: &Path) -> Result<String> {
    std::fs::read_to_string(file)
        .with_context(|| format!("cannot read the swarm secret from {}", file.display()))
}

impl Global {
    /// Whether no swarm is named, and there is no default one either.
    pub fn has_no_swarm(&self) -> bool {
        self.swarm.is_none()
            && self.connect.is_empty()
            && !LocalSwarm::folder(self).is_ok_and(|folder| LocalSwarm::exists_in(&folder))
    }

    pub async fn peer(&self) -> Result<Peer> {
        if self.has_no_swarm() {
            return Err(Failure::Unreachable(
                "there is no swarm to use\n  start one with `dunlin swarm up`, or name one with \
                 --swarm DIR or with --connect HOST:PORT --secret-file FILE"
                    .into(),
            )
            .into());
        }
        let (nodes, secret) = self.way_in()?;
        match Peer::builder().join(nodes).secret(secret).timeout(self.timeout).start().await {
            Err(error) if error.kind() == ErrorKind::Unavailable && self.connect.is_empty() => {
                let advice = "`dunlin swarm up` starts the local swarm again; with --here a script needs none";
                Err(dunlin::Error::new(error.kind(), format!("{error}\n  {advice}")).into())
            }
            peer => Ok(peer?),
        }
    }

    /// The nodes to dial, and the swarm secret.
    pub fn way_in(&self) -> Result<(Vec<String>, String)> {
        let nodes = match &self.connect[..] {
            [] => LocalSwarm::open(LocalSwarm::folder(self)?)?.addresses(),
            nodes => nodes.to_vec(),
        };
        let secret_file = match &self.secret_file {
            Some(file) => file.clone(),
            None if self.swarm.is_none() && !self.connect.is_empty() => {
                return Err(wrong_call("--connect needs --secret-file, or --swarm"));
            }
            None => LocalSwarm::open(LocalSwarm::folder(self)?)?.secret_file(),
        };
        Ok((nodes, read_secret(&secret_file)?))
    }

    pub async fn files(&self) -> Result<Files> {
        Ok(self.peer().await?.files().with_consistency(match self.consistency {
            Consistency::Strict => dunlin::Consistency::Strict,
            Consistency::Available => dunlin::Consistency::Available,
        }))
    }
}
