//! Reading a file of lines in parallel, each part on a node that holds it.

mod lines;
mod reader;
mod split;

pub use self::{
    lines::{Framing, Line, Lines, MAX_LINE_BYTES},
    reader::{SplitReader, overrun_steps},
    split::{Share, Split, share_bytes, shares, shares_of},
};
