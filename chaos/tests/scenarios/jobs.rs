use std::sync::Arc;

use async_trait::async_trait;
use dunlin_chaos::{Moment, Setup, Swarm, simulate_with};
use dunlin_dag::{Context, Failure, Graph, Job, Output, Product, Program, Stage, StageId, Vertex};
use dunlin_placement::Cut;
use futures::TryStreamExt;

use crate::SECOND;

const PRODUCERS: u8 = 12;

/// Writes its own number, more often than a node keeps in memory.
struct Produce;

#[async_trait]
impl Program for Produce {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        tokio::time::sleep(SECOND / 10).await;
        context.send(0, vec![context.number() as u8; 700].into()).await?;
        Ok(Product::default())
    }
}

struct Gather;

#[async_trait]
impl Program for Gather {
    async fn run(&self, context: Arc<Context>) -> Result<Product, Failure> {
        let mut upload = context.files().upload(&"/out".parse()?, Cut::Anywhere);
        for producer in 0..PRODUCERS.into() {
            let chunks: Vec<_> = context.receive(StageId(0), producer, 0).try_collect().await?;
            upload.write(&chunks.concat()).await?;
        }
        Ok(Product { output: Some(upload.finish().await?), ..Product::default() })
    }
}

async fn graph(swarm: &Swarm) -> anyhow::Result<Graph> {
    let (mut graph, path) = (Graph::default(), "/out".parse()?);
    let stage = |program: &str, vertices: u8| Stage {
        program: program.into(),
        vertices: vec![Vertex::default(); vertices.into()],
        ..Stage::default()
    };
    let inputs = vec![graph.add(stage("produce", PRODUCERS))];
    let output = Some(Output { intent: swarm.files().intend(&path).await?.0, path });
    graph.add(Stage { inputs, output, ..stage("gather", 1) });
    Ok(graph)
}

#[test]
fn whichever_step_a_node_dies_in_the_output_appears_whole_and_once() {
    let mut setup = Setup::new(5);
    setup.programs =
        [("produce", Arc::new(Produce) as _), ("gather", Arc::new(Gather) as _)].into();
    for (method, moment) in [
        ("job.submit", Moment::Reply),
        ("vertex.await", Moment::Arrival),
        ("channel.fetch", Moment::Arrival),
        // The manager has published the output, and dies before it can say so.
        ("job.await", Moment::Reply),
    ] {
        simulate_with(&setup, async |swarm| {
            let (graph, victim) = (graph(swarm).await?, swarm.trap(method, moment));
            let kill = async { victim.await.map(|node| swarm.kill(node)) };
            let job = async { Job::submit(&swarm.store, &graph).await?.wait().await };
            let (killed, report) = futures::join!(kill, job);
            killed.and(Ok(report?))?;
            let expected: Vec<_> = (0..PRODUCERS).flat_map(|number| [number; 700]).collect();
            assert!(swarm.read("/out").await? == expected, "after a death in {method}");
            assert_eq!(swarm.snapshot("/out").await?.summary.version.0, 1);
            Ok(())
        });
    }
}
