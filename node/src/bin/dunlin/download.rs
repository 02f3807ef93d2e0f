//! `dunlin cat` and `get`.

use std::{
    fs::{self, File, Permissions},
    io::{IsTerminal, Write},
    ops::Range,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use dunlin::{ErrorKind, Files, Part, Reader};
use futures::TryStreamExt;
use indicatif::ProgressBar;

use crate::{cli::Global, exit::unless_interrupted, print, progress};

const TABLES: &str = "/.dunlin/tables/";

#[derive(Args)]
pub struct CatArgs {
    /// The file in the swarm
    path: String,
    /// The first byte to print
    #[arg(long, value_name = "N", value_parser = byte_count)]
    offset: Option<u64>,
    /// The most bytes to print
    #[arg(long, value_name = "N", value_parser = byte_count)]
    length: Option<u64>,
    /// Leave out the bytes that no node has, and name them on stderr
    #[arg(long)]
    skip_lost: bool,
}

#[derive(Args)]
pub struct GetArgs {
    /// The file in the swarm
    path: String,
    /// A file or folder on this machine, or - for standard output
    local: PathBuf,
    /// Get every file under PATH into the folder LOCAL
    #[arg(short, long)]
    recursive: bool,
}

pub fn byte_count(text: &str) -> Result<u64, String> {
    let size = || text.parse::<bytesize::ByteSize>().map(|size| size.as_u64());
    text.parse().or_else(|_| size()).map_err(|_| "expected bytes, such as 4096 or 16MiB".into())
}

pub async fn copy_out(reader: &Reader, range: Range<u64>, out: &mut File) -> Result<()> {
    copy_parts(reader, range, out, false).await
}

fn whole(reader: &Reader) -> Range<u64> {
    reader.info().start..u64::MAX
}

async fn copy_parts(
    reader: &Reader,
    range: Range<u64>,
    out: &mut File,
    skips_lost: bool,
) -> Result<()> {
    print::warn_if_stale(reader.info().stale);
    let length = range.end.min(reader.info().size).saturating_sub(range.start);
    let progress = match out.is_terminal() {
        true => ProgressBar::hidden(),
        false => progress::transfer(&reader.info().path, Some(length)),
    };
    let mut parts = reader.parts(range);
    while let Some(part) = parts.try_next().await? {
        match part {
            Part::Bytes(bytes) => {
                out.write_all(&bytes)?;
                progress.inc(bytes.len() as u64);
            }
            Part::Lost(range, _) if skips_lost => {
                progress.suspend(|| print::note(format!("warning: skipped lost bytes {range:?}")));
            }
            Part::Lost(_, cause) => return Err(cause.into()),
            _ => {}
        }
    }
    Ok(())
}

pub async fn cat(global: &Global, args: CatArgs) -> Result<()> {
    let reader = global.files().await?.open(&args.path).await?;
    let start = args.offset.unwrap_or(reader.info().start);
    let end = start.saturating_add(args.length.unwrap_or(u64::MAX));
    copy_parts(&reader, start..end, &mut print::raw_stdout()?, args.skip_lost).await
}

pub async fn get(global: &Global, GetArgs { path, local, recursive }: GetArgs) -> Result<()> {
    let files = global.files().await?;
    if local == Path::new("-") {
        let reader = files.open(&path).await?;
        return copy_out(&reader, whole(&reader), &mut print::raw_stdout()?).await;
    }
    let saved = unless_interrupted(async {
        let found = if recursive { get_folder(&files, &path, &local).await? } else { 0 };
        if found > 0 {
            return Ok(found);
        }
        let reader = match files.open(&path).await {
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && !recursive
                    && files.list(&path).try_next().await?.is_some() =>
            {
                bail!("{error}\n  it is a folder, which `get -r` copies")
            }
            reader => reader?,
        };
        if local.is_dir() || local.as_os_str().as_encoded_bytes().ends_with(b"/") {
            let name = path.rsplit('/').next().unwrap_or_default();
            fs::create_dir_all(&local)?;
            return save(&reader, &inside(&local, name)?).await.map(|()| 1);
        }
        save(&reader, &local).await.map(|()| 1)
    })
    .await?;
    if global.json { print::json(&serde_json::json!({ "files": saved })) } else { Ok(()) }
}

/// Returns how many files there were. One that cannot be saved does not stop the others.
async fn get_folder(files: &Files, folder: &str, local: &Path) -> Result<usize> {
    let folder = format!("/{}", folder.strip_prefix('/').unwrap_or(folder));
    let prefix_bytes = folder.strip_suffix('/').unwrap_or(&folder).len() + 1;
    if folder == "/" && files.list(TABLES).try_next().await?.is_some() {
        print::note("warning: tables are not copied; `COPY name TO \"/path\"` makes a file of one");
    }
    let (mut found, mut left_out, mut listing) = (0, 0, files.walk(&folder));
    while let Some(file) = listing.try_next().await? {
        found += 1;
        let reader = files.open(&file.path).await?;
        let saved = async {
            let name = &file.path[prefix_bytes..];
            // S3's clients mark a folder with an empty object.
            if file.path.ends_with('/') && file.size == 0 {
                let target = match name.strip_suffix('/') {
                    Some(name) => inside(local, name)?,
                    None => local.to_owned(),
                };
                return anyhow::Ok(fs::create_dir_all(target)?);
            }
            let target = inside(local, name)?;
            target.parent().map(fs::create_dir_all).transpose()?;
            save(&reader, &target).await
        };
        match saved.await {
            Err(error) if !error.is::<dunlin::Error>() => {
                print::note(format!("left out {}: {error:#}", print::printable(&file.path)));
                left_out += 1;
            }
            saved => saved?,
        }
    }
    if left_out > 0 {
        bail!("{left_out} of {found} files were left out");
    }
    Ok(found)
}

/// A path in the swarm is any text, so it must not be allowed to lead out of `folder`.
pub fn inside(folder: &Path, name: &str) -> Result<PathBuf> {
    if name.split('/').any(|part| matches!(part, "" | "." | "..")) {
        bail!("{name:?} cannot be the name of a file in {}", folder.display());
    }
    Ok(folder.join(name))
}

/// The file appears whole or not at all.
pub async fn save(reader: &Reader, local: &Path) -> Result<()> {
    let cannot = || format!("cannot write {}", local.display());
    let existing = fs::metadata(local).ok();
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        let mut device = File::options().write(true).open(local).with_context(cannot)?;
        return copy_out(reader, whole(reader), &mut device).await;
    }
    let target = local.canonicalize().or_else(|_| std::path::absolute(local))?;
    let mode = existing.map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
    let folder = target.parent().with_context(cannot)?;
    let mut partial = tempfile::Builder::new();
    let mut partial =
        partial.prefix(".dunlin-").permissions(mode).tempfile_in(folder).with_context(cannot)?;
    copy_out(reader, whole(reader), partial.as_file_mut()).await?;
    partial.persist(&target).with_context(cannot)?;
    Ok(())
}
