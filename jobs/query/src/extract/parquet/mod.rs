//! Parquet files: pruned by their statistics, and divided among vertices at row groups.

mod footer;
mod scan;
mod shares;

pub use self::{
    footer::Footer,
    scan::{Pace, RowGroups},
    shares::ParquetFile,
};
