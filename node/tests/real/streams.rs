use std::{
    fs,
    io::{BufRead, BufReader, Write},
    path::Path,
    process::Command,
};

use serde_json::Value;

use crate::harness::{Background, Swarm, eventually, run};

/// A query's ids mean nothing, so the manual does not show them.
fn without_ids(printed: &str) -> String {
    let line = |line: &str| match line.split_once(r#""_id":""#) {
        Some((front, rest)) => format!("{front}\"_id\":\"ID{}\n", &rest[rest.find('"').unwrap()..]),
        None => format!("{line}\n"),
    };
    printed.lines().map(line).collect()
}

#[test]
fn the_walk_through_of_the_manual_prints_what_it_shows() {
    let page =
        |name| fs::read_to_string(format!("{}/../docs/{name}.md", env!("CARGO_MANIFEST_DIR")));
    let manual = page("streams").unwrap() + &page("overload").unwrap();
    let (swarm, binary) = (Swarm::up(3, &[]), Path::new(env!("CARGO_BIN_EXE_dunlin")));
    let blocks: Vec<_> = manual
        .split("```sh\n")
        .skip(1)
        .map(|it| it.split_once("```\n```text\n").unwrap())
        .collect();
    for (commands, after) in &blocks {
        let (mut shell, model) = (Command::new("timeout"), swarm.command(&[]));
        shell
            .args(["120", "sh", "-ec", commands])
            .envs(model.get_envs().filter_map(|(name, value)| Some((name, value?))));
        shell.env("PATH", format!("{}:/usr/bin:/bin", binary.parent().unwrap().display()));
        shell
            .stdin(std::process::Stdio::piped())
            .stdout(std::process::Stdio::piped())
            .stderr(std::process::Stdio::piped());
        assert_eq!(
            without_ids(&run(shell, b"").ok()),
            after.split_once("```").unwrap().0,
            "{commands}"
        );
    }
    assert!(blocks.len() >= 6);
}

#[test]
fn a_file_is_pushed_whole_or_not_at_all_however_it_was_saved() {
    let swarm = Swarm::up(1, &[]);
    swarm.sql("CREATE STREAM s (n BIGINT, name VARCHAR) TIME n KEY n").ok();
    let many = String::from_iter(
        (0..60_000).map(|n| format!("{{\"n\": {n}, \"name\": \"{:150}\"}}\n", "")),
    );
    fs::write(swarm.path("many.jsonl"), many + "{\"n\": \"x\"}\n").unwrap();
    swarm
        .run(&["stream", "push", "s", "many.jsonl"])
        .fails(1, "line 60001: in column `n`, `x` is no long");
    swarm
        .feed(&["stream", "push", "s"], b"{\"n\": 1}\n{\"name\": \"\xe9\"}\n")
        .fails(1, "line 2: it is not UTF-8");
    swarm.run(&["stream", "push", "t"]).fails(1, "there is no such stream");
    swarm.run(&["stream", "watch", "s", "--from", "1"]).fails(2, "its last is 0");

    let text = "\u{feff}{\"N\": 1, \"Name\": \"é\"}\r\n\r\n{\"_kind\": \"delete\", \"n\": 9}";
    fs::write(
        swarm.path("wide.jsonl"),
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    let ran = swarm.run(&["stream", "push", "s", "wide.jsonl", "--json"]);
    assert!(
        ran.stderr.contains("warning: line 3 was not stored: there is no event with n = 9"),
        "{ran:?}"
    );
    assert_eq!(
        (ran.json()["stored"].as_u64(), swarm.rows("SELECT * FROM s")),
        (Some(1), "1,é".into())
    );
    assert_eq!(swarm.feed(&["stream", "push", "s", "--json"], text).json()["repeats"], 1);
}

#[test]
fn a_pipe_and_a_watcher_go_on_while_each_node_in_turn_is_killed() {
    let swarm = Swarm::up(3, &[]);
    swarm.sql("CREATE STREAM s (n BIGINT) TIME n; CREATE QUERY q AS SELECT n, COUNT(*) AS times FROM s GROUP BY n").ok();
    let [mut pusher, mut watcher] = [["stream", "push", "s"], ["stream", "watch", "q"]]
        .map(|it| Background(swarm.command(&it).spawn().unwrap()));
    let (mut pipe, mut lines) =
        (pusher.0.stdin.take().unwrap(), BufReader::new(watcher.0.stdout.take().unwrap()).lines());
    // A read from a pipe has no deadline. The thread ends with the watcher.
    let (sender, shown) = std::sync::mpsc::channel::<String>();
    std::thread::spawn(move || lines.try_for_each(|line| sender.send(line.ok()?).ok()));
    let mut seen = Vec::new();
    for node in 0..3 {
        for n in 20 * node..20 * (node + 1) {
            writeln!(pipe, "{{\"n\": {n}}}").unwrap();
            if n % 20 == 10 {
                swarm.kill([node]);
            }
        }
        eventually("the watcher has shown them", || {
            seen.extend(shown.try_iter().map(|it| serde_json::from_str::<Value>(&it).unwrap()));
            seen.len() >= 20 * (node + 1)
        });
        swarm.restart();
    }
    drop(pipe);
    eventually("the pusher has ended", || pusher.0.try_wait().unwrap().is_some());
    assert!(pusher.0.wait().unwrap().success());
    assert!(seen.iter().zip(1..).all(|(it, position)| it["_position"] == position
        && it["_kind"] == "insert"
        && it["times"] == 1));
    eventually("it has caught up", || swarm.rows("SELECT backlog FROM catalog.queries") == "0");
    assert_eq!(swarm.rows("SELECT COUNT(*), SUM(times), SUM(n) FROM q"), "60,60,1770");
}
