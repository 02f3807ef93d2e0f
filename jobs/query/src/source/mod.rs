//! The files behind a path or a glob, as one table.

mod columns;
mod division;
mod glob;
mod notes;
mod origin;
mod scan;
pub mod survey;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    glob::percent_encoded,
    origin::Origin,
    table::{FileTable, Reading},
};
