//! `dunlin tail`.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use dunlin::{ErrorKind, Reader};
use futures::TryStreamExt;

use crate::{cli::Global, download::copy_out, print};

const STEP_BYTES: u64 = 128 << 10;
const RETRY: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct TailArgs {
    /// The file in the swarm
    path: String,
    /// How many lines
    #[arg(short = 'n', long, default_value_t = 10)]
    lines: u64,
    /// Go on printing what is appended, until the file is sealed
    #[arg(short, long)]
    follow: bool,
}

/// Where the last `lines` lines begin.
async fn start_of_last(reader: &Reader, mut lines: u64) -> Result<u64> {
    if lines == 0 {
        return Ok(reader.info().size);
    }
    // A line end in the last place ends the last line, and begins none.
    let mut end = reader.info().size.saturating_sub(1);
    while end > reader.info().start {
        let start = end.saturating_sub(STEP_BYTES).max(reader.info().start);
        let bytes = reader.bytes(start..end).try_collect::<Vec<_>>().await?.concat();
        for line_end in memchr::memrchr_iter(b'\n', &bytes) {
            lines -= 1;
            if lines == 0 {
                return Ok(start + line_end as u64 + 1);
            }
        }
        end = start;
    }
    Ok(reader.info().start)
}

pub async fn tail(global: &Global, args: TailArgs) -> Result<()> {
    let (files, mut out) = (global.files().await?, print::raw_stdout()?);
    let mut reader = files.open(&args.path).await?;
    let mut offset = start_of_last(&reader, args.lines).await?;
    loop {
        copy_out(&reader, offset..u64::MAX, &mut out).await?;
        if !args.follow || reader.info().sealed {
            return Ok(());
        }
        let newer = loop {
            match reader.next_version().await {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    tokio::time::sleep(RETRY).await
                }
                newer => break newer?,
            }
        };
        let (old, new) = (reader.info(), newer.info());
        offset = if new.generation != old.generation {
            print::note("the file was replaced; following the new one");
            new.start
        } else {
            if new.start > old.size {
                print::note(format!(
                    "bytes {}..{} were trimmed before they were read",
                    old.size, new.start
                ));
            }
            old.size.max(new.start)
        };
        reader = newer;
    }
}
