//! Append-only files and distributed queries on equal peers, with no master.
//!
//! A [`Peer`] is one process's place in a swarm. With a folder it is a node, and stores its
//! share; without, it is a client. Either can do everything, and any node may die at any moment.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! let peer = dunlin::Peer::builder().dir(folder.path()).init().start().await?;
//! let first = peer.files().append("/logs/app.log", "started\n").await?;
//! let second = peer.files().append("/logs/app.log", "stopped\n").await?;
//! assert_eq!((first.offset, second.offset), (Some(0), Some(8)));
//! assert_eq!(peer.files().read("/logs/app.log").await?, "started\nstopped\n");
//! peer.stop().await;
//! # Ok(())
//! # }
//! ```
//!
//! A write that returns is fsynced on three nodes, and operations on one path are linearizable
//! from any peer. An error's [`ErrorKind`] says whether anything may have changed.
//!
//! It runs in a tokio runtime, and logs through `tracing`. Without the default features it is files
//! and graphs only. `query` adds scripts, dataframes and streams, `gateways` adds S3, Flight SQL and
//! HTTP, and `cli` is the command.

#![warn(missing_docs, missing_debug_implementations)]

mod builder;
#[cfg(feature = "query")]
mod dataframe;
mod error;
mod files;
mod folder;
mod fsck;
#[cfg(feature = "gateways")]
mod gateway;
mod jobs;
mod keys;
mod limits;
mod listing;
mod opaque;
mod peer;
mod reader;
mod status;
#[cfg(feature = "query")]
mod stream;
#[cfg(feature = "query")]
mod watch;
mod writer;

#[cfg(feature = "query")]
pub use arrow;
pub use bytes::Bytes;
#[cfg(feature = "query")]
pub use dunlin_query::{Emit, Outcome, Row, Value};

#[cfg(feature = "gateways")]
pub use crate::gateway::{Gateway, GatewayOptions, Gateways};
pub use crate::{
    builder::Builder,
    error::{Error, ErrorKind, Result},
    files::{Consistency, Extent, FileInfo, Files},
    fsck::{Fault, Fsck, FsckOptions, Problem},
    jobs::{
        Answer, Edge, Graph, Job, JobReport, JobState, Jobs, Stage, StageId, StageReport, Vertex,
        VertexReport,
    },
    keys::{KeyInfo, KeyOptions, Keys, NewKey},
    listing::{ListOptions, Listed, Listing},
    peer::Peer,
    reader::{Part, Reader},
    status::{NodeState, NodeStatus, Status},
    writer::{AppendOptions, PutOptions, Writer, Written},
};
#[cfg(feature = "query")]
pub use crate::{
    dataframe::{Dataframe, Transaction},
    jobs::{Rowset, Script},
    stream::{Batch, Parser, PushOptions, Pushed, Pusher, Stream},
    watch::{Event, EventKind, Since, Watch, WatchOptions},
};
