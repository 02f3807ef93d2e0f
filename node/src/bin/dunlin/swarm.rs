//! `dunlin swarm`: real nodes on this machine, for trying Dunlin and for tests.

use std::{collections::BTreeMap, process::Child, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Subcommand, value_parser};
use dunlin::{Builder, NodeState, Peer};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    cli::{Global, key_value},
    connect::read_secret,
    exit::{Failure, wrong_call},
    local_swarm::{LocalNode, LocalSwarm},
    node::SET_HELP,
    print,
    throwaway::memory_share,
};

const DEFAULT_NODES: u16 = 3;
const POLL: Duration = Duration::from_millis(20);
const START_PATIENCE: Duration = Duration::from_secs(90);
const REPAIR_PATIENCE: Duration = Duration::from_secs(10);
const STOP_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Subcommand)]
pub enum SwarmCommand {
    /// Start a swarm, or the nodes of one that are down; returns once it has settled
    Up {
        /// How many nodes [default: 3, or as many as it has]
        #[arg(long, value_parser = value_parser!(u16).range(1..=200))]
        nodes: Option<u16>,
        /// How many zones to deal the nodes of a new swarm into [default: 1]
        #[arg(long, value_parser = value_parser!(u16).range(1..=200))]
        zones: Option<u16>,
        #[arg(long, value_name = "KEY=VALUE", value_parser = key_value, help = SET_HELP)]
        set: Vec<(String, String)>,
    },
    /// Add a node
    Add,
    /// Stop one node; `swarm up` starts it again
    Stop {
        /// Its name, such as n2, or its id
        name: String,
    },
    /// Stop every node, and keep the data
    Down,
    /// List the nodes and their processes
    Ls,
}

pub async fn run(global: &Global, command: SwarmCommand) -> Result<()> {
    let folder = LocalSwarm::folder(global)?;
    match command {
        SwarmCommand::Up { nodes, zones, set } => {
            set.iter().try_for_each(|(key, value)| Builder::check_setting(key, value))?;
            let _hold = LocalSwarm::hold(&folder)?;
            let mut swarm = match LocalSwarm::exists_in(&folder) {
                true => LocalSwarm::open(folder)?,
                false => LocalSwarm::create(folder, zones.unwrap_or(1).into())?,
            };
            if zones.is_some_and(|zones| usize::from(zones) != swarm.plan.zones) {
                return Err(wrong_call(format!("this swarm has {} zones", swarm.plan.zones)));
            }
            up(&mut swarm, nodes, set).await?;
            list(global, &swarm, &swarm.plan.nodes)
        }
        SwarmCommand::Add => {
            // Checked first, since holding a folder would create it.
            LocalSwarm::open(folder.clone())?;
            let _hold = LocalSwarm::hold(&folder)?;
            let mut swarm = LocalSwarm::open(folder)?;
            swarm.plan_a_node()?;
            swarm.save()?;
            let added = &swarm.plan.nodes[swarm.plan.nodes.len() - 1..];
            start(&swarm, added, &[]).await?;
            list(global, &swarm, added)
        }
        SwarmCommand::Stop { name } => {
            let swarm = LocalSwarm::open(folder)?;
            let mut nodes = swarm.plan.nodes.clone();
            nodes.retain(|node| node.name == name || swarm.id(node).as_ref() == Some(&name));
            if nodes.is_empty() {
                return Err(wrong_call(format!(
                    "there is no node `{name}`; see `dunlin swarm ls`"
                )));
            }
            stop(&swarm, &nodes).await?;
            if global.json { list(global, &swarm, &nodes) } else { Ok(()) }
        }
        SwarmCommand::Down => {
            let swarm = LocalSwarm::open(folder)?;
            stop(&swarm, &swarm.plan.nodes).await?;
            if global.json { list(global, &swarm, &swarm.plan.nodes) } else { Ok(()) }
        }
        SwarmCommand::Ls => {
            let swarm = LocalSwarm::open(folder)?;
            list(global, &swarm, &swarm.plan.nodes)
        }
    }
}

async fn up(
    swarm: &mut LocalSwarm,
    nodes: Option<u16>,
    mut set: Vec<(String, String)>,
) -> Result<()> {
    let has = swarm.plan.nodes.iter().filter(|node| !swarm.is_removed(node)).count();
    let wanted = nodes.or((has == 0).then_some(DEFAULT_NODES)).map_or(has, usize::from);
    if wanted < has {
        print::note(format!("this swarm has {has} nodes already, and keeps them"));
    }
    (has..wanted).try_for_each(|_| swarm.plan_a_node())?;
    let of_a_node =
        |(key, _): &mut (String, String)| dunlin::Builder::NODE_SETTINGS.contains(&key.as_str());
    swarm.plan.node_settings.extend(set.extract_if(.., of_a_node));
    swarm.save()?;

    let peer = start(swarm, &swarm.plan.nodes, if has == 0 { &set } else { &[] }).await?;
    if has > 0 && !set.is_empty() {
        peer.set(set).await?;
    }
    Ok(())
}

