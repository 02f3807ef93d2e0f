//! Continuous queries with more work than cores.
//!
//! The nodes run in this process, so that they can have a function that takes an exact time. Each has
//! a fraction of a core, and so the machine itself is not what runs out.

mod edge;
mod rig;

use anyhow::Result;
use dunlin_chaos::sql::Peers;
use serde_json::{Value, json};

pub use self::edge::edge;
use self::rig::{Feed, Outcome, drive, moved, p99, query, stream};

/// Events a second.
const RATE: f64 = 100.0;

fn loss(it: &Outcome) -> f64 {
    (1e3 * (1.0 - it.delivered as f64 / it.pushed as f64)).round() / 1e3
}

/// The case from the Borealis slides. Each of its queries is a chain of two: one on A, and one on B.
pub async fn shedding(seconds: f64) -> Result<Value> {
    /// Cores.
    const UNIT: f64 = 0.1;
    /// Events are few and costly, so that a query costs what it is said to, and little besides.
    const RATE: f64 = 30.0;
    const WARM_UP: f64 = 15.0;
    let mut figures = json!({});
    for (way, planning) in [("local", "off"), ("distributed", "full")] {
        let swarm = Peers::with_cores(&[4.0 * UNIT, 2.0 * UNIT, UNIT]).await?;
        let (peer, mut script) = (&swarm.nodes[2], String::new());
        peer.set([("stream_planning", planning)]).await?;
        let on = |node, priority| {
            format!(
                "fragments = 1, shed = true, priority = {priority}, nodes = '{}'",
                swarm.id(node)
            )
        };
        for (name, costs) in [("one", [4.0, 1.0]), ("two", [1.0, 3.0])] {
            let half = format!("{name}_half");
            script += &stream(name);
            script += &query(&half, &format!("{name}_in"), costs[0] * UNIT / RATE, &on(0, 0));
            script += &query(name, &half, costs[1] * UNIT / RATE, &on(1, 1));
        }
        let feeds = ["one", "two"].map(|name| Feed::steady(name, RATE));
        let outcomes = drive(peer, &script, "", &feeds, WARM_UP..WARM_UP + seconds).await?;
        figures[way] = outcomes.iter().map(loss).collect();
        swarm.stop().await;
    }
    Ok(figures)
}

/// Three queries of which each needs two thirds of the swarm, from the first second on.
pub async fn priorities(seconds: f64) -> Result<Value> {
    const CORES: [f64; 3] = [0.2; 3];
    let (mut figures, cost) =
        (json!({ "max_delay_ms": 1000 }), CORES.iter().sum::<f64>() * 2.0 / 3.0);
    for (way, priority) in [("with_priority", 5), ("without", 1)] {
        let (swarm, urgent) =
            (Peers::with_cores(&CORES).await?, format!("priority = {priority}, max_delay = '1s'"));
        let all = [("urgent", &*urgent), ("sheddable", "shed = true"), ("patient", "shed = false")];
        let script = all.map(|(name, options)| {
            stream(name) + &query(name, &format!("{name}_in"), cost / RATE, options)
        });
        let feeds = all.map(|(name, _)| Feed::steady(name, RATE));
        let outcomes = drive(&swarm.nodes[0], &script.concat(), "", &feeds, 0.0..seconds).await?;
        figures[way] = json!({
            "urgent_p99_ms": p99(&outcomes[..1]),
            "not_yet_out": { "sheddable": loss(&outcomes[1]), "patient": loss(&outcomes[2]) },
        });
        swarm.stop().await;
    }
    Ok(figures)
}

/// Two feeds are on while two others are off. Those that are on together begin on one node, so the
/// means are even. They are held there for three periods, so that no move is made on half a pattern.
pub async fn placement(seconds: f64) -> Result<Value> {
    const CORES: f64 = 0.3;
    const PERIOD: f64 = 8.0;
    const WARM_UP: f64 = 6.0 * PERIOD;
    let phases: [fn(f64) -> bool; 2] =
        [|it| it % PERIOD < PERIOD / 2.0, |it| it % PERIOD >= PERIOD / 2.0];
    let mut figures = json!({});
    for (way, planning) in [("by_correlation", "full"), ("by_mean_load", "means")] {
        let swarm = Peers::with_cores(&[CORES; 3]).await?;
        let (peer, mut script, mut release) = (&swarm.nodes[2], String::new(), String::new());
        peer.set([("stream_planning", planning)]).await?;
        let feeds = [0, 1, 2, 3].map(|it| Feed {
            name: format!("feed{it}"),
            rate: RATE,
            is_on: phases[it / 2],
        });
        for (number, Feed { name, .. }) in feeds.iter().enumerate() {
            let options = format!("fragments = 1, nodes = '{}'", swarm.id(number / 2));
            script +=
                &(stream(name) + &query(name, &format!("{name}_in"), 0.8 * CORES / RATE, &options));
            release +=
                &format!("ALTER QUERY {name} SET (nodes = '{},{}');", swarm.id(0), swarm.id(1));
        }
        let outcomes = drive(peer, &script, &release, &feeds, WARM_UP..WARM_UP + seconds).await?;
        figures[way] = json!({ "p99_ms": p99(&outcomes), "moved": moved(peer, &feeds).await? });
        swarm.stop().await;
    }
    Ok(figures)
}
