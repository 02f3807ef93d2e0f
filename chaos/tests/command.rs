//! The `dunlin-chaos` command, on real processes. It is a binary of its own, so that no other test
//! starves the swarm whose progress is being judged.

#![allow(clippy::unwrap_used)]

use std::{
    fs,
    path::Path,
    process::{Command, Output, Stdio},
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// Held by the tests that keep the machine busy.
static MACHINE: Mutex<()> = Mutex::new(());

/// Its temporary files, and so the nodes' folders, go into `folder`.
fn chaos(folder: &Path, args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dunlin-chaos"));
    command.args(args.split(' ')).current_dir(folder).env("TMPDIR", folder);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn json(Output { status, stdout, stderr }: Output, code: i32) -> Value {
    let [stdout, stderr] = [stdout, stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(status.code(), Some(code), "{stdout}\n{stderr}");
    serde_json::from_str(&stdout).unwrap()
}

fn nodes_in(folder: &Path) -> usize {
    let commands =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|it| fs::read(it.path().join("cmdline")));
    commands
        .filter(|command| String::from_utf8_lossy(command).contains(folder.to_str().unwrap()))
        .count()
}

fn wait_until(condition: impl Fn() -> bool) {
    let mut tries = (0..1200).inspect(|_| std::thread::sleep(Duration::from_millis(100)));
    assert!(tries.any(|_| condition()), "it did not happen");
}

#[test]
fn a_run_with_every_fault_passes_and_its_history_fails_once_it_is_falsified() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = tempfile::tempdir().unwrap();
    let run = |args: &str| chaos(folder.path(), args).output().unwrap();
    let is_append = |line: &&str| {
        line.contains(r#"/log","request":{"append""#)
            && line.contains(r#"null]},"answer":{"written""#)
    };
    // Every run must pass. A busy machine gets less done, and so goes on to a longer one.
    let thorough = [40, 80, 160].into_iter().find_map(|seconds| {
        let ran = json(run(&format!("run --duration {seconds}s --seed 1 --report out --json")), 0);
        let history = fs::read_to_string(folder.path().join("out/history.jsonl")).unwrap();
        let [bankings, shown] =
            [r#"{"banking":"#, r#"{"shown":"#].map(|it| history.matches(it).count());
        println!("{seconds} s: {ran}, {bankings} transactions, {shown} events shown");
        let is_thorough = ran["operations"].as_u64() > Some(100)
            && ran["faults"].as_u64() >= Some(3)
            && bankings >= 10
            && shown >= 30
            && history.lines().any(|line| is_append(&line));
        is_thorough.then_some((ran, history))
    });
    let (ran, history) = thorough.expect("even the longest run has hardly tested anything");
    assert!(history.contains(r#"{"streaming":{"end":"#));
    assert_eq!((nodes_in(folder.path()), fs::read_dir(&folder).unwrap().count()), (0, 1));
    assert!(
        fs::read_to_string(folder.path().join("out/report.html")).unwrap().contains("--seed 1")
    );
    assert_eq!(json(run("check out --json"), 0), ran);

    // As if an acknowledged append had never been made.
    let falsified = history.replace(history.lines().find(is_append).unwrap(), "");
    fs::write(folder.path().join("falsified"), falsified).unwrap();
    let violations = &json(run("check falsified --json"), 1)["violations"];
    assert!(violations[0]["detail"].as_str().unwrap().contains("/log"), "{violations}");
}

#[test]
fn the_benchmark_of_dataframes_gets_right_answers() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = tempfile::tempdir().unwrap();
    let ran = chaos(folder.path(), "bench dataframes --count 10 --rounds 1 --json").output();
    assert_eq!(json(ran.unwrap(), 0)["comparisons"].as_array().map(Vec::len), Some(6));
}

#[test]
fn a_run_that_is_interrupted_or_killed_leaves_no_node_behind() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    for signal in [Signal::INT, Signal::KILL] {
        let folder = tempfile::tempdir().unwrap();
        let run =
            chaos(folder.path(), "run --nodes 3 --faults pause --duration 5m").spawn().unwrap();
        wait_until(|| nodes_in(folder.path()) == 3);
        kill_process(Pid::from_child(&run), signal).unwrap();
        let code = run.wait_with_output().unwrap().status.code();
        wait_until(|| nodes_in(folder.path()) == 0);
        if signal == Signal::INT {
            let left =
                Vec::from_iter(fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()));
            assert_eq!((code, left), (Some(2), vec!["dunlin-chaos-report".into()]));
        }
    }
}

#[test]
fn a_benchmark_that_is_interrupted_leaves_no_node_behind() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let folder = tempfile::tempdir().unwrap();
        let bench = chaos(folder.path(), "bench idle --count 300 --alone").spawn().unwrap();
        wait_until(|| nodes_in(folder.path()) >= 3);
        kill_process(Pid::from_child(&bench), signal).unwrap();
        assert_eq!(bench.wait_with_output().unwrap().status.code(), Some(2));
        assert_eq!((nodes_in(folder.path()), fs::read_dir(&folder).unwrap().count()), (0, 0));
    }
}

#[test]
fn benchmarks_get_right_answers_and_can_be_drawn() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    let (folder, mut printed) = (tempfile::tempdir().unwrap(), String::new());
    let benches = [
        "get --count 1",
        "small-puts",
        "small-gets --count 10",
        "listing --count 1001",
        "appends --count 1",
        "tpch --count 10",
        "logs --count 1",
    ];
    for bench in benches {
        let args = format!("bench {bench} --rounds 1 --alone --json");
        let figures = json(chaos(folder.path(), &args).output().unwrap(), 0);
        assert!(figures["comparisons"][0]["entries"][0]["median"].as_f64() > Some(0.0), "{bench}");
        printed += &figures.to_string();
    }
    assert_eq!((nodes_in(folder.path()), fs::read_dir(&folder).unwrap().count()), (0, 0));

    fs::write(folder.path().join("figures"), printed).unwrap();
    let figures = fs::File::open(folder.path().join("figures")).unwrap();
    let drawn = chaos(folder.path(), "chart").stdin(figures).output().unwrap().stdout;
    assert_eq!(String::from_utf8(drawn).unwrap().matches(">Dunlin</text>").count(), benches.len());
}

