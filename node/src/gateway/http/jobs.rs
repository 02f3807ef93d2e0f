//! Listing, describing and cancelling jobs, and fetching a detached job's rows.

use std::sync::Arc;

use axum::{Extension, Json, extract::State, response::Response};
use serde::Deserialize;

use super::{
    Caller, Name, Query, page_size,
    problem::Reply,
    rowset::{Format, deliver},
};
use crate::{Error, ErrorKind, JobReport, gateway::Shared};

const DEFAULT_JOBS: usize = 50;
const MAX_JOBS: usize = 1000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct JobsQuery {
    limit: Option<usize>,
}

pub async fn list(
    Extension(peer): Caller,
    Query(query): Query<JobsQuery>,
) -> Reply<Json<Vec<JobReport>>> {
    let limit = page_size(query.limit, DEFAULT_JOBS, MAX_JOBS)?;
    Ok(Json(peer.jobs().list(limit).await?))
}

pub async fn report(Extension(peer): Caller, Name(id): Name) -> Reply<Json<JobReport>> {
    Ok(Json(peer.jobs().report(&id).await?))
}

pub async fn cancel(Extension(peer): Caller, Name(id): Name) -> Reply<Json<JobReport>> {
    Ok(Json(peer.jobs().cancel(&id).await?))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RowsQuery {
    format: Format,
}

/// Only the key that has run a job gets its rows, since any other may not reach what it read.
pub async fn rows(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
    Name(id): Name,
    Query(query): Query<RowsQuery>,
) -> Reply<Response> {
    if peer.jobs().report(&id).await?.owner != peer.grant.key {
        return Err(Error::new(
            ErrorKind::Denied,
            "a job's rows are only for the key that has run it",
        )
        .into());
    }
    deliver(&shared, peer.jobs().watch(&id)?, query.format, None).await
}
