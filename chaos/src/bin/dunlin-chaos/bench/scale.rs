//! What grows with the swarm, measured in simulated time with links of 1 ms.

use std::time::Duration;

use anyhow::{Result, ensure};
use dunlin_chaos::{Setup, Swarm, in_simulated_time};
use dunlin_gossip::Liveness;
use serde_json::{Value, json};
use tokio::time::Instant;

pub const SIZES: [usize; 3] = [10, 100, 500];
const IDLE: Duration = Duration::from_secs(10);
const PATIENCE: Duration = Duration::from_secs(600);
/// Long enough for a write's news to have reached everyone, and been looked at.
const AFTERMATH: Duration = Duration::from_secs(4);
const OPERATIONS: usize = 100;

pub fn measure(nodes: usize) -> Result<Value> {
    ensure!((3..=1000).contains(&nodes), "a swarm to be measured has 3 to 1,000 nodes");
    in_simulated_time(0, async {
        let mut setup = Setup::new(nodes);
        setup.zones = 3;
        let (began, swarm) = (Instant::now(), Swarm::found(0, setup).await?);
        let stores = Vec::from_iter((0..nodes).map(|node| swarm.via(node).store));
        let peers = || stores.iter().map(|store| &store.rpc().peers);
        let are_acquainted =
            || peers().all(|it| it.roster().iter().all(|n| it.liveness(n.id) == Liveness::Up));
        until(1000, are_acquainted).await?;
        let founding = began.elapsed().as_secs_f64();
        swarm.wait(2 * IDLE).await;

        let before = swarm.traffic();
        swarm.wait(IDLE).await;
        let each_second = |count: u64| count as f64 / IDLE.as_secs_f64();
        let idle_messages = each_second(swarm.traffic().messages - before.messages);
        let idle_bytes = each_second(swarm.traffic().bytes - before.bytes);

        swarm.put("/news", b"news").await?;
        let of_a_write =
            until(5, || (0..nodes).all(|node| !swarm.catalog(node).is_empty())).await?;
        swarm.wait(AFTERMATH).await;
        let put = async |number| {
            swarm.put(&format!("/{number}"), b"bytes").await.map(|it| it.length == 5)
        };
        let read = async |number| swarm.read(&format!("/{number}")).await.map(|it| it == b"bytes");
        let list = async |_| swarm.list("/").await.map(|all| all.len() == OPERATIONS + 1);
        let messages = json!({
            "put": messages_each(&swarm, idle_messages, put).await?,
            "read": messages_each(&swarm, idle_messages, read).await?,
            "list": messages_each(&swarm, idle_messages, list).await?,
        });

        let change = [("gc_after".into(), "2h".into())];
        let epoch = stores[0].ring().epoch;
        let spreading = until(1, || stores.iter().all(|store| store.ring().epoch > epoch));
        let (changed, of_an_epoch) = futures::join!(stores[0].set(&change), spreading);
        changed?;

        let dead = swarm.id(0);
        swarm.isolate(&[0]);
        let opinions = || peers().skip(1).map(|peers| peers.liveness(dead));
        let suspected = until(50, || opinions().all(|opinion| opinion != Liveness::Up)).await?;
        let down =
            suspected + until(50, || opinions().all(|opinion| opinion == Liveness::Down)).await?;
        Ok(json!({
            "nodes": nodes,
            "founding_seconds": founding,
            "idle_for_each_node_and_second": {
                "messages": idle_messages / nodes as f64,
                "bytes": idle_bytes / nodes as f64,
            },
            "seconds_until_all_know": {
                "of_a_write": of_a_write,
                "of_an_epoch": of_an_epoch?,
                "that_a_node_is_suspect": suspected,
                "that_it_is_down": down,
            },
            "messages_an_operation": messages,
        }))
    })
}

/// How many seconds it takes for `condition` to hold.
async fn until(step_ms: u64, condition: impl Fn() -> bool) -> Result<f64> {
    let began = Instant::now();
    while !condition() {
        ensure!(began.elapsed() < PATIENCE, "the swarm has not got there in {PATIENCE:?}");
        tokio::time::sleep(Duration::from_millis(step_ms)).await;
    }
    Ok(began.elapsed().as_secs_f64())
}

/// Requests and replies beyond the `idle` number a second, for operations that follow one another.
/// Each returns whether its answer was right.
async fn messages_each(
    swarm: &Swarm,
    idle: f64,
    operation: impl AsyncFn(usize) -> dunlin_placement::Result<bool>,
) -> Result<f64> {
    let (began, before) = (Instant::now(), swarm.traffic().messages);
    for number in 0..OPERATIONS {
        ensure!(operation(number).await?, "an operation got a wrong answer");
    }
    swarm.wait(AFTERMATH).await;
    let extra = (swarm.traffic().messages - before) as f64 - idle * began.elapsed().as_secs_f64();
    Ok((extra / OPERATIONS as f64).round())
}
