//! Scripts into graphs.
//!
//! A script is SQL with the statements of SCOPE. Its path through this crate:
//!
//! 1. `script` parses it, and finds the stored files that its queries name.
//! 2. Each file becomes a table, split by which nodes hold its extents.
//! 3. DataFusion plans and optimizes each query.
//! 4. `plan` cuts the physical plan at its exchanges. Each part is a stage of a `dunlin-dag` graph,
//!    so extractors, filters and partial aggregates run beside the data.
//! 5. On a node, [`SqlProgram`] decodes its stage and runs one partition of it.
//!
//! Channels and results are Arrow IPC streams, compressed with LZ4.

mod error;
mod extract;
mod format;
mod ipc;
mod plan;
mod query;
mod script;
mod threads;
mod vertex;

pub use arrow;
pub use error::{Error, ScriptError};
pub use format::{Encoder, Format};
pub use query::{Answer, Query, Rowset};
pub use script::{MAX_SCRIPT_BYTES, inputs};
pub use vertex::SqlProgram;
