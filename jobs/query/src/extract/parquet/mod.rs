//! Parquet files: pruned by their statistics, and divided among vertices at row groups.

mod footer;
mod scan;
mod shares;

use self::footer::Footer;
pub use self::{scan::RowGroups, shares::ParquetFile};
