//! DataFusion: the build that Dunlin links, in one process for each query, with the same allocator.

use std::{path::PathBuf, process::Command};

use anyhow::Result;
use clap::Args;
use dunlin_chaos::sql::{Reference, Rows};

use super::{output, rows};

#[derive(Args)]
pub struct Query {
    pub statements: String,
    /// Parquet files, each a table of its name
    pub files: Vec<PathBuf>,
}

pub fn name() -> String {
    format!("DataFusion {}", datafusion::DATAFUSION_VERSION)
}

impl Query {
    pub fn in_a_process(&self) -> Result<Rows> {
        let mut command = Command::new(std::env::current_exe()?);
        rows(&output(command.args(["datafusion", "--", &self.statements]).args(&self.files))?)
    }

    pub async fn print(self) -> Result<()> {
        let Rows(rows) = Reference::over(self.files, None).await?.run(&self.statements).await?;
        print!("{}", String::from_iter(rows.iter().map(|row| row.join("\t") + "\n")));
        Ok(())
    }
}
