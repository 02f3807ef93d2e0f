//! A swarm inside this process, which is gone when the command ends.

use anyhow::{Context, Result};
use dunlin::{Builder, Peer};
use futures::future::{join_all, try_join_all};
use sysinfo::System;
use tempfile::TempDir;

pub struct Throwaway {
    pub peers: Vec<Peer>,
    _folder: TempDir,
}

/// The `memory` of each of `nodes` that share this machine: half of it, divided among them.
pub fn memory_share(nodes: usize) -> String {
    let mut system = System::new();
    system.refresh_memory();
    let bytes = system.cgroup_limits().map_or(system.total_memory(), |limit| limit.total_memory);
    format!("{}MiB", ((bytes / 2 / nodes as u64) >> 20).max(16))
}

impl Throwaway {
    /// Each of its nodes is like `model`.
    pub async fn start(nodes: usize, model: Builder) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("dunlin-").tempdir();
        let folder = folder.context("cannot make a temporary folder")?;
        let memory = memory_share(nodes);
        let node =
            |n: usize| model.clone().dir(folder.path().join(n.to_string())).set("memory", &memory);
        let founder = node(0).init().start().await?;
        let join = |n| node(n).join(founder.address()).secret(founder.secret()).start();
        let mut peers = try_join_all((1..nodes).map(join)).await?;
        // Each must know of all the others before it is given data, or a job to place.
        peers.push(founder);
        try_join_all(peers.iter().map(Peer::status)).await?;
        Ok(Self { peers, _folder: folder })
    }

    pub async fn stop(self) {
        join_all(self.peers.into_iter().map(Peer::stop)).await;
    }
}
