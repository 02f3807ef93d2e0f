//! `dunlin ls`, `stat`, `rm`, `seal` and `trim`: the commands that touch only heads.

use std::io::{BufWriter, Write};

use anyhow::{Result, bail};
use clap::Args;
use dunlin::{Extent, FileInfo, Files, ListOptions, Listed};
use futures::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use serde::Serialize;
use serde_json::json;

use crate::{changes, cli::Global, exit, print};

const REMOVED_AT_ONCE: usize = 32;
const EXTENTS_SHOWN: usize = 20;

#[derive(Args)]
pub struct ListArgs {
    /// A folder or a file
    #[arg(default_value = "/")]
    prefix: String,
    /// List the files in folders too
    #[arg(short, long)]
    recursive: bool,
    /// Show sizes and times
    #[arg(short, long)]
    long: bool,
}

#[derive(Args)]
pub struct RemoveArgs {
    /// Files in the swarm, or with -r folders
    #[arg(required = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    paths: Vec<String>,
    /// Delete every file under it too
    #[arg(short, long)]
    recursive: bool,
}

/// The file named `prefix`, if there is one, and then what is in the folder of that name.
/// It warns if that is stale.
async fn matching(
    files: &Files,
    prefix: &str,
    recursive: bool,
) -> Result<BoxStream<'static, dunlin::Result<Listed>>> {
    let is_folder = prefix.is_empty() || prefix.ends_with('/');
    let file = if is_folder { None } else { files.stat(prefix).await? };
    let options = ListOptions::default();
    let within =
        files.listing(prefix, if recursive { options.recursive() } else { options }).await?;
    print::warn_if_stale(within.stale || file.as_ref().is_some_and(|file| file.stale));
    Ok(stream::iter(file.map(Listed::File).map(Ok)).chain(within.entries).boxed())
}

pub async fn list(global: &Global, args: ListArgs) -> Result<()> {
    let mut listing = matching(&global.files().await?, &args.prefix, args.recursive).await?;
    let mut out = BufWriter::new(print::raw_stdout()?);
    // Written as it comes, so that a million files take no more memory than ten.
    let (mut separator, mut is_empty) = ("[", true);
    while let Some(listed) = listing.try_next().await? {
        is_empty = false;
        let (path, file, stale) = match &listed {
            Listed::File(file) => (&file.path, Some(file), file.stale),
            Listed::Folder { path, stale, .. } => (path, None, *stale),
            _ => continue,
        };
        if global.json {
            let folder = || json!({ "path": path, "size": null, "modified": null });
            let mut entry = file.map_or_else(|| Ok(folder()), serde_json::to_value)?;
            if stale {
                entry["stale"] = true.into();
            }
            write!(out, "{}{entry}", std::mem::replace(&mut separator, ","))?;
        } else if args.long {
            let size = file.map_or("-".into(), |file| file.size.to_string());
            let time = file.map_or("-".into(), |file| time(file).to_string());
            writeln!(out, "{size:>13}  {time:20}  {}", print::printable(path))?;
        } else {
            writeln!(out, "{}", print::printable(path))?;
        }
    }
    if is_empty && args.prefix.contains('*') {
        print::note("warning: `*` stands for itself here; only scripts take globs");
    }
    if global.json {
        writeln!(out, "{}]", separator.trim_matches(','))?;
    }
    Ok(out.flush()?)
}

fn time(file: &FileInfo) -> impl std::fmt::Display {
    humantime::format_rfc3339_seconds(file.modified)
}

pub async fn stat(global: &Global, path: &str) -> Result<()> {
    #[derive(Serialize)]
    struct Stat<'a> {
        #[serde(flatten)]
        file: &'a FileInfo,
        extents: &'a [Extent],
    }
    let reader = global.files().await?.open(path).await?;
    let (file, extents) = (reader.info(), reader.extents().await?);
    print::warn_if_stale(file.stale);
    if global.json {
        return print::json(&Stat { file, extents: &extents });
    }
    let mut rows = vec![
        ["path".into(), file.path.clone()],
        ["size".into(), format!("{} ({})", file.size, print::size(file.size))],
        ["modified".into(), time(file).to_string()],
        ["generation".into(), file.generation.to_string()],
        ["version".into(), file.version.to_string()],
        ["sealed".into(), if file.sealed { "yes" } else { "no" }.into()],
        ["copies".into(), file.copies.to_string()],
    ];
    rows.extend((file.start > 0).then(|| ["trimmed before".into(), file.start.to_string()]));
    rows.extend(
        file.expires
            .map(|time| ["expires".into(), humantime::format_rfc3339_seconds(time).to_string()]),
    );
    rows.push(["extents".into(), extents.len().to_string()]);
    rows.extend(extents.iter().take(EXTENTS_SHOWN).map(
        |Extent { offset, length, nodes, .. }| {
            [format!("  {offset}..{}", offset + length), format!("on {}", nodes.join(" "))]
        },
    ));
    if extents.len() > EXTENTS_SHOWN {
        rows.push(["  …".into(), "--json shows them all".into()]);
    }
    print::columns(rows.into_iter().map(Vec::from))
}

pub async fn remove(global: &Global, args: RemoveArgs) -> Result<()> {
    // Always strict, so that a stale listing cannot pass for all there is.
    let (files, mut removed) = (global.peer().await?.files(), 0_usize);
    for path in &args.paths {
        let outcome = match args.recursive {
            true => remove_all(&files, path, &mut removed).await,
            false => remove_one(&files, path).await.map(|()| removed += 1),
        };
        match outcome {
            Err(error) if removed > 0 => {
                let stay = format!("{removed} of the files were removed");
                return Err(exit::after_changes(error, &stay));
            }
            outcome => outcome?,
        }
    }
    if global.json { print::json(&json!({ "removed": removed })) } else { Ok(()) }
}

async fn remove_one(files: &Files, path: &str) -> Result<()> {
    match files.remove(path).await {
        Err(error)
            if error.kind() == dunlin::ErrorKind::NotFound
                && matches!(files.list(path).next().await, Some(Ok(_))) =>
        {
            bail!("{path} is a folder; `rm -r` deletes the files in it")
        }
        outcome => Ok(outcome?),
    }
}

async fn remove_all(files: &Files, path: &str, removed: &mut usize) -> Result<()> {
    let remove = |listed: dunlin::Result<Listed>| async move {
        let Listed::File(file) = listed? else { return anyhow::Ok(()) };
        match files.remove(&file.path).await {
            // Another client was quicker, which comes to the same.
            Err(error) if error.kind() == dunlin::ErrorKind::NotFound => Ok(()),
            outcome => Ok(outcome?),
        }
    };
    let (listing, before) = (matching(files, path, true).await?, *removed);
    changes::make(listing.map(remove), REMOVED_AT_ONCE, removed).await?;
    if *removed == before {
        bail!("cannot remove {path}: no such file or folder");
    }
    Ok(())
}

pub async fn seal(global: &Global, path: &str) -> Result<()> {
    let files = global.files().await?;
    files.seal(path).await?;
    if global.json { print::json(&files.stat(path).await?) } else { Ok(()) }
}

pub async fn trim(global: &Global, path: &str, before: u64) -> Result<()> {
    let files = global.files().await?;
    files.trim(path, before).await?;
    if global.json { print::json(&files.stat(path).await?) } else { Ok(()) }
}
