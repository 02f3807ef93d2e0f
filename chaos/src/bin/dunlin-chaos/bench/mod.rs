//! Benchmarks on real processes, and one on the simulator. Each checks its answers, and prints its figures as JSON.

#[cfg(feature = "query")]
mod logs;
mod processes;
#[cfg(feature = "query")]
mod pushdown;
#[cfg(feature = "query")]
mod queries;
mod scale;
mod storage;

use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;
use serde_json::Value;

use self::processes::Processes;

#[derive(Clone, Copy, ValueEnum)]
pub enum Bench {
    /// Disk use and read time after many small appends, against one put of the same bytes
    Compaction,
    /// Latency of small writes during the repair of a lost node, against a quiet swarm
    Repair,
    /// Start time and memory of a node with many files
    Start,
    /// Spread of news, failure detection and traffic, in simulated swarms of 10, 100 and 500 nodes
    Scale,
    /// TPC-H on three nodes, against a single DataFusion on the same cores
    #[cfg(feature = "query")]
    Tpch,
    /// Peak memory of five nodes with 256 MiB each, during TPC-H at scale 3
    #[cfg(feature = "query")]
    TpchMemory,
    /// Latency of a count of a small file, alone and 200 at once
    #[cfg(feature = "query")]
    SmallQueries,
    /// Bytes moved, client CPU and time for 1%, 10% and 100% of a table, against filtering at the client
    #[cfg(feature = "query")]
    Pushdown,
    /// A group-by over 450 MiB of access log, against the `duckdb` command and against a tenth of the log
    #[cfg(feature = "query")]
    Logs,
}

/// `count` is of appends, of KiB on the lost node or in the log, of files, of nodes, or of thousandths of TPC-H's scale 1.
pub async fn run(bench: Bench, binary: PathBuf, count: Option<usize>) -> Result<Value> {
    let many = count.unwrap_or(1 << 20);
    match bench {
        Bench::Compaction => storage::compaction(binary, many).await,
        Bench::Repair => storage::repair(binary, many).await,
        Bench::Start => storage::start(binary, many).await,
        Bench::Scale => {
            let sizes = count.map_or(scale::SIZES.into(), |nodes| vec![nodes]);
            let (sender, figures) = tokio::sync::oneshot::channel();
            // The simulator brings its own runtime, and Ctrl-C must not wait for it.
            std::thread::spawn(move || {
                sender.send(sizes.into_iter().map(scale::measure).collect())
            });
            figures.await?
        }
        #[cfg(feature = "query")]
        Bench::Tpch => queries::tpch(binary, count.unwrap_or(1000) as f64 / 1e3).await,
        #[cfg(feature = "query")]
        Bench::TpchMemory => queries::tpch_memory(binary, count.unwrap_or(3000) as f64 / 1e3).await,
        #[cfg(feature = "query")]
        Bench::SmallQueries => queries::small(binary).await,
        #[cfg(feature = "query")]
        Bench::Pushdown => pushdown::measure(binary, count.unwrap_or(1000) as f64 / 1e3).await,
        #[cfg(feature = "query")]
        Bench::Logs => logs::measure(binary, count.unwrap_or(450 << 10) << 10).await,
    }
}
