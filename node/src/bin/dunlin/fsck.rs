//! `dunlin fsck`.

use anyhow::{Result, ensure};
use clap::Args;
use dunlin::{Fault, Fsck, FsckOptions, Problem};

use crate::{cli::Global, print};

#[derive(Args)]
pub struct FsckArgs {
    /// Read and verify every copy
    #[arg(long)]
    deep: bool,
    /// Restore copies now, without waiting for `repair_after`, and report what is left
    #[arg(long)]
    repair: bool,
}

pub fn describe(Problem { path, offset, length, fault, .. }: &Problem) -> String {
    let fault = match fault {
        Fault::Lost => "lost",
        Fault::Corrupt => "a copy is corrupt",
        _ => "under-replicated",
    };
    let part = if *length == 0 {
        "its receipts".into()
    } else {
        format!("bytes {offset}..{}", offset + length)
    };
    format!("{}, {part}: {fault}", print::printable(path))
}

pub async fn fsck(global: &Global, args: FsckArgs) -> Result<()> {
    let options = FsckOptions::default();
    let options = if args.deep { options.deep() } else { options };
    let report =
        global.peer().await?.fsck(if args.repair { options.repair() } else { options }).await?;
    // Looked at last: a closed pipe is no error, and must not hide the damage.
    let printed = if global.json { print::json(&report) } else { show(&report) };
    ensure!(
        report.lost == 0,
        "some bytes are on no node that answers; `cat --skip-lost` reads the rest"
    );
    ensure!(report.corrupt == 0, "some copies are corrupt; they are being mended from good ones");
    printed
}

fn show(report: &Fsck) -> Result<()> {
    report.problems.iter().try_for_each(|problem| print::line(describe(problem)))?;
    print::line(format!(
        "{} files, {} extents: {} under-replicated, {} corrupt, {} lost",
        report.files, report.extents, report.under_replicated, report.corrupt, report.lost
    ))
}
