//! What a source sends with and without an edge proxy, counted on the wire.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use anyhow::{Result, ensure};
use dunlin::{Peer, PushOptions};
use dunlin_chaos::sql::Peers;
use futures::future::try_join;
use serde_json::{Value, json};
use tokio::{
    io::copy,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::io::InspectReader;

use super::rig::{ask, settle};

const EVENTS_A_PUSH: usize = 1000;

/// Passes connections on to `node`, and counts the bytes that go there.
async fn relay(listener: TcpListener, node: String, sent: Arc<AtomicUsize>) -> Result<()> {
    let mut links = JoinSet::new();
    loop {
        let (mut near, mut far) = (listener.accept().await?.0, TcpStream::connect(&node).await?);
        [&near, &far].iter().try_for_each(|it| it.set_nodelay(true))?;
        let sent = sent.clone();
        links.spawn(async move {
            let ((from_near, mut to_near), (mut from_far, mut to_far)) =
                (near.split(), far.split());
            let mut counted =
                InspectReader::new(from_near, |it: &[u8]| _ = sent.fetch_add(it.len(), Relaxed));
            try_join(copy(&mut counted, &mut to_far), copy(&mut from_far, &mut to_near)).await
        });
    }
}

pub async fn edge(events: usize) -> Result<Value> {
    let front = TcpListener::bind("127.0.0.1:0").await?;
    let (address, free) =
        (front.local_addr()?.to_string(), TcpListener::bind("127.0.0.1:0").await?.local_addr()?);
    let (sent, mut relays) = (Arc::<AtomicUsize>::default(), JoinSet::new());
    let swarm =
        Peers::start_each(1, |_, node| node.listen(free.to_string()).advertise(&address)).await?;
    relays.spawn(relay(front, free.to_string(), sent.clone()));
    let (node, mut bytes, mut results) = (&swarm.nodes[0], Vec::new(), Vec::new());
    for (name, options) in
        [("plain", PushOptions::default()), ("proxy", PushOptions::default().edge())]
    {
        // It reads every column, so only the filter saves anything.
        node.run(format!(
            "CREATE STREAM {name} (n BIGINT, sensor VARCHAR, heat DOUBLE) TIME n KEY n WITH (edge = true);
             CREATE QUERY {name}_hot AS SELECT * FROM {name} WHERE heat >= 99"
        ))
        .await?;
        let before = sent.load(Relaxed);
        let source = Peer::builder().join([&address]).secret(node.secret()).start().await?;
        let mut pusher = source.stream(name).pusher(options).await?;
        let reading = |n| json!({ "n": n, "sensor": format!("boiler-{}", n % 50), "heat": (n * 7919 % 10_000) as f64 / 100.0 });
        for first in (0..events).step_by(EVENTS_A_PUSH) {
            pusher.push(&pusher.batch((first..first + EVENTS_A_PUSH).map(reading))?).await?;
        }
        bytes.push(sent.load(Relaxed) - before);
        source.stop().await;
        settle(node).await?;
        results.push(ask(node, &format!("SELECT * FROM {name}_hot")).await?);
    }
    ensure!(results[0] == results[1], "the proxy has changed the query's result");
    swarm.stop().await;
    let share = (1e4 * bytes[1] as f64 / bytes[0] as f64).round() / 1e4;
    Ok(
        json!({ "rows": results[0].len(), "bytes": { "plain": bytes[0], "proxy": bytes[1] }, "share": share }),
    )
}
