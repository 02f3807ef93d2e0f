//! Reading a file of lines in parallel, each part on a node that holds it.

mod lines;
mod reader;
mod split;

pub use self::{
    lines::Line,
    reader::SplitReader,
    split::{Share, Split, share_bytes, shares, whole},
};
