//! The links between real processes, in either of two ways that can be cut.

mod namespaces;
mod relays;

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;

pub use self::namespaces::enter_own_namespace;
use self::{namespaces::Namespaces, relays::Relays};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Node(usize),
    Clients,
}

/// The default is a sound network.
#[derive(Debug, Clone, Default)]
pub struct Conditions {
    /// Nothing gets from the first to the second.
    pub cuts: BTreeSet<(End, End)>,
    /// Delay and loss befall all that goes to or from these.
    pub slow: BTreeSet<End>,
    /// At most. Namespaces have none but that of TCP's retransmissions.
    pub delay: Duration,
    pub loss_percent: usize,
}

pub enum Network {
    Relays(Relays),
    Namespaces(Namespaces),
}

/// How to start a node on the network.
pub struct Attachment {
    pub listen: String,
    pub advertise: String,
    /// The words before its command.
    pub wrapper: Vec<String>,
}

impl Network {
    pub async fn new(nodes: usize, has_namespaces: bool, seed: u64) -> Result<Self> {
        Ok(match has_namespaces {
            true => Self::Namespaces(Namespaces::new(nodes).await?),
            false => Self::Relays(Relays::new(nodes, seed).await?),
        })
    }

    pub fn attachment(&self, node: usize) -> Attachment {
        match self {
            Self::Relays(relays) => relays.attachment(node),
            Self::Namespaces(namespaces) => namespaces.attachment(node),
        }
    }

    pub fn note_process(&self, node: usize, pid: u32) {
        if let Self::Relays(relays) = self {
            relays.note_process(node, pid);
        }
    }

    pub async fn set(&self, conditions: Conditions) -> Result<()> {
        match self {
            Self::Relays(relays) => relays.set(conditions),
            Self::Namespaces(namespaces) => namespaces.set(&conditions).await?,
        }
        Ok(())
    }
}
