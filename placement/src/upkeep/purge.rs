//! Dropping tombstones.
//!
//! A path with no head inherits the ring's floor. So a tombstone may go once the floor covers all
//! that it remembers, and no member holds an older value that it is needed to outbid.

use bytes::Bytes;

use super::{Node, RETRY_AFTER, write_in_batches};
use crate::{
    FilePath, Result, Ring,
    file::head::Head,
    log::PAGE_ROWS,
    rare,
    register::{Accepted, Ballot, Key, Laggard},
    ring::Floor,
};

pub async fn forget(node: &Node, ring: &Ring, registers: Vec<(Bytes, Ballot)>) -> Result<()> {
    let forget = |(name, ballot)| node.home.forget(ring.epoch, name, Some(ballot));
    Ok(write_in_batches(registers.into_iter().map(forget)).await?)
}

pub async fn purge(node: &Node, ring: &Ring, paths: Vec<FilePath>) -> Result<()> {
    let mut covered = Vec::new();
    for path in paths {
        let accepted = node.home.accepted(&path.name()).await?;
        let Some(Accepted { ballot, value }) =
            accepted.filter(|accepted| accepted.value.summary.is_empty())
        else {
            continue;
        };
        let Head { generation, version, revision, .. } = Head::decode(&value.body)?;
        let wanted = ring.floor.max(Floor { generation, version, ..ring.floor });
        if wanted == ring.floor && revision < ring.floor.revision() && ballot.epoch < ring.epoch {
            covered.push((path.name(), ballot));
        } else {
            let mut floor = node.board.wanted_floor.lock();
            *floor = Some(wanted.max(floor.unwrap_or_default()));
        }
    }
    // They are not noted one by one: a node may be down for a day, and there may be millions.
    let try_later =
        || node.board.to_groom.sweep_after(ring.settings.purge_grace().max(RETRY_AFTER));
    for some in covered.chunks(PAGE_ROWS).filter(|_| ring.next.is_none()) {
        let Ok(laggards) = node.files.registers.laggards(ring, some).await else {
            try_later();
            break;
        };
        let mut spent = Vec::new();
        for ((name, ballot), laggard) in some.iter().zip(laggards) {
            match laggard {
                Laggard::None => spent.push((name.clone(), *ballot)),
                Laggard::FormerHome => try_later(),
                Laggard::Home => {
                    rare::TOMBSTONE_NEEDED.note();
                    try_later();
                    node.files.registers.spread(&Key::Head(FilePath::of_name(name)?)).await?;
                }
            }
        }
        forget(node, ring, spent).await?;
        if node.files.view.ring().epoch != ring.epoch {
            try_later();
        }
    }
    Ok(())
}
