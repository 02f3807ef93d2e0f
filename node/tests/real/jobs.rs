use std::{
    io::{BufRead, BufReader},
    sync::atomic::{AtomicUsize, Ordering},
};

use dunlin::{Edge, Graph, Peer, Stage, Vertex};
use futures::TryStreamExt;
use rustix::process::Signal;
use serde_json::Value;

use crate::harness::{Background, Swarm, eventually};

/// Long, since it compares every two rows of a key.
const JOIN: &str = r#"
    CREATE VIEW t AS SELECT CAST(line AS INT) n FROM "numbers" USING LineExtractor;
    SELECT count(*) AS pairs, count(DISTINCT a.n) AS ids FROM t a JOIN t b ON a.n % 100 = b.n % 100 AND a.n <= b.n;"#;
const NUMBERS: usize = 100_000;
const ANSWER: &str = "pairs,ids\n50050000,100000\n";

fn swarm_with_numbers(nodes: usize, settings: &[&str]) -> Swarm {
    let swarm = Swarm::up(nodes, &[&["extent_size=32KiB", "slots=1"], settings].concat());
    swarm
        .feed(&["append", "numbers"], (0..NUMBERS).map(|n| format!("{n}\n")).collect::<String>())
        .ok();
    swarm
}

fn show(swarm: &Swarm, job: &str) -> Value {
    swarm.run(&["jobs", "show", job, "--json"]).json()
}

