//! The files behind a path or a glob, as one table.

mod columns;
mod division;
mod glob;
mod matches;
mod notes;
mod origin;
mod partitions;
mod scan;
pub mod survey;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    division::shares,
    glob::{Glob, percent_encoded},
    matches::{Found, Matches},
    origin::Origin,
    partitions::{KeysInUse, PARTITION_VALUES},
    scan::Filters,
    table::{FileTable, Reading},
};