/// A swarm as a user would start it. Dropping it stops it.
struct Swarm(tempfile::TempDir);

impl Swarm {
    fn dunlin(&self, args: &str) -> Output {
        let binary = Path::new(env!("CARGO_BIN_EXE_dunlin-chaos")).with_file_name("dunlin");
        let mut command = Command::new(binary);
        command.args(args.split(' ')).arg("--swarm").arg(self.0.path()).output().unwrap()
    }
}

impl Drop for Swarm {
    fn drop(&mut self) {
        self.dunlin("swarm down");
    }
}

#[test]
fn a_load_on_a_users_own_swarm_leaves_no_file_behind() {
    let _alone = MACHINE.lock().unwrap_or_else(PoisonError::into_inner);
    let swarm = Swarm(tempfile::tempdir().unwrap());
    assert!(swarm.dunlin("swarm up --nodes 3").status.success());
    let [nodes, key] =
        ["swarm ls --json", "keys create mine --json"].map(|it| json(swarm.dunlin(it), 0));
    for (bench, gateway) in [("put --count 1", "s3"), ("appends --count 4", "http")] {
        let url = nodes[0][gateway].as_str().unwrap();
        let mut load =
            chaos(swarm.0.path(), &format!("bench {bench} --rounds 1 --json --endpoint {url}"));
        load.env("AWS_ACCESS_KEY_ID", key["access_key"].as_str().unwrap());
        load.env("AWS_SECRET_ACCESS_KEY", key["secret_key"].as_str().unwrap());
        let figures = json(load.output().unwrap(), 0);
        assert_eq!(figures["comparisons"][0]["entries"].as_array().unwrap().len(), 1);

        let refused = load.env("AWS_SECRET_ACCESS_KEY", "wrong").output().unwrap();
        assert_eq!(refused.status.code(), Some(2), "{bench}");
    }
    let listed = |folder| swarm.dunlin(&format!("ls --recursive {folder}")).stdout;
    let left = String::from_utf8([listed("/"), listed("/.dunlin")].concat()).unwrap();
    assert!(left.contains("keys/mine") && !left.contains("dunlin-bench"), "{left}");
}

#[test]
fn a_wrong_call_is_told_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("notes"), "\nnot a history\n").unwrap();
    for (args, cause) in [
        ("run --faults kill,flood", "there is no fault `flood`"),
        ("run --duration 30", "such as 30s"),
        ("run --bin nowhere", "pass --bin"),
        ("check notes", "notes: line 2"),
        ("sim --seeds 5..5", "A below B"),
        ("bench put --count 268435456", "at most 8192 MiB"),
        ("bench small-puts --count 5", "takes no --count"),
        ("chart", "no comparison"),
        ("bench idle --endpoint http://127.0.0.1:1", "--endpoint is for put"),
    ] {
        let Output { status, stderr, .. } = chaos(folder.path(), args).output().unwrap();
        let stderr = String::from_utf8_lossy(&stderr);
        assert!(status.code() == Some(2) && stderr.contains(cause), "{args}: {stderr}");
    }
}
