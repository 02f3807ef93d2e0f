//! Event streams, and continuous queries that revise their own results, after Borealis.
//!
//! One rule decides every doubt: once input stops, a query's rows are those of its SQL as a batch.
//! Three ideas keep it, whichever nodes die:
//!
//! 1. **Every event is a revision.** It has an id, the row that the id had and the row that it has
//!    now. An `operator` takes the one out and puts the other in, so a late event, a correction and
//!    an expiry are all the same thing, and no window is ever closed.
//! 2. **Everything is a `book`**: a file whose records each hold some events, the changes of state
//!    that go with them, and how far the inputs have been read. Its owner appends on condition of
//!    the file's version. So each event is passed on once, and to take over is to open the book.
//! 3. **Readers read files.** Nothing is sent from one fragment to the next, or to a watcher. They
//!    follow books, and need not know who writes them.
//!
//! ```text
//!  push ─▶ stream's book ─┬─▶ fragment 0.0 ─▶ book ─┬─▶ sink ─▶ query's book ─▶ watchers, queries
//!                         └─▶ fragment 0.1 ─▶ book ─┘
//! ```
//!
//! `intake` keeps a stream's book. `plan` cuts a query into stages, a `fragment` runs one part of one
//! stage, and the `crew` decides where. Safety never rests on the crew: two nodes that run one
//! fragment only waste each other's time.
//!
//! Under overload a node's `scheduler` says what runs first, and the `steward` what moves and what is
//! shed. Both only apply a `policy` to statistics, and safety rests on neither.

mod bell;
mod book;
mod crew;
mod ends;
mod folder;
mod fragment;
mod history;
mod intake;
mod operator;
mod plan;
mod policy;
mod report;
mod row;
mod scan;
mod scheduler;
mod steward;
mod watch;

use std::sync::Arc;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use bytes::Bytes;
use datafusion::{execution::SessionState, logical_expr::LogicalPlan};
use dunlin_placement::{Error as Cause, Grant, Store};
use dunlin_query::{
    Catalog, Error, Reach, Table,
    stream::{Division, EventKind, Kind, Query, Reader, Streams},
};
use futures::stream::BoxStream;

use crate::bell::Bell;
pub use crate::{
    book::Position,
    crew::{Gauges, Means, Worker, serve},
    intake::{Events, Pushed, Pusher},
    watch::{Corrections, Event, Start, Watcher},
};

type Result<T, E = Error> = std::result::Result<T, E>;

/// What scripts are given to work with.
pub const STREAMS: &dyn Streams = &Engine;

/// One peer's way to the swarm's streams.
#[derive(Clone)]
pub struct Client {
    pub catalog: Arc<Catalog>,
    bell: Arc<Bell>,
}

impl Client {
    pub fn new(store: Store) -> Self {
        Self { bell: Bell::new(store.clone()), catalog: Catalog::new(store, STREAMS) }
    }

    /// Fails with [`Cause::NotFound`] if there is none.
    pub async fn table(&self, name: &str, grant: &Grant, reach: Reach) -> Result<Arc<Table>> {
        let table = self.catalog.find(name).await?.ok_or(Cause::NotFound)?;
        table.admit(grant, reach)?;
        Ok(table)
    }

    fn store(&self) -> &Store {
        &self.catalog.store
    }
}

struct Engine;

#[async_trait]
impl Streams for Engine {
    async fn compile(
        &self,
        catalog: &Catalog,
        plan: LogicalPlan,
        session: &SessionState,
        query: &mut Query,
    ) -> Result<()> {
        plan::compile(catalog, plan, session, query).await
    }

    async fn compile_score(
        &self,
        catalog: &Catalog,
        session: &SessionState,
        query: &mut Query,
    ) -> Result<()> {
        plan::compile_score(catalog, session, query).await
    }

    async fn fence_proxies(&self, catalog: &Catalog, query: &Query) -> Result<()> {
        for (name, _) in &query.inputs {
            let input = catalog.find(name).await?;
            if let Some(input) = input.filter(|it| it.stream().is_some_and(|it| it.allows_edge)) {
                self.fence(catalog, &input, false).await?;
            }
        }
        Ok(())
    }

    async fn fence(&self, catalog: &Catalog, table: &Table, is_dropped: bool) -> Result<()> {
        let (files, log) = (catalog.store.files(), folder::log(table)?);
        let Some(file) = files.snapshot(&log).await? else { return Ok(()) };
        match if is_dropped { files.remove(&log).await } else { book::fence(files, &file).await } {
            Ok(_) | Err(Cause::NotFound) => Ok(()),
            Err(cause) => Err(cause.into()),
        }
    }

    async fn push(
        &self,
        catalog: &Arc<Catalog>,
        table: &Arc<Table>,
        kind: EventKind,
        rows: RecordBatch,
    ) -> Result<(u64, Vec<String>)> {
        let events = Events::of_rows(table, kind, &rows)?;
        let pushed = Pusher::new(catalog.store.clone(), table.clone(), None, None)?
            .push(&events, false)
            .await?;
        Ok((pushed.stored, pushed.warnings("row")))
    }

    async fn divide(&self, catalog: &Catalog, table: &Table) -> Result<Division> {
        scan::divide(&catalog.store, table).await
    }

    fn read(
        &self,
        portion: Bytes,
        columns: Vec<usize>,
        reader: Reader,
    ) -> BoxStream<'static, Result<RecordBatch>> {
        scan::read(portion, columns, reader)
    }

    async fn report(
        &self,
        catalog: &Catalog,
        kind: Kind,
        tables: &[Arc<Table>],
    ) -> Result<RecordBatch> {
        match kind {
            Kind::Stream => report::streams(catalog, tables).await,
            _ => report::queries(catalog, tables).await,
        }
    }

    async fn explain(&self, catalog: &Catalog, table: &Table) -> Result<RecordBatch> {
        report::fragments(catalog, table).await
    }
}
