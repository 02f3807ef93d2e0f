//! The console's files, as they lie in `console/`. It is a client of the API like any other.

use axum::{Router, routing::get};
use http::header;

/// It loads nothing from elsewhere, runs no text as code, and cannot even set `innerHTML`.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

macro_rules! files {
    ($($name:literal),*) => {
        [$((concat!("/console/", $name), include_str!(concat!("console/", $name)))),*]
    };
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let files = files![
        "api.js",
        "catalog.js",
        "chart.js",
        "dom.js",
        "files.js",
        "icon.svg",
        "jobs.js",
        "main.js",
        "query.js",
        "streams.js",
        "style.css",
        "swarm.js"
    ];
    let page = ("/", include_str!("console/index.html"));
    files.into_iter().chain([page]).fold(Router::new(), |router, (path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        router.route(
            path,
            get(async move || {
                ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], text)
            }),
        )
    })
}
