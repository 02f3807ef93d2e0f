//! Streams and continuous queries, as far as scripts know them: what the catalog holds of each, and
//! the [`Streams`] that do the work. `dunlin-stream` lies above this crate, and builds on what is
//! exported here.

mod evaluator;
mod provider;
mod tail;

use std::{sync::Arc, time::Duration};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::{execution::SessionState, logical_expr::LogicalPlan};
use dunlin_gossip::NodeId;
use dunlin_placement::{FilePath, Pin};
use futures::stream::BoxStream;
use serde::{Deserialize, Serialize};

pub use self::{
    evaluator::{Evaluator, encode_expr, has_user_code},
    provider::{StreamTable, table_of},
    tail::{Tail, row_group},
};
use crate::{Catalog, Error, Table, user::UserCode};
pub use crate::{
    bind::SESSION_OF,
    catalog::{Body, Definition, FOLDER as TABLES, Kind, ObjectId, path_of},
    extract::{Pieces, Portion, Reader, text::rows_of_json},
    frame::{Key, Mutable, Position, Shape, cells, conform, log as frame_log, storable},
    ipc::{decode_schema, encode_schema},
    plan::here::batch_of,
};

/// What a stream's definition has beside its schema. Spans of time are in its time column's unit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stream {
    /// Positions among the columns. With no key, an event's id is its position.
    pub key: Vec<usize>,
    pub time: usize,
    /// Those that queries wait for.
    pub sources: Vec<String>,
    /// How far out of order events usually come.
    pub window: i64,
    pub retention: Option<i64>,
    /// How long its changes can be watched.
    pub history: Option<Duration>,
    pub inflow: Option<Inflow>,
    /// Whether proxies may leave out what no query needs.
    pub allows_edge: bool,
    /// The least share of the other events that they send.
    pub min_sample: f64,
}

/// A growing file whose lines become events.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Inflow {
    pub path: FilePath,
    pub(crate) extractor: Option<String>,
    pub(crate) options: Vec<(Option<String>, String)>,
    pub(crate) code: Option<UserCode>,
}

/// Counts the plans that one query has had.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edition(pub u32);

/// The higher runs first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Priority(pub u8);

/// What gives the names in some SQL their meaning. A plan is DataFusion's own encoding, so a release
/// with another DataFusion may have to make it again from the text.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Source {
    /// Rowsets, views, functions and Lua, with the values of variables in their places.
    pub script: String,
    /// The path and the text of each script that this imports, directly or not.
    pub imports: Vec<(String, String)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Query {
    /// With the values of variables in their places.
    pub sql: String,
    pub source: Source,
    /// What [`Streams::compile`] has made of those.
    pub plan: Bytes,
    pub edition: Edition,
    pub inputs: Vec<(String, ObjectId)>,
    /// The schemas that it had before, which old rows are still in.
    pub former_schemas: Vec<Bytes>,
    pub is_paused: bool,
    pub max_delay: Duration,
    pub history: Duration,
    /// Of each stage that can be divided.
    pub fragments: usize,
    pub starts_now: bool,
    pub keeps_expired: bool,
    pub priority: Priority,
    pub may_shed: bool,
    /// For people. [`Streams::compile_score`] puts it into the plan.
    pub score: Option<String>,
    /// Its own, since another script may have set it.
    pub score_source: Source,
    /// If there are any, its fragments run elsewhere only while those are down.
    pub nodes: Vec<NodeId>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum EventKind {
    #[default]
    Insert,
    Replace,
    Delete,
}

/// How a table's current rows are to be read.
#[derive(Clone, Default)]
pub struct Division {
    pub portions: Vec<Portion<Bytes>>,
    pub pins: Vec<Pin>,
    pub rows: u64,
}

#[async_trait]
pub trait Streams: Send + Sync {
    /// Gives `query` a new plan and its inputs, or says why `plan` cannot run continuously.
    async fn compile(
        &self,
        catalog: &Catalog,
        plan: LogicalPlan,
        session: &SessionState,
        query: &mut Query,
    ) -> Result<(), Error>;

    /// Of a query that has its plan.
    async fn compile_score(
        &self,
        catalog: &Catalog,
        session: &SessionState,
        query: &mut Query,
    ) -> Result<(), Error>;

    /// Returns once the proxies of its inputs heed that `query` has been made, altered or dropped.
    async fn fence_proxies(&self, catalog: &Catalog, query: &Query) -> Result<(), Error>;

    /// Returns once nothing acts on the definition that `table` had before it was altered or dropped.
    async fn fence(&self, catalog: &Catalog, table: &Table, is_dropped: bool) -> Result<(), Error>;

    /// Returns how many were stored, and what a user should be told of the others.
    async fn push(
        &self,
        catalog: &Arc<Catalog>,
        table: &Arc<Table>,
        kind: EventKind,
        rows: RecordBatch,
    ) -> Result<(u64, Vec<String>), Error>;

    async fn divide(&self, catalog: &Catalog, table: &Table) -> Result<Division, Error>;

    /// Some columns of the rows of one portion.
    fn read(
        &self,
        portion: Bytes,
        columns: Vec<usize>,
        reader: Reader,
    ) -> BoxStream<'static, Result<RecordBatch, Error>>;

    /// A row for each of `tables`, which are all of `kind`.
    async fn report(
        &self,
        catalog: &Catalog,
        kind: Kind,
        tables: &[Arc<Table>],
    ) -> Result<RecordBatch, Error>;

    /// A row for each fragment of a query.
    async fn explain(&self, catalog: &Catalog, table: &Table) -> Result<RecordBatch, Error>;
}
