//! The HTTP API, as `openapi.json` describes it, and the console.

mod console;
mod files;
mod inflow;
mod jobs;
mod problem;
mod rowset;
mod scripts;
mod streams;
mod uploads;

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    extract::{FromRequestParts, MatchedPath, Request, State},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::FutureExt;
use http::{HeaderValue, Method, StatusCode, header, request::Parts};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tower::ServiceExt;

use self::problem::{Problem, Reply};
use super::{Shared, headers::text, listener::Answerer, metrics, visit::Visit};
use crate::{Peer, Status, error::Doing};

const METHODS: [Method; 5] = [Method::GET, Method::HEAD, Method::PUT, Method::POST, Method::DELETE];

/// The peer as the request's key may use it.
type Caller = Extension<Peer>;

pub fn answerer(shared: &Arc<Shared>) -> Answerer {
    let for_keys = Router::new()
        .route("/metrics", get(scrape))
        .route("/v1/key", get(key))
        .route("/v1/status", get(status))
        .route("/v1/ring", get(ring))
        .route("/v1/list", get(files::list))
        .route("/v1/stat/{*path}", get(files::stat))
        .route(
            "/v1/files/{*path}",
            get(files::read).put(uploads::put).post(uploads::append).delete(files::remove),
        )
        .route("/v1/run", post(scripts::run))
        .route("/v1/streams/{name}", get(streams::watch).post(streams::push))
        .route("/v1/jobs", get(jobs::list))
        .route("/v1/jobs/{id}", get(jobs::report).delete(jobs::cancel))
        .route("/v1/jobs/{id}/rows", get(jobs::rows))
        .route_layer(middleware::from_fn_with_state(shared.clone(), admit));
    // These tell nothing of the data, and cost no call to another node.
    let for_anyone = Router::new()
        .route("/health", get(async || Json(json!({ "alive": true }))))
        .route("/ready", get(ready))
        .route(
            "/openapi.json",
            get(async || {
                ([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))
            }),
        )
        .merge(console::routes());
    let router = for_keys
        .merge(for_anyone)
        .route_layer(middleware::from_fn(name_operation))
        .method_not_allowed_fallback(async || Problem::no_route(StatusCode::METHOD_NOT_ALLOWED))
        .fallback(async || Problem::no_route(StatusCode::NOT_FOUND))
        .with_state(shared.clone());
    Arc::new(move |request| answer(router.clone(), request).boxed())
}

async fn answer(router: Router, request: Request) -> Response {
    let visit = Visit::of(request.extensions());
    let mut response = match visit.breach.get() {
        Some(breach) => Problem::from(*breach).into_response(),
        None => router.oneshot(request).await.into_response(),
    };
    // A handler sees a breach only as a body that cannot be read.
    if let Some(breach) = visit.breach.get() {
        response = Problem::from(*breach).into_response();
    }
    Problem::note(&response, &visit);
    // A file's bytes must never be run as a page of the console's origin.
    let headers = response.headers_mut();
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers
        .entry(header::CONTENT_SECURITY_POLICY)
        .or_insert(HeaderValue::from_static("sandbox; default-src 'none'"));
    headers.entry(header::CACHE_CONTROL).or_insert(HeaderValue::from_static("no-store"));
    response
}

async fn name_operation(route: MatchedPath, request: Request, next: Next) -> Response {
    if METHODS.contains(request.method()) {
        let name = format!("{} {}", request.method(), route.as_str().replace('*', ""));
        Visit::of(request.extensions()).operation.get_or_init(|| name);
    }
    next.run(request).await
}

/// Over plain HTTP a browser tells only the origin.
fn is_from_another_site(headers: &http::HeaderMap) -> bool {
    let origin = text(headers, header::ORIGIN).map(|it| it.rsplit('/').next());
    match text(headers, "sec-fetch-site") {
        Some(site) => site != "same-origin",
        None => origin.is_some_and(|host| host != text(headers, header::HOST)),
    }
}

async fn admit(
    State(shared): State<Arc<Shared>>,
    mut request: Request,
    next: Next,
) -> Reply<Response> {
    // A browser that was once given a key sends it along with any other site's form.
    if !request.method().is_safe() && is_from_another_site(request.headers()) {
        return Err(Problem::new(
            StatusCode::FORBIDDEN,
            "denied",
            "another site's page may change nothing",
        ));
    }
    let peer = shared.keyring.admit(request.headers(), &Visit::of(request.extensions())).await;
    request.extensions_mut().insert(peer.doing("check the key")?.ok_or_else(Problem::no_key)?);
    Ok(next.run(request).await)
}

/// Like axum's, with this API's errors.
struct Query<T>(T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        axum::extract::Query::try_from_uri(&parts.uri)
            .map(|it| Self(it.0))
            .map_err(|it| Problem::invalid(it.body_text()))
    }
}

/// The one variable of a route.
struct Name(String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let found = axum::extract::Path::from_request_parts(parts, state).await;
        found.map(|it| Self(it.0)).map_err(|it| Problem::invalid(it.body_text()))
    }
}

/// The parameter `limit` of a listing.
fn page_size(limit: Option<usize>, default: usize, most: usize) -> Reply<usize> {
    let limit = Some(limit.unwrap_or(default)).filter(|limit| (1..=most).contains(limit));
    limit.ok_or_else(|| Problem::invalid(format!("`limit` is from 1 to {most}")))
}

async fn ready(State(shared): State<Arc<Shared>>) -> impl IntoResponse {
    let is_ready = shared.peer.store.is_available();
    (
        if is_ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        Json(json!({ "ready": is_ready })),
    )
}

async fn scrape(
    State(shared): State<Arc<Shared>>,
    Extension(peer): Caller,
) -> Reply<impl IntoResponse> {
    Ok((
        [(header::CONTENT_TYPE, metrics::CONTENT_TYPE)],
        shared.scrape(&peer.grant).await.map_err(Problem::other)?,
    ))
}

async fn key(Extension(peer): Caller) -> Json<Value> {
    let grant = &peer.grant;
    Json(
        json!({ "access_key": grant.key, "read_only": grant.is_read_only, "prefix": grant.prefix, "node": peer.id() }),
    )
}

async fn status(Extension(peer): Caller) -> Reply<Json<Status>> {
    Ok(Json(peer.status().await?))
}

async fn ring(Extension(peer): Caller) -> Json<Value> {
    let ring = peer.store.ring();
    let names = |homes: Vec<dunlin_gossip::NodeId>| {
        homes.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    Json(
        json!({ "epoch": ring.epoch.0, "arcs": ring.homes_by_arc().into_iter().map(names).collect::<Vec<_>>() }),
    )
}