/// Starts those of `nodes` that are down, and waits until all are up in a settled swarm.
async fn start(
    swarm: &LocalSwarm,
    nodes: &[LocalNode],
    founding: &[(String, String)],
) -> Result<Peer> {
    let mut settings = vec![("memory".into(), memory_share(swarm.plan.nodes.len()))];
    settings.extend(swarm.plan.node_settings.clone().into_iter().chain(founding.to_vec()));
    let builder = Peer::builder().join(swarm.addresses()).timeout(Duration::from_millis(500));
    let builder = builder.secret(read_secret(&swarm.secret_file())?);
    let (mut children, mut client) = (BTreeMap::<&str, Child>::new(), None);
    let began = Instant::now();
    while began.elapsed() < START_PATIENCE {
        // Looked at anew each time: one that was killed just now may still have held its folder.
        let nodes: Vec<_> = nodes.iter().filter(|node| !swarm.is_removed(node)).collect();
        for node in &nodes {
            match children.get_mut(&*node.name) {
                Some(child) => {
                    ensure!(
                        child.try_wait()?.is_none() || swarm.is_removed(node),
                        last_words(swarm, node)
                    );
                }
                None if swarm.pid(node).is_none() => {
                    children.insert(&node.name, swarm.spawn(node, &settings)?);
                }
                _ => {}
            }
        }
        sleep(POLL).await;
        let Some(ids) = nodes.iter().map(|node| swarm.id(node)).collect::<Option<Vec<_>>>() else {
            continue;
        };
        if client.is_none() {
            client = builder.clone().start().await.ok();
        }
        if let Some(peer) = &client
            && let Ok(status) = peer.status().await
        {
            let is_up = |id: &String| {
                status.nodes.iter().any(|node| {
                    node.id == *id && matches!(node.state, NodeState::Up | NodeState::Leaving)
                })
            };
            // Copies that were missed are mostly made up in a moment, and worth waiting for.
            let is_repaired = status.under_replicated == 0 || began.elapsed() > REPAIR_PATIENCE;
            if is_repaired
                && ids.iter().all(is_up)
                && nodes.iter().all(|node| node.lets_clients_in())
                && status.nodes.iter().all(|node| node.state != NodeState::Joining)
            {
                return Ok(builder.timeout(Duration::from_secs(10)).start().await?);
            }
        }
    }
    let logs = swarm.folder.display();
    Err(Failure::Unreachable(format!("the swarm did not settle; its logs are in {logs}")).into())
}

fn last_words(swarm: &LocalSwarm, node: &LocalNode) -> anyhow::Error {
    let log = std::fs::read_to_string(swarm.log(node)).unwrap_or_default();
    let cause = log.rsplit_once("error: ").map_or("it gave no cause", |(_, cause)| cause.trim());
    anyhow::anyhow!(
        "{} has stopped: {cause}\n  its log is {}",
        node.name,
        swarm.log(node).display()
    )
}

async fn stop(swarm: &LocalSwarm, nodes: &[LocalNode]) -> Result<()> {
    let running = || nodes.iter().filter_map(|node| Pid::from_raw(swarm.pid(node)?));
    // A paused process would not see the request to stop.
    for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
        for pid in running() {
            signals.iter().for_each(|signal| _ = kill_process(pid, *signal));
        }
        let deadline = Instant::now() + STOP_PATIENCE;
        while Instant::now() < deadline {
            if running().next().is_none() {
                return Ok(());
            }
            sleep(POLL).await;
        }
    }
    bail!("a node does not stop")
}

fn list(global: &Global, swarm: &LocalSwarm, nodes: &[LocalNode]) -> Result<()> {
    let nodes: Vec<_> = nodes.iter().filter(|node| !swarm.is_removed(node)).cloned().collect();
    if global.json {
        let describe = |node: &LocalNode| {
            json!({
                "name": node.name, "id": swarm.id(node), "pid": swarm.pid(node),
                "dir": swarm.dir(node).to_string_lossy(), "addr": node.addr,
                "http": node.http_url(), "s3": node.s3_url(), "flight": node.flight_url(),
            })
        };
        return print::json(&nodes.iter().map(describe).collect::<Vec<_>>());
    }
    let row = |node: &LocalNode| {
        vec![
            node.name.clone(),
            swarm.id(node).unwrap_or("-".into()),
            swarm.pid(node).map_or("-".into(), |pid| pid.to_string()),
            node.addr.clone(),
            node.http_url(),
            node.s3_url(),
            node.flight_url(),
        ]
    };
    let header = ["NAME", "ID", "PID", "ADDRESS", "HTTP", "S3", "FLIGHT"].map(String::from).into();
    print::columns([header].into_iter().chain(nodes.iter().map(row)))
}
