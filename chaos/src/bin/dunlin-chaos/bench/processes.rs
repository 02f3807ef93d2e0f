//! A swarm of real `dunlin` processes in a temporary folder. Dropping it stops them.

use std::{fs, path::PathBuf, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use dunlin_gossip::{Address, Env, Router, Rpc, Transport};
use dunlin_placement::Store;
use serde_json::Value;
use tempfile::TempDir;

use super::{client::Key, machine::memory_bytes, rivals::output};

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
        output(command.env_remove("DUNLIN_CONNECT").env_remove("DUNLIN_SECRET_FILE"))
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

    /// Tells whether the first node is the one that writes to a path go through.
    pub async fn first_node_leads(&self) -> Result<impl Fn(&str) -> bool + use<>> {
        let (ring, first) = (self.client().await?.ring(), self.nodes()?.remove(0));
        let first: Option<Address> = first["addr"].as_str().and_then(|it| it.parse().ok());
        let first = first.context("a node has no address")?;
        ensure!(ring.members.iter().any(|it| it.contact.address == first), "{first} is no member");
        Ok(move |path: &str| ring.rank_for(path.as_bytes())[0].address == first)
    }

    /// Of each node's gateway of that kind.
    pub fn urls(&self, kind: &str) -> Result<Vec<String>> {
        let url = |node: &Value| Some(node[kind].as_str()?.into());
        self.nodes()?.iter().map(url).collect::<Option<_>>().context("a node has no such gateway")
    }

    pub fn key(&self) -> Result<Key> {
        let name = format!("bench-{:08x}", rand::random::<u32>());
        Ok(serde_json::from_slice(&self.run(&["keys", "create", &name, "--json"])?)?)
    }

    pub fn process_ids(&self) -> Result<Vec<u64>> {
        let ids: Option<_> = self.nodes()?.iter().map(|node| node["pid"].as_u64()).collect();
        ids.context("a node has stopped")
    }

    /// Each node's value of it.
    #[cfg(feature = "query")]
    pub async fn metric(&self, name: &str) -> Result<Vec<f64>> {
        let (front, key, mut values) = (format!("dunlin_{name} "), self.key()?, Vec::new());
        for url in self.urls("http")? {
            let mut via = super::client::Connection::open(&url).await?;
            let text = via
                .call(http::Request::get("/metrics").header("authorization", key.basic()), "")
                .await?;
            let value = str::from_utf8(&text)?.lines().find_map(|line| line.strip_prefix(&front));
            values.push(value.with_context(|| format!("there is no metric {name}"))?.parse()?);
        }
        Ok(values)
    }

    /// As one whole call of the command.
    #[cfg(feature = "query")]
    pub fn query(&self, script: &str) -> Result<dunlin_chaos::sql::Rows> {
        let printed = std::io::Cursor::new(self.run(&["sql", "--format", "arrow", script])?);
        let batches = datafusion::arrow::ipc::reader::FileReader::try_new(printed, None)?;
        dunlin_chaos::sql::Rows::of(&batches.collect::<Result<Vec<_>, _>>()?)
    }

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
        memory_bytes(self.process_ids()?[node], "VmHWM")
    }
}

impl Drop for Processes {
    fn drop(&mut self) {
        self.run(&["swarm", "down"]).ok();
    }
}
