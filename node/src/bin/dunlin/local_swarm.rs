//! A swarm's folder on this machine, and its processes.
//!
//! ```text
//! swarm.json   the nodes' names, ports and zones      secret   the swarm secret
//! n1/          a node's folder                        n1.log   what its process prints
//! ```

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, DirBuilder, File},
    io::Write,
    net::TcpStream,
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use dunlin_gossip::{Env, Secret};
use serde::{Deserialize, Serialize};

use crate::{cli::Global, exit::Failure, ports::Ledger};

const PLAN: &str = "swarm.json";

#[derive(Clone, Serialize, Deserialize)]
pub struct LocalNode {
    pub name: String,
    pub addr: String,
    http: String,
    s3: String,
    flight: String,
    zone: Option<String>,
}

impl LocalNode {
    pub fn http_url(&self) -> String {
        format!("http://{}", self.http)
    }

    pub fn s3_url(&self) -> String {
        format!("http://{}", self.s3)
    }

    pub fn flight_url(&self) -> String {
        format!("grpc://{}", self.flight)
    }

    pub fn lets_clients_in(&self) -> bool {
        [&self.http, &self.s3, &self.flight]
            .iter()
            .all(|address| TcpStream::connect(address).is_ok())
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub zones: usize,
    pub nodes: Vec<LocalNode>,
    /// The settings that belong to each node. The swarm keeps its own.
    pub node_settings: BTreeMap<String, String>,
}

pub struct LocalSwarm {
    pub folder: PathBuf,
    pub plan: Plan,
}

impl LocalSwarm {
    pub fn folder(global: &Global) -> Result<PathBuf> {
        let default = || Some(dirs::data_dir()?.join("dunlin/swarm"));
        let folder = global.swarm.clone().or_else(default);
        Ok(std::path::absolute(folder.context("there is no home folder: pass --swarm DIR")?)?)
    }

    pub fn exists_in(folder: &Path) -> bool {
        folder.join(PLAN).exists()
    }

    pub fn open(folder: PathBuf) -> Result<Self> {
        let file = folder.join(PLAN);
        if !file.exists() {
            let advice = "`dunlin swarm up` creates one";
            let message = format!("there is no swarm in {}; {advice}", folder.display());
            return Err(Failure::Unreachable(message).into());
        }
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(&file)?)?);
        let plan = read().with_context(|| format!("cannot read {}", file.display()))?;
        Ok(Self { folder, plan })
    }

    /// Makes the folder if it is absent, and keeps other `swarm` commands out until dropped.
    pub fn hold(folder: &Path) -> Result<File> {
        let hold = || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let lock = File::open(folder)?;
            lock.lock().map(|()| lock)
        };
        hold().with_context(|| format!("cannot use {}", folder.display()))
    }

    pub fn create(folder: PathBuf, zones: usize) -> Result<Self> {
        let swarm = Self { folder, plan: Plan { zones, ..Plan::default() } };
        if !swarm.secret_file().exists() {
            swarm.write("secret", Secret::generate(&Env::system()).reveal())?;
        }
        Ok(swarm)
    }

    pub fn save(&self) -> Result<()> {
        self.write(PLAN, &serde_json::to_string_pretty(&self.plan)?)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        writeln!(file, "{text}")?;
        file.as_file().sync_all()?;
        file.persist(self.folder.join(name))?;
        Ok(())
    }

    pub fn secret_file(&self) -> PathBuf {
        self.folder.join("secret")
    }

    pub fn addresses(&self) -> Vec<String> {
        self.plan.nodes.iter().map(|node| node.addr.clone()).collect()
    }

    /// Adds a node to the plan, on ports that are free now and no other swarm's.
    pub fn plan_a_node(&mut self) -> Result<()> {
        let ports =
            |node: &LocalNode| [&node.addr, &node.http, &node.s3, &node.flight].map(String::clone);
        let mut taken = BTreeSet::from_iter(self.plan.nodes.iter().flat_map(ports));
        let ledger = Ledger::of_this_user();
        let mut candidates = ledger.claim_for(&self.folder).map(|addr| addr.to_string());
        let mut next =
            || candidates.find(|addr| taken.insert(addr.clone())).context("no port is free");
        let (addr, http, s3, flight) = (next()?, next()?, next()?, next()?);
        let number = self.plan.nodes.len();
        let zone = (self.plan.zones > 1).then(|| format!("z{}", number % self.plan.zones + 1));
        self.plan.nodes.push(LocalNode {
            name: format!("n{}", number + 1),
            addr,
            http,
            s3,
            flight,
            zone,
        });
        Ok(())
    }

    pub fn dir(&self, node: &LocalNode) -> PathBuf {
        self.folder.join(&node.name)
    }

    pub fn log(&self, node: &LocalNode) -> PathBuf {
        self.folder.join(format!("{}.log", node.name))
    }

    fn card(&self, node: &LocalNode) -> Option<serde_json::Value> {
        serde_json::from_slice(&fs::read(self.dir(node).join("node.json")).ok()?).ok()
    }

    /// The node's id, once it has been a member.
    pub fn id(&self, node: &LocalNode) -> Option<String> {
        Some(self.card(node)?["id"].as_str()?.into())
    }

    pub fn is_removed(&self, node: &LocalNode) -> bool {
        self.card(node).is_some_and(|card| card["removed"] == true)
    }

    /// The process that holds the node's folder. The lock is the proof: an id that was merely
    /// written down may be another program's by now.
    pub fn pid(&self, node: &LocalNode) -> Option<i32> {
        let path = self.dir(node).join("lock");
        File::open(&path).ok()?.try_lock_shared().err()?;
        fs::read_to_string(path).ok()?.trim().parse().ok()
    }

    /// Starts the node's process, which outlives this one and its terminal.
    pub fn spawn(&self, node: &LocalNode, settings: &[(String, String)]) -> Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("node").arg("--dir").arg(self.dir(node));
        command.arg("--secret-file").arg(self.secret_file()).args(["--listen", &node.addr]);
        command.args(["--http", &node.http, "--s3", &node.s3, "--flight", &node.flight]);
        command.args(node.zone.iter().flat_map(|zone| ["--zone", zone]));
        // Only a swarm that never ran is founded: a wiped first node must not found another.
        let has_no_card =
            |node: &LocalNode| matches!(self.dir(node).join("node.json").try_exists(), Ok(false));
        let is_new = self.plan.nodes.iter().all(has_no_card);
        let mut others = self.addresses();
        others.retain(|addr| *addr != node.addr);
        if is_new && node.name == self.plan.nodes[0].name {
            command.arg("--init");
        } else if !others.is_empty() {
            command.args(["--join", &others.join(",")]);
        }
        command.args(settings.iter().map(|(key, value)| format!("--set={key}={value}")));
        let log = File::options().create(true).append(true).open(self.log(node))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).process_group(0);
        command.current_dir(&self.folder).spawn().context("cannot start a node")
    }
}
