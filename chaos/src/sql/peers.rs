//! A swarm in this process, on real sockets and disks.

use std::time::{Duration, Instant};

use anyhow::Result;
use dunlin::{Builder, Outcome, Peer, Value};
use futures::future::{join_all, try_join_all};
use tempfile::TempDir;

/// All nodes share one runtime, which a test may keep busy for long.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Lets a script call `burn(microseconds, value)`, which keeps a core busy for so long and returns the value.
pub const BURN: &str = "CREATE FUNCTION burn(long, long) RETURNS long USING RUST;";

fn burn(arguments: &[Value]) -> Outcome<Value> {
    let [Value::Int(micros), value] = arguments else { return Ok(Value::Null) };
    let began = Instant::now();
    while (began.elapsed().as_micros() as i64) < *micros {}
    Ok(value.clone())
}

pub struct Peers {
    /// The founder first.
    pub nodes: Vec<Peer>,
    builders: Vec<Builder>,
    _folder: TempDir,
}

impl Peers {
    /// In three zones. Every node gets `settings`.
    pub async fn start(nodes: usize, settings: &[(&str, &str)]) -> Result<Self> {
        Self::start_each(nodes, |_, node| {
            settings.iter().fold(node, |node, it| node.set(it.0, it.1))
        })
        .await
    }

    /// A node for each value of `stream_cores`.
    pub async fn with_cores(cores: &[f64]) -> Result<Self> {
        Self::start_each(cores.len(), |number, node| {
            node.set("stream_cores", cores[number].to_string())
        })
        .await
    }

    /// `each` is given a node's number.
    pub async fn start_each(
        nodes: usize,
        each: impl Fn(usize, Builder) -> Builder,
    ) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let builder = |number: usize| {
            let node = Peer::builder().timeout(TIMEOUT).function("burn", burn);
            each(
                number,
                node.dir(folder.path().join(number.to_string())).zone((number % 3).to_string()),
            )
        };
        let builders = Vec::from_iter((0..nodes).map(builder));
        let founder = builders[0].clone().init().start().await?;
        let join =
            |it: &Builder| it.clone().join(founder.address()).secret(founder.secret()).start();
        let others = try_join_all(builders[1..].iter().map(join)).await?;
        let nodes: Vec<_> = [founder].into_iter().chain(others).collect();
        try_join_all(nodes.iter().map(Peer::status)).await?;
        Ok(Self { nodes, builders, _folder: folder })
    }

    pub fn id(&self, number: usize) -> String {
        self.nodes[number].id().unwrap_or_default()
    }

    /// Stops those nodes together, and starts them from their folders.
    pub async fn restart(&mut self, numbers: &[usize]) -> Result<()> {
        join_all(numbers.iter().map(|number| self.nodes[*number].clone().stop())).await;
        for number in numbers {
            self.nodes[*number] = self.builders[*number].clone().start().await?;
        }
        Ok(())
    }

    pub async fn stop(self) {
        join_all(self.nodes.into_iter().map(Peer::stop)).await;
    }
}
