//! `dunlin put`, `append` and `cp`.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;
use dunlin::{AppendOptions, ErrorKind, Files, PutOptions, Writer, Written};
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use walkdir::WalkDir;

use crate::{
    changes,
    cli::{Consistency, Global},
    exit::{self, Failure, wrong_call},
    print, progress, ship,
};

const CHUNK_BYTES: usize = 256 << 10;
/// Small files are put several at a time, since each waits on round trips and not on bytes.
const SMALL_FILE_BYTES: u64 = 1 << 20;
const SMALL_FILES_AT_ONCE: usize = 32;

#[derive(Args)]
pub struct PutArgs {
    /// A file on this machine, or - for standard input
    local: PathBuf,
    /// The file in the swarm
    path: String,
    /// Put every file in the folder LOCAL under PATH
    #[arg(short, long, conflicts_with = "if_version")]
    recursive: bool,
    /// Only if there is no such file; otherwise exit 3
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    /// Only if the file is at this version; otherwise exit 3
    #[arg(long, value_name = "VERSION")]
    if_version: Option<u64>,
    #[command(flatten)]
    creation: Creation,
}

/// An append says these only of a file that it creates.
#[derive(Args, Clone, Copy)]
struct Creation {
    /// Keep a new file on this many nodes; with 1, a lost node loses part of it [default: 3]
    #[arg(long, value_name = "N")]
    copies: Option<u8>,
    /// Remove a new file after this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    ttl: Option<std::time::Duration>,
}

#[derive(Args)]
pub struct AppendArgs {
    /// The file in the swarm
    path: String,
    /// A file on this machine, or - for standard input
    #[arg(default_value = "-")]
    local: PathBuf,
    /// Repeated with the same id, an append lands once
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: Option<String>,
    /// Go on shipping LOCAL as it grows: whole lines, once each, across rotation and restarts
    #[arg(short, long, conflicts_with = "id")]
    follow: bool,
    #[command(flatten)]
    creation: Creation,
}

#[derive(Args)]
pub struct CopyArgs {
    /// The file in the swarm
    from: String,
    /// Its copy, which is created or replaced
    to: String,
}

/// Bytes on this machine.
struct Source {
    name: String,
    reader: Box<dyn Read>,
    /// Unknown for a pipe.
    size: Option<u64>,
}

impl Source {
    fn open(local: &Path) -> Result<Self> {
        if local == "-" {
            return Ok(Self {
                name: "standard input".into(),
                reader: Box::new(io::stdin()),
                size: None,
            });
        }
        let name = local.display().to_string();
        let file = File::open(local).with_context(|| format!("cannot read {name}"))?;
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(wrong_call(format!("{name} is a folder; `put -r` copies folders")));
        }
        Ok(Self {
            name,
            reader: Box::new(file),
            size: metadata.is_file().then_some(metadata.len()),
        })
    }

    fn progress(&self, path: &str) -> ProgressBar {
        let is_typed = self.size.is_none() && io::stdin().is_terminal();
        if is_typed { ProgressBar::hidden() } else { progress::transfer(path, self.size) }
    }

    async fn pour(mut self, mut writer: Writer, progress: &ProgressBar) -> Result<Written> {
        let mut chunk = vec![0; CHUNK_BYTES];
        loop {
            match self.reader.read(&mut chunk) {
                Ok(0) => return Ok(writer.finish().await?),
                Ok(length) => {
                    writer.write(&chunk[..length]).await?;
                    progress.inc(length as u64);
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => anyhow::bail!("cannot read {}: {error}", self.name),
            }
        }
    }
}

fn acknowledge(global: &Global, written: &impl serde::Serialize) -> Result<()> {
    if global.json { print::json(written) } else { Ok(()) }
}

/// Such a name is allowed, but each file that is put "into" it would replace the last.
fn warn_if_like_a_folder(path: &str) {
    if path.ends_with('/') {
        let path = print::printable(path);
        print::note(format!(
            "warning: `{path}` is the file's whole name; to store it in that folder, write {path}NAME"
        ));
    }
}

