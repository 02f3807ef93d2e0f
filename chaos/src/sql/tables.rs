//! Parquet files that both engines know by the same names.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::Result;
use datafusion::{
    arrow::{
        array::{RecordBatch, RecordBatchReader},
        util::display::{ArrayFormatter, FormatOptions},
    },
    parquet::{arrow::ArrowWriter, basic::Compression, file::properties::WriterProperties},
    prelude::{SessionConfig, SessionContext},
};
use dunlin::{Peer, PutOptions};
use tempfile::TempDir;

pub struct Tables {
    folder: TempDir,
    names: Vec<String>,
}

/// A single DataFusion with its own defaults.
pub struct Reference(SessionContext);

/// Rows, each as the text of its cells.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rows(pub Vec<Vec<String>>);

impl Tables {
    pub fn new() -> Result<Self> {
        Ok(Self { folder: tempfile::tempdir()?, names: Vec::new() })
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.parquet"))
    }

    pub fn add(
        &mut self,
        name: &str,
        group_rows: usize,
        batches: impl RecordBatchReader,
    ) -> Result<()> {
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
        let properties = properties.set_max_row_group_row_count(Some(group_rows)).build();
        let mut writer = ArrowWriter::try_new(
            File::create(self.file(name))?,
            batches.schema(),
            Some(properties),
        )?;
        for batch in batches {
            writer.write(&batch?)?;
        }
        self.names.push(name.into());
        Ok(writer.close().map(drop)?)
    }

    pub async fn load(&self, peer: &Peer) -> Result<()> {
        let mut chunk = vec![0; 1 << 20];
        for name in &self.names {
            let mut file = File::open(self.file(name))?;
            let mut writer =
                peer.files().start_put(&format!("/{name}.parquet"), PutOptions::default()).await?;
            while let length @ 1.. = file.read(&mut chunk)? {
                writer.write(&chunk[..length]).await?;
            }
            writer.finish().await?;
        }
        Ok(())
    }

    pub fn named_in(&self, statements: &str) -> impl Iterator<Item = &String> {
        let words = || statements.split(|c: char| !c.is_alphanumeric());
        self.names.iter().filter(move |name| words().any(|word| word == *name))
    }

    /// `statements` as a script, after a view for each table that they name.
    pub fn script(&self, statements: &str) -> String {
        let view = |name| format!("CREATE VIEW {name} AS SELECT * FROM '{name}.parquet';\n");
        self.named_in(statements).map(view).collect::<String>() + statements
    }

    pub async fn run(&self, peer: &Peer, statements: &str) -> Result<Rows> {
        Rows::query(peer, &self.script(statements)).await
    }

    pub async fn reference(&self, partitions: Option<usize>) -> Result<Reference> {
        Reference::over(self.names.iter().map(|name| self.file(name)).collect(), partitions).await
    }
}

impl Reference {
    /// By default it has a partition for each core.
    pub async fn over(files: Vec<PathBuf>, partitions: Option<usize>) -> Result<Self> {
        let session = SessionContext::new_with_config(
            SessionConfig::new().with_target_partitions(partitions.unwrap_or(0)),
        );
        for file in files {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            session.register_parquet(&*name, file.to_string_lossy(), Default::default()).await?;
        }
        Ok(Self(session))
    }

    /// The rows of the last of `statements` that is a query. Only their ends may have a `;`.
    pub async fn run(&self, statements: &str) -> Result<Rows> {
        let mut last = Vec::new();
        for statement in statements.split(';').filter(|statement| !statement.trim().is_empty()) {
            // A task, so that a panic of DataFusion's is an error.
            let (session, statement) = (self.0.clone(), statement.to_owned());
            let running = tokio::spawn(async move {
                let frame = session.sql(&statement).await?;
                anyhow::Ok((!frame.schema().fields().is_empty(), frame.collect().await?))
            });
            if let (true, batches) = running.await?? {
                last = batches;
            }
        }
        Rows::of(&last)
    }
}

impl Rows {
    /// Runs `script`, and returns the rows of its last query.
    pub async fn query(peer: &Peer, script: &str) -> Result<Self> {
        Self::of(&peer.run(script).await?.collect().await?)
    }

    pub fn of(batches: &[RecordBatch]) -> Result<Self> {
        let (options, mut rows) = (FormatOptions::new().with_null("NULL"), Vec::new());
        for batch in batches {
            let columns =
                batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options));
            let columns = columns.collect::<Result<Vec<_>, _>>()?;
            rows.extend(
                (0..batch.num_rows())
                    .map(|row| columns.iter().map(|cells| cells.value(row).to_string()).collect()),
            );
        }
        Ok(Self(rows))
    }

    #[must_use]
    pub fn sorted(mut self) -> Self {
        self.0.sort();
        self
    }

    pub fn difference_from(&self, expected: &Self) -> Option<String> {
        let (found, expected) = (&self.0, &expected.0);
        let row = (0..found.len().max(expected.len()))
            .find(|row| found.get(*row) != expected.get(*row))?;
        let (is, wanted) = (found.get(row), expected.get(row));
        Some(format!(
            "row {row} of {} is {is:?}, and of the {} expected it is {wanted:?}",
            found.len(),
            expected.len()
        ))
    }
}
