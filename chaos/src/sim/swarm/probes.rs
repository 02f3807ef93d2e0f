//! What Dunlin's own scenarios do to the inside of a node. It all rests on how a node stores and
//! sends things, so none of it is public interface.

use anyhow::Context;
use bytes::Bytes;
use dunlin_gossip::{
    NodeId,
    seam::{Index, KeyRange},
};
use dunlin_placement::Error;

use super::{Machine, Swarm};
use crate::sim::{Moment, Traffic, disk::SimDisk};

#[doc(hidden)]
impl Swarm {
    /// # Panics
    /// If the node is not up.
    pub fn id(&self, node: usize) -> NodeId {
        self.via(node).store.rpc().router.id().expect("a node that is up has an id")
    }

    /// # Panics
    /// If no node ever had that id.
    pub fn node_with(&self, id: NodeId) -> usize {
        let id_of = |machine: &Machine| {
            machine.process.as_ref().and_then(|p| p.rpc.router.id()).or(machine.id)
        };
        self.machines
            .borrow()
            .iter()
            .position(|machine| id_of(machine) == Some(id))
            .expect("no such node")
    }

    /// Why the node's start failed, or why it has ended.
    pub fn failure(&self, node: usize) -> Option<Error> {
        self.machines.borrow()[node].process.as_ref()?.started.lock().clone()?.err()
    }

    /// Kills the node and gives it an empty disk. It is told which member it `replaces`, if any.
    pub fn wipe(&self, node: usize, replaces: Option<NodeId>) {
        self.kill(node);
        let machine = &mut self.machines.borrow_mut()[node];
        machine.disk = SimDisk::new(self.dice.clone(), self.setup.disks_ignore_syncs);
        (machine.indexes, machine.replaces) = (Default::default(), replaces);
    }

    /// Kills the node and deletes its indexes.
    pub fn lose_indexes(&self, node: usize) {
        self.kill(node);
        self.machines.borrow_mut()[node].indexes = Default::default();
    }

    /// Damages the node's copy of `bytes`, and returns whether it had one.
    pub fn rot(&self, node: usize, bytes: &[u8]) -> bool {
        self.disk(node).rot(bytes)
    }

    /// Bytes that neither compress nor occur anywhere else.
    pub fn noise(&self, length: usize) -> Vec<u8> {
        self.dice.bytes(length)
    }

    /// The nodes on which `bytes`, if they do not compress, would outlive a power cut.
    pub fn durable_holders(&self, bytes: &[u8]) -> Vec<usize> {
        (0..self.size()).filter(|node| self.disk(*node).durably_holds(bytes)).collect()
    }

    /// What all the disks hold.
    pub fn used_bytes(&self) -> usize {
        (0..self.size()).map(|node| self.disk(node).used_bytes()).sum()
    }

    pub fn file_names(&self, node: usize) -> Vec<String> {
        self.disk(node).file_names()
    }

    /// How many heads the node has accepted, tombstones included.
    pub fn heads(&self, node: usize) -> usize {
        let accepted = KeyRange::with_prefix(b"a/");
        self.machines.borrow()[node].indexes[0]
            .scan(&accepted, usize::MAX)
            .map_or(0, |rows| rows.len())
    }

    /// The node's catalog as it stands, without catching up.
    pub fn catalog(&self, node: usize) -> Vec<(Bytes, Bytes)> {
        self.machines.borrow()[node].indexes[1]
            .scan(&Default::default(), usize::MAX)
            .unwrap_or_default()
    }

    /// All that the network has carried so far.
    pub fn traffic(&self) -> Traffic {
        self.network.traffic()
    }

    /// Waits for the next call of `method` over the network to reach `moment`, and returns the
    /// node that it was made of. The trap is set at once, not when this is first awaited.
    pub fn trap(
        &self,
        method: &'static str,
        moment: Moment,
    ) -> impl Future<Output = anyhow::Result<usize>> {
        let caught = self.network.trap(method, moment);
        async {
            let address = caught.await?;
            self.seeds().iter().position(|seed| *seed == address).context("a client was called")
        }
    }
}
