//! A swarm of real `dunlin` processes in a temporary folder. Dropping it stops them.

use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use dunlin_gossip::{Env, Router, Rpc, Transport};
use dunlin_placement::Store;
use serde_json::Value;
use tempfile::TempDir;

pub struct Processes {
    binary: PathBuf,
    folder: TempDir,
}

impl Processes {
    pub fn up(binary: PathBuf, nodes: usize, settings: &[&str]) -> Result<Self> {
        let (swarm, nodes) = (Self { binary, folder: tempfile::tempdir()? }, nodes.to_string());
        let mut args = vec!["swarm", "up", "--nodes", &nodes];
        args.extend(settings.iter().flat_map(|setting| ["--set", setting]));
        swarm.run(&args).map(|_| swarm)
    }

    /// Returns what the command printed.
    pub fn run(&self, args: &[&str]) -> Result<Vec<u8>> {
        let mut command = Command::new(&self.binary);
        command.args(args).arg("--swarm").arg(self.folder.path());
        let output = command.env_remove("DUNLIN_CONNECT").env_remove("DUNLIN_SECRET_FILE").output();
        let output = output.with_context(|| format!("cannot run {}", self.binary.display()))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    fn nodes(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_slice(&self.run(&["swarm", "ls", "--json"])?)?)
    }

    pub async fn client(&self) -> Result<Store> {
        let (env, secret) = (Env::system(), fs::read_to_string(self.folder.path().join("secret"))?);
        let transport = Arc::new(Transport::new(env.clone(), secret.parse()?)?);
        let seeds: Vec<_> =
            self.nodes()?.iter().filter_map(|node| node["addr"].as_str()?.parse().ok()).collect();
        let rpc = Rpc::new(env.clone(), Router::new(env), transport);
        Ok(Store::client(rpc, &seeds, Duration::from_secs(30)).await?)
    }

    #[cfg(feature = "query")]
    pub async fn peer(&self) -> Result<dunlin::Peer> {
        let (nodes, secret) =
            (self.nodes()?, fs::read_to_string(self.folder.path().join("secret"))?);
        let seeds = nodes.iter().filter_map(|node| node["addr"].as_str());
        Ok(dunlin::Peer::builder().join(seeds).secret(secret).start().await?)
    }

    /// The size of the files that lie in any folder of that name, or of all if it is empty.
    pub fn bytes_in(&self, name: &str) -> u64 {
        let files = walkdir::WalkDir::new(self.folder.path()).into_iter().flatten();
        let is_in = |file: &walkdir::DirEntry| {
            name.is_empty() || file.path().iter().any(|part| part == name)
        };
        files
            .filter(is_in)
            .filter_map(|file| file.metadata().ok())
            .filter(|m| m.is_file())
            .map(|m| m.len())
            .sum()
    }

    pub fn peak_memory_bytes(&self, node: usize) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.nodes()?[node]["pid"]))?;
        let peak =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
        Ok(peak.context("the kernel reports no peak memory")?.parse::<u64>()? * 1024)
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.run(&["swarm", "down"]).ok();
    }
}
