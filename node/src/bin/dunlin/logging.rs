//! The log, on stderr.

use std::io::{IsTerminal, stderr};

use clap::ValueEnum;
use tracing_subscriber::{EnvFilter, filter::filter_fn, fmt, prelude::*};

/// These log whole requests, with their keys and signatures. No setting lets them.
const INDISCREET: [&str; 5] = ["axum", "h2", "hyper", "s3s", "tonic"];

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object a line
    Json,
}

pub fn start(format: LogFormat, usual_level: &str) {
    let lines = fmt::layer().with_writer(stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry()
        .with(lines)
        .with(EnvFilter::try_from_env("DUNLIN_LOG").unwrap_or_else(|_| usual_level.into()))
        .with(filter_fn(|event| !INDISCREET.iter().any(|it| event.target().starts_with(it))))
        .init();
}
