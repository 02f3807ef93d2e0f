//! Benchmarks on real processes, and one on the simulator. Each checks its answers.

mod appends;
pub mod chart;
mod client;
#[cfg(feature = "query")]
mod dataframes;
mod figures;
#[cfg(feature = "query")]
mod growth;
mod idle;
#[cfg(feature = "query")]
mod logs;
mod machine;
mod objects;
#[cfg(feature = "query")]
mod overload;
mod plan;
mod processes;
#[cfg(feature = "query")]
mod pushdown;
#[cfg(feature = "query")]
mod queries;
pub mod rivals;
mod scale;
mod storage;
#[cfg(feature = "query")]
mod streams;
#[cfg(feature = "query")]
mod tpch;

use anyhow::Result;
use clap::ValueEnum;

pub use self::plan::Plan;
use self::{figures::Figures, objects::Load, processes::Processes};

#[derive(Clone, Copy, ValueEnum)]
pub enum Bench {
    /// One PUT through S3, against Garage and MinIO [count: 256 MiB]
    Put,
    /// One GET [count: 256 MiB]
    Get,
    /// PUTs of 4 KiB on 16 connections
    SmallPuts,
    /// GETs of 4 KiB on 16 connections [count: 1,000 objects]
    SmallGets,
    /// Listing a bucket [count: 5,000 keys]
    Listing,
    /// The same listing, before and after other files are put [count: a million files]
    CrowdedListing,
    /// Appends of 256 bytes to one file, against etcd [count: 1 in flight, and then 64]
    Appends,
    /// Memory of an idle node, against Garage, MinIO and etcd [count: 20 seconds]
    Idle,
    /// TPC-H, against DuckDB and DataFusion [count: 1,000 thousandths of scale 1]
    #[cfg(feature = "query")]
    Tpch,
    /// A group-by over an access log, against DuckDB [count: 450 MiB]
    #[cfg(feature = "query")]
    Logs,
    /// An object, a listing and TPC-H, and then ten times each [count: 100 per cent of the usual sizes]
    #[cfg(feature = "query")]
    Tenfold,
    /// Calls for a write, and each node's part in queries, at 3, 5 and 9 nodes [count: as for tpch]
    #[cfg(feature = "query")]
    Spread,
    /// Peak memory of five nodes with 256 MiB each, during TPC-H [count: 3,000 thousandths]
    #[cfg(feature = "query")]
    TpchMemory,
    /// Latency of a count of a small file, alone and 200 at once
    #[cfg(feature = "query")]
    SmallQueries,
    /// Bytes moved, client CPU and time for 1%, 10% and 100% of a table, against filtering at the client
    #[cfg(feature = "query")]
    Pushdown,
    /// Lookups, updates and scans of a mutable dataframe [count: 1,000 thousand rows, and then 10,000]
    #[cfg(feature = "query")]
    Dataframes,
    /// Rate, delay, revisions and memory of a continuous query, against Bytewax [count: 1,000 thousand events]
    #[cfg(feature = "query")]
    Streams,
    /// The longest delay of a continuous query's output, while each node in turn is killed or frozen
    #[cfg(feature = "query")]
    StreamFailover,
    /// What two queries lose on two overloaded nodes, when those shed alone and together [count: 20 seconds]
    #[cfg(feature = "query")]
    Shedding,
    /// The delay of an urgent query at twice the swarm's capacity, with and without its priority [count: 20 seconds]
    #[cfg(feature = "query")]
    Overload,
    /// The delay of bursty feeds, placed by correlation and by mean load [count: 24 seconds]
    #[cfg(feature = "query")]
    Placement,
    /// Bytes sent by an edge proxy under a 1% filter, against a plain pusher [count: 200 thousand events]
    #[cfg(feature = "query")]
    Edge,
    /// Disk use and read time after small appends, against one put of the same bytes [count: a million]
    Compaction,
    /// Latency of small writes during the repair of a lost node [count: a million KiB on that node]
    Repair,
    /// Start time and memory of a node with many files [count: a million]
    Start,
    /// Spread of news, failure detection and traffic in simulated swarms [count: 10, 100 and 500 nodes]
    Scale,
}

pub async fn run(plan: &Plan) -> Result<Figures> {
    plan.check()?;
    machine::note_background().await;
    let (binary, count) = (plan.binary()?, |usual| plan.count.map_or(usual, usize::from));
    let objects = async |load| objects::measure(plan, load).await.map(|(it, _)| it.into());
    #[cfg(feature = "query")]
    let scale = |usual| count(usual) as f64 / 1e3;
    Ok(match plan.name {
        Bench::Put => objects(Load::Put { mebibytes: count(256) }).await?,
        Bench::Get => objects(Load::Get { mebibytes: count(256) }).await?,
        Bench::SmallPuts => objects(Load::SmallPuts).await?,
        Bench::SmallGets => objects(Load::SmallGets { objects: count(1000) }).await?,
        Bench::Listing => objects(Load::Listing { keys: count(objects::KEYS) }).await?,
        Bench::CrowdedListing => objects::crowded_listing(plan, count(1_000_000)).await?.into(),
        Bench::Appends => appends::measure(plan).await?,
        Bench::Idle => idle::measure(plan, count(20) as u64).await?.into(),
        #[cfg(feature = "query")]
        Bench::Tpch => tpch::measure(plan, scale(1000)).await?,
        #[cfg(feature = "query")]
        Bench::Logs => logs::measure(plan, count(450)).await?.into(),
        #[cfg(feature = "query")]
        Bench::Tenfold => growth::tenfold(plan, count(100)).await?,
        #[cfg(feature = "query")]
        Bench::Spread => growth::spread(plan, scale(1000)).await?.into(),
        #[cfg(feature = "query")]
        Bench::TpchMemory => queries::tpch_memory(binary, scale(3000)).await?.into(),
        #[cfg(feature = "query")]
        Bench::SmallQueries => queries::small(binary).await?.into(),
        #[cfg(feature = "query")]
        Bench::Pushdown => pushdown::measure(binary, scale(1000)).await?.into(),
        #[cfg(feature = "query")]
        Bench::Dataframes => dataframes::measure(plan).await?,
        #[cfg(feature = "query")]
        Bench::Streams => streams::measure(plan, 1000 * count(1000)).await?,
        #[cfg(feature = "query")]
        Bench::StreamFailover => streams::failover(plan).await?,
        #[cfg(feature = "query")]
        Bench::Shedding => overload::shedding(count(20) as f64).await?.into(),
        #[cfg(feature = "query")]
        Bench::Overload => overload::priorities(count(20) as f64).await?.into(),
        #[cfg(feature = "query")]
        Bench::Placement => overload::placement(count(24) as f64).await?.into(),
        #[cfg(feature = "query")]
        Bench::Edge => overload::edge(1000 * count(200)).await?.into(),
        Bench::Compaction => storage::compaction(binary, count(1 << 20)).await?.into(),
        Bench::Repair => storage::repair(binary, count(1 << 20)).await?.into(),
        Bench::Start => storage::start(binary, count(1 << 20)).await?.into(),
        Bench::Scale => {
            let sizes = plan.count.map_or(scale::SIZES.into(), |nodes| vec![nodes.get()]);
            let (sender, swarms) = tokio::sync::oneshot::channel::<Result<Vec<_>>>();
            // The simulator brings its own runtime, and Ctrl-C must not wait for it.
            std::thread::spawn(move || {
                sender.send(sizes.into_iter().map(scale::measure).collect())
            });
            serde_json::json!({ "swarms": swarms.await?? }).into()
        }
    })
}