/// Starts a script, and returns its submitter and its job.
fn start(swarm: &Swarm, script: &str) -> (Background, String) {
    let (mut submitter, mut line) =
        (Background(swarm.command(&["sql", script]).spawn().unwrap()), String::new());
    BufReader::new(submitter.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    (submitter, line.trim().strip_prefix("job ").expect(&line).into())
}

#[test]
fn a_join_outlives_its_submitter_and_two_leaders_and_is_written_once() {
    let swarm = swarm_with_numbers(5, &[]);
    let (submitter, job) = start(&swarm, &format!("{JOIN} OUTPUT TO 'out'"));
    eventually("it is under way", || show(&swarm, &job)["stages"][0]["done"] != 0);
    for _ in 0..2 {
        let report = show(&swarm, &job);
        assert_eq!(
            (&report["state"], report["managers"].as_array().unwrap().len()),
            (&"running".into(), 3)
        );
        swarm.kill((0..5).find(|node| swarm.field(*node, "id") == report["leader"]));
    }
    drop(submitter);
    assert_eq!(swarm.run(&["jobs", "wait", &job]).ok(), "");
    assert_eq!(swarm.run(&["cat", "out"]).ok(), ANSWER);
    assert_eq!(swarm.run(&["stat", "out", "--json"]).json()["version"], 1);
    let vertex = &show(&swarm, &job)["stages"][0]["vertices"][0];
    assert!(
        vertex["node"].is_string()
            && vertex["state"] == "succeeded"
            && vertex["attempts"].as_u64() > Some(0)
    );
}

#[test]
fn a_detached_job_outlives_a_restart_of_the_swarm_and_the_overwriting_of_its_input() {
    let swarm = swarm_with_numbers(3, &["gc_after=1s"]);
    let job = swarm.run(&["sql", JOIN, "--detach"]).ok().trim().to_owned();
    swarm.feed(&["put", "-", "numbers"], "1\n").ok();
    assert_eq!(swarm.run(&["jobs", "ls", "--json"]).json()[0]["state"], "running");
    swarm.kill(0..3);
    swarm.restart();
    assert_eq!(swarm.run(&["jobs", "wait", &job, "--format", "csv"]).ok(), ANSWER);
    swarm.run(&["jobs", "cancel", &job]).fails(1, "too late");
    swarm.run(&["jobs", "show", "0123456789abcdef"]).fails(1, "no job");
    swarm.run(&["jobs", "wait", "last"]).fails(2, "not a job's id");
}

#[test]
fn ctrl_c_cancels_a_job_and_frees_its_channels() {
    let swarm = swarm_with_numbers(3, &["memory=16MiB"]);
    let wide = JOIN
        .replace("INT) n", "INT) n, md5(line) || md5(line || 'a') || md5(line || 'b') pad")
        .replace("a.n <= b.n", "a.pad <= b.pad");
    let (mut submitter, job) = start(&swarm, &format!("{wide} OUTPUT TO 'out'"));
    let has_channels = || {
        (1..=3).any(|n| swarm.path(&format!("swarm/n{n}/channels")).read_dir().unwrap().count() > 0)
    };
    eventually("channels are on disk", has_channels);
    submitter.signal(Signal::INT);
    assert_eq!(submitter.0.wait().unwrap().code(), Some(130));
    assert_eq!(show(&swarm, &job)["state"], "cancelled");
    swarm.run(&["jobs", "wait", &job]).fails(1, "was cancelled");
    eventually("they are gone", || !has_channels());
    assert_eq!(swarm.run(&["ls"]).ok(), "/numbers\n");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stage_runs_on_the_one_node_of_five_that_has_its_program() {
    let folder = tempfile::tempdir().unwrap();
    let node = |number: usize| Peer::builder().dir(folder.path().join(number.to_string()));
    let greet = async |vertex: Vertex| {
        vertex.send(b"hello").await?;
        Ok(())
    };
    let founder = node(0).init().program("greet", greet).start().await.unwrap();
    let join = |number| node(number).join(founder.address()).secret(founder.secret()).start();
    let _others = futures::future::try_join_all((1..5).map(join)).await.unwrap();

    let mut graph = Graph::new("greetings");
    let greetings = graph.add(Stage::new("greet").vertices(40).result());
    let job = founder.run_graph(&graph).await.unwrap();
    let ended = tokio::time::timeout(std::time::Duration::from_secs(60), job.wait());
    let answer = ended.await.unwrap().unwrap();
    let messages: Vec<_> = answer.messages(greetings).try_collect().await.unwrap();
    assert_eq!(messages.len(), 40);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_graph_of_rust_programs_has_every_kind_of_edge_and_outlives_a_panic() {
    static RUNS: AtomicUsize = AtomicUsize::new(0);
    let folder = tempfile::tempdir().unwrap();
    let read = async |mut vertex: Vertex| {
        assert!(RUNS.fetch_add(1, Ordering::Relaxed) > 0, "the first run panics");
        while let Some(line) = vertex.next_line().await? {
            vertex.send_by_key(&line, &line).await?;
        }
        Ok(())
    };
    let pass = async |vertex: Vertex| {
        for message in vertex.receive(0).try_collect::<Vec<_>>().await? {
            vertex.send(&message).await?;
        }
        Ok(())
    };
    let count = async |vertex: Vertex| {
        let messages = vertex.receive(0).try_collect::<Vec<_>>().await?;
        Ok(vertex.write(format!("{} ", messages.len()).as_bytes()).await?)
    };
    let node = Peer::builder().dir(folder.path()).init().set("extent_size", "4KiB");
    let peer = node
        .program("read", read)
        .program("pass", pass)
        .program("count", count)
        .start()
        .await
        .unwrap();
    peer.files().put("/in", "a\nb\n".repeat(5000)).await.unwrap();

    let mut graph = Graph::new("edges");
    let lines = graph.add(Stage::new("read").lines_of("/in"));
    let keyed = graph.add(Stage::new("pass").vertices(3).input(lines, Edge::Hash));
    let same = graph.add(Stage::new("pass").input(keyed, Edge::Pointwise));
    graph.add(Stage::new("count").vertices(2).input(same, Edge::Broadcast).output("/out"));
    let all = graph.add(Stage::new("pass").input(same, Edge::Gather).result());
    let answer = peer.run_graph(&graph).await.unwrap().wait().await.unwrap();
    assert_eq!(peer.files().read("/out").await.unwrap(), "10000 10000 ");
    let mut messages: Vec<_> = answer.messages(all).try_collect().await.unwrap();
    assert_eq!(messages.len(), 10_000);
    messages.dedup();
    assert_eq!(messages.len(), 2, "each key has gone to a vertex of its own");

    graph.add(Stage::new("absent"));
    let failed = peer.run_graph(&graph).await.unwrap().wait().await;
    assert!(failed.is_err_and(|error| error.to_string().contains("has no program")));
}
