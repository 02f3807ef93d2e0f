//! Extractors: the bytes of a file as rows, read in parallel where its extents lie.
//!
//! The submitter [examines](Examined) the front of each file, and settles once how all of it is to
//! be read. Vertices guess nothing: each is handed [`Part`]s that say it all, so where the extents
//! were cut cannot change a row.

mod arrow_ipc;
mod examine;
mod extractor;
pub mod findings;
mod parquet;
mod part;
mod reader;
pub mod text;

pub use self::{
    examine::{Attribute, Content, Examined, FRONT_BYTES},
    extractor::Extractor,
    parquet::{Footer, Pace, ParquetFile, RowGroups},
    part::{Own, Part, Portion, Scan, Stretch, Supply, TableId, Wanted},
    reader::{File, FileName, Pieces, Reader, end_of},
};
