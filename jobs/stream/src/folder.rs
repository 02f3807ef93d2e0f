//! The files of one stream, query or followed dataframe.
//!
//! ```text
//! /.dunlin/streams/NAME/ID/log            its events: the book that watchers and queries follow
//!                          charter        who manages its fragments, and where they run
//!                          EDITION/S.P    the book of part P of stage S
//!                          BOOK-runs/…    that book's runs
//! ```
//!
//! None is written before its table exists. So one that was there before a read of the catalog, and
//! belongs to no table in it, is garbage (G7).

use dunlin_placement::{FilePath, Result};
use dunlin_query::stream::{Definition, ObjectId};

use crate::plan::FragmentId;

pub const ROOT: &str = "/.dunlin/streams/";

/// Of all the tables that have had this name.
pub fn of_name(name: &str) -> String {
    format!("{ROOT}{}/", name.to_lowercase())
}

pub fn log_of(name: &str, id: ObjectId) -> Result<FilePath> {
    format!("{}{id}/log", of_name(name)).parse()
}

pub fn log(table: &Definition) -> Result<FilePath> {
    log_of(&table.name, table.id)
}

pub fn charter(table: &Definition) -> Result<FilePath> {
    format!("{}{}/charter", of_name(&table.name), table.id).parse()
}

pub fn book(
    table: &Definition,
    FragmentId { edition, stage, part }: FragmentId,
) -> Result<FilePath> {
    format!("{}{}/{}/{stage}.{part}", of_name(&table.name), table.id, edition.0).parse()
}

pub fn runs(book: &FilePath) -> String {
    format!("{book}-runs/")
}

/// `path` lies in the folder of the name that `table` has, or that nothing has.
pub fn is_garbage(path: &FilePath, table: Option<&Definition>) -> bool {
    let Some(table) = table else { return true };
    let own = path.as_str().strip_prefix(&format!("{}{}/", of_name(&table.name), table.id));
    let edition = own.and_then(|rest| rest.split_once('/')?.0.parse::<u32>().ok());
    own.is_none() || edition.zip(table.query()).is_some_and(|(it, query)| it < query.edition.0)
}
