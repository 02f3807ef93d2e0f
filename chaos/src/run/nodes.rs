//! Real `dunlin` processes in a temporary folder, and what can be done to them.

use std::{
    cell::{Cell, RefCell},
    fs::{self, File},
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use dunlin::Peer;
use dunlin_gossip::{Env, Secret};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{Plan, clock::WrongClock, network::Network};

/// Short, so that all of upkeep happens during a run.
const SETTINGS: [&str; 6] = [
    "extent_size=64KiB",
    "repair_after=3s",
    "gc_after=5s",
    "scrub_every=10s",
    "id_retention=1m",
    "job_retention=1m",
];
/// As in [`SETTINGS`].
pub const SCRUB_EVERY: Duration = Duration::from_secs(10);
/// It founds the swarm, and no fault restarts it, so that a leak would show.
pub const VETERAN: usize = 0;

/// Dealt to the nodes in turn. Too few and unequal, so that fragments shed and move.
const STREAM_CORES: [&str; 3] = ["stream_cores=0.04", "stream_cores=0.08", "stream_cores=0.16"];
/// The exit code of a Rust program that has panicked.
const PANICKED: i32 = 101;
/// Ends every node when the harness ends, however that does.
const WATCHDOG: &str = "trap '' HUP; read _; kill -KILL 0";
/// A write past the limit on a file's size then fails, and does not end the process.
const LAUNCHER: &str = "trap '' XFSZ; exec \"$@\"";

/// A place for a node. There is one more than the swarm has members, for the next to join.
#[derive(Default)]
struct Slot {
    process: RefCell<Option<Child>>,
    is_used: Cell<bool>,
    replaces: RefCell<Option<String>>,
}

pub struct Nodes {
    pub network: Network,
    pub clock: Option<WrongClock>,
    slots: Vec<Slot>,
    binary: PathBuf,
    /// Whether continuous queries get only [`STREAM_CORES`].
    is_starved: bool,
    logs: PathBuf,
    watchdog: Child,
    folder: TempDir,
}

pub fn name(node: usize) -> String {
    format!("n{}", node + 1)
}

pub fn names(nodes: &[usize]) -> String {
    Vec::from_iter(nodes.iter().copied().map(name)).join(", ")
}

impl Nodes {
    pub async fn new(plan: &Plan) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("dunlin-chaos-").tempdir()?;
        fs::write(folder.path().join("secret"), Secret::generate(&Env::system()).reveal())?;
        let mut watchdog = Command::new("sh");
        watchdog.args(["-c", WATCHDOG]).stdin(Stdio::piped()).process_group(0);
        let nodes = Self {
            network: Network::new(plan.nodes + 1, plan.has_namespaces, plan.seed).await?,
            clock: plan
                .has(super::Fault::Clock)
                .then(|| WrongClock::new(folder.path()))
                .transpose()?,
            slots: (0..=plan.nodes).map(|_| Slot::default()).collect(),
            binary: plan.binary.clone(),
            is_starved: plan.workload == crate::Workload::Streams,
            logs: plan.logs.clone(),
            watchdog: watchdog.spawn()?,
            folder,
        };
        nodes.slots().try_for_each(|node| File::create(nodes.log(node)).map(drop))?;
        Ok(nodes)
    }

    pub fn slots(&self) -> std::ops::Range<usize> {
        0..self.slots.len()
    }

    /// The nodes that belong to the swarm or are joining it, up or down.
    pub fn in_use(&self) -> Vec<usize> {
        self.slots().filter(|node| self.slots[*node].is_used.get()).collect()
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.folder.path().join(name(node))
    }

    pub fn log(&self, node: usize) -> PathBuf {
        self.logs.join(name(node) + ".log")
    }

    pub fn address(&self, node: usize) -> String {
        self.network.attachment(node).advertise
    }

    pub async fn client(&self) -> Result<Peer> {
        let secret = fs::read_to_string(self.folder.path().join("secret"))?;
        let seeds = self.in_use().into_iter().map(|node| self.address(node));
        Ok(Peer::builder().join(seeds).secret(secret).start().await?)
    }

    pub fn start(&self, node: usize) -> Result<()> {
        let (slot, attachment) = (&self.slots[node], self.network.attachment(node));
        let mut command = Command::new("sh");
        command.args(["-c", LAUNCHER, "sh"]).args(attachment.wrapper);
        command.args(self.clock.iter().filter(|_| node == VETERAN).flat_map(WrongClock::wrapper));
        command.arg(&self.binary).arg("node").arg("--dir").arg(self.dir(node));
        command.arg("--secret-file").arg(self.folder.path().join("secret"));
        command.args(["--listen", &attachment.listen, "--advertise", &attachment.advertise]);
        if self.in_use().is_empty() {
            command.arg("--init").args(SETTINGS.iter().flat_map(|setting| ["--set", setting]));
        } else {
            let others =
                self.slots().filter(|other| *other != node).map(|other| self.address(other));
            command.args(["--join", &Vec::from_iter(others).join(",")]);
        }
        if self.is_starved {
            command.args(["--set", STREAM_CORES[node % STREAM_CORES.len()]]);
        }
        command.args(slot.replaces.borrow().iter().flat_map(|id| ["--replace", id]));
        let log = File::options().append(true).open(self.log(node))?;
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).kill_on_drop(true);
        let group = self.watchdog.id().context("the watchdog has ended")?;
        let process = command.process_group(group as i32).spawn().context("cannot start a node")?;
        self.network.note_process(node, process.id().unwrap_or_default());
        slot.process.replace(Some(process));
        slot.is_used.set(true);
        Ok(())
    }

    pub fn pid(&self, node: usize) -> Option<Pid> {
        Pid::from_raw(self.slots[node].process.borrow().as_ref()?.id()? as i32)
    }

    pub fn has_ended(&self, node: usize) -> bool {
        self.exit_status(node).is_some()
    }

    fn exit_status(&self, node: usize) -> Option<ExitStatus> {
        self.slots[node].process.borrow_mut().as_mut()?.try_wait().ok()?
    }

    pub fn signal(&self, node: usize, signal: Signal) {
        self.pid(node).map(|pid| kill_process(pid, signal));
    }

    /// Kills all of them at once, and then waits until they are gone.
    pub async fn kill(&self, nodes: &[usize]) {
        nodes.iter().for_each(|node| self.signal(*node, Signal::KILL));
        for mut process in
            Vec::from_iter(nodes.iter().filter_map(|n| self.slots[*n].process.take()))
        {
            process.wait().await.ok();
        }
    }

    /// While the disk is full, every write to any of the node's files fails.
    pub fn fill_disk(&self, node: usize, is_full: bool) -> Result<()> {
        let usual = getrlimit(Resource::Fsize);
        let limit = if is_full { Rlimit { current: Some(0), ..usual } } else { usual };
        Ok(self
            .pid(node)
            .map_or(Ok(limit), |pid| prlimit(Some(pid), Resource::Fsize, limit))
            .map(drop)?)
    }

    /// Starts the node on an empty folder, in the place of the member that it was.
    pub async fn wipe(&self, node: usize, id: String) -> Result<()> {
        self.kill(&[node]).await;
        tokio::fs::remove_dir_all(self.dir(node)).await?;
        self.slots[node].replaces.replace(Some(id));
        self.start(node)
    }

    /// Does what an init system would about nodes that have ended by themselves. One that has left
    /// the swarm frees its slot, one that gave up is started again, and one that crashed is an error.
    pub async fn tend(&self) -> Result<()> {
        for (node, slot) in self.slots.iter().enumerate() {
            let Some(status) = self.exit_status(node) else { continue };
            slot.process.take();
            if status.success() {
                tokio::fs::remove_dir_all(self.dir(node)).await?;
                slot.replaces.take();
                slot.is_used.set(false);
            } else if status.code().is_some_and(|code| code != PANICKED) {
                self.start(node)?;
            } else {
                bail!("{} has crashed ({status}); see {}", name(node), self.log(node).display());
            }
        }
        Ok(())
    }
}
