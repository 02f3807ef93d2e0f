//! Counts the words of a file with a graph of Rust programs, on three peers in this process.
//!
//! `cargo run -p dunlin --no-default-features --example word_count -- README.md`

use std::collections::BTreeMap;

use dunlin::{Edge, Graph, Peer, Stage, Vertex};
use futures::TryStreamExt;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

/// Runs beside its part of the file, and sends each word's count to the vertex for that word.
async fn split(mut vertex: Vertex) -> Outcome {
    let mut counts = BTreeMap::<String, u64>::new();
    while let Some(line) = vertex.next_line().await? {
        let line = String::from_utf8_lossy(&line).to_lowercase();
        for word in line.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
            *counts.entry(word.into()).or_default() += 1;
        }
    }
    for (word, count) in counts {
        vertex.send_by_key(word.as_bytes(), &serde_json::to_vec(&(&word, count))?).await?;
    }
    Ok(())
}

async fn totals(
    vertex: &Vertex,
) -> Result<BTreeMap<String, u64>, Box<dyn std::error::Error + Send + Sync>> {
    let (mut totals, mut messages) = (BTreeMap::new(), vertex.receive(0));
    while let Some(message) = messages.try_next().await? {
        let (word, count): (String, u64) = serde_json::from_slice(&message)?;
        *totals.entry(word).or_default() += count;
    }
    Ok(totals)
}

async fn sum(vertex: Vertex) -> Outcome {
    for total in totals(&vertex).await? {
        vertex.send(&serde_json::to_vec(&total)?).await?;
    }
    Ok(())
}

async fn rank(vertex: Vertex) -> Outcome {
    let mut totals: Vec<_> = totals(&vertex).await?.into_iter().collect();
    totals.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    for (word, count) in totals {
        vertex.write(format!("{count} {word}\n").as_bytes()).await?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    let text = std::fs::read(std::env::args().nth(1).ok_or("name a text file")?)?;
    let folder = tempfile::tempdir()?;
    let programs =
        Peer::builder().program("split", split).program("sum", sum).program("rank", rank);
    let node = |name| programs.clone().dir(folder.path().join(name));
    let first = node("a").init().start().await?;
    let join = |name| node(name).join(first.address()).secret(first.secret()).start();
    let _others = tokio::try_join!(join("b"), join("c"))?;
    first.files().put("/text", text).await?;

    let mut graph = Graph::new("word count");
    let words = graph.add(Stage::new("split").lines_of("/text"));
    let sums = graph.add(Stage::new("sum").vertices(4).input(words, Edge::Hash));
    graph.add(Stage::new("rank").input(sums, Edge::Gather).output("/counts"));
    first.run_graph(&graph).await?.wait().await?;

    let counts = first.files().read("/counts").await?;
    String::from_utf8_lossy(&counts).lines().take(10).for_each(|line| println!("{line}"));
    Ok(())
}
