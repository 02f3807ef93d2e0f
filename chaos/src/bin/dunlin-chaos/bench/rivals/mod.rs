//! The systems that Dunlin is measured against. Each is used if its command is on `PATH`, runs on
//! loopback only, and syncs what it acknowledges.

#[cfg(feature = "query")]
pub mod bytewax;
#[cfg(feature = "query")]
pub mod datafusion;
#[cfg(feature = "query")]
pub mod duckdb;
pub mod etcd;
mod garage;
mod minio;

use std::{
    fs::{self, File},
    io,
    net::TcpListener,
    path::Path,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::client::Bucket;

const START_TRIES: usize = 300;

/// Processes of one system, in a temporary folder. Dropping it stops them.
pub struct Rival {
    /// With its version.
    pub name: String,
    pub urls: Vec<String>,
    processes: Vec<Child>,
    folder: TempDir,
}

/// Each has `bucket`, and takes its key.
pub async fn object_stores(bucket: &Bucket) -> Result<Vec<Rival>> {
    Ok(garage::start(bucket).await?.into_iter().chain(minio::start(bucket).await?).collect())
}

/// Rows that were printed with tabs between their cells.
#[cfg(feature = "query")]
fn rows(printed: &[u8]) -> Result<dunlin_chaos::sql::Rows> {
    let cells = |line: &str| line.split('\t').map(String::from).collect();
    Ok(dunlin_chaos::sql::Rows(str::from_utf8(printed)?.lines().map(cells).collect()))
}

pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output();
    let output =
        output.with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// Its name and version, unless it is not installed.
fn installed(name: &str) -> Result<Option<String>> {
    let said = match Command::new(name.to_lowercase()).arg("--version").output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            eprintln!("{name} is left out, since `{}` is not on PATH", name.to_lowercase());
            return Ok(None);
        }
        output => String::from_utf8(output?.stdout)?,
    };
    let version = said.split_whitespace().find(|word| word.contains(|it: char| it.is_numeric()));
    let version = version.unwrap_or_default().trim_start_matches("RELEASE.").split('T').next();
    Ok(Some(format!("{name} {}", version.unwrap_or_default())))
}

fn free_addresses<const N: usize>() -> Result<[String; N]> {
    let held = (0..N).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<io::Result<Vec<_>>>()?;
    let addresses = held.iter().map(TcpListener::local_addr).collect::<io::Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|place| addresses[place].to_string()))
}

impl Rival {
    fn new(name: String) -> Result<Self> {
        Ok(Self { name, urls: Vec::new(), processes: Vec::new(), folder: tempfile::tempdir()? })
    }

    fn folder(&self) -> &Path {
        self.folder.path()
    }

    fn start(&mut self, command: &mut Command) -> Result<()> {
        let log = File::options().create(true).append(true).open(self.folder().join("log"))?;
        command.current_dir(self.folder()).stdout(log.try_clone()?).stderr(log);
        self.processes.push(command.spawn()?);
        Ok(())
    }

    /// Tries `step` until it works.
    async fn once_up<T>(&self, step: impl AsyncFn() -> Result<T>) -> Result<T> {
        for _ in 1..START_TRIES {
            match step().await {
                Ok(value) => return Ok(value),
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
        let log = fs::read_to_string(self.folder().join("log"))?;
        let last = log.lines().last().unwrap_or_default();
        step().await.with_context(|| format!("{} does not start, and last said: {last}", self.name))
    }

    pub fn process_ids(&self) -> Vec<u64> {
        self.processes.iter().map(|process| process.id().into()).collect()
    }
}

impl Drop for Rival {
    fn drop(&mut self) {
        for process in &mut self.processes {
            process.kill().and_then(|()| process.wait()).ok();
        }
    }
}
