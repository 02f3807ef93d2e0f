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
        /// Such as gc_after=2h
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
    for (count, what) in [
        (
            status.under_replicated,
            if status.available {
                "extents lack copies, and are being repaired"
            } else {
                "extents lack copies"
            },
        ),
        (status.misplaced, "copies are moving to other nodes"),
        (status.deferred, "copies of deferred appends wait for a majority"),
        (
            status.undelivered,
            "deferred appends could not join their file: see `dunlin ls -r /.dunlin/undelivered`",
        ),
    ] {
        if count > 0 {
            print::line(format!("{count} {what}"))?;
        }
    }
    if status.awaits_fsck {
        print::line(
            "heads may have been lost, and nothing is collected until `dunlin fsck` has run",
        )?;
    }
    print::line("")?;
    let row = |node: &NodeStatus| {
        vec![
            node.id.clone(),
            node.addr.clone(),
            node.zone.clone(),
            format!("{:?}", node.state).to_lowercase(),
            node.extents.map_or("-".into(), |extents| extents.to_string()),
            node.bytes.map_or("-".into(), print::size),
            print::size(node.capacity),
            node.version.clone().unwrap_or("-".into()),
        ]
    };
    let header = ["ID", "ADDRESS", "ZONE", "STATE", "EXTENTS", "STORED", "CAPACITY", "VERSION"]
        .map(String::from)
        .into();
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
    let zone = if status.tolerates_zone { ", or a whole zone" } else { "" };
    format!("{verdict}: {margin}{zone}; epoch {}, {change}", status.epoch)
}
