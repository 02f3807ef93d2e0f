//! `dunlin nodes`.

use std::{io, time::Duration};

use anyhow::{Result, bail};
use clap::Subcommand;
use dunlin::{ErrorKind, Fault, FsckOptions, NodeState, NodeStatus, Peer, Status};
use indicatif::{ProgressBar, ProgressFinish};
use tokio::time::{Instant, sleep};

use crate::{cli::Global, exit::wrong_call, fsck, print};

const POLL: Duration = Duration::from_millis(250);
/// How long a removal stands still before that is said, and said again.
const STALL: Duration = Duration::from_secs(20);
const LOSSES_SHOWN: usize = 20;

#[derive(Subcommand)]
pub enum NodesCommand {
    /// Have a node hand its data on and leave; returns when it has. Ctrl-C only ends the wait
    Remove {
        /// Its id, from `dunlin status`
        id: String,
        /// Remove it at once, even without a majority; says what may be lost, and asks
        #[arg(long)]
        force: bool,
        /// Do not ask
        #[arg(short, long, requires = "force")]
        yes: bool,
    },
}

async fn find(peer: &Peer, id: &str) -> Result<Option<NodeStatus>> {
    Ok(peer.status().await?.nodes.into_iter().find(|node| node.id == id))
}

/// The stretches of files that no other node has.
async fn losses(peer: &Peer, id: &str) -> dunlin::Result<String> {
    let mut lost = peer.fsck(FsckOptions::default().without(id)).await?.problems;
    lost.retain(|problem| problem.fault == Fault::Lost);
    let shown: String = lost
        .iter()
        .take(LOSSES_SHOWN)
        .map(|lost| format!("\n  {}", fsck::describe(lost)))
        .collect();
    Ok(if lost.len() > LOSSES_SHOWN { format!("{shown}\n  and more") } else { shown })
}

pub async fn run(
    global: &Global,
    NodesCommand::Remove { id, force, yes }: NodesCommand,
) -> Result<()> {
    let (peer, id) = (global.peer().await?, id.to_lowercase());
    let Some(node) = find(&peer, &id).await? else {
        let there = peer.status().await?.nodes.into_iter().find(|node| node.addr == id);
        return Err(wrong_call(match there {
            Some(node) => format!("name the node by its id, which is {}", node.id),
            None => format!("{id} is not a member; `dunlin status` shows who is"),
        }));
    };
    if force {
        confirm(&peer, &id, yes).await?;
        peer.write_off_node(&id).await?;
        let status = peer.status().await?;
        if !status.available {
            print::note(
                "some paths still have no majority: remove the other nodes that are gone for good",
            );
            return if global.json { print::json(&status) } else { Ok(()) };
        }
    } else if node.state != NodeState::Down {
        peer.drain_node(&id).await?;
    }

    print::note(format!("waiting for {id} to leave; Ctrl-C ends only the wait"));
    let progress =
        ProgressBar::new(node.extents.unwrap_or(0)).with_finish(ProgressFinish::AndClear);
    let mut is_dismissed = force;
    let (mut left, mut since) = (node.extents, Instant::now());
    while let Some(now) = find(&peer, &id).await? {
        if now.extents != left {
            (left, since) = (now.extents, Instant::now());
        } else if since.elapsed() >= STALL {
            let cause = hindrance(&peer.status().await?, &now);
            progress.suspend(|| print::note(format!("still waiting for {id}: {cause}")));
            since = Instant::now();
        }
        progress.set_position(node.extents.unwrap_or(0).saturating_sub(now.extents.unwrap_or(0)));
        // It cannot hand anything on, and need not if others have it all.
        if now.state == NodeState::Down && !is_dismissed {
            match losses(&peer, &id).await? {
                lost if lost.is_empty() => match peer.dismiss_node(&id).await {
                    // It had stopped because it was removed.
                    Err(error) if error.kind() == ErrorKind::Invalid => {}
                    outcome => outcome?,
                },
                lost => bail!(
                    "{id} is down, and no other node has these bytes:{lost}\nstart it, or pass --force"
                ),
            }
            is_dismissed = true;
        }
        sleep(POLL).await;
    }
    if global.json { print::json(&peer.status().await?) } else { Ok(()) }
}

fn hindrance(status: &Status, node: &NodeStatus) -> String {
    match node.extents {
        _ if !status.available => "some paths have no majority; see `dunlin status`".into(),
        Some(extents) if extents > 0 => {
            format!("it holds {extents} extents, for which other nodes must be up and have room")
        }
        _ => "the change of members has not settled; see `dunlin status`".into(),
    }
}

async fn confirm(peer: &Peer, id: &str, is_confirmed: bool) -> Result<()> {
    let unknown = "some paths have no majority, so it cannot be told what will be lost: any write \
        that only the missing nodes knew of may be. Run `dunlin fsck` afterwards";
    print::note(match peer.status().await?.available {
        false => unknown.into(),
        true => match losses(peer, id).await? {
            lost if lost.is_empty() => {
                "other nodes have every file's bytes, so none will be lost".into()
            }
            lost => format!("these bytes will be lost:{lost}"),
        },
    });
    if is_confirmed {
        return Ok(());
    }
    print::note(format!("Remove {id} for good? [y/N]"));
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => bail!("nothing was removed; --yes answers for a script"),
    }
}
