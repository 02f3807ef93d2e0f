use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::{Instant, timeout_at};

use crate::{
    Address, Contact, Disagreement, Env, NodeId, Peers, Refusal, Router, codec,
    router::request_packet,
    seam::{Lane, Network, Packet},
};

/// A request that one node can make of another. It may arrive late, or more than once.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    const METHOD: &'static str;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    fn lane(&self) -> Lane {
        Lane::Direct
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Unreachable(String),
    #[error("it holds a different swarm secret")]
    WrongSecret,
    #[error(transparent)]
    WrongFormat(#[from] Disagreement),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The request was sent, and no reply came.
    #[error("{0}")]
    Unanswered(String),
}

impl CallError {
    pub fn timed_out() -> Self {
        Self::Unanswered("no answer in time".into())
    }

    /// Whether the receiver may have carried the request out, or may still do so.
    pub fn may_have_run(&self) -> bool {
        matches!(self, Self::Unanswered(_))
    }
}

/// One peer's way to make calls and to serve them. A call to itself skips the network.
#[derive(Clone)]
pub struct Rpc {
    pub env: Env,
    pub router: Router,
    pub peers: Arc<Peers>,
    network: Arc<dyn Network>,
}

impl Rpc {
    pub fn new(env: Env, router: Router, network: Arc<dyn Network>) -> Self {
        Self { env, router, peers: Arc::default(), network }
    }

    pub async fn call<C: Call>(
        &self,
        to: &Contact,
        call: &C,
        timeout: Duration,
    ) -> Result<C::Reply, CallError> {
        Ok(self.transfer(to, call, Bytes::new(), timeout).await?.0)
    }

    /// A call with bulk bytes in either direction.
    pub async fn transfer<C: Call>(
        &self,
        to: &Contact,
        call: &C,
        bulk: Bytes,
        timeout: Duration,
    ) -> Result<(C::Reply, Bytes), CallError> {
        let sent = Instant::now();
        let request = request_packet(Some(to.id), call, bulk);
        if self.is_me(to.id) {
            let reply = timeout_at(sent + timeout, self.router.dispatch(request)).await;
            let reply = reply.ok().flatten().ok_or_else(CallError::timed_out)?;
            // A slow answer may have made a caller doubt this very node.
            self.peers.answered(to.id);
            return open_reply::<C>(reply);
        }
        let reply = self.network.call(&to.address, call.lane(), request, sent + timeout).await;
        let reply = reply.and_then(open_reply::<C>);
        match reply {
            Ok(_) => self.peers.answered(to.id),
            Err(_) => self.peers.missed(to.id, sent),
        }
        reply
    }

    /// Calls whichever node is at `address`: the way into a swarm whose members are unknown.
    pub async fn call_address<C: Call>(
        &self,
        address: &Address,
        call: &C,
        timeout: Duration,
    ) -> Result<C::Reply, CallError> {
        let request = request_packet(None, call, Bytes::new());
        let reply = self.network.call(address, call.lane(), request, Instant::now() + timeout);
        Ok(open_reply::<C>(reply.await?)?.0)
    }

    /// Sends a call whose reply, or loss, does not matter.
    pub fn notify<C: Call>(&self, to: Contact, call: C, timeout: Duration) {
        let rpc = self.clone();
        self.env.spawn(async move { rpc.call(&to, &call, timeout).await.ok() });
    }

    pub fn is_me(&self, node: NodeId) -> bool {
        self.router.id() == Some(node)
    }
}

fn open_reply<C: Call>(reply: Packet) -> Result<(C::Reply, Bytes), CallError> {
    let decoded: Result<C::Reply, Refusal> = codec::decode(&reply.frame)
        .map_err(|error| CallError::Unanswered(format!("its reply could not be read: {error}")))?;
    Ok((decoded?, reply.bulk))
}
