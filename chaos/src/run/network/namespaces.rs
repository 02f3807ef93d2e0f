//! A network namespace for each node, on a bridge, with nftables to drop packets.
//!
//! The harness first moves into a namespace of its own, which has no way out. None of them has a
//! name, so the machine's own network is never touched, and all goes when the processes do.

use std::{env, fs, os::unix::process::CommandExt, process::Stdio};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use super::{Attachment, Conditions, End};

/// Names the namespace that the harness has left.
const OUTER: &str = "DUNLIN_CHAOS_OUTER_NAMESPACE";
const NEEDS: &str = "--netns needs util-linux, iproute2 and nftables, and root or user namespaces";
const PORT: u16 = 7400;

fn is_in_own_namespace() -> Result<bool> {
    let current = fs::read_link("/proc/self/ns/net")?;
    Ok(env::var_os(OUTER).is_some_and(|outer| outer != current))
}

/// Starts this process over in a new network namespace, and returns only in there.
pub fn enter_own_namespace() -> Result<()> {
    if is_in_own_namespace()? {
        return Ok(());
    }
    let unshare = || {
        let mut command = std::process::Command::new("unshare");
        command.env("PATH", env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin").arg("--net");
        command.args((!rustix::process::geteuid().is_root()).then_some("--map-root-user"));
        command
    };
    let trial =
        unshare().args(["sh", "-ec", "ip link add trial type veth; nft list tables"]).output();
    let trial = trial.context(NEEDS)?;
    ensure!(trial.status.success(), "{NEEDS}: {}", String::from_utf8_lossy(&trial.stderr).trim());
    let (outer, arguments) = (fs::read_link("/proc/self/ns/net")?, env::args_os().skip(1));
    Err(unshare().env(OUTER, outer).arg(env::current_exe()?).args(arguments).exec()).context(NEEDS)
}

pub struct Namespaces {
    /// For each node, a process that keeps its namespace alive while the node is down.
    keepers: Vec<(Child, u32)>,
}

fn address(end: End) -> String {
    match end {
        End::Node(node) => format!("10.74.0.{}", node + 1),
        End::Clients => "10.74.0.254".into(),
    }
}

impl Namespaces {
    pub async fn new(nodes: usize) -> Result<Self> {
        ensure!(is_in_own_namespace()?, "the harness has no network namespace of its own");
        let mut namespaces = Self { keepers: Vec::new() };
        let attach = |end, link| {
            let address = address(end);
            format!(
                "ip link set lo up; ip address add {address}/24 dev {link}; ip link set {link} up"
            )
        };
        let bridge = format!("ip link add switch type bridge; {}", attach(End::Clients, "switch"));
        namespaces.run(End::Clients, &bridge).await?;
        for node in 0..nodes {
            let mut keeper = Command::new("unshare");
            keeper.args(["--net", "sh", "-c", "echo; exec cat"]).process_group(0);
            let mut keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
            keeper.stdout.as_mut().context(NEEDS)?.read_u8().await.context(NEEDS)?;
            let pid = keeper.id().context(NEEDS)?;
            namespaces.keepers.push((keeper, pid));
            let cable = format!(
                "ip link add port{node} type veth peer name eth0 netns {pid}; ip link set port{node} master switch up"
            );
            namespaces.run(End::Clients, &cable).await?;
            namespaces.run(End::Node(node), &attach(End::Node(node), "eth0")).await?;
        }
        Ok(namespaces)
    }

    fn wrapper(&self, end: End) -> Vec<String> {
        match end {
            End::Node(node) => {
                vec!["nsenter".into(), format!("--net=/proc/{}/ns/net", self.keepers[node].1)]
            }
            End::Clients => Vec::new(),
        }
    }

    async fn run(&self, end: End, script: &str) -> Result<()> {
        let output = Command::new("env")
            .args(self.wrapper(end))
            .args(["sh", "-ec", script])
            .output()
            .await?;
        ensure!(
            output.status.success(),
            "`{script}`: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(())
    }

    pub fn attachment(&self, node: usize) -> Attachment {
        let listen = format!("{}:{PORT}", address(End::Node(node)));
        Attachment { advertise: listen.clone(), listen, wrapper: self.wrapper(End::Node(node)) }
    }

    /// Packets are dropped as they arrive, so that their sender is not told.
    pub async fn set(
        &self,
        Conditions { cuts, slow, loss_percent, .. }: &Conditions,
    ) -> Result<()> {
        let ends = || (0..self.keepers.len()).map(End::Node).chain([End::Clients]);
        for to in ends() {
            let rule = |from: End| match address(from) {
                source if cuts.contains(&(from, to)) => format!("ip saddr {source} drop; "),
                source if slow.contains(&from) || slow.contains(&to) => {
                    format!("ip saddr {source} numgen random mod 100 < {loss_percent} drop; ")
                }
                _ => String::new(),
            };
            let chain = format!(
                "type filter hook input priority 0; {}",
                String::from_iter(ends().map(rule))
            );
            let table = "table ip chaos";
            self.run(
                to,
                &format!("nft 'add {table}; delete {table}; {table} {{ chain in {{ {chain}}}; }}'"),
            )
            .await?;
        }
        Ok(())
    }
}
