//! Tests on real processes, through the `dunlin` command and the library. They are one binary,
//! since each would link DataFusion.

#![allow(clippy::unwrap_used)]

mod bad_input;
mod contract;
mod datasets;
mod faults;
mod files;
mod formats;
mod harness;
mod jobs;
mod language;
mod library;
mod nodes;
mod parquet;
mod scripts;
mod shipping;
mod streams;
mod surprises;
mod upkeep;
mod user_code;
