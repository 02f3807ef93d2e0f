//! DuckDB: one process for each query, over files on the local disk.

use std::{path::Path, process::Command};

use anyhow::Result;
use dunlin_chaos::sql::Rows;

use super::{installed, output, rows};

pub fn name() -> Result<Option<String>> {
    installed("DuckDB")
}

pub fn query(folder: &Path, statements: &str) -> Result<Rows> {
    let mut command = Command::new("duckdb");
    command.args(["-list", "-noheader", "-separator", "\t", "-c"]).current_dir(folder);
    let script = format!("SET autoinstall_known_extensions = false; {statements}");
    rows(&output(command.arg(script))?)
}
