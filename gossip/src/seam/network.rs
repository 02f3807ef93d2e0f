use async_trait::async_trait;
use bytes::Bytes;
use tokio::time::Instant;

use crate::{Address, CallError};

/// A request or a reply: an encoded frame, then any number of raw bytes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Packet {
    pub frame: Bytes,
    pub bulk: Bytes,
}

/// Calls wait only behind calls of their own lane. The transport lists their limits in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// SWIM, so that a busy node is not taken for a dead one.
    Probe,
    /// Answered from the receiver's own state.
    Direct,
    /// Answered only after further calls. Sharing a lane with those calls could deadlock.
    Delegated,
    /// Large transfers, on a connection of their own.
    Bulk,
}

#[async_trait]
pub trait Network: Send + Sync {
    /// Sends `request` once, and waits for its reply until `deadline`.
    async fn call(
        &self,
        to: &Address,
        lane: Lane,
        request: Packet,
        deadline: Instant,
    ) -> Result<Packet, CallError>;
}
