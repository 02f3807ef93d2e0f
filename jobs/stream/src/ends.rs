//! How a book stands, as anyone can read from its end without asking its owner.

use dunlin_placement::{FilePath, Files, Snapshot};
use dunlin_query::Table;

use crate::{
    Result,
    book::Header,
    folder,
    operator::Sink,
    plan::{FragmentId, Plan},
};

/// A book's file, if it has one yet, and the header of its last record.
pub type End = (Option<Snapshot>, Header);

pub async fn end_of(files: &Files, path: &FilePath) -> Result<End> {
    let file = files.snapshot(path).await?;
    let header = Header::last(files, file.as_ref()).await?;
    Ok((file, header))
}

/// The end of a fragment's book. A sink's says nothing of inputs that an earlier plan has had.
pub async fn fragment_end(
    files: &Files,
    table: &Table,
    plan: &Plan,
    fragment: FragmentId,
) -> Result<End> {
    if !plan.is_sink(fragment) {
        return end_of(files, &folder::book(table, fragment)?).await;
    }
    let (file, mut header) = end_of(files, &folder::log(table)?).await?;
    let (edition, is_live) = Sink::edition(&header)?;
    if edition != fragment.edition {
        (header.inputs, header.faults) = Default::default();
    }
    header.has_caught_up &= edition == fragment.edition && is_live;
    Ok((file, header))
}
