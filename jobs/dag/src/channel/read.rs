//! Fetching channels, a little ahead of their reader.

use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use dunlin_gossip::{ActorGone, Contact, NodeId, Rpc};
use futures::{
    FutureExt, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio_util::task::AbortOnDropHandle;

use super::{FETCH_BYTES, Fetch};
use crate::{JobId, task::Source};

const FETCH_TIMEOUT: Duration = Duration::from_secs(10);

/// The node whose channel could not be read, and why.
pub type Lost = (NodeId, String);

/// The messages of `sources` in order, each with the node that it came from.
pub fn messages(
    rpc: &Rpc,
    job: JobId,
    sources: Vec<Source>,
    fetches_ahead: usize,
) -> BoxStream<'static, Result<(Bytes, NodeId), Lost>> {
    let fetches =
        sources.into_iter().flat_map(move |Source { node, attempt, partitions, bytes, .. }| {
            (0..bytes).step_by(FETCH_BYTES as usize).map(move |start| {
                let (partitions, bytes) =
                    (partitions.clone(), start..bytes.min(start + FETCH_BYTES));
                (node.clone(), Fetch { job, attempt, partitions, bytes })
            })
        });
    let rpc = rpc.clone();
    // Tasks, so that calls go on while the reader is busy with another channel.
    let begin = move |(node, call): (Contact, Fetch)| {
        let id = node.id;
        AbortOnDropHandle::new(rpc.env.spawn(fetch(rpc.clone(), node, call))).map(move |ended| {
            let fetched = ended.ok().flatten().unwrap_or_else(|| Err(ActorGone.to_string()));
            fetched.map(|bytes| (bytes, id)).map_err(|cause| (id, cause))
        })
    };
    let mut unread = BytesMut::new();
    let split = move |(bytes, node): (Bytes, NodeId)| {
        unread.extend_from_slice(&bytes);
        let whole: Vec<_> = std::iter::from_fn(|| take_message(&mut unread)).collect();
        stream::iter(whole).map(move |message| Ok((message, node)))
    };
    stream::iter(fetches).map(begin).buffered(fetches_ahead).map_ok(split).try_flatten().boxed()
}

fn take_message(unread: &mut BytesMut) -> Option<Bytes> {
    let (length, rest) = unread.split_first_chunk()?;
    let length = rest.get(..u32::from_le_bytes(*length) as usize)?.len();
    unread.advance(size_of::<u32>());
    Some(unread.split_to(length).freeze())
}

async fn fetch(rpc: Rpc, node: Contact, call: Fetch) -> Result<Bytes, String> {
    let send = || rpc.transfer(&node, &call, Bytes::new(), FETCH_TIMEOUT);
    // A broken connection is not worth a rerun, unless the next one breaks too.
    let reply = match send().await {
        Err(_) => send().await,
        reply => reply,
    };
    match reply.map_err(|error| format!("{node}: {error}"))? {
        (Ok(()), bytes) if bytes.len() as u64 == call.bytes.end - call.bytes.start => Ok(bytes),
        (Ok(()), _) => Err(format!("{node}: the channel is cut short")),
        (Err(cause), _) => Err(format!("{node}: {cause}")),
    }
}