pub async fn put(global: &Global, args: PutArgs) -> Result<()> {
    let options = match (args.if_absent, args.if_version) {
        (true, _) => PutOptions::default().if_absent(),
        (_, Some(version)) => PutOptions::default().if_version(version),
        _ => PutOptions::default(),
    };
    let options = args.creation.copies.into_iter().fold(options, PutOptions::copies);
    let options = args.creation.ttl.into_iter().fold(options, PutOptions::ttl);
    if args.recursive && args.local.is_dir() {
        let files = put_folder(&global.files().await?, &args.local, &args.path, &options).await?;
        return acknowledge(global, &serde_json::json!({ "files": files }));
    }
    let source = Source::open(&args.local)?;
    warn_if_like_a_folder(&args.path);
    let writer = global.files().await?.start_put(&args.path, options).await?;
    let progress = source.progress(&args.path);
    acknowledge(global, &source.pour(writer, &progress).await?)
}

/// Puts a file, or all the files of a folder.
pub async fn load(files: &Files, local: &Path, path: &str) -> Result<()> {
    if local.is_dir() {
        return put_folder(files, local, path, &PutOptions::default()).await.map(drop);
    }
    let source = Source::open(local)?;
    let progress = source.progress(path);
    source.pour(files.start_put(path, PutOptions::default()).await?, &progress).await.map(drop)
}

/// Returns how many files there were. Names are all checked before any file is put.
async fn put_folder(
    files: &Files,
    local: &Path,
    path: &str,
    options: &PutOptions,
) -> Result<usize> {
    let mut found = Vec::new();
    for entry in WalkDir::new(local).follow_links(true).sort_by_file_name() {
        let entry = entry?;
        let name = entry.path().strip_prefix(local)?.to_str();
        let name = name.with_context(|| format!("the name {:?} is not UTF-8", entry.path()))?;
        if entry.file_type().is_file() {
            let path = format!("{}/{name}", path.strip_suffix('/').unwrap_or(path));
            found.push((entry.metadata()?.len(), entry.into_path(), path));
        } else if !entry.file_type().is_dir() {
            print::note(format!("warning: left out {:?}, which is no regular file", entry.path()));
        }
    }
    let progress = progress::transfer(path, Some(found.iter().map(|(size, ..)| size).sum()));
    let (small, large): (Vec<_>, _) = found.iter().partition(|(size, ..)| *size < SMALL_FILE_BYTES);
    let mut made = 0;
    for (some, at_once) in [(small, SMALL_FILES_AT_ONCE), (large, 1)] {
        let put = async |(_, local, path): &(u64, PathBuf, String)| {
            let source = Source::open(local)?;
            source.pour(files.start_put(path, options.clone()).await?, &progress).await.map(drop)
        };
        let puts = stream::iter(some).map(put);
        match changes::make(puts, at_once, &mut made).await {
            Err(error) if made > 0 => {
                let stay = format!("{made} of {} files were put, and stay", found.len());
                return Err(exit::after_changes(error, &stay));
            }
            outcome => outcome?,
        }
    }
    Ok(found.len())
}

pub async fn append(global: &Global, args: AppendArgs) -> Result<()> {
    let options = args.id.as_deref().into_iter().fold(AppendOptions::default(), AppendOptions::id);
    let options = args.creation.copies.into_iter().fold(options, AppendOptions::copies);
    let options = args.creation.ttl.into_iter().fold(options, AppendOptions::ttl);
    warn_if_like_a_folder(&args.path);
    if args.follow {
        return ship::follow(global, &args.local, &args.path, options).await;
    }
    let source = Source::open(&args.local)?;
    let writer = global.files().await?.start_append(&args.path, options).await?;
    let progress = source.progress(&args.path);
    let written = source.pour(writer, &progress).await.map_err(|error| {
        let could_defer = global.consistency == Consistency::Strict
            && exit::kind(&error) == Some(ErrorKind::Unavailable);
        let advice = "\n  or pass --consistency available, to store it now and append it later";
        if could_defer { Failure::Unreachable(format!("{error}{advice}")).into() } else { error }
    })?;
    if written.deferred {
        print::note(format!(
            "warning: deferred: it is on {} nodes, and joins the file when a majority answers",
            written.copies
        ));
    }
    acknowledge(global, &written)
}

pub async fn copy(global: &Global, CopyArgs { from, to }: CopyArgs) -> Result<()> {
    let files = global.files().await?;
    let reader = files.open(&from).await?;
    print::warn_if_stale(reader.info().stale);
    warn_if_like_a_folder(&to);
    let mut writer = files.start_put(&to, PutOptions::default()).await?;
    let (mut chunks, progress) =
        (reader.bytes(..), progress::transfer(&to, Some(reader.info().size)));
    while let Some(chunk) = chunks.try_next().await? {
        writer.write(&chunk).await?;
        progress.inc(chunk.len() as u64);
    }
    acknowledge(global, &writer.finish().await?)
}
