//! The work that never ends: a part of a query's stage, the book of a dataframe's changes, or the
//! following of a file. Each goes on from what its book says, wherever it is started.

mod branch;
mod debt;
mod inflow;
mod input;
mod liaison;
mod mirror;
mod part;
mod score;
mod stage;
mod throttle;

use std::sync::Arc;

use dunlin_query::{
    Facilities, Table,
    stream::{Body, ObjectId},
};
use parking_lot::Mutex;

pub use self::liaison::{ADVICE_LASTS, Advice, Liaison, Topic, Usage};
use crate::{
    Client, Result,
    book::Library,
    plan::{FragmentId, Plan},
    scheduler::Scheduler,
};

/// What a node gives its fragments.
#[derive(Clone)]
pub struct Site {
    pub client: Client,
    pub library: Library,
    pub facilities: Arc<Facilities>,
    pub scheduler: Arc<Scheduler>,
}

/// Those of `table`. A dataframe's runs only while it is followed.
pub fn fragments(table: &Table) -> Result<Vec<FragmentId>> {
    Ok(match &table.body {
        Body::Query(query) => Plan::of(query)?.fragments(query.edition).collect(),
        Body::Stream(stream) => stream.inflow.iter().map(|_| FragmentId::default()).collect(),
        Body::Mutable(_) | Body::Immutable => vec![FragmentId::default()],
        Body::Dataset(_) => Vec::new(),
    })
}

/// Returns only with an error, or if its table is gone or has another plan.
pub async fn run(
    site: Site,
    name: String,
    id: ObjectId,
    fragment: FragmentId,
    liaison: Arc<Mutex<Liaison>>,
) -> Result<()> {
    let Some(table) = site.client.catalog.find(&name).await?.filter(|it| it.id == id) else {
        return Ok(());
    };
    liaison.lock().table = Some(table.clone());
    liaison.lock().fragment = fragment;
    match &table.body {
        Body::Query(_) => stage::run(site, table, fragment, liaison).await,
        Body::Stream(_) => inflow::run(site, table, liaison).await,
        _ => mirror::run(site, table, liaison).await,
    }
}
