//! `dunlin status` and `dunlin settings`.

use anyhow::Result;
use clap::Subcommand;
use dunlin::{NodeStatus, Status};

use crate::{
    cli::{Global, key_value},
    print,
};

#[derive(Subcommand)]
pub enum Change {
    /// Change settings for the whole swarm
    Set {
        #[arg(required = true, value_name = "KEY=VALUE", value_parser = key_value)]
        changes: Vec<(String, String)>,
    },
}

pub async fn settings(global: &Global, change: Option<Change>) -> Result<()> {
    let peer = global.peer().await?;
    let settings = match change {
        Some(Change::Set { changes }) => peer.set(changes).await?,
        // The node that was dialled may be behind, and a status asks them all.
        None => peer.status().await.map(|_| peer.settings())?,
    };
    match global.json {
        true => print::json(&settings),
        false => print::columns(settings.into_iter().map(|(key, value)| vec![key, value])),
    }
}

pub async fn status(global: &Global) -> Result<()> {
    let status = global.peer().await?.status().await?;
    if global.json {
        return print::json(&status);
    }
    print::line(headline(&status))?;
    let row = |node: &NodeStatus| {
        vec![
            node.id.clone(),
            node.addr.clone(),
            node.zone.clone(),
            format!("{:?}", node.state).to_lowercase(),
            node.bytes.map_or("-".into(), print::size),
            print::size(node.capacity),
        ]
    };
    let header = ["ID", "ADDRESS", "ZONE", "STATE", "STORED", "CAPACITY"].map(String::from).into();
    print::columns([header].into_iter().chain(status.nodes.iter().map(row)))
}

fn headline(status: &Status) -> String {
    let verdict = match (status.healthy, status.available) {
        (true, _) => "healthy",
        (false, true) => "degraded",
        (false, false) => "unavailable",
    };
    let margin = match status.tolerates {
        _ if !status.available => "some paths have no majority".into(),
        0 => "tolerates no further failure".into(),
        1 => "tolerates 1 more node down".into(),
        nodes => format!("tolerates {nodes} more nodes down"),
    };
    let change = if status.settled { "settled" } else { "changing" };
    format!("{verdict}: {margin}; epoch {}, {change}\n", status.epoch)
}
