//! A swarm of real processes in a temporary folder, and a short way to run commands against it.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use dunlin::Peer;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// Only bounds a test that would otherwise hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// The command, cut off from the developer's own swarm and settings.
pub fn dunlin(folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dunlin"));
    command
        .args(args)
        .current_dir(folder)
        .env("HOME", folder)
        .env("XDG_DATA_HOME", folder)
        .env("XDG_STATE_HOME", folder)
        // The tests' swarms keep off each other's ports through a ledger there.
        .env("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
    for variable in ["DUNLIN_SWARM", "DUNLIN_CONNECT", "DUNLIN_SECRET_FILE"] {
        command.env_remove(variable);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[derive(Debug)]
#[must_use]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

pub fn run(mut command: Command, input: &[u8]) -> Ran {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    });
    let stderr = String::from_utf8_lossy(&output.stderr).into();
    Ran { code: output.status.code(), stdout: output.stdout, stderr }
}

impl Ran {
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn ok(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails(self, code: i32, cause: &str) {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert!(self.stderr.contains(cause), "`{cause}` is not in: {}", self.stderr);
    }
}

/// A process that is killed when the test ends.
pub struct Background(pub Child);

impl Background {
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

pub struct Swarm {
    folder: TempDir,
}

impl Swarm {
    pub fn up(nodes: usize, settings: &[&str]) -> Self {
        let (swarm, nodes) = (Self { folder: tempfile::tempdir().unwrap() }, nodes.to_string());
        let mut args = vec!["swarm", "up", "--nodes", &nodes];
        args.extend(settings.iter().flat_map(|setting| ["--set", setting]));
        swarm.run(&args).ok();
        swarm
    }

    /// Commands run in this folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = dunlin(self.folder.path(), args);
        command.env("DUNLIN_SWARM", self.path("swarm"));
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        self.feed(args, [])
    }

    pub fn feed(&self, args: &[&str], input: impl AsRef<[u8]>) -> Ran {
        run(self.command(args), input.as_ref())
    }

    /// One field of `swarm ls --json`, for the node with that number.
    pub fn field(&self, node: usize, field: &str) -> Value {
        self.run(&["swarm", "ls", "--json"]).json()[node][field].clone()
    }

    pub fn text(&self, node: usize, field: &str) -> String {
        self.field(node, field).as_str().unwrap().into()
    }

    /// SIGKILL.
    pub fn kill(&self, nodes: impl IntoIterator<Item = usize>) {
        for node in nodes {
            let pid = Pid::from_raw(self.field(node, "pid").as_i64().unwrap() as i32).unwrap();
            kill_process(pid, Signal::KILL).unwrap();
            eventually("the node is dead", || self.field(node, "pid").is_null());
        }
    }

    pub fn restart(&self) {
        self.run(&["swarm", "up"]).ok();
    }

    pub async fn client(&self) -> Peer {
        let nodes = self.run(&["swarm", "ls", "--json"]).json();
        let nodes = nodes.as_array().unwrap().iter().map(|node| node["addr"].as_str().unwrap());
        let secret = std::fs::read_to_string(self.path("swarm/secret")).unwrap();
        Peer::builder().join(nodes).secret(secret).start().await.unwrap()
    }
}

impl Drop for Swarm {
    fn drop(&mut self) {
        let _ = self.run(&["swarm", "down"]);
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Bytes that do not compress.
pub fn noise(seed: &str, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

pub fn example(name: &str) -> String {
    format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// A file of the real data that lies beside the repository, if it is there.
pub fn real_data(name: &str) -> Option<String> {
    let path = format!("{}/../../shared/data/{name}", env!("CARGO_MANIFEST_DIR"));
    if Path::new(&path).exists() {
        return Some(path);
    }
    assert!(std::env::var_os("CI").is_none(), "{path} is missing, and CI is set");
    // Not `eprintln!`, which the test runner would hide.
    writeln!(std::io::stderr(), "skipped: {path} is missing").ok();
    None
}

impl Swarm {
    pub fn sql(&self, script: &str) -> Ran {
        self.feed(&["run", "-", "--format", "csv"], script)
    }

    /// Of the last rowset, without its header, as `a,b;c,d`.
    #[track_caller]
    pub fn rows(&self, script: &str) -> String {
        self.sql(script).ok().lines().skip(1).collect::<Vec<_>>().join(";")
    }

    pub fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        self.feed(&["put", "-", path], bytes).ok();
    }

    /// What `jobs show --json` says of the job that `script` makes, and its rows.
    pub fn report(&self, script: &str) -> (Value, String) {
        let ran = self.sql(script);
        let id = ran.stderr.lines().find_map(|line| line.strip_prefix("job ")).map(String::from);
        let rows = ran.ok();
        (self.run(&["jobs", "show", &id.unwrap(), "--json"]).json(), rows)
    }

    /// How many stored bytes `script` reads.
    pub fn bytes_read(&self, script: &str, expected: &str) -> u64 {
        let (report, rows) = self.report(script);
        assert_eq!(rows.lines().skip(1).collect::<Vec<_>>().join(";"), expected, "{script}");
        report["bytes_local"].as_u64().unwrap() + report["bytes_remote"].as_u64().unwrap()
    }
}
